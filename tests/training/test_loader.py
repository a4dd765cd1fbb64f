"""A `Loader` in this process: its lengths, its batches, its fillers and its state."""

import itertools
import json
import multiprocessing
import pickle
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import raydecode as rd
from raydecode.runtime import pool
from raydecode.stats import Stats
from raydecode.training import roster
from raydecode.training.batches import Part, PartWorker, joined
from raydecode.training.schedule import permuted
from raydecode.video import synthetic
from tests.support.awkward import ffmpeg
from tests.support.tables import rows_of

LEROBOT = Path(__file__).parents[1] / "data/lerobot/v3.0"
CLIPS = {"sample": rd.Clips(3, stride=2, random=True), "size": (16, 24), "backend": "pyav"}
BUCKETS = {
    "sample": rd.Clips([3, 9], pad=False),
    "size": rd.Buckets(["32x16", "16x32"]),
    "backend": "pyav",
}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """18 videos, wide and tall, of 2, 5 and 12 frames."""
    folder = tmp_path_factory.mktemp("mixed")
    for number, (count, shape) in enumerate(itertools.product((2, 5, 12), ((32, 48), (64, 32)))):
        for copy in range(3):
            (folder / f"{copy}-{number}.mp4").write_bytes(
                synthetic.encoded("libx264", count, shape)
            )
    return folder


def loader(manifest, **options):
    return rd.Loader(manifest, **{"num_actors": 0, **options})


def ranks(manifest, count, **options):
    return [loader(manifest, rank=rank, world_size=count, **options) for rank in range(count)]


def real(batches):
    """The ``row_id`` and ``sample_index`` of each sample that is no filler."""
    keys = (torch.stack([b["row_id"], b["sample_index"]], 1)[~b["is_filler"]] for b in batches)
    return [tuple(key) for each in keys for key in each.tolist()]


def assert_same(batches, others):
    for batch, other in zip(batches, others, strict=True):
        np.testing.assert_equal(
            *({name: np.asarray(v) for name, v in b.items()} for b in (batch, other))
        )


@pytest.mark.parametrize(
    "options",
    [
        CLIPS | {"crop": 12, "random_crop": True, "random_flip": True, "geometry": True},
        BUCKETS,
        BUCKETS | {"fit": "contain", "precision": "fast", "num_threads": 2},
        {"sample": rd.Every(4), "size": 16, "crop": 8, "views": 2},
        {"sample": rd.Fps(10, stack=True), "size": rd.PixelBudget(400, max_clip_pixels=900)},
        {"sample": rd.Clips(4, count=None, pad=False), "measure": "motion"},
    ],
)
def test_each_epoch_gives_a_readers_samples_once_in_batches_of_one_shape(mixed, options):
    loaders, orders = ranks(mixed, 2, batch_size=2, shuffle=True, **options), []
    for epoch in range(2):
        rows = rows_of(rd.FrameReader(**options).read(mixed, epoch=epoch))
        expected = {(row["row_id"], row["sample_index"]): row for row in rows}
        steps = list(zip(*loaders, strict=True))
        assert (len(steps), loaders[0].epoch) == (len(loaders[1]), epoch + 1)
        orders.append(real(itertools.chain(*steps)))
        assert sorted(orders[-1]) == sorted(expected)
        name = "clip" if "clip" in rows[0] else "frame"
        for first, second in steps:
            assert first[name].shape == second[name].shape
            for at, key in enumerate(
                zip(first["row_id"].tolist(), first["sample_index"].tolist(), strict=True)
            ):
                np.testing.assert_array_equal(first[name][at], expected[key][name])
    assert orders[0] != orders[1]


