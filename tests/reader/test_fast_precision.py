import subprocess
import sys

import numpy as np
import pytest

import raydecode as rd
from raydecode.video.convert import FastRgb
from tests.support import awkward
from tests.support.tables import assert_same_but_pixels, numbers, pixels, psnrs
from tests.video.engine import opened


def assert_near_exact(path, **options):
    options |= {"on_error": "keep", "backend": "pyav"}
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
        "-pix_fmt yuv422p -colorspace ycgco",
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
    ("options", "size", "skips"),
    [
        ("-g 20", 112, "all"),
        ("-g 20", 224, None),
        ("-crf 51 -sc_threshold 0", 112, "noref"),
        ("-c:v libx265 -x265-params log-level=none -crf 40", 112, "noref"),
    ],
)
def test_the_loop_filter_is_skipped_only_where_it_cant_show(tmp_path, options, size, skips):
    with opened(path := scene(tmp_path / "a.mp4", options)) as video:
        assert FastRgb(size).skips_loop_filter(video.index) == skips
    every, _ = assert_near_exact(path, size=size)
    some = rd.FrameReader(precision="fast", size=size).get_frames_at(path, [37, 5])
    np.testing.assert_equal(some.numpy(), [pixels(every)[37], pixels(every)[5]])


@pytest.mark.parametrize("option", [{"backend": "torchcodec"}, {"device": "cuda"}])
def test_what_fast_cant_go_with_is_refused(option):
    with pytest.raises(rd.OptionError, match="precision fast"):
        rd.FrameReader(precision="fast", **option)


@pytest.mark.slow
def test_a_worker_needs_no_torch(plain, tmp_path):
    script = f"""
import sys, raydecode as rd
from raydecode.options.models import JobOptions
from raydecode.pipeline.worker import prepare_process
prepare_process(JobOptions(precision="fast", size=64))
report = rd.extract([{plain!r}], "out", precision="fast", size=64, num_actors=0)
print(report.frames, "torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"100", b"False"], done.stderr
