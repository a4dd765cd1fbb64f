"""Plans give the right frames, and no more is fetched or decoded than they need."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raydecode.stats import Stats, take_counts
from raydecode.video.bitstream import av1
from raydecode.video.decode.backends import StreamDecoder
from raydecode.video.index.plan import plan
from raydecode.video.pixels.spec import PixelSpec
from tests.support.awkward import H264, YUV, encode, ffmpeg
from tests.support.oracle import decode_all
from tests.video.engine import BACKENDS, assert_right, make, opened, read

CODECS = [
    "h264_moov_first.mp4",
    "h264_open_gop.mp4",
    "h264_two_edits.mov",
    "hevc_open_gop.mp4",
    "vp9_alt_ref.webm",
    "av1_plain.mp4",
    "svt.mp4",
]


@pytest.fixture(scope="module")
def videos(awkward_videos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("planning")
    svt = make(folder, "svt.mp4", encode(f"-c:v libsvtav1 {YUV} -preset 10 -g 64"))
    return lambda name: svt if name == svt.name else awkward_videos / name


@pytest.fixture
def sent(monkeypatch):
    """The number and size of each packet that reaches a decoder."""
    packets, send = [], StreamDecoder.send

    def noting(decoder, number, data):
        packets.append((number, len(data)))
        return send(decoder, number, data)

    monkeypatch.setattr(StreamDecoder, "send", noting)
    return packets


def picture_types(path):
    """In presentation order, by ffprobe."""
    entries = [
        "-select_streams",
        "v",
        "-show_entries",
        "frame=pict_type",
        "-of",
        "default=nw=1:nk=1",
    ]
    return subprocess.check_output(["ffprobe", "-v", "error", *entries, path], text=True).split()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CODECS)
def test_any_frames_in_any_order_are_right(videos, name, backend):
    truth = decode_all(videos(name), backend)
    requests = st.lists(
        st.lists(st.integers(0, len(truth) - 1), max_size=12), min_size=1, max_size=3
    )

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(requests, st.booleans())
    def check(requests, large):
        with opened(videos(name), backend, large=large) as video:
            for frames in requests:
                assert_right(video, frames, truth)
                chosen = plan(video.index, np.array(frames, np.int64))
                assert (np.diff(chosen.packets) > 0).all()
            assert video.index.survey.sequential_reason is None

    check()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("large", [False, True], ids=["small", "header-only"])
def test_only_references_from_the_keyframe_to_the_last_wanted_packet_are_decoded(
    tmp_path, sent, large, backend
):
    # Without a pyramid, the B-frames are exactly those that nothing refers to.
    path = make(tmp_path, "a.mp4", encode(f"{H264} -b-pyramid none"))
    types, rng = picture_types(path), np.random.default_rng(0)
    with opened(path, backend, large=large) as video:
        packet_of = video.index.frame_packet
        for count in (1, 1, 2, 3, 8, 30):
            frames = rng.integers(100, size=count).tolist()
            needed = {
                int(packet_of[other])
                for frame in frames
                for other in range(frame // 24 * 24, 100)
                if other == frame or (types[other] != "B" and packet_of[other] < packet_of[frame])
            }
            sent.clear()
            read(video, frames)
            assert [number for number, _ in sent] == sorted(needed)


@pytest.mark.parametrize("name", CODECS)
def test_no_packet_is_decoded_twice_or_past_the_last_one_wanted(videos, sent, name):
    frames = [5, 6, 30, 31, 60]
    with opened(videos(name)) as video:
        read(video, frames)
        numbers = [number for number, _ in sent]
        assert numbers == sorted(set(numbers))
        assert numbers[-1] == video.index.frame_packet[frames].max()
        sent.clear()
        read(video, video.index.keyframes.tolist())
        assert len(sent) == len(video.index.keyframes)


def test_hevc_leaves_out_pictures_that_nothing_refers_to(videos, sent):
    with opened(videos("hevc_open_gop.mp4")) as video:
        read(video, [20])
        assert len(sent) <= 0.7 * video.index.frame_packet[20]


@pytest.mark.parametrize("large", [False, True], ids=["small", "header-only"])
def test_av1_decodes_only_the_frames_that_the_wanted_one_depends_on(videos, sent, large):
    with opened(videos("svt.mp4"), large=large) as video:
        read(video, [63])
        assert len(sent) < 10
        assert sum(size for _, size in sent) < 0.9 * video.index.packets.size[:64].sum()


@pytest.mark.parametrize("window_bytes", [1, 5000, 20_000])
def test_av1_is_right_when_a_run_is_too_long_to_hold(videos, monkeypatch, window_bytes):
    monkeypatch.setattr(av1, "WINDOW_BYTES", window_bytes)
    truth = decode_all(videos("svt.mp4"), "pyav")
    with opened(videos("svt.mp4")) as video:
        for frame in range(0, 100, 3):
            assert_right(video, [frame // 2, frame], truth)


def test_a_request_left_half_read_does_not_spoil_the_next(videos):
    path = videos("h264_moov_first.mp4")
    with opened(path) as video:
        next(video.decode(np.arange(10, 20)))
        assert_right(video, [50, 12], decode_all(path, "pyav"))


@pytest.fixture(scope="module")
def long_videos(tmp_path_factory):
    """The same 100 frames, over and over."""
    folder = tmp_path_factory.mktemp("long")
    once = make(folder, "once.mp4", encode(H264))
    ffmpeg(f"-stream_loop 299 -i {once.name} -c copy", folder / "long.mp4")
    ffmpeg(f"-stream_loop 59 -i {once.name} -c copy", folder / "long.ts")
    ffmpeg("-i long.ts -c copy", folder / "long.avi")
    return folder


def test_a_large_mp4_is_indexed_from_its_header_and_fetched_as_its_cost_says(long_videos):
    stats, path = Stats(), long_videos / "long.mp4"
    frames = np.array([29_000, 40, 15_010, 40])
    with opened(path, large=True, stats=stats) as video:
        assert video.index.num_frames == 30_000
        cost = video.cost(frames, PixelSpec())
        indexing = take_counts(stats)
        read(video, frames.tolist())
    assert indexing.bytes_read < 0.2 * path.stat().st_size
    assert indexing.packets == 0
    assert stats.bytes_read == cost.bytes
    assert 0 < stats.packets <= cost.packets < 3 * 24


@pytest.mark.parametrize("suffix", ["ts", "avi"])
def test_a_long_recording_is_not_decoded_from_its_start_for_every_batch(long_videos, suffix):
    stats, path = Stats(), long_videos / f"long.{suffix}"
    truth = decode_all(long_videos / "once.mp4", "pyav") * 60
    with opened(path, large=True, stats=stats) as video:
        for first in (5900, 3010, 4420, 1470):
            take_counts(stats)
            frames = range(first, first + 8)
            cost = video.cost(np.array(frames), PixelSpec())
            assert_right(video, frames, truth)
            assert stats.packets < 40
            assert abs(stats.packets - cost.packets) < 8
            assert stats.bytes_read < 0.5 * path.stat().st_size


def test_the_manuals_example_of_the_engine_runs(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/engine.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(page.split("```python")[1].split("```")[0], {})
    assert capsys.readouterr().out.startswith("3 (96, 160, 3)\n40 (96, 160, 3)\n")
