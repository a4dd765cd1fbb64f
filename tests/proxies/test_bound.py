"""Every frame keeps the bound under every recipe: by proxy where it can, else from the source."""

import numpy as np
import pytest

import raydecode as rd
from raydecode.stores.proxies import video
from tests.support import awkward, tables
from tests.support.command import invoke
from tests.support.tables import assert_same_but_pixels, pixels

SOURCES = {
    "soft": "mandelbrot=256x144:maxiter=60 -vf hue=s=0.3,gblur=sigma=3",
    "sharp": "testsrc2=256x144",
    "tall": "mandelbrot=90x250:maxiter=60 -vf hue=s=0.3,gblur=sigma=1",
    "burst": "gradients=256x144:seed=1:c0=black:c1=white "
    "-vf noise=alls=100:allf=t:enable=eq(n\\\\,7)",
    "corner": "gradients=256x144:seed=1:c0=gray:c1=white "
    "-vf drawbox=4:4:20:20:red:2,drawbox=10:10:8:8:blue:2",
}
CROPS = {"crop": 32, "random_resized_crop": True, "random_flip": True}
RECIPES = {
    "random resized crop": CROPS,
    "bicubic crop": CROPS | {"interpolation": "bicubic"},
    "small crop": {"size": 64, "crop": 24, "random_crop": True},
    "views": {"size": 56, "crop": 56, "views": 3},
    "squeezed": {"size": (62, 30)},
    "bicubic": {"size": 60, "interpolation": "bicubic"},
    "gray": {"size": 56, "pixel_format": "gray"},
    "gray crop": CROPS | {"pixel_format": "gray"},
    "crop of a size": CROPS | {"size": 56},
    "budget": {"size": rd.PixelBudget(7000, multiple_of=4)},
}


@pytest.fixture(autouse=True)
def _warns_anew(monkeypatch):
    monkeypatch.setattr(video, "_warned", set())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bound")
    for name, source in SOURCES.items():
        options = "-frames:v 20 -pix_fmt yuv420p -crf 12 -threads 1"
        awkward.ffmpeg(f"-f lavfi -i {source} {options}", folder / f"{name}.mp4")
    rd.build_proxies(sorted(folder.glob("*.mp4")), folder / "proxies", size=64, num_actors=0)
    return folder


def psnrs(path, proxies, **options):
    """Each frame's, which is infinite if it came from the source."""
    found, exact = (
        rd.FrameReader(proxies=each, backend="pyav", **options).read([path])
        for each in (proxies, None)
    )
    assert_same_but_pixels(found, exact)
    errors = np.square(np.array(pixels(found), float) - pixels(exact)).mean(axis=(1, 2, 3))
    with np.errstate(divide="ignore"):
        return 10 * np.log10(255**2 / errors)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", SOURCES)
def test_no_frame_is_under_the_bound(folder, name, recipe):
    found = psnrs(folder / f"{name}.mp4", folder / "proxies", **RECIPES[recipe])
    assert found.min() >= 35
    if name == "soft":
        assert np.isfinite(found).mean() >= 0.5


def test_no_random_crop_of_sharp_colours_is_under_the_bound(folder):
    for seed in range(12):
        assert psnrs(folder / "sharp.mp4", folder / "proxies", seed=seed, **CROPS).min() >= 35


def test_a_crop_comes_by_proxy_only_if_that_has_the_pixels_for_it(folder, caplog):
    def by_proxy(*crop_scale):
        found = psnrs(folder / "soft.mp4", folder / "proxies", crop_scale=crop_scale, **CROPS)
        return np.isfinite(found).tolist()

    assert by_proxy(0.3, 1) == [True] * 20
    assert "build them at size" not in caplog.text
    assert by_proxy(0.05, 0.1) == [False] * 20
    assert "build them at size 112" in caplog.text


@pytest.mark.parametrize(
    "options", [{"interpolation": "nearest"}, {"measure": ["sharpness"]}, {"measure": ["phash"]}]
)
def test_what_a_proxy_would_change_comes_from_the_source(folder, options, caplog):
    assert np.isinf(psnrs(folder / "soft.mp4", folder / "proxies", size=56, **options)).all()
    assert "which a proxy would change" in caplog.text
    assert rd.plan([folder / "soft.mp4"], size=56, num_actors=0, **options).proxy_size is None


