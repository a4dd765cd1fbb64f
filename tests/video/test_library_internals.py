"""These fail if TorchCodec, PyAV or FFmpeg changes something undocumented that we rely on."""

import ctypes
import re

import av
import av.logging
import pytest
import torchcodec

from raydecode.video.container import appearance, demux
from raydecode.video.decode.backends import _torchcodec_compat as compat


def test_ctypes_finds_the_ffmpeg_that_torchcodec_loaded():
    # FFmpeg 4 has libavcodec 58, and each major release adds one.
    assert (compat._ffmpeg.avcodec_version() >> 16) - 54 == torchcodec.ffmpeg_major_version
    assert re.search(r"\d", compat.ffmpeg_version())


def test_ctypes_finds_the_ffmpeg_that_pyav_loaded():
    version = ctypes.PyDLL(av.logging.__file__).avutil_version()
    assert (version >> 16, version >> 8 & 255, version & 255) == av.library_versions["libavutil"]


def test_the_log_of_torchcodecs_ffmpeg_is_captured_and_not_printed(capfd):
    with compat.capture_log() as log:
        compat._ffmpeg.av_log(None, av.logging.ERROR, b"inside\n")
    compat._ffmpeg.av_log(None, av.logging.ERROR, b"outside\n")
    assert [text.strip() for _, _, text in log] == ["inside"]
    assert capfd.readouterr().err == ""


@pytest.mark.skipif(torchcodec.ffmpeg_major_version < 5, reason="FFmpeg 4 has no such call.")
def test_the_thread_limit_reaches_torchcodecs_ffmpeg():
    compat.limit_threads(37)
    try:
        assert compat._ffmpeg.av_cpu_count() == 37
    finally:
        compat.limit_threads(0)


@pytest.mark.parametrize("name", ["h264_rotated.mov", "h264_moov_first.mp4"])
def test_pyavs_dump_of_a_container_shows_a_display_matrix(awkward_videos, name):
    with demux.capture_log(), av.open(awkward_videos / name) as container:
        has_matrix = appearance.requested(container, container.streams.video[0]).has_matrix
    assert has_matrix == ("rotated" in name)
