import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import raydecode as rd
from raydecode.runtime import buckets
from tests.support import sabotage
from tests.support.tables import assert_true_frames, collected, in_order, keys_of, numbers


def test_the_result_is_an_ordinary_dataset_that_starves_nothing(copies, tmp_path, ray_cluster):
    rows = [{"uri": uri, "label": n} for n, uri in enumerate(copies(12))]
    dataset = rd.read_frames(rows, sample=rd.Uniform(4), backend="pyav")
    dataset.map_batches(lambda batch: batch, batch_format="pyarrow").write_parquet(tmp_path / "out")
    table = pq.read_table(tmp_path / "out")
    assert keys_of(table) == [(row, sample) for row in range(12) for sample in range(4)]
    assert table["label"] == table["row_id"]
    assert_true_frames(table, "pyav")
    assert len(dataset.limit(5).take_all()) == 5


@pytest.mark.own_cluster
def test_it_runs_on_one_cpu(plain):
    script = (
        "import ray, raydecode as rd; ray.init(num_cpus=1, include_dashboard=False); "
        f"frames = rd.read_frames([{plain!r}] * 3, sample='uniform:2', backend='pyav'); "
        "print('ROWS', len(frames.map_batches(lambda batch: batch).take_all()))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert "ROWS 6" in result.stdout, result.stderr


def test_every_added_column_batches_into_torch_and_collate_adds_strings(copies, ray_cluster):
    rows = [{"uri": uri, "label": n} for n, uri in enumerate(copies(4))]
    options = {"sample": rd.Clips(4, stride=40), "size": 48, "crop": 48, "epochs": 1}
    dataset = rd.read_frames(rows, num_actors=1, **options).materialize()
    (batch,) = dataset.drop_columns(["uri"]).iter_torch_batches(batch_size=4)
    expected = rd.FrameReader(sample=options["sample"], size=48, crop=48).read(rows[:1])
    assert torch.equal(batch["clip"][2], torch.tensor(expected["clip"][0].to_numpy()))
    assert batch["clip_is_pad"].tolist() == [[False, False, False, True]] * 4
    assert set(batch) == {"label", "epoch", *expected.schema.names} - {"uri"}
    (collated,) = dataset.iter_torch_batches(batch_size=4, collate_fn=rd.collate)
    assert sorted(collated["uri"]) == [row["uri"] for row in rows]
    assert collated["clip"].shape == batch["clip"].shape


def test_kept_errors_and_mixed_sizes_share_a_batch(awkward_videos, monkeypatch, ray_cluster):
    monkeypatch.setattr(buckets, "BUCKET_ROWS", 2)
    names = ["h264_360x360.mp4", "broken_empty.mp4", "av1_plain.mp4", "missing.mp4"]
    dataset = rd.read_frames(
        names, root=awkward_videos, sample="uniform:1", on_error="keep", backend="pyav"
    )
    (batch,) = dataset.iter_torch_batches(batch_size=4, collate_fn=rd.collate)
    order = batch["row_id"].argsort().tolist()
    assert [batch["error_kind"][at] for at in order] == [None, "empty_file", None, "not_found"]
    frames = [batch["frame"][at] for at in order]
    assert [f if f is None else f.shape[0] for f in frames] == [360, None, 96, None]


def test_by_default_a_bad_video_raises_its_own_error(awkward_videos, ray_cluster):
    dataset = rd.read_frames(
        [awkward_videos / "broken_error_page.mp4"], backend="pyav", num_actors=1
    )
    with pytest.raises(rd.VideoError, match=r"broken_error_page\.mp4: the file is not a video"):
        dataset.materialize()


def test_clips_depend_on_seed_epoch_and_row_but_not_on_workers_or_their_deaths(
    copies, tmp_path, ray_cluster
):
    uris, sampler = copies(24), rd.Clips(2, stride=3, count=2, random=True)
    options = {"shuffle": True, "seed": 5, "backend": "pyav", "keep_columns": []}
    both = in_order(
        collected(rd.read_frames(uris, sample=sampler, epochs=2, num_actors=1, **options))
    )
    assert both["epoch"].to_pylist() == [0] * 48 + [1] * 48
    assert numbers(both, "clip") == both["clip_frame_index"].to_pylist()
    epochs = both.slice(0, 48).drop_columns("epoch"), both.slice(48).drop_columns("epoch")
    assert epochs[0]["clip_frame_index"] != epochs[1]["clip_frame_index"]

    killed = sabotage.KilledOnce(sampler, tmp_path)
    resumed = rd.read_frames(uris, sample=killed, epochs=2, start_epoch=1, num_actors=2, **options)
    assert in_order(collected(resumed)) == both.slice(48)
    assert killed.has_struck

    each_pass = rd.read_frames(uris, sample=sampler, num_actors=1, **options)
    passes = [collected(each_pass) for _ in range(2)]
    assert [in_order(table) for table in passes] == list(epochs)
    assert passes[0]["row_id"] != passes[1]["row_id"]
    assert np.abs(np.diff(passes[0]["row_id"].to_numpy())).mean() > 4


def test_videos_that_crash_or_hang_fail_alone(awkward_videos, copies, ray_cluster):
    poison = [sabotage.SEGFAULTS, sabotage.HANGS]
    uris = [*(str(awkward_videos / name) for name in poison), *copies(10)]
    options = {"on_error": "keep", "backend": "pyav", "hang_timeout": 3}
    table = in_order(collected(rd.read_frames(uris, sample=sabotage.poisoned, **options)))
    assert table["error_kind"].to_pylist() == ["crashed", "timed_out", *[None] * 20]
    assert_true_frames(table.slice(2), "pyav")
