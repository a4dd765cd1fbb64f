import json
import os
import shutil
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ray.data.extensions import ArrowPythonObjectArray, ArrowTensorArray

import raydecode as rd
from raydecode.jobs import extract
from raydecode.manifest import open_manifest
from raydecode.options.models import ExtractOptions
from raydecode.output import dataset_card, layout, receipts
from raydecode.output.plan import saved_units
from raydecode.output.record import RunRecord
from raydecode.reader.spec import make_spec
from raydecode.runtime import buckets
from raydecode.runtime.guard import Protection
from raydecode.storage.folder import Folder
from tests.support import sabotage
from tests.support.tables import assert_true_frames, collected, in_order, keys_of, numbers

on_ray = pytest.mark.usefixtures("ray_cluster")
QUICK = {"sample": "uniform:3", "backend": "pyav", "num_actors": 0}


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def errors_in(folder):
    table = pq.read_table(folder / "_errors").sort_by("row_id")
    return [
        tuple(row.values())
        for row in table.select(["row_id", "sample_start", "sample_stop", "error_kind"]).to_pylist()
    ]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, plain):
    root = tmp_path_factory.mktemp("finished")
    uris = [str(shutil.copy(plain, root / f"{n}.mp4")) for n in range(9)]
    return uris, root / "out", rd.extract(uris, root / "out", **QUICK)


@pytest.fixture
def again(finished, tmp_path):
    """The finished run's manifest, and a copy of its folder."""
    return finished[0], shutil.copytree(finished[1], tmp_path / "out")


@on_ray
def test_a_folder_holds_true_frames_in_few_parts_and_says_what_it_is(finished):
    _, out, report = finished
    assert_true_frames(collected(rd.read_extracted(out)), "pyav")
    assert (report.videos, report.frames, report.errors, report.stats.frames) == (9, 27, 0, 27)
    assert 1 < report.parts == len(list(out.glob("*.parquet"))) < 9
    assert report.bottleneck
    assert errors_in(out) == []
    record = json.loads((out / "_run.json").read_text())
    assert (record["version"], record["complete"], record["backend"]) == (1, True, "pyav")
    assert (record["options"]["sample"], record["totals"]["frames"]) == ("uniform:3", 27)


def test_a_finished_run_is_left_alone_whatever_the_resources(again):
    before = stamps(again[1])
    report = rd.extract(*again, max_open_videos=2, retry_errors=True, **QUICK | {"num_actors": 1})
    assert (report.units_run, report.frames, stamps(again[1])) == (0, 27, before)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"size": 32}, "size was unset and is now 32"),
        ({"sample": sabotage.slow}, "and is now tests.support.sabotage:slow"),
        ({"backend": "torchcodec"}, "backend was pyav and is now torchcodec"),
        ({"rows": slice(1, None)}, "it had 9 rows and now has 8"),
        ({"rows": slice(None, None, -1)}, "its rows differ"),
    ],
)
def test_another_job_is_refused_with_what_changed(again, change, cause):
    (uris, out), options = again, QUICK | change
    before = stamps(out)
    with pytest.raises(rd.RunError, match=cause):
        rd.extract(uris[options.pop("rows", slice(None))], out, **options)
    assert stamps(out) == before


@on_ray
def test_overwrite_deletes_only_what_raydecode_wrote(again):
    uris, out = again
    theirs = [out / "part-0.parquet", out / "_errors/notes.txt", out / "_plan/mine.parquet"]
    for path in theirs:
        path.write_text("mine")
    anew = (layout.RECORD, layout.NO_ERRORS, dataset_card.NAME)
    old = set(stamps(out)) - {*theirs, *(out / name for name in anew)}
    rd.extract(uris[:2], out, overwrite=True, **QUICK | {"sample": "uniform:1"})
    assert all(path.read_text() == "mine" for path in theirs)
    assert not old & set(stamps(out))
    assert numbers(collected(rd.read_extracted(out))) == [50, 50]


@on_ray
def test_a_lost_part_is_noticed_and_made_again(again):
    next(again[1].glob("*.parquet")).unlink()
    with pytest.raises(rd.RunError, match="incomplete"):
        rd.read_extracted(again[1])
    assert 0 < rd.read_extracted(again[1], allow_incomplete=True).count() < 27
    assert rd.extract(*again, **QUICK).units_run == 1
    assert keys_of(pq.read_table(again[1])) == [(row, n) for row in range(9) for n in range(3)]


def test_a_second_run_on_a_folder_in_use_is_refused(again):
    with (
        Folder(again[1], None).claimed(),
        pytest.raises(rd.RunError, match="another run is writing"),
    ):
        rd.extract(*again, **QUICK)


def test_a_newer_format_is_refused_not_misread(again):
    record = again[1] / layout.RECORD
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 3}))
    with pytest.raises(rd.RunError, match="format version 3"):
        rd.read_extracted(again[1])


