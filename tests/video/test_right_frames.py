"""Every frame of every intact video equals that of a start-to-end decode."""

import struct
import subprocess
import sys

import numpy as np
import pytest

from raydecode.video.decode.source import Renumbered
from tests.support import awkward
from tests.support.awkward import H264, VP9, edit, encode, read_number, remux
from tests.support.oracle import decode_all, frame_times
from tests.video.engine import (
    BACKENDS,
    VALID,
    assert_right,
    assert_right_in_any_order,
    make,
    opened,
    read,
)

SEQUENTIAL = {
    "gif_partial_frames.gif": "can't be verified",
    "h264_b_frames.avi": "no timestamp",
    "h264_clock_reset.ts": "same timestamp",
    "h264_duplicate_pts.mkv": "same timestamp",
    "h264_intra_refresh.mp4": "intra refresh",
    "h264_joined_late.ts": "first packet is no keyframe",
    "h264_raw.h264": "no timestamp",
    "h264_raw_wrapped.mp4": "not in the order",
    "h264_resized.flv": "new codec parameters",
    "h264_resized.mp4": "new codec parameters",
    "mpeg2_program.mpg": "no timestamp",
    "mpeg4_packed_b.avi": "several pictures",
    "vp8_alt_ref.webm": "no picture to show",
}
WAYS = [pytest.param(name, False, id=name) for name in VALID] + [
    pytest.param(name, True, id=f"{name}-header-only")
    for name in VALID
    if name.endswith((".mp4", ".mov"))
]

both_backends = pytest.mark.parametrize("backend", BACKENDS)


@both_backends
@pytest.mark.parametrize(("name", "large"), WAYS)
def test_a_used_video_gives_frames_in_any_order_on_the_expected_path(
    awkward_videos, name, large, backend
):
    sequential_reason = assert_right_in_any_order(
        awkward_videos / name, backend, large=large
    ).survey.sequential_reason
    assert (
        SEQUENTIAL[name] in sequential_reason if name in SEQUENTIAL else sequential_reason is None
    )


@both_backends
@pytest.mark.parametrize(("name", "large"), WAYS)
def test_a_new_video_gives_each_frame_alone(awkward_videos, name, large, backend):
    path = awkward_videos / name
    truth = decode_all(path, backend)
    with opened(path, backend, large=large) as video:
        index = video.index  # Indexing is the same each time, and most of the cost.
    for frame in range(len(truth)):
        with opened(path, backend, large=large, known=index) as video:
            assert_right(video, [frame], truth)


@pytest.mark.parametrize("name", VALID)
def test_frames_are_upright_and_carry_rising_numbers(awkward_videos, name):
    with opened(awkward_videos / name) as video:
        numbers = [read_number(frame) for frame in read(video).values()]
    assert None not in numbers
    assert numbers == sorted(set(numbers))


@pytest.mark.parametrize(
    "name",
    [name for name in VALID if name not in SEQUENTIAL]
    + ["h264_duplicate_pts.mkv", "h264_joined_late.ts", "mpeg2_program.mpg", "vp8_alt_ref.webm"],
)
def test_times_are_the_frames_own(awkward_videos, name):
    with opened(awkward_videos / name, large=True) as video:
        np.testing.assert_allclose(video.index.times, frame_times(awkward_videos / name), atol=1e-6)


@pytest.mark.parametrize("name", ["h264_clock_reset.ts", "h264_raw.h264", "h264_b_frames.avi"])
def test_time_goes_on_evenly_where_timestamps_restart_or_are_missing(awkward_videos, name):
    with opened(awkward_videos / name) as video:
        np.testing.assert_allclose(video.index.times, np.arange(100) / 25, atol=1e-6)
        assert video.index.duration == pytest.approx(4)


