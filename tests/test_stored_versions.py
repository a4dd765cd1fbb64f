"""What earlier releases stored still opens.

``tests/data/stored/vN`` holds an index and an extraction of `ROWS` with `OPTIONS`, as format
version N wrote them. They are never written again: a new version adds a folder. ``v2`` and ``v3``
hold proxies of 64, whose first version is in ``tests/golden``.
"""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.storage import versioned
from tests.support.s3 import Bucket
from tests.support.tables import collected, in_order, keys_of, numbers, psnrs

DATA = Path(__file__).parent / "data" / "stored"
NAMES = ["plain.mp4", "counted.avi", "large.mp4", "missing.mp4"]
ROWS = {"uri": [f"s3://stored/{name}" for name in NAMES], "label": [7, 8, 9, 10]}
OPTIONS = {"sample": rd.Every(60), "size": (48, 80), "backend": "pyav"}
NEWEST = max(versioned.VERSIONS[name] for name in (versioned.RUN_FORMAT, versioned.INDEX_FORMAT))
every_version = pytest.mark.parametrize("version", range(1, NEWEST + 1))


@pytest.fixture(scope="module")
def bucket(_s3_servers):
    """An ETag goes by the content alone, so these are the objects that were read then."""
    bucket = Bucket("stored", *_s3_servers)
    bucket.client.create_bucket(Bucket=bucket.name)
    for video in (DATA / "videos").iterdir():
        bucket.put(video.name, video)
    padding = (3 << 20).to_bytes(4) + b"free".ljust((3 << 20) - 4, b"\0")
    bucket.put("large.mp4", bucket.get("plain.mp4") + padding)
    return bucket


def assert_whole(table):
    table = in_order(table)
    assert keys_of(table) == [(row, n) for row in range(3) for n in (0, 1)]
    assert numbers(table) == table["frame_index"].to_pylist() == [0, 60] * 3
    assert table["label"].to_pylist() == [7, 7, 8, 8, 9, 9]


@every_version
def test_an_extraction_opens_and_is_known_for_the_same_run(version, tmp_path, ray_cluster):
    out = shutil.copytree(DATA / f"v{version}/extraction", tmp_path / "out")
    assert_whole(collected(rd.read_extracted(out)))
    report = rd.extract(ROWS, out, **OPTIONS)
    assert (report.units_run, report.frames, report.errors_by_kind) == (0, 6, {"not_found": 1})


@every_version
def test_an_unfinished_extraction_is_finished(version, bucket, tmp_path):
    out = shutil.copytree(DATA / f"v{version}/extraction", tmp_path / "out")
    for part in sorted(out.glob("part-*"))[:2]:
        part.unlink()
    options = {**OPTIONS, "storage_options": bucket.options, "num_actors": 0}
    report = rd.extract(ROWS, out, retry_errors=True, **options)
    assert (report.units_run, report.errors_by_kind) == (3, {"not_found": 1})
    assert_whole(pq.read_table(out))


@every_version
def test_an_index_is_used(version, bucket):
    index = DATA / f"v{version}/index"
    reader = rd.FrameReader(index=index, storage_options=bucket.options, on_error="skip", **OPTIONS)
    assert_whole(reader.read(ROWS))
    assert (reader.stats.index_hits, reader.stats.stale_indexes) == (3, 0)


@pytest.mark.parametrize("version", range(2, versioned.VERSIONS[versioned.PROXY_FORMAT] + 1))
def test_proxies_serve_a_crop(version, bucket):
    options = {"size": 64, "crop": 56, "sample": rd.Every(9), "storage_options": bucket.options}
    reader, uris = rd.FrameReader(proxies=DATA / f"v{version}/proxies", **options), ROWS["uri"][:2]
    scores = psnrs(reader.read(uris), rd.FrameReader(**options).read(uris))
    assert (reader.stats.proxy_hits, reader.stats.proxy_misses) == (2, 0)
    assert min(scores) > 35


def test_a_build_adds_to_proxies_of_an_earlier_version(bucket, tmp_path):
    folder, uris = shutil.copytree(DATA / "v2/proxies", tmp_path / "proxies"), ROWS["uri"][:3]
    options = {"size": 64, "storage_options": bucket.options}
    rd.build_proxies(uris, folder, num_actors=0, **options)
    record = json.loads((folder / "_proxies.json").read_text())
    assert record["version"] == versioned.VERSIONS[versioned.PROXY_FORMAT]
    assert len(list(folder.glob("*.tar"))) == len(list(DATA.glob("v2/proxies/*.tar"))) + 1
    reader = rd.FrameReader(proxies=folder, sample=rd.Every(9), **options)
    reader.read(uris)
    assert (reader.stats.proxy_hits, reader.stats.proxy_misses) == (3, 0)
