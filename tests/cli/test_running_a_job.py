"""What a job says of itself, and ``status``, ``errors`` and ``resume``."""

import csv
import io
import json
import os
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.video import synthetic
from tests.support.command import invoke, run
from tests.support.tables import in_order, keys_of

HERE = ["--backend", "pyav", "--num-actors", 0]
STORED = Path(__file__).parents[1] / "data/stored"
ODD_NAME = 'a, "b"\n\x1b[2Jé.mp4'


def status_of(out):
    return json.loads(invoke("status", out, "--json"))


def edit_record(out, change):
    record = json.loads((out / "_run.json").read_text())
    change(record)
    (out / "_run.json").write_text(json.dumps(record))


def interrupt(out):
    max(out.glob("_done/*")).unlink()
    edit_record(out, lambda record: record.update(complete=False))


@pytest.fixture
def twelve(copies, tmp_path):
    """Six whole videos, two that are cut short, and four files that are no videos."""
    uris = copies(12)
    for uri in uris[6:8]:
        os.truncate(uri, os.path.getsize(uri) * 6 // 10)
    for uri, text in zip(uris[8:], ["", "", "<html>", "<html>"], strict=True):
        Path(uri).write_text(text)
    os.rename(uris[11], tmp_path / "videos" / ODD_NAME)
    return tmp_path / "videos"


def test_the_summary_and_status_count_files_and_missing_frames(twelve, tmp_path):
    flags = ["--sample", "uniform:8", "--crop", "32x16", "--random-flip", *HERE]
    summary = invoke("extract", twelve, out := tmp_path / "out", *flags)
    frames = len(pq.read_table(out))
    counts = f"6 whole, 2 in part, 4 failed; {96 - frames} frames missing"
    assert f"holds {frames} frames of 8 videos" in summary
    assert f"12 videos: {counts}" in summary
    status = invoke("status", out)
    assert f"12 of 12 done: {counts}" in status
    assert "--sample uniform:8 --crop 32x16 --random-flip --encoding tensor" in status
    assert "errors    empty_file: 2 videos" in status
    kinds = {"truncated": 2, "empty_file": 2, "not_a_video": 2}
    assert status_of(out).items() >= {"state": "complete", "videos_by_error": kinds}.items()


def test_missing_frames_that_cant_be_counted_are_not_counted_as_one(twelve, tmp_path):
    summary = invoke("extract", twelve, out := tmp_path / "out", "--sample", "every:10", *HERE)
    missing = 80 - len(pq.read_table(out))
    assert f"{missing} frames and an unknown number of frames of 4 videos missing" in summary


def test_a_video_whose_every_sample_fails_has_failed(copies, tmp_path):
    (tmp_path / "small.mp4").write_bytes(synthetic.encoded("libx264", 10, (64, 64)))
    uris = [*copies(11), str(tmp_path / "small.mp4")]
    options = {"sample": "clips:2,count=all", "crop": (90, 100), "on_error": "keep"}
    report = rd.extract(uris, tmp_path / "out", num_actors=0, backend="pyav", **options)
    assert (report.videos_whole, report.videos_partial, report.videos_failed) == (11, 0, 1)
    assert report.frames_missing == 2 * report.errors > 2


def test_errors_lists_each_bad_file_once_as_text_or_csv(twelve, tmp_path):
    invoke("extract", twelve, out := tmp_path / "out", "--sample", "uniform:8", *HERE)
    text = invoke("errors", out)
    assert [line.split()[0] for line in text.splitlines()] == ["partial"] * 2 + ["failed"] * 4
    assert "\x1b" not in text
    rows = list(csv.DictReader(io.StringIO(listed := invoke("errors", out, "--csv"))))
    assert [Path(row["uri"]).name for row in rows] == [f"{n:03d}.mp4" for n in range(6, 11)] + [
        ODD_NAME
    ]
    assert sum(int(row["frames_missing"]) for row in rows) == 96 - len(pq.read_table(out))
    assert [row["kind"] for row in json.loads(invoke("errors", out, "--json"))] == [
        row["kind"] for row in rows
    ]
    (tmp_path / "bad.csv").write_text(listed)
    assert rd.plan(tmp_path / "bad.csv", num_actors=0).videos == 6


@pytest.mark.parametrize("manifest", ["videos", "videos/*.mp4", "rows.csv", "videos/000.mp4"])
def test_resume_needs_no_flags_in_any_working_folder(manifest, copies, tmp_path, monkeypatch):
    copies(3)
    (tmp_path / "rows.csv").write_text("path\nvideos/000.mp4\nvideos/001.mp4\n")
    flags = "--sample clips:2,count=2,random --size 40x30 --crop 16 --random-crop --seed 7"
    flags += " --encoding jpeg --quality 50" + " --columns uri=path" * (manifest == "rows.csv")
    monkeypatch.chdir(tmp_path)
    invoke("extract", manifest, "out", *flags.split(), *HERE)
    whole = in_order(pq.read_table(out := tmp_path / "out"))
    interrupt(out)
    status = status_of(out)
    assert (status["state"], status["units_done"]) == ("incomplete", status["units"] - 1)
    monkeypatch.chdir("/")
    monkeypatch.setitem(sys.modules, "ray", None)
    assert json.loads(invoke("resume", out, "--json"))["units_run"] == 1
    assert in_order(pq.read_table(out)) == whole


def test_resume_retries_errors_only_when_asked(twelve, plain, tmp_path):
    invoke(
        "extract", twelve, out := tmp_path / "out", "--sample", "uniform:2", "--overwrite", *HERE
    )
    for video in twelve.iterdir():
        shutil.copy(plain, video)
    assert "Nothing was left to do" in invoke("resume", out)
    assert "holds 24 frames of 12 videos" in invoke("resume", out, "--retry-errors")
    assert invoke("errors", out) == ""


def test_secrets_are_not_stored_and_resume_asks_for_them(plain, s3, tmp_path):
    s3.put("videos/a.mp4", plain)
    storage = ["--storage-options", json.dumps(s3.options | {"token": "hunter2"})]
    invoke(
        "extract",
        s3.url("videos"),
        out := tmp_path / "out",
        "--sample",
        "uniform:2",
        *storage,
        *HERE,
    )
    stored = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert not [s for s in ("hunter2", s3.options["secret"]) if s.encode() in stored]
    interrupt(out)
    with pytest.raises(rd.OptionError, match="give --storage-options"):
        invoke("resume", out)
    assert "Ran 1 of 1 unit" in invoke("resume", out, *storage)


@pytest.mark.parametrize("name", ["sample", "transform"])
@pytest.mark.parametrize("place", ["options", "invocation"])
def test_a_folder_never_makes_us_import_code(name, place, plain, tmp_path, monkeypatch):
    invoke("extract", plain, out := tmp_path / "out", "--sample", "uniform:2", *HERE)
    (tmp_path / "planted.py").write_text("open('imported', 'w').close()\nrun = print")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    values = {name: "planted:run", "overwrite": True}
    edit_record(out, lambda record: record[place].get("values", record[place]).update(values))
    invoke("status", out), invoke("errors", out)
    with pytest.raises(rd.OptionError, match=rf"give --{name} \(it was planted:run"):
        invoke("resume", out)
    assert not (tmp_path / "imported").exists()


def test_resume_takes_the_code_and_the_manifest_that_the_user_names(copies, tmp_path):
    uris, out, sampler = copies(2), tmp_path / "out", "tests.support.sabotage:poisoned"
    (tmp_path / "m.csv").write_text("\n".join(["uri", *uris]))
    rd.extract({"uri": uris}, out, sample=sampler, num_actors=0, backend="pyav")
    interrupt(out)
    with pytest.raises(rd.OptionError, match=r"give --manifest .* and --sample"):
        invoke("resume", out)
    invoke("resume", out, "--sample", sampler, "--manifest", tmp_path / "m.csv")
    assert keys_of(pq.read_table(out)) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_the_releases_folder_has_a_status_and_a_list_of_errors():
    status = status_of(out := STORED / "v1/extraction")
    assert (status["state"], status["videos_failed"]) == ("complete", 1)
    assert status["videos_whole"] == status["videos"] - 1
    assert [line.split()[:2] for line in invoke("errors", out).splitlines()] == [
        ["failed", "not_found"]
    ]


@pytest.mark.parametrize("command", ["status", "errors", "resume"])
def test_a_folder_without_a_run_is_told_so(command, tmp_path):
    with pytest.raises(rd.RunError, match="holds no extraction"):
        invoke(command, tmp_path)


MINE = """
class Odd(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")

def helper():
    raise ERROR

def broken(frames, rows):
    return helper()

def mended(frames, rows):
    return frames
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "error", "actors"),
    [
        ("transform", "KeyError('x')", 0),
        ("sample", "KeyError('x')", 0),
        pytest.param("transform", "Odd(1, 2)", 1, marks=pytest.mark.joins_cluster),
    ],
)
def test_a_failing_function_shows_its_own_traceback_and_the_video(
    flag, error, actors, plain, tmp_path, request
):
    environment = request.getfixturevalue("ray_cluster") if actors else {}
    (tmp_path / "mine.py").write_text(MINE.replace("ERROR", error))
    flags = [f"--{flag}", "mine:broken", "--backend", "pyav", "--num-actors", actors]
    result = run("extract", plain, "out", *flags, cwd=tmp_path, env=environment)
    lines = result.stderr.splitlines()
    assert [line.split()[-1] for line in lines if line.startswith("  File")] == ["broken", "helper"]
    assert lines[-1].startswith(f"Error: the {flag}{'r' * (flag == 'sample')} failed on {plain}: ")
    assert error.partition("(")[0] in lines[-1]


def test_a_mended_transform_needs_no_overwrite_unless_something_was_written(plain, tmp_path):
    options = {"sample": "uniform:2", "num_actors": 0, "backend": "pyav"}
    with pytest.raises(ZeroDivisionError) as caught:
        rd.extract(plain, tmp_path, transform=lambda frames, rows: 1 / 0, **options)
    assert caught.value.__notes__ == [f"The transform failed on {plain}"]
    assert rd.extract(plain, tmp_path, transform=lambda frames, rows: frames, **options).frames == 2
    with pytest.raises(rd.RunError, match="holds a different run"):
        rd.extract(plain, tmp_path, **options)


def test_missing_frames_are_counted_by_the_clip_though_none_came(tmp_path):
    with pytest.raises(rd.RunError, match="nothing was extracted"):
        rd.extract(["gone.mp4"], tmp_path, sample="clips:16,count=2", num_actors=0, backend="pyav")
    assert status_of(tmp_path)["frames_missing"] == 32


def test_a_folder_that_lost_a_video_is_told_how_to_carry_on(twelve, tmp_path, caplog):
    invoke("extract", twelve, out := tmp_path / "out", "--sample", "uniform:1", *HERE)
    (twelve / "010.mp4").unlink()
    with pytest.raises(rd.RunError, match="the manifest changed"):
        invoke("resume", out, "--retry-errors")
    assert "--append" in caplog.text
    assert "0 new rows, 1 removed" in invoke("resume", out, "--append")