def test_seven_validation_videos_on_two_ranks_are_each_scored_once(copies):
    videos = copies(7)
    for batch_size, steps in ((1, 4), (2, 2), (8, 1)):
        by_rank = [list(each) for each in ranks(videos, 2, batch_size=batch_size, **CLIPS)]
        assert [*map(len, by_rank)] == [steps, steps]
        assert sorted(real(itertools.chain(*by_rank))) == [(row, 0) for row in range(7)]
    dropping = ranks(videos, 2, batch_size=2, drop_last=True, **CLIPS)
    assert [len(real(each)) for each in dropping] == [2, 2]
    with pytest.raises(rd.OptionError, match="leaves no step"):
        next(iter(loader(videos, batch_size=8, drop_last=True, **CLIPS)))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_bad_video_is_filled_in_and_changes_no_count(mixed, batch_size, caplog):
    listed = rd.catalog(mixed, num_actors=0).to_pylist()
    for row in listed[4::6]:  # All the videos of one bucket.
        row["uri"] += ".gone"
    batches = list(each := loader(listed, batch_size=batch_size, shuffle=True, **BUCKETS))
    assert len(batches) == len(each) == 12 // batch_size
    assert sorted(real(batches)) == [(row, 0) for row in range(18) if row % 6 in (2, 3, 5)]
    assert len({batch["clip"].shape for batch in batches}) == 4
    assert "Filling in (not_found)" in caplog.text
    with pytest.raises(rd.VideoError, match="does not exist"):
        list(loader(listed, on_error="raise", **BUCKETS))
    with pytest.raises(rd.RunError, match="does not exist"):
        list(loader(listed[4::6], **BUCKETS))


def test_a_state_carries_on_at_every_step_and_decodes_nothing_that_was_consumed(mixed):
    options = {"batch_size": 2, "shuffle": True, **BUCKETS}
    listed, whole, states = rd.catalog(mixed, num_actors=0), [], []
    unbroken = loader(listed, **options)
    for batch in itertools.chain(unbroken, unbroken):
        whole.append(batch)
        states.append(json.dumps(unbroken.state_dict()))
    assert max(map(len, states)) < 1000
    for step, state in enumerate(states[: len(unbroken) + 1], 1):
        resumed, rest = loader(listed, **options), []
        resumed.load_state_dict(json.loads(state))
        next(iter(resumed)) if step % len(unbroken) < len(unbroken) - 1 else None  # A look.
        resumed = pickle.loads(pickle.dumps(resumed))
        for epoch in range(resumed.epoch, 2):
            resumed.set_epoch(epoch)
            rest += resumed
        assert_same(rest, whole[step:])
        assert resumed.stats.samples == 2 * len(rest)


@pytest.mark.parametrize(("count", "batch_size"), [(1, 5), (3, 1)])
def test_other_ranks_carry_on_with_the_same_samples(mixed, count, batch_size):
    options = {"shuffle": True, **BUCKETS, "sample": rd.Clips([3, 9], count=3, pad=False)}
    before = ranks(mixed, 2, batch_size=2, **options)
    trained = real(itertools.chain(*(itertools.islice(each, 5) for each in before)))
    assert before[0].state_dict() == before[1].state_dict()
    for each in ranks(mixed, count, batch_size=batch_size, **options):
        each.load_state_dict(before[0].state_dict())
        trained += real(each)
    assert sorted(trained) == sorted(real(loader(mixed, **options)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"sample": "clips:2"}, "sample was clips:3"),
        ({}, "videos"),
    ],
)
def test_a_state_of_another_schedule_is_refused(copies, change, cause):
    videos = copies(2)
    state = loader(videos, **CLIPS).state_dict()
    with pytest.raises(rd.OptionError, match=f"another schedule: .*{cause}"):
        loader(videos if change else videos[::-1], **CLIPS | change).load_state_dict(state)
    for damaged in (None, state | {"taken": [3]}, state | {"schedule": {}}):
        with pytest.raises(rd.OptionError, match=r"not the state|damaged"):
            loader(videos, **CLIPS).load_state_dict(damaged)


