"""A file that is replaced in mid-job is noticed, and its two versions are never mixed."""

import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.manifest import open_manifest
from raydecode.manifest.rows import content_versions_in, with_samples
from raydecode.options.models import FrameOptions
from raydecode.output.commit import rows_to_retry
from raydecode.pipeline import extract
from raydecode.reader.engine import Engine
from raydecode.reader.spec import WorkUnit, make_spec
from tests.manifest.reading import tar_of
from tests.support.tables import keys_of

SMALL = {"crop": 16, "backend": "pyav", "num_actors": 0}


def lose_last_unit(out):
    max((out / "_done").iterdir()).unlink()
    max(out.glob("part-*")).unlink()


def test_a_split_video_stays_failed_on_a_retry_until_the_old_file_is_back(long_video, s3, tmp_path):
    rows, options = [s3.put("a.mp4", long_video)], {**SMALL, "storage_options": s3.options}
    assert rd.extract(rows, tmp_path, **options).units == 2
    lose_last_unit(tmp_path)
    s3.put("a.mp4", Path(long_video).read_bytes() + b"\0\0\0\x08free")
    for retry in (False, True):
        report = rd.extract(rows, tmp_path, retry_errors=retry, **options)
        assert (list(report.errors_by_kind), report.units_run) == (["changed"], 1)
    s3.put("a.mp4", long_video)
    assert rd.extract(rows, tmp_path, retry_errors=True, **options).errors == 0
    assert keys_of(pq.read_table(tmp_path)) == [(0, n) for n in range(3000)]


def test_a_small_video_whose_rows_fill_several_units_is_held_to_one_version(
    plain, awkward_videos, tmp_path, monkeypatch
):
    monkeypatch.setattr(extract, "UNIT_BYTES", 1)
    video, out = shutil.copy(plain, tmp_path / "a.mp4"), tmp_path / "out"
    rows = {"uri": [str(video)] * 1100, "frame_index": [n % 50 for n in range(1100)]}
    assert rd.extract(rows, out, **SMALL).units == 2
    lose_last_unit(out)
    shutil.copy(awkward_videos / "h264_cut_copy.mp4", video)
    for retry in (False, True):
        report = rd.extract(rows, out, retry_errors=retry, **SMALL)
        assert (report.samples, report.errors_by_kind) == (550, {"changed": 550})
    shutil.copy(plain, video)
    assert rd.extract(rows, out, retry_errors=True, **SMALL).samples == 1100


def test_a_fresh_copy_of_a_split_local_video_is_the_same_video(long_video, tmp_path):
    video, out = shutil.copy(long_video, tmp_path / "a.mp4"), tmp_path / "out"
    rd.extract(video, out, **SMALL)
    lose_last_unit(out)
    os.utime(video, (1, 1))
    report = rd.extract(video, out, **SMALL)
    assert (report.units, report.units_run, report.samples) == (2, 1, 3000)


def test_a_retry_takes_a_repaired_file_but_not_one_that_was_replaced_halfway():
    (rows,) = open_manifest(["a.mp4", "b.mp4", "c.mp4"]).shards[0].read()
    errors = {
        "row_id": [0, 1, 2],
        "error_kind": ["truncated", "changed", "changed"],
        "sample_start": [5, None, 5],
        "sample_stop": [9, None, 9],
    }
    again = rows_to_retry(with_samples(rows, pa.nulls(3), pa.nulls(3)), pa.table(errors))
    assert content_versions_in(again).is_valid().to_pylist() == [False, False, True]


@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_replaced_shard_never_gives_another_videos_frames(
    store, plain, awkward_videos, s3, tmp_path
):
    def put(*videos):
        data = tar_of({f"{n}.mp4": Path(video).read_bytes() for n, video in enumerate(videos)})
        (tmp_path / "s.tar").write_bytes(data)
        return s3.put("s.tar", data) if store == "s3" else tmp_path / "s.tar"

    options = FrameOptions(sample="uniform:1", storage_options=s3.options)
    manifest = open_manifest(put(plain, plain), storage_options=s3.options)
    (rows,) = manifest.shards[0].read()

    def kinds():
        outcomes = Engine(options, "pyav").read(make_spec(options, manifest), WorkUnit(rows))
        return [each.error.kind if hasattr(each, "error") else "read" for each in outcomes]

    put(plain, plain)
    assert kinds() == ["read", "read"]
    put(awkward_videos / "h264_moov_last.mp4", os.devnull)
    assert kinds() == ["changed", "changed"]


def test_a_shard_that_is_replaced_before_its_sidecars_are_read_stops_the_job(s3):
    url = s3.put("s.tar", tar_of({"0.mp4": b"x", "0.txt": b"cat"}))
    (shard,) = open_manifest(url, storage_options=s3.options).shards
    s3.put("s.tar", tar_of({"0.mp4": b"x", "0.txt": b"dog"}))
    with pytest.raises(rd.ManifestError, match="changed while it was being read"):
        list(shard.read())
