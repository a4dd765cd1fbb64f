"""What `FrameReader` gives for each kind of row."""

import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import raydecode as rd
from raydecode.reader import budget
from tests.support import oracle
from tests.support.awkward import read_number
from tests.support.tables import assert_true_frames, numbers, pixels


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_shuffled_rows_into_a_packed_file_get_their_frames_in_order(
    awkward_videos, tmp_path, backend
):
    names = ["h264_open_gop.mp4", "vp9_alt_ref.webm", "av1_plain.mp4", "h264_b_frames.avi"]
    packed, rows, rng = b"junk", [], random.Random(0)
    for name in names:
        data = (awkward_videos / name).read_bytes()
        place = {"uri": str(tmp_path / "pack"), "offset": len(packed), "length": len(data)}
        rows += [{**place, "frame_index": n, "name": name} for n in rng.choices(range(100), k=30)]
        packed += data
    (tmp_path / "pack").write_bytes(packed)
    rng.shuffle(rows)
    reader = rd.FrameReader(backend=backend)
    table = reader.read(rows)
    assert table.select(list(rows[0])).to_pylist() == rows
    assert table["row_id"].to_pylist() == list(range(120))
    for row, frame in zip(rows, pixels(table), strict=True):
        truth = oracle.decode_all(awkward_videos / row["name"], backend)
        np.testing.assert_array_equal(frame, truth[row["frame_index"]])
    assert reader.stats.videos == 4


def test_a_row_that_names_no_frame_gives_them_all(plain):
    table = rd.FrameReader().read([plain])
    assert table.schema.names == [
        "uri",
        "row_id",
        "sample_index",
        "frame_index",
        "frame_time",
        "frame",
    ]
    assert table["sample_index"].to_pylist() == table["frame_index"].to_pylist() == [*range(100)]
    assert table["frame_time"].to_pylist() == pytest.approx(np.arange(100) / 25)
    assert_true_frames(table, "torchcodec")


@pytest.mark.parametrize("name", ["h264_variable_rate.mp4", "h264_moov_last.mp4", "vp8_live.webm"])
@pytest.mark.parametrize("stored", [lambda times: times.round(3), np.float32])
def test_a_frames_own_time_names_it_however_it_was_stored(awkward_videos, name, stored):
    path = str(awkward_videos / name)
    table = rd.FrameReader().read(
        {"uri": [path] * 100, "timestamp": stored(oracle.frame_times(path))}
    )
    assert numbers(table) == list(range(100))


def test_a_time_between_frames_names_the_one_on_screen(plain):
    table = rd.FrameReader().read({"uri": [plain] * 2, "timestamp": [0.079 - 0.002, 3.99]})
    assert table["frame_index"].to_pylist() == [1, 99]


def test_a_sampler_sees_only_the_span(plain):
    rows = [{"uri": plain, "start": 1.0, "end": 2.0}, {"uri": plain, "start": 3.0, "end": 99.0}]
    table = rd.FrameReader(sample=rd.Uniform(2)).read(rows)
    assert numbers(table) == table["frame_index"].to_pylist() == [31, 43, 81, 93]


def test_a_list_of_indices_gives_a_clip(plain):
    table = rd.FrameReader().read([{"uri": plain, "frame_index": [9, 1, 9]}])
    assert numbers(table, "clip") == table["clip_frame_index"].to_pylist() == [[9, 1, 9]]
    assert table["frame_index"].to_pylist() == [[9, 1, 9]]


def test_a_window_repeats_the_edge_of_its_span_and_marks_it(plain):
    rows = [
        {"uri": plain, "frame_index": 1, "start": None},
        {"uri": plain, "frame_index": 99, "start": None},
        {"uri": plain, "frame_index": 25, "start": 1.0},
    ]
    table = rd.FrameReader(sample=rd.Window([-2, 0, 1])).read(rows)
    assert numbers(table, "clip") == [[0, 1, 2], [97, 99, 99], [25, 25, 26]]
    assert table["clip_is_pad"].to_pylist() == [[1, 0, 0], [0, 0, 1], [1, 0, 0]]