@pytest.mark.parametrize("on_error", ["skip", "keep"])
def test_retry_errors_tries_only_the_failed_videos(copies, tmp_path, plain, on_error):
    uris, out = copies(3), tmp_path / "out"
    with open(uris[0], "r+b") as file:
        file.truncate(file.seek(0, 2) * 6 // 10)
    shutil.move(uris[1], tmp_path / "away")
    options = QUICK | {"sample": "uniform:4", "on_error": on_error}
    report = rd.extract(uris, out, **options)
    assert errors_in(out) == [(0, 2, 4, "truncated"), (1, None, None, "not_found")]
    assert (report.frames, report.errors_by_kind) == (6, {"truncated": 2, "not_found": 1})
    assert len(pq.read_table(out)) == (9 if on_error == "keep" else 6)

    for uri in uris[:2]:
        shutil.copy(plain, uri)
    report = rd.extract(uris, out, retry_errors=True, **options)
    assert (report.units_run, report.frames, report.errors, errors_in(out)) == (2, 12, 0, [])
    assert in_order(pq.read_table(out))["frame_index"].to_pylist() == [12, 37, 62, 87] * 3


@on_ray
def test_raise_and_max_errors_stop_a_run_that_skip_then_finishes(copies, tmp_path):
    uris, options = [*copies(2), "gone.mp4", "lost.mp4"], {**QUICK, "num_actors": 1}
    with pytest.raises(rd.VideoError, match="does not exist"):
        rd.extract(uris, tmp_path / "out", on_error="raise", **options)
    with pytest.raises(rd.RunError, match="max_errors is 1, and 2 samples failed"):
        rd.extract(uris, tmp_path / "out", max_errors=1, **options)
    assert rd.extract(uris, tmp_path / "out", **options).frames == 6


@on_ray
def test_videos_that_crash_or_hang_fail_alone(awkward_videos, copies, tmp_path):
    poison = [sabotage.SEGFAULTS, sabotage.HANGS]
    uris = [*(str(awkward_videos / name) for name in poison), *copies(10)]
    rd.extract(uris, tmp_path / "out", sample=sabotage.poisoned, backend="pyav", hang_timeout=3)
    assert errors_in(tmp_path / "out") == [(0, None, None, "crashed"), (1, None, None, "timed_out")]
    assert keys_of(pq.read_table(tmp_path / "out")) == [
        (r, n) for r in range(2, 12) for n in (0, 1)
    ]
    messages = pq.read_table(tmp_path / "out/_errors").sort_by("row_id")["error_message"]
    assert "mjpeg_plain.avi: decoding it ended the process with signal 11" in messages[0].as_py()


@on_ray
def test_a_long_video_is_split_at_keyframes_and_decoded_once(long_video, tmp_path):
    rows = [{"uri": long_video, "start": 0.0}, {"uri": long_video, "start": 999.0}]
    rows += [{"uri": long_video, "start": 118.0}] * 8
    report = rd.extract(rows, tmp_path, crop=16, backend="pyav", encoding="tensor")
    assert report.units == 2
    assert (report.videos, report.stats.packets) == (1, 3000)
    # Once to index it while planning, and once to decode it.
    assert report.stats.bytes_read > 1.5 * os.path.getsize(long_video)
    expected = rd.FrameReader(crop=16, backend="pyav", on_error="skip").read(rows)
    assert in_order(pq.read_table(tmp_path)) == expected
    assert errors_in(tmp_path) == [(1, None, None, "out_of_range")]


@on_ray
def test_a_long_video_that_crashes_while_it_is_split_fails_alone(long_video, tmp_path):
    def every_100th_unless_whole(timeline, rng):
        sabotage.die(timeline.num_frames == 3000 and sabotage.ABORTS)
        return range(0, timeline.num_frames, 100)

    twin = shutil.copy(long_video, tmp_path / "twin.mp4")
    rows = [{"uri": long_video, "start": 0.0}, {"uri": str(twin), "start": 4.0}]
    rd.extract(rows, tmp_path / "out", sample=every_100th_unless_whole, crop=16, backend="pyav")
    assert errors_in(tmp_path / "out") == [(0, None, None, "crashed")]
    assert keys_of(pq.read_table(tmp_path / "out")) == [(1, n) for n in range(29)]


@on_ray
def test_a_large_manifest_is_planned_in_buckets_on_ray(copies, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_ROWS", 20)
    frames = np.random.default_rng(0).integers(0, 100, 60)
    report = rd.extract(
        {"uri": copies(6) * 10, "frame_index": frames}, tmp_path / "out", backend="pyav"
    )
    assert (len(list((tmp_path / "out/_plan").iterdir())), report.stats.videos) == (3, 6)
    assert numbers(in_order(collected(rd.read_extracted(tmp_path / "out")))) == frames.tolist()


def test_a_retry_that_was_cut_off_is_finished_even_without_the_flag(copies, tmp_path, monkeypatch):
    uris, out, options = copies(2), tmp_path / "out", {**QUICK, "on_error": "keep"}
    shutil.move(uris[1], tmp_path / "away")
    rd.extract(uris, out, **options)
    shutil.move(tmp_path / "away", uris[1])
    with monkeypatch.context() as patch:  # It dies between its part and its receipt.
        patch.setattr(receipts, "commit", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            rd.extract(uris, out, retry_errors=True, **options)
    assert rd.extract(uris, out, **options).errors == 0
    assert keys_of(pq.read_table(out)) == [(row, n) for row in range(2) for n in range(3)]


@on_ray
def test_a_job_that_cant_start_overwrites_nothing(again):
    before = stamps(again[1])
    with pytest.raises(rd.OptionError, match="no node has that many"):
        rd.extract(*again, overwrite=True, cpus_per_actor=64, **QUICK | {"num_actors": None})
    assert stamps(again[1]) == before


@on_ray
def test_unusual_columns_pass_through_and_a_large_dictionary_isnt_repeated(plain, tmp_path):
    ids = pa.array([f"{number:0100d}" for number in range(5000)]).dictionary_encode()
    rows = pa.table(
        {
            "uri": pa.array([plain] * 2, pa.string_view()),
            "id": ids.take([4000, 7]),
            "box": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8).reshape(2, 2, 2)),
            "rays": ArrowTensorArray.from_numpy(np.ones((2, 1, 3))),
        }
    )
    rd.extract(rows, tmp_path, sample="uniform:1", backend="pyav", num_actors=1)
    table = in_order(pq.read_table(tmp_path))
    assert table["rays"].type == rows["rays"].type
    names = ["uri", "id", "box"]
    assert table.select(names).to_pylist() == rows.select(names).to_pylist()
    (unit,) = pq.read_table(tmp_path / "_plan")["rows"].to_pylist()
    assert len(unit) < 10_000


def test_a_column_of_python_objects_is_refused(plain, tmp_path):
    rows = pa.table({"uri": [plain], "things": ArrowPythonObjectArray.from_objects([object()])})
    with pytest.raises(rd.ManifestError, match="'things' holds Python objects"):
        rd.extract(rows, tmp_path)


def test_parts_of_different_shapes_never_make_a_complete_run(copies, tmp_path):
    def by_row(frames, rows):
        return frames[:, : 1 + rows["row_id"][0].as_py()]

    uris = copies(2)
    for _ in range(2):
        with pytest.raises(rd.OptionError, match=r"gave uint8\[[12], 8, 3\] and uint8"):
            rd.extract(uris, tmp_path / "out", size=(8, 8), transform=by_row, **QUICK)
    assert not json.loads((tmp_path / "out/_run.json").read_text())["complete"]


@on_ray
def test_read_extracted_fetches_only_the_selected_columns(copies, s3):
    rows = [{"uri": uri, "label": n} for n, uri in enumerate(copies(2))]
    options = {"storage_options": s3.options, "backend": "pyav", "num_actors": 0}
    report = rd.extract(rows, s3.url("out"), **options)
    dataset = rd.read_extracted(s3.url("out"), storage_options=s3.options)
    s3.proxy.clear()
    labels = collected(dataset.select_columns(["label", "frame_index"]))
    assert (labels.schema.names, len(labels)) == (["label", "frame_index"], 200)
    assert s3.proxy.traffic().bytes < report.bytes_written / 4
    frames = collected(dataset.select_columns(["frame"]))
    assert (frames.schema.names, sorted(numbers(frames))) == (["frame"], sorted([*range(100)] * 2))
    assert dataset.count() == 200


def test_a_retry_that_was_committed_is_not_made_again(copies, tmp_path):
    uris, out, options = [*copies(1), "gone.mp4"], tmp_path / "out", QUICK
    rd.extract(uris, out, **options)
    rd.extract(uris, out, retry_errors=True, **options)
    # As if the actor had died before it could answer, so that Ray gave the unit out again.
    folder, checked = Folder(out, None), ExtractOptions(**options)
    record = RunRecord.load(folder)
    (unit,) = (u for u in saved_units(folder, record.run, 0) if "gone.mp4" in str(u.rows["uri"]))
    worker = extract._ExtractWorker(make_spec(checked, open_manifest(uris)), folder, record, {})
    ((receipt, stats, *_),) = worker(replace(unit, attempt=1), Protection.NONE)
    assert (receipt.attempt, receipt.errors, stats.videos) == (1, {"not_found": 1}, 0)


def test_a_released_run_in_which_all_failed_is_replaced_by_one_that_resumes(plain, tmp_path):
    video, out = tmp_path / "late.mp4", tmp_path / "out"
    with pytest.raises(rd.RunError, match="nothing was extracted"):
        rd.extract([video], out, **QUICK)
    record = RunRecord.load(folder := Folder(out, None))
    record.manifest["fingerprint"] = "0" * 64
    replace(record, raydecode="0.1.0").save(folder)
    video.symlink_to(plain)
    assert [rd.extract([video], out, **QUICK).units_run for _ in range(2)] == [1, 0]


def test_a_fast_folder_of_one_named_back_end_refuses_the_other(plain, tmp_path):
    options = QUICK | {"precision": "fast"}
    rd.extract([plain], tmp_path, **options | {"backend": "torchcodec"})
    with pytest.raises(rd.RunError, match="backend was torchcodec"):
        rd.extract([plain], tmp_path, **options | {"backend": "pyav"})
