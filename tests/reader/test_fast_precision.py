import subprocess
import sys

import numpy as np
import pytest

import raydecode as rd
from raydecode.video.pixels import resize, swscale
from tests.support import awkward
from tests.support.tables import assert_same_but_pixels, numbers, pixels, psnrs


def assert_near_exact(path, **options):
    options = {"on_error": "keep", "backend": "pyav"} | options
    found, right = (rd.FrameReader(precision=p, **options).read([path]) for p in ("fast", "exact"))
    assert_same_but_pixels(found, right)
    if scores := psnrs(found, right):
        assert np.mean(scores) >= 38
        assert min(scores) >= 32
    return found, right


def scene(path, options):
    zoom = "-f lavfi -i mandelbrot=640x360:maxiter=100 -frames:v 40 -vf hue=s=0.2 -pix_fmt yuv420p"
    awkward.ffmpeg(f"{zoom} -c:v libx264 -preset veryfast {options}", path)
    return path


@pytest.mark.parametrize("name", [entry.name for entry in awkward.VIDEOS])
def test_an_awkward_video_gives_the_same_rows_within_the_bound(awkward_videos, name):
    for size in ((224, 224), 30):
        found, right = assert_near_exact(awkward_videos / name, size=size, sample="every:7")
        assert numbers(found) == numbers(right)


@pytest.mark.parametrize(
    "options",
    [
        "-pix_fmt yuvj420p",
        "-color_range pc -colorspace bt709",
        "-pix_fmt yuv420p10le -colorspace bt2020nc",
        "-pix_fmt yuv422p -colorspace fcc",
        "-flags +ildct+ilme",
        "-pix_fmt gray",
    ],
)
def test_colour_is_read_as_the_exact_conversion_reads_it(tmp_path, options):
    assert_near_exact(scene(tmp_path / "a.mp4", f"{options} -frames:v 3"), size=(112, 112))


@pytest.mark.parametrize("source", ["testsrc2=320x240", "life=s=320x240:seed=1"])
def test_sharp_edges_of_colour_or_brightness_keep_the_bound(tmp_path, source):
    awkward.ffmpeg(
        f"-f lavfi -i {source} -frames:v 8 -pix_fmt yuv420p -c:v libx264",
        path := tmp_path / "a.mp4",
    )
    assert_near_exact(path, size=(224, 224))


@pytest.mark.parametrize(
    "options",
    [
        "-crf 45 -g 30 -bf 0",
        "-crf 51 -sc_threshold 0",
        "-c:v libx265 -x265-params log-level=none -crf 40",
    ],
)
def test_a_low_bit_rate_keeps_the_bound_whatever_else_is_asked(tmp_path, options):
    every, _ = assert_near_exact(path := scene(tmp_path / "a.mp4", options), size=128)
    some = rd.FrameReader(precision="fast", size=128).get_frames_at(path, [37, 5])
    np.testing.assert_equal(some.numpy(), [pixels(every)[37], pixels(every)[5]])


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize("width", [320, 360, 214])
def test_vivid_noise_keeps_the_bound_under_every_interpolation(tmp_path, width, interpolation):
    noise = f"-f lavfi -i color=gray:{width}x120,noise=alls=100:allf=t,eq=contrast=3:saturation=3"
    awkward.ffmpeg(f"{noise} -frames:v 2 -pix_fmt yuv420p -c:v ffv1", path := tmp_path / "a.mkv")
    for size in (32, (100, 200), 150):
        assert_near_exact(path, size=size, interpolation=interpolation)
    assert_near_exact(path, crop=64, random_resized_crop=True, interpolation=interpolation)


