"""Sound is unbroken wherever ffmpeg's start-to-end decode is, and true gaps and damage show."""

import struct
import subprocess

import av
import numpy as np
import pytest

import raydecode as rd
from tests.support import sound_and_scenes as made
from tests.support.sound_and_scenes import H264, ffmpeg, pattern, rumble, tone, with_other_audio
from tests.support.tables import rows_of

RATE = 48_000
AAC_FRAME = 1024
MPEG2 = "-c:v mpeg2video -bf 2"


def decoded(path):
    options = f"-af aresample=rematrix_maxval=1 -ac 1 -ar {RATE} -f f32le -".split()
    command = ["ffmpeg", "-v", "quiet", "-i", path, *options]
    return np.frombuffer(subprocess.run(command, capture_output=True).stdout, np.float32)


def read(path, frames, **options):
    sampler = rd.Clips(frames, count=None)
    return rows_of(
        rd.FrameReader(sample=sampler, audio=RATE, backend="pyav", **options).read([path])
    )


def heard(path, frames):
    """The sound of clips of that many frames, each read by itself, and then joined."""
    return np.concatenate([row["audio"][0] for row in read(path, frames)])


def lead(path):
    """By how many samples the sound starts before the picture. In AVI, both start at 0."""
    if path.suffix == ".avi":
        return 0
    with av.open(path) as one, av.open(path) as other:
        picture, sound = next(one.decode(video=0)), next(other.demux(audio=0))
        return round((picture.time - max(sound.pts * sound.time_base, 0)) * RATE)


def assert_same(sound, true, shift=0):
    """``sound[n]`` is ``true[n + shift]``. Decoders trim the ends differently."""
    places = np.arange(max(-shift, 0), min(len(sound), len(true) - shift))[2000:-2000]
    assert len(places) > 0.7 * len(sound)
    assert np.abs(sound[places] - true[places + shift]).max() < 0.1 * np.abs(true).max()


def restamped(path, move, seconds=4, sound=rumble):
    """AAC whose packet ``n`` is stamped ``move(n)`` samples late."""

    def change(number, packet):
        packet.pts = packet.dts = packet.pts + int(move(number)) * (number > 1)
        yield packet

    with_other_audio(f"{pattern(seconds)} {sound(seconds)}", path, change)
    return path


JITTER = np.random.default_rng(0).uniform(-1, 1, 1000)
WRONG_CLOCKS = {
    "jitter": lambda n: 240 * JITTER[n],
    "much jitter": lambda n: 480 * JITTER[n],
    "slow": lambda n: 5 * n,
    "fast": lambda n: -5 * n,
    "bursts": lambda n: 1000 * (-(n - 1) % 8),
    "a stall": lambda n: max(7000 - 1000 * (n - 80), 0) * (n >= 80),
}


@pytest.mark.parametrize("name", WRONG_CLOCKS)
def test_wrong_timestamps_leave_the_sound_as_it_is(tmp_path, name):
    path = restamped(tmp_path / "a.mp4", WRONG_CLOCKS[name])
    assert_same(heard(path, 100), decoded(path))


@pytest.mark.parametrize("name", ["jitter", "much jitter", "a stall"])
def test_clips_with_jittery_timestamps_join_to_the_sample(tmp_path, name):
    path = restamped(tmp_path / "a.mp4", WRONG_CLOCKS[name])
    assert_same(heard(path, 10), decoded(path))


@pytest.mark.parametrize("drift", [0.02, -0.02])
def test_sound_that_drifts_far_keeps_up_with_the_picture_and_has_no_holes(tmp_path, drift):
    def louder_after_ten_seconds(seconds):
        return f"{tone(seconds)},volume='1+gte(t,10)':eval=frame"

    path = restamped(
        tmp_path / "a.mp4", lambda n: drift * AAC_FRAME * n, 12, louder_after_ten_seconds
    )
    sound = heard(path, 300)[2000 : 11 * RATE]
    rise = (2000 + np.argmax(np.abs(sound) > 0.2)) / RATE
    assert rise == pytest.approx(10 * (1 + drift), abs=0.1)
    # A hole, or a jump in phase, is a kink in the tone.
    assert np.abs(np.diff(sound[: 9 * RATE], 2)).max() < 0.003


@pytest.mark.parametrize("frames", [10, 100])
@pytest.mark.parametrize(("gap", "jitter"), [(AAC_FRAME, 0), (14_400, 0), (14 * AAC_FRAME, 240)])
def test_a_true_gap_is_silent_and_delays_what_follows(tmp_path, gap, jitter, frames):
    path = restamped(tmp_path / "a.mp4", lambda n: gap * (n > 70) + jitter * JITTER[n])
    sound, true, at = heard(path, frames), decoded(path), 70 * AAC_FRAME
    assert_same(sound[:at], true)
    assert not sound[at : at + gap].any()
    assert_same(sound[at + gap :], true, at)


