"""The driver's limits count bytes, and a job reads only the columns that it needs."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.manifest import open_manifest, row_sizes
from raydecode.manifest.formats import TABLE_BYTES
from raydecode.output import run_manifest
from raydecode.output.plan import saved_units
from raydecode.runtime import buckets, planner
from raydecode.storage.folder import Folder
from tests.support.tables import in_order, keys_of, numbers

HERE = {"size": (96, 160), "backend": "pyav", "num_actors": 0}


def texts(count, size):
    return [f"{number:0{size}d}" for number in range(count)]


def record_of(out):
    return json.loads((out / "_run.json").read_text())


def units_of(out):
    record, folder = record_of(out), Folder(out, None)
    numbers = range(record["plan"]["buckets"])
    return [unit for number in numbers for unit in saved_units(folder, record["run"], number)]


def lose_a_unit(out):
    max((out / "_done").iterdir()).unlink()
    max(out.glob("part-*")).unlink()


@pytest.mark.parametrize("repeats", [True, False])
def test_long_values_are_read_a_few_at_a_time_however_small_the_file(tmp_path, repeats):
    notes = ["x" * 20_000] * 4000 if repeats else texts(4000, 20_000)
    pq.write_table(pa.table({"uri": ["a.mp4"] * 4000, "notes": notes}), tmp_path / "m.parquet")
    manifest = open_manifest(tmp_path / "m.parquet")
    sizes = [table.nbytes for shard in manifest.shards for table in shard.read()]
    assert sum(sizes) > 80e6 > 1.1 * TABLE_BYTES > max(sizes)
    assert manifest.column_bytes()["notes"] == pytest.approx(80e6, rel=0.1)


def test_a_long_column_that_is_not_kept_is_never_fetched(plain, s3, tmp_path):
    notes = [np.random.default_rng(n).bytes(100_000) for n in range(100)]
    rows = pa.table({"uri": [plain] * 100, "frame_index": range(100), "id": range(100), "n": notes})
    pq.write_table(rows, tmp_path / "m.parquet", use_dictionary=False)
    manifest, out = s3.put("m.parquet", tmp_path / "m.parquet"), tmp_path / "out"
    rd.extract(manifest, out, keep_columns=[], storage_options=s3.options, **HERE)
    assert numbers(in_order(pq.read_table(out))) == list(range(100))
    assert s3.proxy.traffic().bytes < 2e6
    assert record_of(out)["manifest"]["left_out"] == ["n"]
    assert "id" in pq.read_schema(out / "_errors/none.parquet").names


def test_a_run_that_planned_with_every_column_resumes(copies, tmp_path, monkeypatch):
    rows, out = {"uri": copies(4), "notes": texts(4, 5000)}, tmp_path / "out"
    options = {"sample": "uniform:1", "keep_columns": [], **HERE}
    with monkeypatch.context() as patch:
        patch.setattr(run_manifest, "_ERROR_ROW_BYTES", 1 << 30)
        rd.extract(rows, out, **options)
    lose_a_unit(out)
    assert rd.extract(rows, out, **options).units_run == 1
    assert keys_of(pq.read_table(out)) == [(row, 0) for row in range(4)]


@pytest.mark.parametrize("actors", [0, pytest.param(1, marks=pytest.mark.joins_cluster)])
def test_long_rows_make_more_buckets_and_smaller_units(
    copies, tmp_path, monkeypatch, actors, request
):
    if actors:
        request.getfixturevalue("ray_cluster")
    else:  # Ray's workers would not see these.
        monkeypatch.setattr(buckets, "BATCH_BYTES", 50_000)
        monkeypatch.setattr(planner, "UNIT_ROW_BYTES", 20_000)
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100_000)
    frames = np.random.default_rng(0).integers(0, 100, 300).tolist()
    rows, out = (
        {"uri": copies(3) * 100, "frame_index": frames, "n": texts(300, 1000)},
        tmp_path / "o",
    )
    report = rd.extract(rows, out, **HERE | {"num_actors": actors})
    table = in_order(pq.read_table(out))
    assert (numbers(table), table["n"].to_pylist()) == (frames, rows["n"])
    assert (report.videos, report.videos_whole) == (3, 3)
    assert record_of(out)["plan"]["buckets"] == 4
    assert actors or max(unit.rows["n"].nbytes for unit in units_of(out)) < 41_000


def test_a_half_written_plan_keeps_its_number_of_buckets(copies, tmp_path, monkeypatch):
    rows, out = {"uri": copies(8), "notes": texts(8, 1000)}, tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(buckets, "BUCKET_BYTES", 3000)
        rd.extract(rows, out, sample="uniform:1", **HERE)
    record = record_of(out)
    assert record["plan"]["buckets"] > 1
    (out / "_run.json").write_text(json.dumps(record | {"plan": None, "complete": False}))
    shutil.rmtree(out / "_done")
    for path in (*out.glob("part-*"), max((out / "_plan").iterdir())):
        path.unlink()
    rd.extract(rows, out, sample="uniform:1", **HERE)
    assert keys_of(pq.read_table(out)) == [(row, 0) for row in range(8)]


def test_batches_fall_in_the_same_places_however_the_rows_are_chunked():
    table = pa.table({"text": ["x" * n for n in np.random.default_rng(0).integers(0, 300, 200)]})

    def lengths(step):
        tables = (table[at : at + step] for at in range(0, 200, step))
        return [len(rows) for rows, _ in row_sizes.batches(tables, 1000)]

    assert lengths(1) == lengths(7) == lengths(200)
    assert (sum(lengths(7)), len(lengths(7)) > 25) == (200, True)