def test_a_clip_longer_than_its_video_is_padded(plain):
    table = rd.FrameReader(sample=rd.Clips(4, stride=40)).read([plain])
    assert numbers(table, "clip") == [[0, 40, 80, 99]]
    assert table["clip_is_pad"].to_pylist() == [[False, False, False, True]]


def test_overlapping_clips_share_one_decode_across_batches(plain, monkeypatch):
    monkeypatch.setattr(budget, "BATCH_BYTES", 1)
    reader = rd.FrameReader(sample=rd.Clips(16, stride=2, count=20, random=True))
    table = reader.read([plain, plain])
    assert numbers(table, "clip") == table["clip_frame_index"].to_pylist()
    assert len(table) == 40
    assert reader.stats.packets <= 100


def test_users_can_write_frame_and_clip_samplers(plain):
    def ends(timeline, rng):
        return [timeline.num_frames - 1, 0]

    assert numbers(rd.FrameReader(sample=ends).read([plain])) == [99, 0]
    ends.clip_length = 2
    assert numbers(rd.FrameReader(sample=ends).read([plain]), "clip") == [[99, 0]]
    assert len(rd.FrameReader(sample=lambda timeline, rng: []).read([plain])) == 0


@pytest.mark.parametrize(
    ("answer", "cause"), [([0.5], "whole frame indices"), ([[0, 1]], "clip_length = 2")]
)
def test_a_samplers_senseless_answer_stops_the_job(plain, answer, cause):
    with pytest.raises(rd.OptionError, match=cause):
        rd.FrameReader(sample=lambda timeline, rng: answer, on_error="skip").read([plain])


def test_tolerance_takes_near_keyframes_and_says_so(plain):
    exact, loose = (rd.FrameReader(sample=rd.Uniform(10), tolerance=t) for t in (0, 0.15))
    exact.read([plain])
    table = loose.read([plain])
    assert numbers(table) == table["frame_index"].to_pylist()
    assert numbers(table) == [5, 15, 24, 35, 48, 55, 65, 72, 85, 96]
    assert loose.stats.packets < exact.stats.packets


def test_random_choices_follow_seed_epoch_and_row_id(plain):
    def starts(rows=2, seed=0, **call):
        reader = rd.FrameReader(sample=rd.Clips(1, count=4, random=True), seed=seed)
        return reader.read([plain] * rows, **call)["clip_frame_index"].to_pylist()

    assert starts() == starts()
    assert starts(1, row_ids=[1]) == starts()[4:] != starts()[:4]
    assert starts(seed=1) != starts() != starts(epoch=1) != starts(seed=1)


def test_get_frames_at_gives_a_tensor_in_the_order_asked(plain):
    reader = rd.FrameReader(sample=rd.Uniform(2))
    frames = reader.get_frames_at(Path(plain), [9, 1, 9])
    assert (frames.shape, str(frames.dtype)) == ((3, 96, 160, 3), "torch.uint8")
    assert [read_number(frame.numpy()) for frame in frames] == [9, 1, 9]
    assert reader.get_frames_at(plain, []).shape == (0, 96, 160, 3)


def test_no_frame_is_changed_by_a_later_decode_or_through_its_duplicate(plain):
    reader = rd.FrameReader()
    frames = reader.get_frames_at(plain, [5, 5])
    table = reader.read({"uri": [plain] * 2, "frame_index": [5, 5]})
    frames[0] = 0
    reader.get_frames_at(plain, range(100))
    np.testing.assert_array_equal(frames[1], oracle.decode_all(plain, "torchcodec")[5])
    assert not np.shares_memory(*pixels(table))
    assert_true_frames(table, "torchcodec")


