"""What the sequential path decodes, beyond giving the right frames."""

import numpy as np
import pytest

import raydecode as rd
from raydecode.video.decode import open_video, sequential
from raydecode.video.index.model import KEY, PROVEN
from tests.support import oracle
from tests.video.engine import BACKENDS, assert_right, opened


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kept", [100, 40])
def test_counting_gives_the_frames_that_it_could_keep(awkward_videos, backend, kept, monkeypatch):
    monkeypatch.setattr(sequential, "KEPT_PIXELS", kept * 128 * 128)
    path, reader = awkward_videos / "h264_b_frames.avi", rd.FrameReader(backend=backend)
    truth = oracle.decode_all(path, backend)
    np.testing.assert_equal(reader.get_frames_at(path, [3, 90]).numpy(), [truth[3], truth[90]])
    assert (reader.stats.packets == 100) == (kept == 100)
    np.testing.assert_equal(reader.get_frames_at(path, [4]).numpy(), [truth[4]])


@pytest.mark.parametrize(
    ("name", "proves"),
    [("mpeg4_packed_b.avi", True), ("h264_raw.h264", True), ("h264_intra_refresh.mp4", False)],
)
def test_only_keyframes_that_give_the_counted_pictures_are_proven(awkward_videos, name, proves):
    with opened(path := awkward_videos / name) as video:
        video.prove_keyframes()
        assert video.index.packets.having(PROVEN).any() == proves
        for frames in ([99], [50], [3, 70]):
            assert_right(video, frames, oracle.decode_all(path, "pyav"))


def test_a_stored_index_leaves_out_false_keyframes(awkward_videos, tmp_path, monkeypatch):
    def packets(**options):
        reader = rd.FrameReader(backend="pyav", **options)
        reader.get_frames_at(path, [0])
        before = reader.stats.packets
        np.testing.assert_equal(reader.get_frames_at(path, [80])[0].numpy(), truth[80])
        return reader.stats.packets - before

    def lying(survey, *more, count=open_video.index_by_counting):
        survey.packets.flags[::5] |= KEY
        return count(survey, *more)

    monkeypatch.setattr(open_video, "index_by_counting", lying)
    truth = oracle.decode_all(path := awkward_videos / "h264_raw.h264", "pyav")
    rd.build_index([path], tmp_path, backend="pyav", num_actors=0)
    assert packets(index=tmp_path) < 16 < packets()