@pytest.mark.parametrize(
    ("name", "rate", "codecs"),
    [
        ("mp2.mpg", 44_100, "-c:v mpeg1video -bf 2 -c:a mp2"),
        ("ac3.vob", RATE, f"{MPEG2} -c:a ac3"),
        ("pcm.mpg", RATE, f"{MPEG2} -c:a pcm_s16be -ac 2"),
        ("pcm24.vob", RATE, f"{MPEG2} -c:a pcm_dvd -sample_fmt s32 -ac 2"),
        ("mp3.avi", RATE, f"{H264} -c:a libmp3lame"),
        ("aac.mkv", 44_100, f"{H264} -c:a aac"),
        ("mp3.flv", RATE, f"{H264} -c:a libmp3lame"),
        ("vorbis.ogv", 44_100, "-c:v libtheora -c:a libvorbis"),
    ],
)
def test_clips_that_are_sought_join_to_a_start_to_end_decode(tmp_path, name, rate, codecs):
    ffmpeg(f"{pattern(4)} {rumble(4, rate)} {codecs}", path := tmp_path / name)
    assert_same(heard(path, 5), decoded(path), lead(path))


def test_mp3_in_avi_chunks_that_split_its_frames_is_not_shifted(tmp_path):
    ffmpeg(f"{rumble(4)} -b:a 128k -write_xing 0 -id3v2_version 0", mp3 := tmp_path / "a.mp3")
    # Its bytes are stored as if they were PCM, and then named as MP3, as VirtualDub lays them out.
    ffmpeg(f"{pattern(4)} -f u8 -ar 16000 -i", mp3, "-c:a", "copy", path := tmp_path / "a.avi")
    formats = [struct.pack("<HHII", tag, 1, rate, 16000) for tag, rate in [(1, 16000), (85, RATE)]]
    path.write_bytes(path.read_bytes().replace(*formats, 1))
    assert_same(heard(path, 5), decoded(path))


def test_a_codecs_settings_stored_as_a_packet_cost_no_sound(tmp_path):
    made.aac_config_as_first_packet(tmp_path)
    path = tmp_path / "aac_config_packet.mp4"
    assert_same(heard(path, 100), decoded(path), lead(path) - round(AAC_FRAME * RATE / 44_100))


def with_junk(path, numbers, in_place):
    def change(number, packet):
        if number in numbers:
            junk = av.Packet(b"\x7f" * 200)
            junk.pts = junk.dts = packet.pts - (not in_place)
            junk.time_base, junk.is_keyframe = packet.time_base, True
            yield junk
        if not in_place or number not in numbers:
            yield packet

    with_other_audio(f"{pattern(4)} {rumble(4)}", path, change)
    return path


def test_a_junk_packet_between_two_good_ones_costs_no_sound(tmp_path):
    path = with_junk(tmp_path / "a.mp4", [70], in_place=False)
    assert_same(heard(path, 25), decoded(path))


@pytest.mark.parametrize(
    ("numbers", "clips"),
    [([70], [1]), (range(20), [0]), (range(80, 150), [1, 2, 3]), (range(170, 999), [3])],
)
def test_packets_that_are_lost_fail_their_own_clips_only(tmp_path, numbers, clips):
    rows = read(with_junk(tmp_path / "a.mp4", numbers, in_place=True), 25, on_error="keep")
    assert [at for at, row in enumerate(rows) if row["audio"] is None] == clips
    assert {rows[at]["error_kind"] for at in clips} == {"damaged"}


@pytest.mark.parametrize("count", [9, 11, 25])
def test_channels_with_no_layout_are_mixed_equally(tmp_path, count):
    samples = np.random.default_rng(0).integers(-9000, 9000, (RATE, count), np.int16)
    options = f"{pattern(1)} -f s16le -ar {RATE} -ac {count} -i - {H264} -c:a pcm_s16le"
    ffmpeg(options, path := tmp_path / "a.mov", data=samples.tobytes())
    np.testing.assert_allclose(heard(path, 25), samples.mean(axis=1) / 32768, atol=1e-4)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "aac"), ("a.mpg", "pcm_s16be")])
def test_a_spans_sound_is_the_same_after_any_other_span(tmp_path, name, codec):
    ffmpeg(f"{pattern(2)} {tone(2)} {MPEG2} -c:a {codec}", path := tmp_path / name)
    # The first row's frame comes first, and its sound runs to the end of the file.
    rows = [{"uri": path, "frame_index": n, "start": 0, "end": 2} for n in (0, 1)]
    first, second = rows_of(rd.FrameReader(audio=RATE, backend="pyav").read(rows))
    assert first["audio"].std() > 0.05
    np.testing.assert_array_equal(first["audio"], second["audio"])


def test_two_channels_with_no_layout_stay_apart(tmp_path):
    samples = np.random.default_rng(0).integers(-9000, 9000, (RATE, 2), np.int16)
    options = f"{pattern(1)} -f s16le -ar {RATE} -ac 2 -i - {H264} -c:a pcm_s16le"
    ffmpeg(options, path := tmp_path / "a.mkv", data=samples.tobytes())
    (row,) = read(path, 25, audio_channels=2)
    np.testing.assert_array_equal(row["audio"], samples.T / 32768)


def test_nine_compressed_channels_are_mixed(tmp_path):
    samples = np.repeat(4096 * np.sin(np.arange(RATE) / 20), 9).astype("<i2")
    options = f"{pattern(1)} -f s16le -ar {RATE} -ac 9 -i - {H264} -c:a libopus -mapping_family 255"
    ffmpeg(options, path := tmp_path / "a.mkv", data=samples.tobytes())
    assert heard(path, 25).std() == pytest.approx(0.125 / 2**0.5, rel=0.1)
