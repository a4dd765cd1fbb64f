"""Append makes a folder agree with videos that have changed, moved or gone, and names them."""

import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.jobs import extract
from raydecode.jobs.run import run_job
from raydecode.output import run
from raydecode.output.invocation import resumed_call
from raydecode.output.record import RunRecord
from raydecode.reader import versions
from raydecode.storage.folder import Folder
from tests.manifest.reading import tar_of
from tests.support import awkward
from tests.support.tiny_videos import OPTIONS, assert_as_fresh, counted, rows_in, video, write


def append(manifest, out, **options):
    return rd.extract(manifest, out, append=True, **OPTIONS | options)


def ids_in(out, column="uri", storage=None):
    return {row["row_id"]: os.path.basename(row[column]) for row in rows_in(out, storage)}


def die_before_decoding(manifest, out, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr(extract._ExtractWorker, "__call__", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            append(manifest, out, **options)


@pytest.fixture
def videos(tmp_path):
    for number, name in enumerate("abc"):
        write(tmp_path / f"videos/day1/{name}.avi", video(number))
    return tmp_path / "videos"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_replacement_of_the_same_size_and_mtime_is_done_again(is_listed, videos, out, caplog):
    manifest, b = videos if is_listed else sorted(videos.glob("*/*")), videos / "day1/b.avi"
    append(manifest, out)
    before = b.stat()
    b.write_bytes(video(9))
    os.utime(b, ns=(before.st_atime_ns, before.st_mtime_ns))
    os.utime(videos / "day1/c.avi", (1, 1))
    with pytest.raises(rd.RunError, match=r"1 video has changed since .*b\.avi\. Add --append"):
        rd.extract(manifest, out, **OPTIONS)
    report = append(manifest, out)
    assert (report.changes, report.rows_changed) == ({"changed": [str(b)]}, 1)
    assert (report.stats.videos, report.videos, str(b) in caplog.text) == (1, 3, True)
    assert ids_in(out) == {0: "a.avi", 1: "b.avi", 2: "c.avi"}
    assert_as_fresh(out, manifest)
    assert append(manifest, out).units_run == rd.extract(manifest, out, **OPTIONS).units_run == 0


def test_a_large_video_with_another_mtime_is_done_again_in_case(videos, out, monkeypatch):
    monkeypatch.setattr("raydecode.output.append.changes.WHOLE_BYTES", 100)
    append(videos, out)
    os.utime(videos / "day1/a.avi", (1, 1))
    (videos / "day1/b.avi").rename(videos / "d.avi")
    assert rd.extract(videos, out, **OPTIONS | {"append": True}).changes == {
        "moved": [str(videos / "d.avi")],
        "unverified": [str(videos / "day1/a.avi")],
    }


def test_videos_that_were_still_being_copied_or_not_yet_there_are_done_whole(plain, tmp_path, out):
    awkward.ffmpeg(f"-i {plain} -c copy", stream := tmp_path / "a.ts")
    whole, manifest = stream.read_bytes(), [stream, tmp_path / "b.avi", tmp_path / "c.avi"]
    stream.write_bytes(whole[: len(whole) // 376 * 188])
    write(manifest[1], video(1)[:100])
    assert append(manifest, out, sample="every:10").videos_failed == 2
    assert append(manifest, out, sample="every:10").units_run == 0
    for path, data in zip(manifest, (whole, video(1), video(2)), strict=True):
        write(path, data)
    report = append(manifest, out, sample="every:10")
    assert (report.rows_changed, report.errors, report.frames) == (3, 0, 12)


def test_a_split_video_is_split_anew_when_it_changes(long_video, plain, tmp_path, out):
    path, options = Path(shutil.copy(long_video, tmp_path / "a.mp4")), {"crop": 16, "sample": None}
    assert append(path, out, **options).units == 2
    path = path.rename(tmp_path / "b.mp4")
    report = append(path, out, **options)
    assert (report.stats.frames, report.videos, ids_in(out)) == (0, 1, {0: "b.mp4"})
    shutil.copy(plain, path)
    report = append(path, out, **options)
    assert (report.frames, report.videos, ids_in(out)) == (100, 1, {0: "b.mp4"})
    assert_as_fresh(out, path, **options)


@pytest.mark.parametrize("format", ["parquet", "images", "webdataset", "huggingface"])
def test_a_renamed_subfolder_is_neither_decoded_nor_stored_again(format, videos, out):
    append(videos, out, format=format)
    (videos / "day1").rename(videos / "monday")
    report = append(videos, out, format=format)
    assert (report.rows_moved, report.rows_added, report.stats.videos) == (3, 0, 0)
    assert_as_fresh(out, videos, format=format)


@pytest.mark.parametrize("number", [0, 9])
def test_a_new_video_with_an_old_file_name_is_added(number, videos, out):
    append([videos / "day1/a.avi"], out)
    report = append([write(videos / "day2/a.avi", video(number))], out)
    assert (report.rows_added, report.rows_moved, report.videos) == (1, 0, 2)


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_removed_video_is_kept_and_named_until_it_is_pruned(is_listed, videos, out):
    manifest, c = videos if is_listed else sorted(videos.glob("*/*")), videos / "day1/c.avi"
    append(manifest, out)
    before = rows_in(out)
    c.unlink()
    assert (append(manifest, out).changes, rows_in(out)) == ({"removed": [str(c)]}, before)
    assert append(manifest, out, prune=True).changes == {"pruned": [str(c)]}
    assert rows_in(out) == before[:4]
    append([write(videos / "d.avi", video(9))], out)
    assert ids_in(out) == {0: "a.avi", 1: "b.avi", 3: "d.avi"}


def test_prune_refuses_when_no_video_is_there(videos, out):
    append(manifest := sorted(videos.glob("*/*")), out)
    videos.rename(videos.with_name("unmounted"))
    with pytest.raises(rd.RunError, match="none of the manifest's videos is there"):
        append(manifest, out, prune=True)
    assert len(rows_in(out)) == 6


@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_repacked_tar_redoes_only_its_changed_members(store, s3, tmp_path):
    def put(**members):
        data = tar_of({f"{name}.avi": each for name, each in members.items()})
        return s3.put("s.tar", data) if store == "s3" else write(tmp_path / "s.tar", data)

    out, options = s3.url("out") if store == "s3" else tmp_path / "out", s3.options
    append(put(a=video(0), b=video(1), c=video(2)), out, storage_options=options)
    shard = put(new=video(7, 5), c=video(9), b=video(1), a=video(0))
    report = append(shard, out, storage_options=options)
    assert (report.changes["changed"], report.stats.videos) == ([f"{shard}: c.avi"], 2)
    assert ids_in(out, "name", options) == {0: "a.avi", 1: "b.avi", 2: "c.avi", 3: "new.avi"}
    assert_as_fresh(out, shard, storage_options=options)


def test_unfinished_units_of_a_rewritten_tar_read_no_old_offset(tmp_path, out, monkeypatch):
    shard = write(tmp_path / "s.tar", tar_of({"a.avi": video(0), "b.avi": video(1)}))
    die_before_decoding(shard, out, monkeypatch)
    write(shard, tar_of({"b.avi": video(1), "c.avi": video(2)}))
    append(shard, out)
    assert_as_fresh(out, shard)


def test_a_removed_members_failures_are_not_retried_on_what_took_its_place(tmp_path, out):
    rows = {"uri": [str(tmp_path / "blob")] * 2, "offset": [0, 0], "frame_index": [0, 4]}
    write(tmp_path / "blob", video(0, 3).ljust(len(video(1, 5))))
    rows["length"] = [len(video(1, 5))] * 2
    assert append(rows, out, sample=None).errors_by_kind == {"out_of_range": 1}
    write(tmp_path / "blob", video(1, 5))
    other = {"uri": [write(tmp_path / "b.avi", video(2))], "offset": [0], "frame_index": [0]}
    report = append(other | {"length": [len(video(2))]}, out, sample=None, retry_errors=True)
    assert (report.samples, report.errors, report.stats.videos) == (2, 0, 1)


@pytest.mark.parametrize("has_digests", [True, False])
def test_objects_that_were_replaced_or_renamed_are_found(has_digests, s3, monkeypatch):
    if not has_digests:  # As for large ones.
        monkeypatch.setattr("raydecode.reader.engine.version_of", versions.stamp_of)
    out, options = s3.url("out"), {"storage_options": s3.options, "format": "images"}
    a, _, _ = (s3.put(f"videos/{name}.avi", video(number)) for number, name in enumerate("abc"))
    append(s3.url("videos"), out, **options)
    s3.put("videos/a.avi", video(9))
    s3.client.delete_object(Bucket=s3.name, Key="videos/b.avi")
    moved = s3.put("videos/old/z.avi", video(1))
    report = append(s3.url("videos"), out, **options)
    assert (report.changes, report.stats.videos) == ({"changed": [a], "moved": [moved]}, 1)
    assert_as_fresh(out, s3.url("videos"), **options)


@pytest.mark.parametrize(
    ("owner", "step"),
    [(RunRecord, "save_revision"), (extract._ExtractWorker, "__call__"), (run, "finish")],
)
def test_of_two_appends_at_once_one_is_told_to_run_again(owner, step, videos, s3, monkeypatch):
    out, options = s3.url("out"), {"storage_options": s3.options}
    a, b, c = sorted(videos.glob("*/*"))
    append([a], out, **options)

    def after_the_other(*arguments):
        monkeypatch.undo()
        assert append([a, c], out, **options).rows_added == 1
        return getattr(owner, step)(*arguments)

    monkeypatch.setattr(owner, step, after_the_other)
    with pytest.raises(rd.RunError, match="another append changed"):
        append([a, b], out, **options)
    assert "c.avi" in ids_in(out, storage=s3.options).values()
    append([a, b], out, **options)
    assert_as_fresh(out, [a, b, c], **options)


def test_a_moved_table_of_videos_is_not_stored_twice(tmp_path, out):
    table, options = tmp_path / "a.parquet", {"columns": {"data": "bytes"}}
    pq.write_table(pa.table({"bytes": [video(0), video(1)], "n": [0, 1]}), table)
    append(table, out, **options)
    assert append(table, out, **options).units_run == 0
    report = append(table := table.rename(tmp_path / "b.parquet"), out, **options)
    assert (report.rows_moved, report.stats.videos) == (2, 0)
    assert_as_fresh(out, table, **options)


def without_versions(out):
    """As the releases before 0.2 wrote receipts."""
    for path in (out / "_done").iterdir():
        stored = json.loads(path.read_text())
        del stored["versions"]
        path.write_text(json.dumps(stored))


def test_a_folder_that_recorded_no_versions_is_done_again_once(videos, out):
    append(videos, out)
    without_versions(out)
    kept = rows_in(out)[4:]
    write(videos / "day1/a.avi", video(9))
    (videos / "day1/c.avi").unlink()
    (videos / "day1/b.avi").rename(videos / "b.avi")
    report = append(videos, out)
    assert (report.stats.videos, len(report.changes["unverified"])) == (2, 2)
    assert (ids_in(out), rows_in(out)[4:]) == ({0: "a.avi", 1: "b.avi", 2: "c.avi"}, kept)
    assert append(videos, out, prune=True).stats.videos == 0
    assert_as_fresh(out, videos)


def test_a_move_that_such_a_folder_cannot_prove_is_refused(videos, out):
    append([videos / "day1/a.avi"], out)
    without_versions(out)
    (videos / "day1").rename(videos / "day2")
    with pytest.raises(rd.RunError, match=r"can't tell whether .*day1/a.avi has moved"):
        append([videos / "day2/a.avi"], out)
    append([videos / "day2/a.avi"], out, prune=True)
    assert_as_fresh(out, [videos / "day2/a.avi"])


def test_a_new_token_does_not_double_the_rows_of_such_a_folder(web, videos, out):
    url = web.put("a.avi", videos / "day1/a.avi")
    append([f"{url}?0123456789abcdef"], out)  # Their plans had a digest in place of a query.
    without_versions(out)
    with pytest.raises(rd.RunError, match=r"can't tell whether .* has moved to .*a.avi\?id=1,"):
        append(signed := [f"{url}?id=1&token=SECRET"], out)
    append(signed, out, prune=True)
    assert list(ids_in(out).values()) == ["a.avi?id=1"]


@pytest.mark.parametrize("is_tar", [True, False])
def test_a_deleted_image_of_a_removed_video_costs_only_itself(is_tar, videos, out):
    def manifest():
        members = {path.name: path.read_bytes() for path in sorted(videos.glob("*/*"))}
        return write(videos.with_name("s.tar"), tar_of(members)) if is_tar else videos

    append(manifest(), out, format="images")
    (videos / "day1/a.avi").unlink()
    append(manifest(), out, format="images")
    before = rows_in(out)
    for row in (before[0], before[2]):
        (out / row["file_name"]).unlink()
    assert append(manifest(), out, format="images").errors_by_kind == {"not_found": 1}
    assert counted(rows_in(out)) == counted(before[1:])


def test_resume_finishes_a_killed_prune_and_never_prunes_itself(videos, out, monkeypatch):
    append(videos, out)
    (videos / "day1/a.avi").unlink()
    die_before_decoding(videos, out, monkeypatch, prune=True)
    source, options = resumed_call(RunRecord.load(Folder(out, None)), {})
    assert (options.prune, run_job(extract.Extraction, source, out, options).samples) == (False, 4)


def test_a_replaced_camera_file_redoes_its_steps(tmp_path, out):
    root = shutil.copytree(Path(__file__).parents[1] / "data/lerobot/v2.1", tmp_path / "robot")
    options = {"sample": None, "crop": 8}
    append(root, out, **options)
    top, wrist = sorted(root.glob("videos/*/*/episode_000000.mp4"))
    shutil.copy(top, wrist)
    report = append(root, out, **options)
    assert (report.rows_changed, report.changes) == (10, {"changed": [str(wrist)]})
    root = root.rename(tmp_path / "moved")
    assert append(root, out, **options).stats.frames == 0
    assert_as_fresh(out, root, **options)


def test_signed_urls_are_compared_and_relabelled_without_their_secrets(web, out):
    a, b = (web.put(f"{name}.avi", video(number)) for number, name in enumerate("ab"))
    append({"uri": [f"{a}?sig=SECRET-1", f"{b}?sig=SECRET-1"], "n": [1, 2]}, out)
    web.put("b.avi", video(9, 5))
    manifest = {"uri": [f"{b}?sig=SECRET-2", f"{a}?sig=SECRET-2"], "n": [2, 0.5]}
    assert append(manifest, out).changes == {"changed": [b], "relabelled": [a]}
    assert rd.extract(manifest, out, **OPTIONS).units_run == 0
    assert {(row["uri"], row["n"]) for row in rows_in(out)} == {(a, 0.5), (b, 2)}
    assert_as_fresh(out, manifest)


@pytest.mark.parametrize(
    "options",
    [
        {"on_error": "keep", "size": (8, 8)},
        {"sample": "clips:2", "encoding": "mp4", "format": "webdataset"},
        {"sample": "clips:2", "format": "images"},
        {"sample": "clips:2", "format": "huggingface"},
    ],
)
def test_clips_and_null_rows_move_too(options, videos, out):
    write(videos / "day1/bad.avi", b"<html>")
    append(videos, out, **options)
    (videos / "day1").rename(videos / "day2")
    assert append(videos, out, **options).stats.frames == 0
    assert_as_fresh(out, videos, **options)


def test_actors_bring_a_folder_into_line(videos, out, ray_cluster):
    append(videos, out)
    write(videos / "day1/a.avi", video(9))
    (videos / "day1/b.avi").rename(videos / "b.avi")
    (videos / "day1/c.avi").unlink()
    assert append(videos, out, num_actors=1, prune=True).stats.videos == 1
    assert append(videos, out).units_run == 0
    assert_as_fresh(out, videos)


def test_a_run_that_replaces_an_older_one_without_samples_has_todays_defaults(videos, out):
    with pytest.raises(rd.RunError, match="nothing was extracted"):
        append([videos / "missing.avi"], out)
    stored = json.loads((out / "_run.json").read_text())
    del stored["options"]["tone_map"]
    (out / "_run.json").write_text(json.dumps(stored))
    assert rd.extract(videos, out, **OPTIONS).samples == 6
    assert RunRecord.load(Folder(out, None)).options["tone_map"] is True


@pytest.mark.parametrize("backends", [("pyav", "auto"), ("auto", "pyav")])
def test_a_fast_folder_keeps_its_colours_whether_or_not_pyav_is_named(backends, tmp_path, out):
    source = "-f lavfi -i testsrc=s=64x48:d=0.04 -pix_fmt yuv420p10le -c:v libx264 -threads 1"
    awkward.ffmpeg(f"{source} -chroma_sample_location topleft", first := tmp_path / "0.mkv")
    uris = [first, *(shutil.copy(first, tmp_path / f"{n}.mkv") for n in (1, 2))]
    for count, backend in enumerate([*backends, backends[1]], 1):
        append(uris[:count], out, backend=backend, precision="fast")
    append(uris[:1], other := tmp_path / "other", backend=backends[1], precision="fast")
    frames = [row["frame"] for row in rows_in(out)]
    assert frames == frames[:1] * 3
    assert frames[0] != rows_in(other)[0]["frame"]


def test_an_append_raises_the_version_past_what_the_first_release_reads(videos, out):
    for number, version in enumerate((1, 2)):
        write(videos / f"{number}.avi", video(number + 5))
        append(videos, out)
        assert json.loads((out / "_run.json").read_text())["version"] == version