def test_weights_and_balance_decide_how_often_a_sample_comes_with_new_clips(plain):
    rows = {"uri": [plain] * 8, "weight": [0, 1, 1, 1, 1, 1, 1, 8], "label": [*"aaaaaaab"]}
    batches = list(loader(rows, batch_size=7, shuffle=True, weights="weight", **CLIPS))
    assert (len(batches), real(batches).count((7, 0)), real(batches).count((0, 0))) == (1, 4, 0)
    assert len(batches[0]["clip_frame_index"][batches[0]["row_id"] == 7].unique(dim=0)) > 1
    balanced = loader(rows, batch_size=4, shuffle=True, balance="label", **CLIPS)
    epochs = [list(balanced) for _ in range(12)]
    for epoch in epochs:
        assert Counter(label for batch in epoch for label in batch["label"]) == {"a": 4, "b": 4}
    assert len(set(real(itertools.chain(*epochs)))) == 8


@pytest.mark.parametrize(
    ("column", "options", "cause"),
    [
        ([1, -2], {"weights": "x"}, "row 2 has the weight -2"),
        ([1, None], {"weights": "x"}, "row 2 has no weight"),
        (["1", "heavy"], {"weights": "x"}, "must hold weights as numbers"),
        ([0, 0], {"weights": "x"}, "no row gives a sample"),
        ([1, 1], {"weights": "y"}, "weights names 'y'"),
        (["a", None], {"balance": "x"}, "row 2 has no x"),
        ([[0, 0, 9, 9], [9, 0, 1, 9]], {"columns": {"box": "x"}}, "row 2: x holds"),
        ([[[0, 0]], [[1]]], {"annotations": {"x": "xy"}}, "row 2: x holds"),
        ([1, 1], {"sample": "scenes:1"}, "extract them first"),
        ([1, 1], {"drop": "black"}, "extract them first"),
        ([1, 1], {"rank": 2, "world_size": 2}, "rank is 2"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(plain, column, options, cause):
    with pytest.raises(ValueError, match=cause):
        loader({"uri": [plain] * 2, "x": column}, shuffle=True, **CLIPS | options)


def test_a_manifest_that_is_too_large_to_hold_gives_the_same_batches(mixed, monkeypatch):
    options = {"batch_size": 4, "shuffle": True, **CLIPS}
    expected = list(loader(mixed, **options))
    monkeypatch.setattr(roster, "_HELD_BYTES", 0)
    monkeypatch.setattr(roster, "_PAGE_ROWS", 5)
    assert_same(loader(mixed, **options), expected)


def test_it_reads_a_lerobot_dataset_and_proxies(tmp_path):
    camera, options = "observation.images.top", {"size": 32}
    rd.build_proxies(LEROBOT, tmp_path, size=32, num_actors=0)
    each = loader(LEROBOT, batch_size=8, shuffle=True, proxies=tmp_path, **options)
    batches, rows = list(each), rows_of(rd.FrameReader(proxies=tmp_path, **options).read(LEROBOT))
    assert sorted(real(batches)) == [(row, 0) for row in range(30)]
    for batch in batches:
        np.testing.assert_array_equal(batch[camera], [rows[at][camera] for at in batch["row_id"]])
    assert each.stats.proxy_hits


def test_batches_are_pinned_where_there_is_a_gpu(plain, monkeypatch):
    asked, empty = [], torch.empty
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch,
        "empty",
        lambda *a, pin_memory=False, **k: asked.append((a[0], pin_memory)) or empty(*a, **k),
    )
    (batch,) = loader([plain], **CLIPS)
    assert (batch["clip"].shape, True) in asked


@pytest.mark.parametrize("count", [1, 2, 7, 16, 17, 5000])
def test_a_permutation_takes_each_place_once(count):
    order = permuted(np.arange(count), count, np.random.default_rng(count).random(6))
    assert sorted(order) == list(range(count))
    assert count < 100 or abs(np.corrcoef(order, np.arange(count))[0, 1]) < 0.05


def test_a_rare_bucket_is_drawn_as_seldom_as_its_weight_says(mixed):
    rows = [{"uri": str(mixed / f"0-{n}.mp4"), "w": w} for n, w in ((2, 19), (3, 1))]
    with loader(rows, weights="w", shuffle=True, **BUCKETS) as batches:
        drawn = Counter(row for _ in range(200) for row, _ in real(batches))
    assert abs(drawn[0] - 380) <= 12
    assert abs(drawn[1] - 20) <= 12


def test_a_forked_process_reads_with_workers_of_its_own(copies):
    with loader(copies(3), **CLIPS) as batches:
        next(iter(batches))
        child = multiprocessing.get_context("fork").Process(target=list, args=[batches])
        child.start()
        child.join(60)
        child.kill()
        assert child.exitcode == 0


def test_a_state_is_refused_for_a_table_of_other_videos(mixed):
    videos = [(mixed / f"0-{n}.mp4").read_bytes() for n in (2, 4)]
    one, other = (
        loader({"video": each}, columns={"data": "video"}, **CLIPS)
        for each in (videos, videos[::-1])
    )
    with pytest.raises(rd.OptionError, match="another schedule"):
        other.load_state_dict(one.state_dict())


def test_an_epoch_that_leaves_no_step_for_ranks_that_join_later_is_over(copies, monkeypatch):
    with loader(copies(3), drop_last=True, **CLIPS) as batches:
        batches.load_state_dict(batches.state_dict() | {"taken": [2]})
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "2")
        assert batches.epoch == 1
        assert [len(list(batches)) for _ in range(2)] == [0, 1]


@pytest.mark.parametrize("move", ["load", "set_epoch", "close"])
def test_a_loop_does_not_go_on_once_its_loader_is_moved_or_closed(copies, move):
    with loader(copies(3), **CLIPS) as batches:
        state = batches.state_dict()
        next(loop := iter(batches))
        {
            "load": lambda: batches.load_state_dict(state),
            "set_epoch": lambda: batches.set_epoch(3),
            "close": batches.close,
        }[move]()
        with pytest.raises(rd.RunError, match="begin again"):
            next(loop)
        assert batches.epoch == (3 if move == "set_epoch" else 0)
        assert len(list(batches)) == 3


def test_after_an_error_another_loop_reads_the_mended_video(plain, tmp_path):
    (path := tmp_path / "a.mp4").write_text("no video")
    with loader([str(path)], on_error="raise", **CLIPS) as batches:
        with pytest.raises(rd.VideoError):
            list(batches)
        path.write_bytes(Path(plain).read_bytes())
        assert real(batches) == [(0, 0)]


def test_parts_whose_numbers_differ_in_type_are_joined_without_loss():
    parts = [
        Part(pa.table({"score": values}), np.arange(2), [], Stats())
        for values in ([0, 1], [2.5, 0.1])
    ]
    assert joined(parts, np.zeros(4, bool), pins=False)["score"].tolist() == [0, 1, 2.5, 0.1]


@pytest.mark.parametrize(
    "sample", ["every:1", "fps:4", "clips:8,count=all,pad=false", "clips:5+17+33,pad=false"]
)
def test_spans_of_a_video_whose_rate_varies_give_all_their_samples(awkward_videos, plain, sample):
    uneven = str(awkward_videos / "h264_variable_rate.mp4")
    spans = [(0, 1.2), (1.5, 4), (5, None), (None, None)]
    rows = [{"uri": uneven, "start": start, "end": end} for start, end in spans]
    rows.append({"uri": plain, "start": 1, "end": 2})
    options = {"sample": sample, "size": (8, 8), "backend": "pyav"}
    wanted = rd.FrameReader(**options).read(rows)
    frames = "clip_frame_index" if "clips" in sample else "frame_index"
    catalog = rd.catalog(rows, num_actors=0)
    assert [each > 1e-6 for each in catalog["video_jitter"].to_pylist()] == [True] * 4 + [False]
    for manifest in (rows, catalog):
        batches = list(loader(manifest, on_error="raise", **options))
        found = [(b["row_id"].item(), b[frames][0].tolist()) for b in batches]
        right = zip(wanted["row_id"].to_pylist(), wanted[frames].to_pylist(), strict=True)
        assert sorted(found) == sorted(right)


def test_a_transform_in_this_process_runs_only_for_the_batch_that_is_awaited(mixed):
    calls = []

    def noting(frames, rows):
        calls.extend(rows["row_id"].to_pylist())
        return frames

    with loader(mixed, transform=noting, batch_size=6, **CLIPS) as each:
        for step, _ in enumerate(each, 1):
            assert not each._ahead
            assert len(calls) == 6 * step


def test_shapes_that_fill_no_step_are_warned_of_once(mixed, caplog):
    videos = [*map(str, mixed.glob("*-2.mp4")), str(mixed / "0-3.mp4")]
    options = CLIPS | {"size": 16, "batch_size": 3, "drop_last": True}
    with loader(videos, **options) as each:
        assert [len(real(each)) for _ in range(2)] == [3, 3]
    assert caplog.text.count("shapes of 1 of the samples fill no step, so no epoch") == 1


def test_spans_are_counted_exactly_where_times_are_whole_milliseconds(tmp_path):
    ffmpeg("-f lavfi -i testsrc2=32x32:r=30000/1001:d=1", video := tmp_path / "a.mkv")
    rows = [{"uri": str(video), "start": ms / 1000, "end": 0.5} for ms in range(480)]
    options = {"sample": "every:1", "size": (8, 8), "backend": "pyav"}
    assert len(loader(rows, **options)) == len(rd.FrameReader(**options).read(rows))


@pytest.mark.parametrize("maker", ["catalog", "Loader"])
def test_a_video_that_was_replaced_since_its_samples_were_counted_fails(tmp_path, maker, caplog):
    for name in "ab":
        (tmp_path / f"{name}.mp4").write_bytes(synthetic.encoded("libx264", 3, (32, 48)))
    manifest = rd.catalog(tmp_path, num_actors=0) if maker == "catalog" else tmp_path
    options = {"sample": "every:1", "size": (16, 24), "keep_columns": [], "backend": "pyav"}
    filling, raising = (loader(manifest, on_error=each, **options) for each in ("skip", "raise"))
    uncounted = loader(manifest, **CLIPS)
    (tmp_path / "a.mp4").write_bytes(synthetic.encoded("libx264", 12, (32, 48)))
    assert real(filling) == [(1, 0), (1, 1), (1, 2)]
    assert "Filling in (changed)" in caplog.text
    with pytest.raises(rd.VideoError, match=rf"a\.mp4: it has .* bytes, .* make a new {maker}"):
        list(raising)
    assert real(uncounted) == [(0, 0), (1, 0)]


@pytest.fixture
def held_training(copies, monkeypatch):
    """Two loaders after an epoch each, an event that lets training read on, and what was read."""
    monkeypatch.setattr(pool, "_YIELD_SECONDS", 120)
    read, may_go_on, order = PartWorker.__call__, threading.Event(), []

    def held_back(worker, unit, protection):
        # An earlier test's loader may still be reading ahead.
        name = {101: "train", 102: "validation"}.get(worker.spec.options.seed)
        if (name, unit.epoch) == ("train", 1):
            may_go_on.wait(60)
        order.append((name, unit.epoch))
        return read(worker, unit, protection)

    monkeypatch.setattr(PartWorker, "__call__", held_back)
    videos = copies(3)
    train, validation = (loader(videos, seed=seed, **CLIPS) for seed in (101, 102))
    with train, validation:
        assert len(list(train)) == len(list(validation)) == 3
        yield train, validation, may_go_on, order
        may_go_on.set()


def test_the_next_validation_is_read_after_the_batches_that_a_trainer_awaits(held_training):
    train, validation, may_go_on, order = held_training
    may_go_on.set()
    assert len(list(train)) == len(list(validation)) == 3
    assert order.index(("train", 1)) < order.index(("validation", 1))


def test_a_loop_that_has_begun_waits_for_no_other_loader(held_training):
    _, validation, _, order = held_training
    assert len(list(validation)) == 3
    assert ("train", 1) not in order
