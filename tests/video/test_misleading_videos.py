"""Videos whose timestamps, framing or headers mislead give the right frames or the true cause."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

import raydecode as rd
from raydecode.errors import VideoError
from tests.support import awkward, misleading
from tests.support.awkward import H264, HEVC, VP9, read_number, remux
from tests.support.misleading import REFUSED, VIDEOS, encode
from tests.support.oracle import decode_all
from tests.video.engine import BACKENDS, assert_right, errors, make, opened, read, wrong

both_backends = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture(scope="session")
def made(request):
    """Gives a video's path by its name. The files are kept between runs."""
    changed = max(Path(each.__file__).stat().st_mtime_ns for each in (awkward, misleading))
    folder = request.config.cache.mkdir(f"misleading-{changed}")
    return lambda name: (
        folder / name if (folder / name).exists() else misleading.build(name, folder)
    )


def by_the_command(path, shape, options=""):
    command = f"ffmpeg -v fatal -i {path} {options} -vsync passthrough -pix_fmt rgb24 -f rawvideo -"
    output = subprocess.run(command.split(), capture_output=True, check=True).stdout
    return np.frombuffer(output, np.uint8).reshape(-1, *shape, 3)


def by_pillow(path):
    with Image.open(path) as image:
        return [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]


def true_frames(made, name):
    """From the ffmpeg command or Pillow. A crop's are cut here, from a copy that has none."""
    path, right = made(name), VIDEOS[name]
    if path.suffix in (".webp", ".gif", ".apng"):
        return by_pillow(path)
    if right.window is None:
        return by_the_command(path, right.size[::-1], "-map 0:1" * name.startswith("cover"))
    whole = by_the_command(made(f"{name[:4]}_start_codes_inside_samples.mp4"), (96, 160))
    (x, y), (width, height) = right.window, right.size[:: -1 if right.turns else 1]
    return np.rot90(whole[:, y : y + height, x : x + width], right.turns, axes=(1, 2))


