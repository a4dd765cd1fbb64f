"""Sound beside the frames: where it lies, how long it is, and what is fetched for it."""

import av
import numpy as np
import pytest

import raydecode as rd
from raydecode.storage.folder import Folder
from tests.support import awkward
from tests.support.tables import extracted_rows, rows_of

RATE = 16_000
BEEPS = "aevalsrc='sin(2*PI*1000*t)*lt(mod(t+0.2,0.4),0.04)':s=48000:d=4"
"""One frame long, at frames 5, 15, 25 and so on."""
FILES = {
    "aac.mp4": "-c:a aac",
    "edited.mp4": "-c:a aac",
    "late.mp4": "-c:a aac",
    "opus.webm": "-c:v libvpx -deadline realtime -g 24 -c:a libopus",
    "late.mkv": "-c:a aac",
    "aac.ts": "-c:a aac",
    "mp2.ts": "-c:a mp2",
}


@pytest.fixture(scope="module")
def beeping(plain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("beeping")
    for name, codecs in FILES.items():
        offset = "-itsoffset 0.4" * name.startswith("late")
        awkward.ffmpeg(
            f'-i {plain} {offset} -f lavfi -i "{BEEPS}" -map 0:v -map 1:a -c:v copy {codecs}',
            folder / name,
        )
    awkward.remux(before="-ss 0.4")(folder / "edited.mp4")
    return folder


def onsets(sound, rate, start):
    loud = np.flatnonzero(np.abs(sound) > 0.4)
    return start + loud[np.diff(loud, prepend=-rate // 20) > rate // 10 - 1] / rate


def true_onsets(path):
    """By a start-to-end decode, in seconds from the first frame."""
    with av.open(path) as container:
        origin = next(container.decode(video=0)).time
    with av.open(path) as container:
        frames = list(container.decode(audio=0))
    sound = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    sound = sound / 32768 if sound.dtype == np.int16 else sound
    return onsets(sound, frames[0].sample_rate, frames[0].time - origin)


@pytest.mark.parametrize("name", FILES)
def test_beeps_lie_where_a_start_to_end_decode_puts_them(beeping, name):
    true, errors = true_onsets(beeping / name), []
    rows = rows_of(rd.FrameReader(sample=rd.Clips(12, count=40), audio=RATE).read([beeping / name]))
    assert {(row["audio"].shape, row["has_audio"]) for row in rows} == {
        ((1, 12 * RATE // 25), True)
    }
    for row in rows:
        start, found = (
            row["clip_frame_time"][0],
            onsets(row["audio"][0], RATE, row["clip_frame_time"][0]),
        )
        errors += [abs(found - time).min() for time in true if start + 0.06 < time < start + 0.46]
    assert len(errors) > 25
    assert max(errors) < 0.005


def test_a_silent_video_gives_silence_and_says_so(plain, beeping, tmp_path):
    awkward.ffmpeg(f"-i {plain} -an -c copy", mute := tmp_path / "mute.mp4")
    rows = [
        {"uri": mute, "start": 1, "end": 3},
        {"uri": beeping / "aac.mp4", "start": 1, "end": 3},
    ]
    options = {"sample": "uniform:2,stack", "audio": 8000, "audio_channels": 2}
    rd.extract(rows, tmp_path / "out", num_actors=0, **options)
    silent, beeps = extracted_rows(tmp_path / "out")
    assert (silent["has_audio"], silent["audio"].shape, silent["audio"].any()) == (
        False,
        (2, 16000),
        False,
    )
    assert (beeps["has_audio"], beeps["audio"].shape, beeps["audio"].any()) == (
        True,
        (2, 16000),
        True,
    )


def test_proxies_give_the_same_sound(beeping, tmp_path):
    videos, options = (
        [beeping / "late.mp4"],
        {"sample": "clips:8,count=3", "size": 48, "audio": RATE},
    )
    rd.build_proxies(videos, tmp_path, size=48, num_actors=0)
    reader = rd.FrameReader(proxies=tmp_path, **options)
    assert reader.read(videos)["audio"].equals(rd.FrameReader(**options).read(videos)["audio"])
    assert reader.stats.proxy_hits == 1


def test_only_a_clips_own_bytes_are_fetched(long_video, tmp_path, s3):
    sources = (
        f"-stream_loop 4 -i {long_video} -f lavfi -i anoisesrc=d=600:r=8000 -c:v copy -c:a alac"
    )
    awkward.ffmpeg(f"{sources} -movflags faststart", path := tmp_path / "long.mp4")
    Folder(s3.url("sound"), s3.options).write("long.mp4", path.read_bytes())
    reader = rd.FrameReader(sample="clips:16", audio=8000, storage_options=s3.options)
    (row,) = rows_of(reader.read([s3.url("sound/long.mp4")]))
    assert row["audio"].std() > 0.1
    assert reader.stats.bytes_read < path.stat().st_size / 10


def test_joined_files_fail_as_their_sound_cannot_be_placed(beeping, tmp_path):
    (joined := tmp_path / "twice.ts").write_bytes((beeping / "aac.ts").read_bytes() * 2)
    with pytest.raises(rd.VideoError, match="start again"):
        rd.FrameReader(sample="fps:1", audio=RATE).read([joined])
