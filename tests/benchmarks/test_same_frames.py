from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from benchmarks.contenders.tables import frame_table, writer_options
from benchmarks.errors import FramesDiffer
from benchmarks.job import SIZE, wanted_indices
from benchmarks.parts import check_parts
from benchmarks.same_frames import Expected, Row, check_same_frames

PICTURES = np.random.default_rng(0).integers(0, 250, (4, *SIZE, 3), dtype=np.uint8)
INDICES = [0, 2, 2, 3]
EXPECTED = {"a.mp4": Expected(INDICES, PICTURES)}


def rows(indices: list[int]) -> list[Row]:
    return [("a.mp4", index, PICTURES[index].copy()) for index in indices]


def test_the_right_frames_pass_in_any_order() -> None:
    check_same_frames(rows([3, 2, 0, 2]), EXPECTED)


def test_one_level_in_one_pixel_fails() -> None:
    given = rows(INDICES)
    given[3][2][100, 100, 1] += 1
    with pytest.raises(FramesDiffer, match=r"a\.mp4: frame 3 differs"):
        check_same_frames(given, EXPECTED)


@pytest.mark.parametrize("tolerance", [0, 5])
def test_another_picture_under_the_right_index_fails(tolerance: float) -> None:
    with pytest.raises(FramesDiffer, match="frame 0 differs"):
        check_same_frames(
            [("a.mp4", 0, PICTURES[1]), *rows([2, 2, 3])], EXPECTED, tolerance=tolerance
        )


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([], "4 missing"),
        ([0, 2, 3], "frame 2 is missing"),
        ([0, 2, 2, 3, 3], "frame 3 came more often"),
        ([1, 2, 2, 3], "frame 1 was not asked for"),
    ],
)
def test_a_lost_doubled_or_unwanted_frame_fails(indices: list[int], message: str) -> None:
    with pytest.raises(FramesDiffer, match=message):
        check_same_frames(rows(indices), EXPECTED)


def test_a_frame_of_another_shape_fails() -> None:
    with pytest.raises(FramesDiffer, match=r"\(1, 224, 3\)"):
        check_same_frames([("a.mp4", 0, PICTURES[0, :1])], EXPECTED, tolerance=255)


def test_the_tolerance_bounds_the_mean_difference() -> None:
    brighter = [(name, index, frame + 2) for name, index, frame in rows(INDICES)]
    check_same_frames(brighter, EXPECTED, tolerance=2)
    with pytest.raises(FramesDiffer, match="by 2 levels"):
        check_same_frames(brighter, EXPECTED, tolerance=1.9)


@pytest.mark.parametrize("encoding", ["tensor", "raw"])
def test_frames_are_checked_as_parquet_holds_them(tmp_path: Path, encoding: str) -> None:
    def write(pictures: list[int]) -> None:
        table = frame_table(["/videos/a.mp4"] * 4, INDICES, PICTURES[pictures], encoding)
        pq.write_table(table, tmp_path / "0.parquet", **writer_options(encoding))

    write(INDICES)
    check_parts(tmp_path, encoding, EXPECTED)
    write([0, 2, 1, 3])
    with pytest.raises(FramesDiffer, match="frame 2 differs"):
        check_parts(tmp_path, encoding, EXPECTED)


def test_rows_whose_pixels_are_not_compared_still_count(tmp_path: Path, monkeypatch) -> None:
    monkeypatch.setattr("benchmarks.parts.MOST_COMPARED", 1)
    table = frame_table(["a.mp4"] * 4, INDICES, PICTURES[INDICES], "raw")
    pq.write_table(table, tmp_path / "0.parquet", row_group_size=1)
    check_parts(tmp_path, "raw", EXPECTED)
    pq.write_table(table[3:], tmp_path / "1.parquet")
    with pytest.raises(FramesDiffer, match="frame 3 came more often"):
        check_parts(tmp_path, "raw", EXPECTED)


def test_a_looped_video_repeats_its_frames() -> None:
    looped = {"a.mp4": Expected([6], PICTURES)}
    check_same_frames([("a.mp4", 6, PICTURES[2])], looped)
    with pytest.raises(FramesDiffer, match="frame 6 differs"):
        check_same_frames([("a.mp4", 6, PICTURES[3])], looped)


def test_wanted_frames_are_the_middles_of_equal_spans() -> None:
    assert wanted_indices(250, 8) == [15, 46, 78, 109, 140, 171, 203, 234]
    assert wanted_indices(2, 4) == [0, 0, 1, 1]
    assert wanted_indices(3, None) == [0, 1, 2]