@pytest.mark.parametrize("width", [640, 602])
def test_a_crop_is_cut_before_it_is_converted_and_keeps_the_bound(tmp_path, width, monkeypatch):
    bars = f"-f lavfi -i color=gray:{width}x360,geq=128+999*sin(X+Y/9):255*random(1):128"
    awkward.ffmpeg(f"{bars} -frames:v 6 -pix_fmt yuv420p -c:v ffv1", path := tmp_path / "a.mkv")
    converted, convert = [], swscale.part_of

    def noting(picture, rows, columns):
        converted.append(columns.stop - columns.start)
        return convert(picture, rows, columns)

    monkeypatch.setattr(swscale, "part_of", noting)
    assert_near_exact(path, size=200, crop=100)
    assert len(converted) == 6
    assert max(converted) < 0.8 * width
    for size in (None, 360, 255, 100, (90, 211)):
        assert_near_exact(path, size=size, crop=(64, 77), random_crop=True, random_flip=True)
        assert_near_exact(path, size=size, crop=(64, 77))
        assert_near_exact(path, size=size, crop=48, random_resized_crop=True)


@pytest.mark.parametrize("options", [{"size": 128, "random_flip": True}, {"random_crop": True}])
def test_a_crop_has_the_same_pixels_on_threads_and_in_any_number_of_clips(tmp_path, options):
    path = scene(tmp_path / "a.mp4", "-g 8")
    options = options | {"precision": "fast", "crop": 112}
    first = None
    for count, threads in ((1, 1), (1, 2), (60, 1)):

        def sample(timeline, rng, count=count):
            return [[3, 20, 37]] * count

        sample.clip_length = 3
        table = rd.FrameReader(sample=sample, num_threads=threads, **options).read([path])
        first = pixels(table, "clip")[0] if first is None else first
        np.testing.assert_equal(pixels(table, "clip")[0], first)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_borders_and_stripes_keep_the_bound_at_any_shape(dtype):
    random, white = np.random.default_rng(0), np.iinfo(dtype).max
    for _ in range(60):
        height, width, *shape = (2 ** random.uniform(0, [10, 10, 8, 8])).astype(int).tolist()
        image = np.zeros((height, width, 3), dtype)
        image[1:-1, 1:-1, 0] = white
        image[..., 1] = np.arange(width) // random.integers(1, 9) % 2 * white
        image[..., 2] = random.integers(0, 2, (height, width)) * white
        exact = resize.resized(image, tuple(shape), "bilinear", antialias=True)
        error = (swscale.bilinear(swscale.split(image), tuple(shape)) / white - exact / white) ** 2
        assert error.mean() < 10 ** (-38 / 10), (height, width, shape)


@pytest.mark.parametrize("backend", ["auto", "pyav"])
@pytest.mark.parametrize("options", ["-pix_fmt yuv420p10le", "-flags +ildct+ilme"])
def test_the_bound_holds_where_the_back_ends_differ(tmp_path, options, backend):
    cells = "-f lavfi -i life=s=80x60:seed=1:life_color=red:death_color=blue,scale=160:120"
    awkward.ffmpeg(f"{cells} -frames:v 2 -pix_fmt yuv420p {options}", path := tmp_path / "a.mp4")
    for interpolation in ("bilinear", "bicubic", "nearest"):
        assert_near_exact(path, size=100, interpolation=interpolation, backend=backend)


def test_filters_drop_the_same_rows(tmp_path):
    path = scene(tmp_path / "a.mp4", "-crf 45 -pix_fmt yuv420p10le")
    measured = rd.FrameReader(measure="sharpness", size=128).read([path])["sharpness"].to_pylist()
    for threshold in sorted(measured)[10:30:5]:  # A frame lies exactly on each.
        found, right = (
            rd.FrameReader(precision=each, size=128, drop={"blurred": threshold}).read([path])
            for each in ("fast", "exact")
        )
        assert found.equals(right)
        assert 0 < len(found) < 40


@pytest.mark.slow
def test_a_worker_needs_no_torch(plain, tmp_path):
    script = f"""
import sys, raydecode as rd
from raydecode.options.models import JobOptions
from raydecode.runtime.worker import prepare_process
prepare_process(JobOptions(precision="fast", size=64))
report = rd.extract([{plain!r}], "out", precision="fast", size=64, num_actors=0)
print(report.frames, "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"100", b"False"], done.stderr
