import os
import runpy
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.loopback import loopback_environment
from tests.support import awkward

pytest.register_assert_rewrite("tests.golden.expected")
pytest_plugins = ["tests.support.s3"]

ROOT = Path(__file__).parent.parent
GUARD = ROOT / "tests" / "support" / "loopback_only"


def pytest_configure(config):
    """Ray reads its settings as it is imported, so this comes before any test module."""
    home = Path(tempfile.mkdtemp(prefix="raydecode-home-"))
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    environment = loopback_environment(home)
    os.environ.clear()
    os.environ.update(
        environment,
        PYTHONPATH=os.pathsep.join([str(GUARD), str(ROOT)]),
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        LOOPBACK_REFUSALS=str(home / "refusals.txt"),
    )
    runpy.run_path(str(GUARD / "sitecustomize.py"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that use Ray are slow and go last: once it has started, a process can't fork safely."""

    def stage(item):
        if "ray_cluster" in item.fixturenames or item.get_closest_marker("joins_cluster"):
            return 2
        return 1 if item.get_closest_marker("own_cluster") else 0

    def is_broad(item):
        """One of many files of a corpus or of seeds, or a test with a server."""
        names = getattr(item, "callspec", None) and item.callspec.params.keys()
        has_server = {"s3", "web", "server", "bucket"} & set(item.fixturenames)
        is_of_videos = {"awkward_videos", "made", "readers"} & set(item.fixturenames)
        return has_server or (is_of_videos and names)

    for item in filter(is_broad, items):
        item.add_marker(pytest.mark.slow)
    items.sort(key=stage)
    for item in filter(stage, items):
        item.add_marker(pytest.mark.slow)
        if stage(item) == 1:  # One at a time: two clusters on two cores starve each other.
            item.add_marker(pytest.mark.xdist_group("own cluster"))


@pytest.fixture(scope="session", autouse=True)
def _nothing_leaves_loopback():
    yield
    refusals = Path(os.environ["LOOPBACK_REFUSALS"])
    assert not refusals.exists(), refusals.read_text()


@pytest.fixture(scope="session")
def ray_cluster():
    """Starts Ray for this process. Gives the environment in which a command joins it."""
    import ray

    context = ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    yield {"RAY_ADDRESS": context.address_info["gcs_address"]}
    ray.shutdown()


@pytest.fixture(scope="session")
def awkward_videos(request):
    """The folder of `awkward.VIDEOS`, kept between runs. Don't write to it."""
    script = Path(awkward.__file__)
    folder = request.config.cache.mkdir(f"awkward-{script.stat().st_mtime_ns}")

    def build(entry):
        if not (folder / entry.name).exists():
            awkward.build(entry, folder)

    # Two of pytest's workers start from either end, and so share the work.
    step = -1 if getattr(request.config, "workerinput", {}).get("workerid") == "gw1" else 1
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, awkward.VIDEOS[::step]))
    return folder


@pytest.fixture(scope="session")
def plain(awkward_videos):
    """An ordinary video: 100 frames of 160x96 at 25 fps, with a keyframe every 24."""
    return str(awkward_videos / "h264_moov_first.mp4")


@pytest.fixture
def copies(tmp_path, plain):
    """Makes a folder of so many copies of the ordinary video, and gives their paths."""

    def make(count):
        (tmp_path / "videos").mkdir()
        return [str(shutil.copy(plain, tmp_path / f"videos/{n:03d}.mp4")) for n in range(count)]

    return make


@pytest.fixture(scope="session")
def long_video(tmp_path_factory):
    """3,000 frames of noise at 160x96 in over 2 MB, with a keyframe every 25."""
    path = tmp_path_factory.mktemp("long") / "long.mp4"
    source = "-f lavfi -i testsrc2=size=160x96:duration=120,noise=alls=40:allf=t"
    awkward.ffmpeg(f"{source} -c:v libx264 -preset veryfast -g 25 -b:v 400k", path)
    return str(path)
