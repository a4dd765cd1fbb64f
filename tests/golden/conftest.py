"""Golden tests: they compare the public API's results with those that the releases gave."""

import lzma
import shutil

import pytest

from tests.golden import inputs, second_release
from tests.golden.expected import DATA, Golden
from tests.support.s3 import Bucket


@pytest.fixture(scope="session")
def golden(request):
    return _recording(request) or Golden()


@pytest.fixture(scope="session")
def second_golden(request):
    return _recording(request) or Golden(second_release.DATA)


def _recording(request):
    return getattr(request.config.pluginmanager.get_plugin("recorder"), "golden", None)


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """A folder of the committed videos, and of files that are made from them."""
    folder = tmp_path_factory.mktemp("videos")
    for source in (DATA / "videos", DATA.parent / "stored" / "videos"):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    for name, content in inputs.derived_files().items():
        (folder / name).write_bytes(content)
    (folder / "large.mp4").write_bytes(lzma.decompress((DATA / "large.mp4.xz").read_bytes()))
    return folder


@pytest.fixture(scope="session")
def bucket(_s3_servers, videos):
    """Stored folders hold absolute URIs and ETags. In this bucket, both are always the same."""
    bucket = Bucket("golden", *_s3_servers)
    bucket.client.create_bucket(Bucket=bucket.name)
    bucket.put("videos", videos)
    bucket.put("lerobot", inputs.LEROBOT / "v2.1")
    for name, content in inputs.listed_files().items():
        bucket.put(name, content)
    return bucket


@pytest.fixture(scope="session")
def second_bucket(_s3_servers):
    bucket = Bucket("second", *_s3_servers)
    bucket.client.create_bucket(Bucket=bucket.name)
    bucket.put("videos", DATA / "videos")
    bucket.put(f"videos/{second_release.CUT}", second_release.DATA / second_release.CUT)
    return bucket


@pytest.fixture(scope="session")
def memory_store():
    """The listed manifests on a store that, like a local disk, has no ETags."""
    import fsspec

    store = fsspec.filesystem("memory")
    store.pipe({f"/golden/{name}": content for name, content in inputs.listed_files().items()})
    yield
    store.rm("/golden", recursive=True)
