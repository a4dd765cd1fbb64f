"""What the sequential path decodes, beyond giving the right frames."""

import numpy as np
import pytest

import raydecode as rd
from raydecode.video.bitstream import inspector_for
from raydecode.video.decode import open_video, sequential
from raydecode.video.index.model import KEY, PROVEN, CodecParameters
from tests.support import awkward, oracle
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


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("codec", ["msmpeg4v2", "msmpeg4", "wmv1"])
@pytest.mark.parametrize("suffix", [".avi", ".asf"])
def test_ms_mpeg4_is_not_counted_before_its_first_frame(tmp_path, backend, codec, suffix):
    source = "-f lavfi -i testsrc2=s=320x240:d=2 -vf select='not(between(n\\,20\\,22))' -vsync vfr"
    awkward.ffmpeg(f"{source} -c:v {codec} -g 7", path := tmp_path / f"a{suffix}")
    reader, truth = rd.FrameReader(backend=backend), oracle.decode_all(path, backend)
    np.testing.assert_equal(reader.get_frames_at(path, [30])[0].numpy(), truth[30])
    assert reader.stats.packets <= 7
    info = reader.probe(path)
    assert (info.num_frames, info.frame_times[20]) == (len(truth), pytest.approx(23 / 25))
    for frame in range(len(truth) - 1, -1, -1):
        np.testing.assert_equal(reader.get_frames_at(path, [frame])[0].numpy(), truth[frame])


def test_a_padded_ms_mpeg4_keyframe_is_not_started_from():
    codec = CodecParameters("msmpeg4v3", "msmpeg4", b"", 0, 64, 64, 24, None, 0, 2)
    for tail, is_trusted in ((b"\x80", True), (bytes(3), False)):
        (inspector := inspector_for(codec)).inspect(b"\x08" * 40 + tail, is_key=True)
        assert (inspector.sequential_reason is None) == is_trusted