@both_backends
@pytest.mark.parametrize("name", ["h264_moov_last.mp4", "h264_bt709_full.mp4", "hevc_hdr10.mov"])
def test_colours_follow_the_streams_matrix_and_range(awkward_videos, name, backend):
    with opened(awkward_videos / name, backend) as video:
        patches = awkward.sample_band(read(video, [0])[0], 2, len(awkward.PATCHES))
    np.testing.assert_allclose(patches, awkward.PATCHES, atol=6)


@both_backends
@pytest.mark.parametrize(
    ("stored", "matrix"),
    [
        ("transpose=clock", (0, -1, 1, 0)),
        ("transpose=cclock", (0, 1, -1, 0)),
        ("hflip,vflip", (-1, 0, 0, -1)),
        ("hflip", (-1, 0, 0, 1)),
        ("vflip", (1, 0, 0, -1)),
        ("transpose=cclock_flip", (0, 1, 1, 0)),
        ("transpose=clock_flip", (0, -1, -1, 0)),
    ],
)
def test_the_display_matrix_turns_and_mirrors(tmp_path, stored, matrix, backend):
    def set_matrix(data):
        a, b, c, d = (value << 16 for value in matrix)
        at = data.rindex(b"tkhd") + 44
        return data[:at] + struct.pack(">5i", a, b, 0, c, d) + data[at + 20 :]

    path = make(
        tmp_path, "a.mp4", encode(f"-vf {stored} {H264}", first=7, count=2), edit(set_matrix)
    )
    with opened(path, backend, large=True) as video:
        assert read_number(read(video, [1])[1]) == 8
        assert_right(video, None, decode_all(path, backend))


@both_backends
@pytest.mark.parametrize("name", ["h264_resized.mp4", "h264_resized.flv"])
def test_a_frame_has_its_own_size_when_the_size_changes(awkward_videos, name, backend):
    with opened(awkward_videos / name, backend, large=True) as video:
        shapes = [frame.shape for frame in read(video, [49, 50]).values()]
    assert shapes == [(96, 160, 3), (144, 240, 3)]


@both_backends
@pytest.mark.parametrize("claimed", [(16, 16), (4000, 3000), (65535, 65535)])
@pytest.mark.parametrize(
    ("options", "entry"), [(H264, b"avc1"), (VP9, b"vp09")], ids=["h264", "vp9"]
)
def test_a_header_that_lies_about_the_size_is_ignored(tmp_path, options, entry, claimed, backend):
    honest = make(tmp_path, "honest.mp4", encode(options, count=3))
    data = honest.read_bytes()
    at = data.index(entry, data.rindex(b"stsd")) + 28
    assert struct.unpack_from(">2H", data, at) == awkward.SIZE
    liar = tmp_path / "liar.mp4"
    liar.write_bytes(data[:at] + struct.pack(">2H", *claimed) + data[at + 4 :])
    with opened(liar, backend) as video:
        assert_right(video, None, decode_all(honest, backend))


def test_ffmpeg_prints_nothing(awkward_videos):
    names = ["av1_plain.mp4", "h264_open_gop.mp4", "mjpeg_plain.avi", "broken_bit_rot.mp4"]
    script = (
        "import sys\n"
        "from tests.video.engine import BACKENDS, opened, read\n"
        "for path in sys.argv[1:]:\n"
        "    for backend in BACKENDS:\n"
        "        with opened(path, backend) as video:\n"
        "            print(len(read(video, [24, 50])))\n"
    )
    command = [sys.executable, "-c", script, *(awkward_videos / name for name in names)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("2\n" * 8, "")


def test_timestamps_that_prove_wrong_past_the_header_renumber_the_video(tmp_path):
    in_file_order = remux("-bsf:v \"setts=pts='if(gt(N\\,47)\\,DTS+1024\\,PTS)':dts=DTS\"")
    path = make(tmp_path, "a.mp4", encode(H264), in_file_order)
    with opened(path, large=True) as video:
        assert video.index.survey.sequential_reason is None
        with pytest.raises(Renumbered):
            list(video.decode(np.array([60])))
        assert "not in the order" in video.index.survey.sequential_reason
        assert_right(video, [60, 49, 3], decode_all(path, "pyav"))
