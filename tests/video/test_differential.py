"""Random access to seeded random videos gives what a start-to-end decode gives.

``RAYDECODE_TEST_FILES=2000`` tries that many. `tests.support.random_videos` writes a seed's file.
"""

import os
import random
from contextlib import suppress

import numpy as np
import pytest

import raydecode as rd
from raydecode.storage import VideoRef
from raydecode.stores import index_store
from tests.manifest.reading import columns_of, write, zip_of
from tests.support import sources
from tests.support.awkward import draw, read_number
from tests.support.oracle import decode_all, frame_times
from tests.support.random_videos import random_video
from tests.support.tables import pixels
from tests.video.engine import BACKENDS, assert_right, errors, opened, read, wrong

FILES = int(os.environ.get("RAYDECODE_TEST_FILES", "48"))


@pytest.fixture(scope="module")
def readers():
    with rd.FrameReader(backend="pyav") as pyav, rd.FrameReader(backend="torchcodec") as torchcodec:
        yield {"pyav": pyav, "torchcodec": torchcodec}


@pytest.mark.parametrize("seed", range(FILES))
def test_any_frames_and_times_are_those_of_a_start_to_end_decode(seed, readers, tmp_path_factory):
    made, rng = random_video(seed), random.Random(seed)
    print(made.about)
    path = tmp_path_factory.getbasetemp() / f"random-{seed}.{made.suffix}"
    path.write_bytes(made.data)
    for backend in BACKENDS:
        if all(trait in made.about for trait in ("hevc", "open-gop=1", "two parts")):
            check_none_is_wrong(path, backend, rng)
            continue
        truth = truth_of(path, backend)
        large = made.suffix == "mp4" and not made.lies and rng.random() < 0.5
        check_frames(path, backend, large, truth, rng)
        check_times(path, readers[backend], made, truth, rng)
    path.unlink()


