"""A file that is replaced in mid-job is noticed, and its two versions are never mixed."""

import os
import shutil
import uuid
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.jobs import extract
from raydecode.manifest import open_manifest
from raydecode.options.models import FrameOptions
from raydecode.reader.engine import Engine
from raydecode.reader.requests import WorkUnit
from raydecode.reader.spec import make_spec
from tests.manifest.reading import tar_of
from tests.support.tables import in_order, keys_of

SMALL = {"crop": 16, "backend": "pyav", "num_actors": 0}


def lose_last_unit(out):
    max((out / "_done").iterdir()).unlink()
    max(out.glob("part-*")).unlink()


def frames_in(out):
    return in_order(pq.read_table(out).filter(pc.is_valid(pc.field("frame"))))


def assert_holds_only(out, manifest, **options):
    """The folder has what a fresh run on the files as they are now gives."""
    fresh = out.with_name(f"fresh-{uuid.uuid4().hex}")
    expected = rd.extract(manifest, fresh, **options)
    assert frames_in(out) == frames_in(fresh)
    assert keys_of(pq.read_table(out)) == keys_of(pq.read_table(fresh))
    report = rd.extract(manifest, out, **options)
    assert (report.units_run, report.frames) == (0, expected.frames)


def test_a_split_video_that_was_replaced_fails_and_a_retry_takes_all_of_the_new_one(
    long_video, plain, s3, tmp_path
):
    rows, options = [s3.put("a.mp4", long_video)], {**SMALL, "storage_options": s3.options}
    out = tmp_path / "out"
    assert rd.extract(rows, out, **options).units == 2
    lose_last_unit(out)
    s3.put("a.mp4", plain)
    report = rd.extract(rows, out, **options)
    assert (report.errors_by_kind, report.units_run) == ({"changed": 1}, 1)
    assert (report.videos_partial, report.frames + report.frames_missing) == (1, 3000)
    report = rd.extract(rows, out, retry_errors=True, **options)
    assert (report.errors, report.frames, report.units_run) == (0, 100, 2)
    assert_holds_only(out, rows, **options)


def test_a_split_video_whose_old_file_is_back_keeps_its_frames(long_video, plain, tmp_path):
    video, out = shutil.copy(long_video, tmp_path / "a.mp4"), tmp_path / "out"
    rd.extract(video, out, **SMALL)
    lose_last_unit(out)
    shutil.copy(plain, video)
    assert rd.extract(video, out, **SMALL).errors
    shutil.copy(long_video, video)
    assert rd.extract(video, out, retry_errors=True, **SMALL).units_run == 1
    assert keys_of(pq.read_table(out)) == [(0, n) for n in range(3000)]


def test_a_redo_that_was_cut_off_is_incomplete_until_any_run_finishes_it(
    long_video, plain, tmp_path, monkeypatch
):
    video, out = shutil.copy(long_video, tmp_path / "a.mp4"), tmp_path / "out"
    rd.extract(video, out, **SMALL)
    lose_last_unit(out)
    shutil.copy(plain, video)
    rd.extract(video, out, **SMALL)
    with monkeypatch.context() as patch:
        patch.setattr(extract, "next_attempt", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            rd.extract(video, out, retry_errors=True, **SMALL)
    with pytest.raises(rd.RunError, match="incomplete: 0 of its 2 units"):
        rd.read_extracted(out)
    assert rd.extract(video, out, **SMALL).frames == 100
    assert_holds_only(out, video, **SMALL)


def test_a_small_video_whose_rows_fill_several_units_is_held_to_one_version(
    plain, awkward_videos, tmp_path, monkeypatch
):
    monkeypatch.setattr(extract, "UNIT_BYTES", 1)
    video, out = shutil.copy(plain, tmp_path / "a.mp4"), tmp_path / "out"
    rows = {"uri": [str(video)] * 1100, "frame_index": [n % 50 for n in range(1100)]}
    assert rd.extract(rows, out, **SMALL).units == 2
    lose_last_unit(out)
    shutil.copy(awkward_videos / "h264_cut_copy.mp4", video)
    report = rd.extract(rows, out, **SMALL)
    assert (report.samples, report.errors_by_kind) == (550, {"changed": 550})
    assert (report.videos_partial, report.videos_failed, report.frames_missing) == (1, 0, 550)
    assert rd.extract(rows, out, retry_errors=True, **SMALL).samples == 1100
    assert_holds_only(out, rows, **SMALL)


@pytest.mark.parametrize(
    "options",
    [
        {"sample": "uniform:8", "crop": 16},
        {"sample": "uniform:8", "crop": 16, "on_error": "keep"},
        {"sample": "every:9", "encoding": "png", "on_error": "keep"},
    ],
)
def test_a_retry_never_joins_the_frames_of_two_files(options, copies, awkward_videos, tmp_path):
    # So many that several share a unit, and a part.
    uris, out = copies(12), tmp_path / "out"
    options = {"backend": "pyav", "num_actors": 0, **options}
    for uri in uris[:3]:
        os.truncate(uri, os.path.getsize(uri) * 6 // 10)
    assert rd.extract(uris, out, **options).videos_partial == 3
    for uri in uris[1:3]:
        shutil.copy(awkward_videos / "h264_cut_copy.mp4", uri)
        report = rd.extract(uris, out, retry_errors=True, **options)
        assert_holds_only(out, uris, **options)
    assert (report.videos_whole, report.videos_partial) == (11, 1)


def test_a_retry_keeps_the_frames_of_a_file_that_has_since_been_spoiled(copies, tmp_path):
    (uri,), out, options = copies(1), tmp_path / "out", {**SMALL, "sample": "uniform:4"}
    os.truncate(uri, os.path.getsize(uri) * 6 // 10)
    rd.extract(uri, out, **options)
    before = frames_in(out)
    Path(uri).write_text("<html>Not found</html>")
    report = rd.extract(uri, out, retry_errors=True, **options)
    assert (frames_in(out), len(before), report.errors_by_kind) == (before, 2, {"not_a_video": 2})


def test_a_fresh_copy_of_a_split_local_video_is_the_same_video(long_video, tmp_path):
    video, out = shutil.copy(long_video, tmp_path / "a.mp4"), tmp_path / "out"
    rd.extract(video, out, **SMALL)
    lose_last_unit(out)
    os.utime(video, (1, 1))
    report = rd.extract(video, out, **SMALL)
    assert (report.units, report.units_run, report.samples) == (2, 1, 3000)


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
