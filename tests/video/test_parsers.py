"""Our parsers agree with FFmpeg on sound input, and raise nothing of their own on any other.

``FUZZ_ROUNDS=100`` makes the seeded fuzzing that many times as long.
"""

import dataclasses
import os
import random
from contextlib import suppress

import numpy as np
import pytest

from raydecode.errors import VideoError
from raydecode.video.bitstream import inspector_for
from raydecode.video.bitstream.av1 import closure
from raydecode.video.container import mp4
from raydecode.video.container.fetch import fetcher_for
from raydecode.video.index.model import DAMAGED
from tests.video.engine import VALID, opened, read

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1"))
_EDGES = (b"\0\0\0\0", b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\0\0\0\1", b"\x80\0\0\0")


def mutated(data, rng, start=0, stop=None):
    """The bytes with a few changes between two places."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(start, stop or len(data) + 1)
        match rng.randrange(8):
            case 0:
                del data[at : at + rng.choice([1, 4, 1 << 20])]
            case 1 | 2:
                data[at : at + 4] = rng.choice(_EDGES)
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return bytes(data) or b"\0"


def codec_and_packets(path):
    with opened(path) as video:
        survey = video.index.survey
        fetcher = fetcher_for(video.source, survey)
        packets = list(fetcher.read(np.arange(12)))
        fetcher.close()
    return survey.stream.codec, packets


@pytest.mark.parametrize(
    "name",
    [
        "av1_plain.mp4",
        "h264_open_gop.mp4",
        "h264_plain.ts",
        "hevc_open_gop.mp4",
        "mpeg2_interlaced.ts",
        "mpeg4_packed_b.avi",
        "vp8_alt_ref.webm",
        "vp9_alt_ref.webm",
    ],
)
def test_inspectors_flag_bad_packets_and_never_raise(awkward_videos, name):
    codec, packets = codec_and_packets(awkward_videos / name)
    rng, flagged = random.Random(0), 0
    for trial in range(300 * ROUNDS):
        extradata = mutated(codec.extradata, rng) if trial % 2 else codec.extradata
        inspector = inspector_for(dataclasses.replace(codec, extradata=extradata))
        for data in packets:
            bad = mutated(data, rng, stop=rng.choice([8, 64, None]))
            flagged += bool(inspector.inspect(bad, rng.random() < 0.2) & DAMAGED)
    assert flagged


def test_the_av1_closure_never_drops_a_wanted_packet(awkward_videos):
    _, packets = codec_and_packets(awkward_videos / "av1_plain.mp4")
    rng = random.Random(0)
    for _ in range(1000 * ROUNDS):
        bad = [mutated(data, rng, stop=24) if rng.random() < 0.1 else data for data in packets]
        wanted = {rng.randrange(12), 11}
        assert wanted <= {number for number, _ in closure(enumerate(bad), wanted, {0})}


@pytest.mark.parametrize(
    "name",
    [
        "h264_cut_copy.mp4",
        "h264_rotated.mov",
        "h264_fragmented.mp4",
        "h264_plain.ts",
        "h264_plain.flv",
        "mpeg4_dropped_frames.avi",
        "vp9_alt_ref.webm",
    ],
)
def test_a_damaged_header_raises_nothing_but_a_video_error(awkward_videos, tmp_path, name):
    data, rng = (awkward_videos / name).read_bytes(), random.Random(0)
    start, path = max(0, data.find(b"moov") - 4), tmp_path / name
    for trial in range(60 * ROUNDS):
        path.write_bytes(mutated(data, rng, start, min(len(data), start + rng.choice([600, 6000]))))
        with suppress(VideoError), opened(path, large=trial % 2 == 0) as video:
            read(video, {0, video.index.num_frames // 2, video.index.num_frames - 1})


@pytest.mark.parametrize("name", [name for name in VALID if name.endswith((".mp4", ".mov"))])
def test_sample_tables_give_what_demuxing_gives(awkward_videos, monkeypatch, name):
    with opened(awkward_videos / name, large=True) as video:
        from_tables = dataclasses.asdict(video.index.packets)
    monkeypatch.setattr(mp4, "sample_timing", lambda *_: None)
    with opened(awkward_videos / name, large=True) as video:
        np.testing.assert_equal(from_tables, dataclasses.asdict(video.index.packets))


def test_sample_tables_are_read_only_for_a_track_with_one_edit(awkward_videos):
    def timing(name, count=100):
        data = (awkward_videos / name).read_bytes()
        return mp4.sample_timing(data[data.rindex(b"moov") - 4 :], 1, count)

    durations, delays = timing("h264_moov_last.mp4")
    assert set(durations) == {1001}
    assert (delays[:5] // 1001).tolist() == [2, 5, 2, 0, 1]
    assert timing("h264_moov_last.mp4", count=99) is None
    assert timing("h264_two_edits.mov") is None