@pytest.mark.parametrize("seed", range(FILES // 2))
def test_the_same_holds_in_a_zip_a_log_and_a_folder_of_frames(seed, readers, tmp_path):
    made, rng, reader = random_video(seed), random.Random(seed), readers["pyav"]
    path = write(tmp_path / f"a.{made.suffix}", made.data)
    kinds = {name: rng.random() < 0.5 for name in ("deflated", "streamed", "zip64")}
    archive = write(tmp_path / "a.zip", zip_of({path.name: made.data}, **kinds))
    cases = [(columns_of(archive), decode_all(path, "pyav"))]
    if all(trait in made.about for trait in ("hevc", "open-gop=1", "two parts")):
        cases = []

    codec, gop = rng.choice(["h264", "h265", "vp9", "av1", "jpeg"]), rng.choice([4, 10])
    data = sources.packets(codec, 40, gop)[rng.randrange(12) : rng.randrange(25, 41)]
    sent = sources.camera("/a", codec, data) + sources.camera(
        "/b", "png", sources.packets("png"), 7
    )
    settings = rng.choice(["", "zstd", "lz4"]), rng.choice([1, 700, 5000, 1 << 20])
    log = rng.choice([sources.foxglove_log, sources.ros_log])(tmp_path / "a.mcap", sent, *settings)
    if rng.random() < 0.3:
        log.write_bytes(log.read_bytes()[:-40])
    cases.append(({"uri": [f"{log}#/a"]}, sources.decoded(codec, data)))

    shown = range(first := rng.choice([0, 1, 95]), first + 12)
    folder = sources.frames_in(tmp_path / "frames", shown, rng.choice(["{}.png", "f_{:05d}.png"]))
    cases.append(({"uri": [folder]}, [draw(number, sources.SIZE) for number in shown]))
    for row, truth in cases:
        for _ in range(3):
            wanted = rng.choices(range(len(truth)), k=rng.choice([1, 2, 5]))
            rows = {name: values * len(wanted) for name, values in row.items()}
            found = pixels(reader.read(rows | {"frame_index": wanted}))
            np.testing.assert_equal(found, [np.asarray(truth[n]) for n in wanted])
        assert len(reader.read(row)) == len(truth)


def truth_of(path, backend):
    """Both back ends get their packets from PyAV, so its FFmpeg says which frames there are.

    An older one knows no HEVC in FLV, and shows some pictures that an edit list hides.
    """
    newer = decode_all(path, "pyav")
    with suppress(RuntimeError, ValueError):
        own = decode_all(path, backend)
        if [*map(read_number, own)] == [*map(read_number, newer)]:
            return own
    return newer


def check_none_is_wrong(path, backend, rng):
    """FFmpeg itself rejects packets where an edit joins open GOPs of HEVC.

    So frames may fail, but only after the join, and only if a start-to-end decode loses some.
    """
    with opened(path, backend) as video:
        results = read(video, [rng.randrange(video.index.num_frames)]), read(video)
    truths = [decode_all(path, each) for each in (backend, "pyav")]
    assert any(not wrong(results[0], t) and not wrong(results[1], t) for t in truths)
    if failed := errors(results[0]) | errors(results[1]):
        assert len(truths[1]) < len(results[1]) or len(truths[0]) < len(results[1])
        steps = np.diff([*map(read_number, truths[1]), -1])
        assert min(failed) > np.flatnonzero(steps != 1)[0]


def check_frames(path, backend, large, truth, rng):
    def some():
        return rng.choices(range(len(truth)), k=rng.choice([1, 1, 2, 5]))

    with opened(path, backend, large=large) as reused:
        stored = index_store.pack(index_store.entry_of(VideoRef(str(path)), reused))
        for _ in range(5):
            assert_right(reused, some(), truth)
        assert_right(reused, None, truth)
        assert reused.index.num_frames == len(truth)
        assert reused.index.survey.picture_size == truth[0].shape[:2]
    known = index_store.index_in(index_store.unpack(stored))
    assert known is not None
    for index in (None, known, known):
        with opened(path, backend, large=large, known=index) as fresh:
            assert_right(fresh, some(), truth)


def check_times(path, reader, made, truth, rng):
    """Ask, in any order, for times at which frames appear and times between them."""
    meant = made.times
    times = frame_times(path) if meant is None else np.array([meant[read_number(f)] for f in truth])
    times -= times[0]
    with opened(path) as video:
        ours = video.index.times
    if meant is None and (np.diff(times) < 0.002).any():
        return  # The parts of the edit list overlap, so no one frame is on screen.
    sure = len(times)
    if "in decoding order" in made.about or path.suffix == ".avi":
        # Decoding stamps alone don't say when the last pictures, which a decoder holds, are shown.
        sure = max(1, sure - made.delay)
    if "in decoding order" in made.about and made.about.startswith("mpeg2video"):
        # Its B-frames' stamps are their own times, so the stamps can also be taken as they are.
        stamps = np.sort(frame_times(path))
        if np.allclose(ours, stamps - stamps[0], atol=1e-4):
            times = stamps - stamps[0]
    # Where tiny pictures share a PES packet, FFmpeg hands its stamp to a neighbour.
    is_shifted = path.suffix == ".vob" and np.nanmax(abs(frame_times(path) - times)) > 0.002
    frames_off = int(is_shifted)
    np.testing.assert_allclose(ours[:sure], times[:sure], atol=0.04 * frames_off + 1e-4)

    lengths = np.diff(times[:sure], append=times[sure - 1])
    asked = [times[n] + rng.choice([0, 0.5]) * lengths[n] for n in range(sure)]
    asked = rng.sample(asked, min(sure, 6))
    frames = np.searchsorted(times, np.array(asked) + 1e-6, side="right") - 1
    table = reader.read({"uri": [str(path)] * len(asked), "timestamp": asked}).sort_by("row_id")
    found = table["frame_index"].to_numpy()
    np.testing.assert_allclose(found, frames, rtol=0, atol=frames_off)
    np.testing.assert_allclose(table["frame_time"], times[found], atol=0.04 * frames_off + 1e-4)
    np.testing.assert_array_equal(pixels(table), [truth[frame] for frame in found])