def test_plan_names_the_size_that_the_training_recipe_needs(folder):
    path = folder / "soft.mp4"
    assert rd.plan([path], size=224, num_actors=0).proxy_size == 256
    flags = ["--crop", 224, "--random-resized-crop", "--num-actors", 0]
    assert "save this job nothing.\n" in invoke("plan", path, *flags)
    assert "Build them with --size 448" in invoke("plan", path, *flags, "--sample", "uniform:1")


def test_a_proxy_of_hdr_is_tone_mapped_and_passed_over_for_the_stored_values(tmp_path):
    tags = "-color_trc arib-std-b67 -color_primaries bt2020 -colorspace bt2020nc"
    source = f"-f lavfi -i {SOURCES['soft']} -frames:v 5 -pix_fmt yuv420p10le {tags}"
    awkward.ffmpeg(source, path := tmp_path / "hlg.mp4")
    rd.build_proxies([path], proxies := tmp_path / "proxies", size=64, num_actors=0)
    mapped = psnrs(path, proxies, size=56)
    assert 35 <= mapped.min() <= mapped.max() < np.inf
    assert np.isinf(psnrs(path, proxies, size=56, tone_map=False)).all()


def served(path, proxies, **options):
    """Whether every frame came by proxy, within the bound."""
    reader = rd.FrameReader(proxies=proxies, **options)
    found, exact = reader.read([path]), rd.FrameReader(**options).read([path])
    assert_same_but_pixels(found, exact)
    assert min(tables.psnrs(found, exact)) >= 35
    return reader.stats.proxy_misses == 0


def made(path, options):
    awkward.ffmpeg(f"-f lavfi -i {SOURCES['soft']}{options} -frames:v 6 -crf 12", path)
    return path


@pytest.mark.parametrize("matrix", ["bt709", "smpte170m", "bt2020nc"])
def test_a_proxy_gives_the_sources_own_grey(tmp_path, matrix):
    tags = f"-pix_fmt yuv420p -colorspace {matrix} -color_trc bt709"
    path = made(tmp_path / "a.mp4", f",hue=s=2 {tags}")
    rd.build_proxies([path], tmp_path / "p", size=64, num_actors=0)
    assert served(path, tmp_path / "p", size=56, pixel_format="gray")


def test_a_grey_that_rgb_cannot_hold_comes_from_the_source(tmp_path):
    path = made(tmp_path / "a.mp4", ",format=yuv420p,lutyuv=u=16:v=16")
    rd.build_proxies([path], tmp_path / "p", size=64, num_actors=0)
    assert served(path, tmp_path / "p", size=56)
    assert not served(path, tmp_path / "p", size=56, pixel_format="gray")


@pytest.mark.parametrize("aspect", ["4/3", "8/9", "1/2"])
def test_an_anamorphic_videos_proxy_serves_stretched_or_not(tmp_path, aspect):
    path = made(tmp_path / "a.mp4", f",setsar={aspect} -pix_fmt yuv420p")
    rd.build_proxies([path], tmp_path / "p", size=64, num_actors=0)
    for square_pixels in (False, True):
        assert served(path, tmp_path / "p", size=56, square_pixels=square_pixels)


def test_a_proxy_serves_only_the_stream_that_it_was_made_of(tmp_path):
    one, two = (made(tmp_path / f"{n}.mp4", f",{n} -pix_fmt yuv420p") for n in ("null", "vflip"))
    awkward.ffmpeg(f"-i {one} -i {two} -map 0 -map 1 -c copy", path := tmp_path / "both.mkv")
    for built, streams in ((None, [None, 0]), (1, [1])):
        proxies = tmp_path / str(built)
        rd.build_proxies([path], proxies, size=64, stream_index=built, num_actors=0)
        found = [n for n in (None, 0, 1) if served(path, proxies, size=56, stream_index=n)]
        assert found == streams
    with pytest.raises(rd.RunError, match="holds proxies of stream_index 1, not None"):
        rd.build_proxies([path], proxies, size=64, num_actors=0)
