"""The checks on clips, LeRobot rows and awkward videos catch what they are there to catch."""

from pathlib import Path

import pytest

from benchmarks.batches import check_clips, check_rows
from benchmarks.errors import FramesDiffer
from benchmarks.footage import Video
from benchmarks.right_frames import judge
from tests.support.awkward import draw

VIDEOS = [Video(Path("a.mp4"), "h264", 96, 100, 25)] * 2
PICTURES = [draw(number) for number in range(10)]


def clip(video, start, stride=4):
    return [(video, start + stride * step, 0) for step in range(16)]


def test_clips_must_be_as_many_and_as_spaced_as_asked():
    check_clips(clip(1, 30) + clip(0, 2), VIDEOS, 1)
    with pytest.raises(FramesDiffer, match="not every video"):
        check_clips(clip(1, 30) + clip(1, 2), VIDEOS, 1)
    with pytest.raises(FramesDiffer, match="not 4 apart"):
        check_clips(clip(1, 30) + clip(0, 2, stride=1), VIDEOS, 1)


def test_a_doubled_row_does_not_make_up_for_a_lost_one():
    check_rows([(0, 0, 0), (0, 1, 0)], 2)
    with pytest.raises(FramesDiffer, match="1 distinct"):
        check_rows([(0, 1, 0), (0, 1, 0)], 2)


@pytest.mark.parametrize(
    ("count", "frame_at", "verdict"),
    [
        (10, lambda at: PICTURES[at], "right"),
        (10, lambda at: PICTURES[at - (at == 4)], "wrong frame"),
        (10, lambda at: PICTURES[at].transpose(1, 0, 2), "wrong frame"),
        (9, lambda at: PICTURES[at], "wrong count"),
        (10, lambda at: PICTURES[:9][at], "error"),
    ],
)
def test_a_library_is_judged_by_the_numbers_that_its_frames_show(count, frame_at, verdict):
    assert judge(lambda: (count, frame_at), list(range(10))) == verdict
