"""An index survives Parquet, and then stands in for reading and counting the video."""

import dataclasses
import io
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raydecode.stats import Stats
from raydecode.video.index import model as flags
from raydecode.video.index.stored import INDEX_FIELDS, from_record, to_record
from tests.support.oracle import decode_all
from tests.video.engine import VALID, assert_right, errors, opened, read


def through_parquet(index):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([to_record(index)], INDEX_FIELDS), file)
    return from_record(pq.read_table(file).to_pylist()[0])


def index_of(path, backend="pyav"):
    with opened(path, backend, large=True) as video:
        return video.index


@pytest.mark.parametrize("name", VALID)
def test_a_stored_index_gives_the_same_frames_with_no_work_at_opening(awkward_videos, name):
    path, stats = awkward_videos / name, Stats()
    index = index_of(path)
    stored = through_parquet(index)
    np.testing.assert_equal(dataclasses.asdict(stored), dataclasses.asdict(index))
    with opened(path, large=True, stats=stats, known=stored) as video:
        assert (stats.bytes_read, stats.packets) == (0, 0)
        assert_right(video, [55, 3, 30], decode_all(path, "pyav"))


def test_a_stored_index_keeps_a_loss(awkward_videos, tmp_path):
    path = tmp_path / "cut.flv"
    path.write_bytes((awkward_videos / "h264_plain.flv").read_bytes()[:10_000])
    messages = []
    for known in (None, through_parquet(index_of(path))):
        with opened(path, known=known) as video:
            messages.append({frame: str(error) for frame, error in errors(read(video)).items()})
    assert messages[0] == messages[1] != {}


def test_a_count_by_another_back_end_is_made_again(awkward_videos):
    path, stats = awkward_videos / "h264_b_frames.avi", Stats()
    with opened(path, "torchcodec", stats=stats, known=through_parquet(index_of(path))) as video:
        assert stats.packets == 100
        assert_right(video, [55], decode_all(path, "torchcodec"))


def test_damage_found_by_one_video_leaves_the_shared_index_alone(awkward_videos):
    path = awkward_videos / "broken_bit_rot.mp4"
    with opened(path) as video:
        index, before = video.index, to_record(video.index)
        assert errors(read(video))
    assert to_record(index) == before


def test_the_stored_format_stays_as_released(awkward_videos):
    record = to_record(index_of(awkward_videos / "h264_moov_last.mp4"))
    planes = np.frombuffer(zlib.decompress(record["packet_dts"]), np.uint8).reshape(8, 100)
    assert planes.T.copy().view("<i8").ravel().tolist() == [-2002] + [1001] * 99
    assert list(record) == INDEX_FIELDS.names
    names = "KEY START OPEN HIDDEN DISPOSABLE DAMAGED CUT_OFF SHOWN ZERO_TAIL RESTARTS"
    assert [getattr(flags, name) for name in names.split()] == [1 << bit for bit in range(10)]


@pytest.mark.parametrize(
    "change", [{"packet_size": b"junk"}, {"num_packets": 99}, {"codec": None}, {"packet_dts": None}]
)
def test_a_damaged_record_is_refused(awkward_videos, change):
    record = to_record(index_of(awkward_videos / "h264_moov_last.mp4"))
    with pytest.raises(ValueError, match="stored index is damaged"):
        from_record(record | change)
