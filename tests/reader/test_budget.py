"""The memory budget: what is held and passed on is counted in bytes, and results don't change."""

import itertools
import weakref
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.jobs.dataset import _StreamWorker
from raydecode.manifest.row_sizes import row_bytes
from raydecode.manifest.rows import with_samples
from raydecode.options import validated
from raydecode.options.models import DatasetOptions
from raydecode.reader import budget
from raydecode.reader.engine import Engine
from raydecode.reader.requests import WorkUnit
from raydecode.reader.samples import Batch
from raydecode.reader.spec import make_spec, manifest_of
from raydecode.runtime.guard import Protection
from raydecode.video import limits
from raydecode.video.pixels.frame import Frame
from tests.support import oracle
from tests.support.tables import in_order, numbers, pixels

FRAME = 160 * 96 * 3
SMALL = 1 << 18
TRANSCRIPT = "word " * 10_000
LEROBOT = Path(__file__).parents[1] / "data" / "lerobot" / "v3.0"


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(budget, "BATCH_BYTES", SMALL // 4)
    monkeypatch.setattr(budget, "BLOCK_BYTES", SMALL)
    monkeypatch.setattr("raydecode.output.parts.GROUP_BYTES", SMALL)
    monkeypatch.setattr("raydecode.runtime.cluster.publish_metrics", lambda stats: None)


@pytest.fixture
def alive(monkeypatch):
    """The bytes of converted images and crops that are alive, each time that a frame is made."""
    images, seen, count = weakref.WeakValueDictionary(), [], itertools.count()

    def noted(make):
        def wrapper(*arguments):
            seen.append(sum(image.nbytes for image in images.values()))
            images[next(count)] = image = make(*arguments).copy()
            return image

        return wrapper

    monkeypatch.setattr(Frame, "_converted", noted(Frame._converted))
    monkeypatch.setattr(Frame, "_part", noted(Frame._part))
    return seen


def job(source, **given):
    options = validated(DatasetOptions, {"backend": "pyav", **given})
    manifest = manifest_of(source, options)
    (rows,) = (table for shard in manifest.shards for table in shard.read())
    return make_spec(options, manifest), WorkUnit(rows)


def blocks(spec, unit):
    """What an actor of `read_frames` yields."""
    return list(_StreamWorker(spec, "job")(unit, Protection.NONE))


def consume(spec, unit):
    """Reads as an actor does, holding no pixels. Gives the outcomes' order, and the stats."""
    engine, order = Engine(spec.options, "pyav"), []
    for outcome in engine.read(spec, unit):
        assert isinstance(outcome, Batch)
        order += zip(outcome.samples.row.tolist(), outcome.samples.index.tolist(), strict=True)
    return order, engine.stats


@pytest.mark.parametrize(
    "value",
    [
        TRANSCRIPT,
        TRANSCRIPT.encode(),
        ["word"] * 6000,
        [0.5] * 6000,
        {"words": [{"text": "word", "at": 0.5}] * 3000},
    ],
    ids=["string", "binary", "strings", "floats", "nested"],
)
def test_a_large_column_counts_towards_a_block(plain, small_batches, value):
    rows = pa.table({"uri": [plain] * 41, "end": [None] + [0.01] * 40, "x": [value] + [None] * 40})
    found = blocks(*job(rows, size=(2, 2)))
    assert max(block.nbytes for block in found) < 2 * SMALL
    table = in_order(pa.concat_tables(found))
    assert table["frame_index"].to_pylist() == [*range(100), *[0] * 40]
    assert table["x"] == rows["x"].take(table["row_id"])


def test_a_column_that_is_left_out_costs_nothing(plain, small_batches):
    rows = [{"uri": plain, "transcript": TRANSCRIPT}]
    assert len(blocks(*job(rows, size=(2, 2), keep_columns=["uri"]))) == 1


def test_each_rows_own_bytes_are_counted_in_every_layout():
    values = pa.array([None, "a" * 1000, "b", None])
    columns = [
        values.cast(pa.large_binary()),
        values.dictionary_encode(),
        pa.array([[], [("key", "a" * 1000)], [], None], pa.map_(pa.string(), pa.string())),
        pa.array([[""], ["a" * 1000], [""], None], pa.list_(pa.string(), 1)),
        pa.array([None, [[1] * 125], [[]], []], pa.large_list(pa.list_(pa.int64()))),
        pa.ExtensionArray.from_storage(pa.json_(), values),
    ]
    for column in columns:
        chunks = pa.chunked_array([column[1:3], column[:0], column[3:]])
        assert (row_bytes(pa.table({"x": chunks})) // 100).tolist() == [10, 0, 0], column.type


def test_a_large_column_counts_towards_a_row_group(plain, small_batches, tmp_path):
    rows = [{"uri": plain, "transcript": TRANSCRIPT}]
    rd.extract(rows, tmp_path, size=(2, 2), num_actors=0, backend="pyav")
    (file,) = map(pq.ParquetFile, tmp_path.glob("*.parquet"))
    groups = [file.read_row_group(number) for number in range(file.num_row_groups)]
    assert max(group.nbytes for group in groups) < 2 * SMALL
    assert pa.concat_tables(groups)["transcript"].to_pylist() == [TRANSCRIPT] * 100


def test_a_transform_gets_its_rows_a_few_at_a_time_if_they_are_large(plain, small_batches):
    def transform(frames, rows):
        assert rows.nbytes < SMALL
        assert set(rows["transcript"].to_pylist()) == {TRANSCRIPT}
        return rows["frame_index"].to_numpy()

    reader = rd.FrameReader(size=(2, 2), transform=transform, keep_columns=[])
    table = reader.read([{"uri": plain, "transcript": TRANSCRIPT}])
    assert table["frame"].to_pylist() == list(range(100))


@pytest.mark.parametrize(("length", "rate"), [(1_500_000, 200), (750_000, 450)])
def test_a_readers_rows_share_a_value_that_would_pass_2_gb(plain, length, rate):
    texts = ["a" * length, "b" * length]
    rows = [{"uri": plain, "transcript": text} for text in texts]
    table = rd.FrameReader(sample=rd.Fps(rate), size=(1, 1)).read(rows)
    column = table["transcript"]
    assert (column.type, len(column)) == (pa.string(), 8 * rate)
    assert column.get_total_buffer_size() < 3 * max(length, 1 << 20)
    assert [column[at].as_py() for at in (0, 4 * rate - 1, 4 * rate, -1)] == sorted(texts * 2)


@pytest.mark.parametrize("shape", [{"size": (96, 160)}, {}, {"transform": lambda f, r: f * 1.0}])
def test_null_rows_count_as_much_as_the_samples_beside_them(plain, small_batches, shape):
    rows = [f"/{number}.mp4" for number in range(30)] + [plain] + ["/z.mp4"] * 30
    found = blocks(*job(rows, sample="uniform:1", on_error="keep", **shape))
    assert max(block.nbytes for block in found) < 2 * SMALL
    kinds = [kind for block in found for kind in block["error_kind"].to_pylist()]
    assert kinds == ["not_found"] * 30 + [None] + ["not_found"] * 30


def test_a_failed_segments_null_rows_come_in_several_blocks(small_batches):
    spec, unit = job(["/missing.mp4"], size=(96, 160), on_error="keep")
    found = blocks(spec, WorkUnit(with_samples(unit.rows, pa.array([7]), pa.array([60]))))
    assert max(block.nbytes for block in found) < 2 * SMALL
    assert pa.concat_tables(found)["sample_index"].to_pylist() == list(range(7, 60))


def test_null_rows_count_towards_a_row_group(plain, small_batches, tmp_path):
    rows = [plain, *["/missing.mp4"] * 20]
    options = {"sample": "uniform:1", "size": (96, 160), "on_error": "keep", "backend": "pyav"}
    rd.extract(rows, tmp_path, num_actors=0, **options)
    files = [pq.read_metadata(path) for path in tmp_path.glob("*.parquet")]
    counts = [file.row_group(n).num_rows for file in files for n in range(file.num_row_groups)]
    assert sum(counts) == 21
    assert max(counts) * FRAME < 2 * SMALL


@pytest.mark.parametrize("good", [0, 2])
def test_a_readers_null_rows_share_their_room(plain, small_batches, good):
    rows = ["/missing.mp4"] * 50 + [plain] * good + ["/missing.mp4"] * 50
    table = rd.FrameReader(sample="clips:2", size=(96, 160), on_error="keep").read(rows)
    assert numbers(table, "clip") == [None] * 50 + [[49, 50]] * good + [None] * 50
    assert table["clip"].get_total_buffer_size() < (2 + good) * 2 * FRAME


RANDOM = {"crop": (40, 60), "random_crop": True, "random_flip": True}
SPANS = [{"start": number / 20, "end": 3 + number / 20} for number in range(16)]


@pytest.mark.parametrize(
    ("name", "spans", "options"),
    [
        ("h264_moov_first.mp4", [{}], {"sample": "clips:4,stride=15,count=60,random"}),
        ("h264_moov_first.mp4", [{}], {"sample": "clips:4,stride=15,count=90,random", **RANDOM}),
        ("h264_moov_first.mp4", SPANS, {"sample": "uniform:5,stack"}),
        ("h264_b_frames.avi", SPANS, {"sample": "uniform:5,stack", "crop": 90}),
        ("h264_resized.mp4", SPANS, {"sample": "uniform:9,stack", **RANDOM}),
    ],
)
def test_clips_that_overlap_too_much_come_in_passes_and_are_the_same(
    awkward_videos, monkeypatch, alive, name, spans, options
):
    rows = [{"uri": str(awkward_videos / name), **span} for span in spans]
    monkeypatch.setattr(budget, "BATCH_BYTES", 1)
    order, stats = consume(*job(rows, **options))
    assert max(alive) > 14 * FRAME
    expected = rd.FrameReader(backend="pyav", **options).read(rows).drop_columns("uri")
    expected = expected.combine_chunks()

    monkeypatch.setattr(budget, "WAITING_BYTES", 6 * FRAME)
    alive.clear()
    again, more = consume(*job(rows, **options))
    # Besides the budget: the sample that was passed on last, and the frame that is being cut.
    assert max(alive) <= 12 * FRAME
    assert again == order
    assert more.packets > stats.packets
    assert rd.FrameReader(backend="pyav", **options).read(rows).drop_columns("uri") == expected


def test_damage_fails_the_same_clips_in_any_number_of_passes(awkward_videos, monkeypatch):
    rows = [awkward_videos / "broken_truncated_moov_first.mp4"]
    reader = rd.FrameReader(sample="clips:3,stride=8,count=40", on_error="keep")
    expected = reader.read(rows)
    assert set(expected["error_kind"].to_pylist()) == {None, "truncated"}
    monkeypatch.setattr(budget, "WAITING_BYTES", 1)
    assert reader.read(rows) == expected


@pytest.mark.parametrize("random_crop", [False, True])
def test_frames_wait_cropped_so_that_one_pass_does(plain, monkeypatch, alive, random_crop):
    monkeypatch.setattr(budget, "WAITING_BYTES", 3 * FRAME)
    monkeypatch.setattr(budget, "BATCH_BYTES", 1)
    options = {"sample": "clips:4,stride=15,count=40,random", "random_crop": random_crop}
    _, stats = consume(*job([plain], crop=8, **options))
    assert max(alive) < 2 * FRAME
    assert stats.packets <= 100


def test_a_frame_with_many_random_crops_waits_whole(plain, monkeypatch):
    monkeypatch.setattr(budget, "WAITING_BYTES", 6 * FRAME)
    options = {"sample": "clips:4,count=400", "crop": 90, "random_crop": True}
    assert consume(*job([plain], **options))[1].packets <= 100


def test_the_limit_of_a_row_goes_by_its_crop(plain, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 2 * FRAME)
    (clip,) = pixels(rd.FrameReader(sample=rd.Clips(100), crop=16).read([plain]), "clip")
    whole = np.array(oracle.decode_all(plain, "torchcodec"))
    np.testing.assert_array_equal(clip, whole[:, 40:56, 72:88])
    with pytest.raises(rd.VideoError, match="100 frames of 160x96 are over the limit"):
        rd.FrameReader(sample=rd.Clips(100)).read([plain])


@pytest.mark.parametrize("windows", [None, {"observation.images.wrist": [-1 / 30, 0, 1 / 30]}])
def test_cameras_are_joined_a_few_rows_at_a_time(monkeypatch, small_batches, alive, windows):
    spec, unit = job(LEROBOT, delta_timestamps=windows)
    order, stats = consume(spec, unit)
    whole = max(alive)
    monkeypatch.setattr(budget, "WAITING_BYTES", whole // 8)
    alive.clear()
    again, more = consume(spec, unit)
    assert max(alive) < whole // 3
    assert (again, more.videos, more.samples) == (order, stats.videos, 30)

    found = pa.concat_tables(blocks(spec, unit))
    monkeypatch.setattr(budget, "WAITING_BYTES", 1 << 30)
    assert found == pa.concat_tables(blocks(spec, unit))