@both_backends
@pytest.mark.parametrize("name", VIDEOS)
def test_frames_sizes_and_times_are_right(made, name, backend):
    path, right = made(name), VIDEOS[name]
    count, shape = len(right.numbers), right.size[::-1]
    times = right.times or [(number - right.numbers[0]) / 25 for number in right.numbers]
    with rd.FrameReader(backend=backend) as reader:
        info = reader.probe(path)
        frames = reader.get_frames_at(path, range(count)).numpy()
        middles = np.add(times[:-1], times[1:]) / 2
        table = reader.read({"uri": [str(path)] * (count - 1), "timestamp": middles})
    assert (info.num_frames, info.height, info.width) == frames.shape[:3] == (count, *shape)
    assert (info.decode_path, info.damage) == (right.path, None)
    assert table["frame_index"].to_pylist() == list(range(count - 1))
    np.testing.assert_allclose(table["frame_time"], times[:-1], atol=1e-6)
    if right.window is None:
        assert [read_number(frame) for frame in frames] == list(right.numbers)
    np.testing.assert_array_equal(frames, true_frames(made, name))
    for frame in (0, count // 2, count - 1):
        with opened(path, backend, large=True) as video:
            assert_right(video, [frame], frames)


@pytest.mark.parametrize("name", VIDEOS)
def test_a_plan_counts_the_frames_and_their_bytes(made, name):
    (width, height), count = VIDEOS[name].size, len(VIDEOS[name].numbers)
    estimate = rd.plan(made(name), size=64, encoding="raw", num_actors=0)
    longer = 64 * max(width, height) // min(width, height)
    assert (estimate.frames, estimate.errors) == (count, 0)
    assert estimate.bytes_written == count * 64 * longer * 3


@pytest.mark.parametrize("large", [False, True], ids=["small", "header-only"])
@pytest.mark.parametrize("name", REFUSED)
def test_a_file_without_usable_frames_gives_its_true_cause(made, name, large):
    kind, words, _ = REFUSED[name]
    with pytest.raises(VideoError, match=words) as caught, opened(made(name), large=large):
        pass
    assert caught.value.kind == kind


def test_an_encrypted_webm_says_so(tmp_path):
    path = make(tmp_path, "a.webm", encode(f"{VP9} -write_crc32 0", count=2))
    data = path.read_bytes()
    at = data.index(b"\x73\xc5\x88")  # The track's UID, lacing flag and language.
    encryption = b"\x6d\x80\x92\x62\x40\x8f\x50\x33\x81\1\x50\x35\x88\x47\xe1\x81\5\x47\xe2\x81k"
    path.write_bytes(data[:at] + encryption + data[at + len(encryption) :])
    with pytest.raises(VideoError, match="encrypted"), opened(path):
        pass


@both_backends
@pytest.mark.parametrize(
    "options", [misleading.HEVC_P, f"{H264} -bf 0 -g 25"], ids=["hevc", "h264"]
)
def test_a_late_keyframe_past_a_large_files_opening_is_found(tmp_path, options, backend):
    path = make(tmp_path, "a.mp4", encode(options), misleading.late_keyframe(0, 25, by=3.5))
    truth = decode_all(path, backend)
    for frame in range(24, 32):
        with opened(path, backend, large=True) as video:
            assert_right(video, [frame], truth)


@pytest.mark.parametrize("name", ["uneven.webp", "uneven.gif", "uneven.apng"])
def test_an_animation_lasts_until_its_last_frame_ends(made, name):
    assert rd.FrameReader().probe(made(name)).duration == pytest.approx(2.74)


def test_a_webp_with_transparent_parts_is_drawn_as_pillow_draws_it(tmp_path):
    images = [Image.new("RGBA", (64, 48)) for _ in range(8)]
    for number, image in enumerate(images):
        image.paste((255, 30 * number, 0, 255), (6 * number, 4, 6 * number + 12, 20))
        image.paste((0, 0, 255, 255), (2, 30, 20 + 20 * (number % 2), 40))
    images[0].save(tmp_path / "a.webp", save_all=True, append_images=images[1:], lossless=True)
    with opened(tmp_path / "a.webp") as video:
        for frames in ([6], [2], None):
            assert_right(video, frames, by_pillow(tmp_path / "a.webp"))


@pytest.mark.parametrize("kind", ["truncated", "damaged"])
def test_a_spoiled_webp_gives_true_frames_and_then_errors(made, tmp_path, kind):
    data = made("animated.webp").read_bytes()
    at = data.index(b"ANMF", len(data) // 2)
    rest = b"" if kind == "truncated" else bytes(64) + data[at + 64 :]
    (tmp_path / "a.webp").write_bytes(data[:at] + rest)
    with opened(tmp_path / "a.webp") as video:
        results = read(video)
    assert wrong(results, by_pillow(made("animated.webp"))) == []
    assert min(errors(results)) == data[:at].count(b"ANMF")
    assert {error.kind for error in errors(results).values()} == {kind}


@pytest.mark.parametrize(
    ("codec", "options", "size", "matrices"),
    [
        ("h264", H264, (160, 96), [0, 3, 8, 11, 12, 13, 14, 15, 200]),
        ("h264", f"{H264} -pix_fmt yuvj422p", (150, 90), [0, 8]),
        ("hevc", f"{HEVC} -pix_fmt yuv420p10le", (160, 96), [0, 8, 14]),
    ],
)
def test_a_matrix_that_does_not_fit_is_read_as_none(tmp_path, codec, options, size, matrices):
    plain = make(tmp_path, "plain.mp4", encode(options, size, count=2))
    for matrix in matrices:
        tags = f"matrix_coefficients={matrix}:colour_primaries={matrix}:transfer_characteristics=0"
        path = tmp_path / f"{matrix}.mp4"
        awkward.ffmpeg(f"-i plain.mp4 -c copy {misleading.metadata(codec, tags)}", path)
        np.testing.assert_array_equal(*(by_the_command(p, size[::-1]) for p in (path, plain)))
        for backend in BACKENDS:
            with opened(path, backend) as video:
                assert_right(video, None, decode_all(plain, backend))


@both_backends
def test_constant_luminance_is_read_as_bt2020(tmp_path, backend):
    def tagged(matrix):
        tag = remux(misleading.metadata("h264", f"matrix_coefficients={matrix}"))
        return make(tmp_path, f"{matrix}.mp4", encode(H264, count=1), tag)

    with opened(tagged(10), backend) as video:
        assert_right(video, None, decode_all(tagged(9), backend))


@both_backends
def test_true_rgb_keeps_its_colours(tmp_path, backend):
    path = make(tmp_path, "a.mp4", encode("-c:v libx264rgb -qp 0", count=1))
    with opened(path, backend) as video:
        assert_right(video, None, [awkward.draw(0)])


def test_a_cut_avi_does_not_count_its_empty_chunks_as_lost_frames(plain, tmp_path):
    awkward.ffmpeg(f"-i {plain} -an -c copy", whole := tmp_path / "whole.avi")
    (cut := tmp_path / "cut.avi").write_bytes(whole.read_bytes()[: whole.stat().st_size * 2 // 3])
    assert rd.FrameReader(backend="pyav").probe(cut).num_frames == pytest.approx(100, abs=3)
