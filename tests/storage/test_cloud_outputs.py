"""Writing to gs:// and az://, through their real clients."""

from pathlib import Path

import pytest

import raydecode as rd
from raydecode.output.read import part_of
from raydecode.output.record import RunRecord
from raydecode.storage.folder import Folder, Forbidden
from tests.support.cloud import serving

pytestmark = pytest.mark.slow
JOB = {"backend": "pyav", "sample": rd.Uniform(1), "size": (8, 8)}


@pytest.fixture(params=["gs", "az"])
def cloud(request):
    with serving(request.param) as server:
        yield server


@pytest.fixture
def folder(cloud):
    return Folder(f"{cloud.root}/out", cloud.options)


def names_in(folder):
    """Of the video of each sample in the folder's parts."""
    record = RunRecord.load(folder)
    parts = [part_of(folder, record, name) for name in folder.sizes() if name.startswith("part-")]
    tables = [table for part in parts for table in part.stored(["uri"])]
    return sorted(Path(uri).stem for table in tables for uri in table["uri"].to_pylist())


def test_a_folder_shows_what_another_process_wrote_or_deleted(cloud, folder):
    cloud.put("out2/other", b"")
    cloud.put("out/in2", b"")
    assert (folder.sizes(), folder.sizes("in"), folder.files_under("in")) == ({"in2": 0}, {}, {})
    assert folder.read("in/0") is None
    names = [f"in/{number}" for number in range(9)]
    for name in names:
        cloud.put(f"out/{name}", b"ab")
    assert folder.sizes("in") == dict.fromkeys(names, 2)
    assert ([*folder.files_under("in")], folder.read("in/0"), folder.read("in2")) == (
        names,
        b"ab",
        b"",
    )
    del cloud.objects["out/in/0"]
    folder.delete(names[:8])
    assert folder.sizes("in") == {"in/8": 2}


@pytest.mark.parametrize("size", [1, 65 << 20], ids=["whole", "in pieces"])
def test_only_the_first_writer_creates_a_file(cloud, folder, size):
    def publish(byte):
        with folder.draft() as draft:
            draft.sink.write(byte * size)
            return draft.publish("a", only_if_new=True)

    assert (publish(b"1"), publish(b"2")) == (True, False)
    assert not folder.write("a", b"3", only_if_new=True)
    assert cloud.objects == {"out/a": b"1" * size}
    assert folder.write("a", b"4")
    assert folder.read("a") == b"4"


@pytest.mark.parametrize("status", [401, 403])
def test_a_refused_write_is_not_tried_again(cloud, folder, status):
    cloud.refusal = status, "AuthorizationPermissionMismatch"
    with pytest.raises(Forbidden, match="out/a: can't write it"):
        folder.write("a", b"1")
    assert cloud.requests == 1


def test_a_missing_bucket_is_no_outage(cloud):
    with pytest.raises(rd.StorageError, match="can't write"):
        Folder(f"{cloud.root}-gone/out", cloud.options).write("a", b"1")
    assert cloud.requests == 1


@pytest.mark.parametrize(
    ("cloud", "name"), [("gs", "images"), ("az", "parquet")], indirect=["cloud"]
)
def test_a_run_resumes_retries_and_appends(cloud, folder, plain, name):
    video, options = Path(plain).read_bytes(), {"num_actors": 0, "format": name}

    def extract(**how):
        source, out = f"{cloud.root}/videos", folder.location
        return rd.extract(source, out, storage_options=cloud.options, **JOB, **options, **how)

    cloud.put("videos/a.mp4", video)
    cloud.put("videos/b.mp4", video)
    assert extract().frames == 2

    lost = max(name for name in cloud.objects if name.startswith("out/part-"))
    del cloud.objects[lost]
    assert (extract().units_run, names_in(folder)) == (1, ["a", "b"])

    cloud.put("videos/c.mp4", video)
    assert (extract(append=True).rows_added, names_in(folder)) == (1, ["a", "b", "c"])

    rows = [f"{cloud.root}/videos/{name}.mp4" for name in "abcd"]
    job = {"storage_options": cloud.options, **JOB, **options}
    assert rd.extract(rows, folder.location, overwrite=True, **job).errors == 1
    cloud.put("videos/d.mp4", video)
    assert rd.extract(rows, folder.location, retry_errors=True, **job).errors == 0
    assert names_in(folder) == list("abcd")


@pytest.mark.parametrize("cloud", ["gs"], indirect=True)
def test_the_driver_sees_what_actors_retried_and_appended(cloud, folder, plain, ray_cluster):
    video, job = Path(plain).read_bytes(), {"storage_options": cloud.options, **JOB}
    rows = [cloud.put("a.mp4", video), f"{cloud.root}/b.mp4"]
    assert rd.extract(rows, folder.location, num_actors=0, **job).errors == 1
    rows[1:] = cloud.put("b.mp4", video), cloud.put("c.mp4", video)
    report = rd.extract(rows, folder.location, append=True, retry_errors=True, num_actors=1, **job)
    assert (report.errors, report.rows_added, names_in(folder)) == (0, 1, ["a", "b", "c"])


def test_an_index_and_proxies_grow(cloud, plain):
    how = {"storage_options": cloud.options, "backend": "pyav"}
    index, proxies = f"{cloud.root}/index", f"{cloud.root}/proxies"
    for name in "ab":
        cloud.put(f"videos/{name}.mp4", Path(plain).read_bytes())
        rd.build_index(f"{cloud.root}/videos", index, num_actors=0, **how)
        rd.build_proxies(f"{cloud.root}/videos", proxies, size=32, num_actors=0, **how)
    for stored, hits in (({"index": index}, "index_hits"), ({"proxies": proxies}, "proxy_hits")):
        reader = rd.FrameReader(sample="uniform:1", size=16, **stored, **how)
        assert len(reader.read(f"{cloud.root}/videos")) == getattr(reader.stats, hits) == 2