def test_mixed_sizes_come_as_a_ragged_column(awkward_videos):
    path = str(awkward_videos / "h264_resized.mp4")
    table = rd.FrameReader(sample=rd.Uniform(2), on_error="keep").read([path, "missing.mp4"])
    shapes = [frame if frame is None else frame.shape for frame in pixels(table)]
    assert shapes == [(96, 160, 3), (144, 240, 3), None]


def test_keep_columns_chooses_what_passes_through(plain):
    rows = pa.table(
        {"uri": [plain], "id": ["007"], "label": pa.array([3], pa.int8()), "frame": [1]}
    )
    table = rd.FrameReader(sample="uniform:1", keep_columns=["label", "id"]).read(rows)
    assert table.select([0, 1]) == rows.select(["id", "label"])
    assert "uri" not in table.schema.names


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"frame": 1}, {}, "column named 'frame', which raydecode adds"),
        ({"frame_index": 1}, {"columns": {"frame_index": None}}, "which raydecode adds"),
        ({"frame_index": 1}, {"sample": "fps:1"}, "already names the frames, so Fps can't"),
        ({}, {"sample": "window:0"}, "Window needs a frame_index"),
        ({}, {"keep_columns": ["lable"]}, "keep_columns names 'lable'"),
        ({}, {"sample": "clips:999", "size": (2000, 2000)}, "bytes a row"),
    ],
)
def test_options_that_cant_work_on_the_manifest_are_refused(plain, row, options, cause):
    with pytest.raises(rd.RaydecodeError, match=cause):
        rd.FrameReader(**options).read([{"uri": plain, **row}])


def test_no_rows_give_an_empty_table():
    assert len(rd.FrameReader(size=(8, 8)).read([])) == 0


def test_probe_says_what_a_video_holds_and_how_it_is_read(awkward_videos):
    reader = rd.FrameReader()
    info = reader.probe(awkward_videos / "h264_rotated.mov")
    assert (info.num_frames, info.duration, info.width, info.height) == (100, 4, 160, 96)
    assert (info.decode_path, info.damage) == ("seeking", None)
    info = reader.probe(awkward_videos / "h264_b_frames.avi")
    assert (info.decode_path, info.reason) == ("sequential", "some packets have no timestamp")
    assert "past the end" in reader.probe(awkward_videos / "broken_truncated_moov_first.mp4").damage


def test_a_samplers_clip_length_may_be_a_numpy_integer(plain):
    def pair(timeline, rng):
        return [[3, 7]]

    pair.clip_length = np.int64(2)
    assert numbers(rd.FrameReader(sample=pair, size=(96, 160)).read([plain]), "clip") == [[3, 7]]


def test_get_frames_at_needs_no_manifest_yet_gives_a_transform_the_same_rows(plain, monkeypatch):
    seen = []
    reader = rd.FrameReader(root=Path(plain).parent, transform=lambda f, r: seen.append(r) or f)
    row = {"uri": f" {Path(plain).name}", "offset": 0, "length": Path(plain).stat().st_size}
    reader.read([{**row, "frame_index": index} for index in (9, 1)])
    reader.get_frames_at(plain, [0])
    monkeypatch.setattr("raydecode.reader.frame_reader.manifest_of", None)
    frames = reader.get_frames_at(row.pop("uri"), [9, 1], **row)
    assert [read_number(frame.numpy()) for frame in frames] == [9, 1]
    assert seen[2] == seen[0]


@pytest.mark.parametrize(
    ("uri", "where", "cause"),
    [
        (" ", {}, "uri is empty"),
        ("a.mp4", {"offset": -1}, "below 0"),
        ("a", {"length": 0}, "1 byte"),
    ],
)
def test_get_frames_at_names_a_mistake_as_a_manifest_would(uri, where, cause):
    with pytest.raises(rd.VideoError, match=cause):
        rd.FrameReader().get_frames_at(uri, [0], **where)
