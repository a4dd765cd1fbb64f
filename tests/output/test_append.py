"""``append=True`` does only what is new, and keeps the other rows and their IDs."""

import os
import shutil

import pytest

import raydecode as rd
from raydecode.output import run
from raydecode.runtime import buckets
from tests.support.awkward import read_number
from tests.support.tables import extracted_rows

HERE = {"sample": "uniform:2", "num_actors": 0, "backend": "pyav"}


def ids_of(out):
    rows = extracted_rows(out)
    assert [read_number(row["frame"]) for row in rows] == [25, 75] * (len(rows) // 2)
    return {row["row_id"]: os.path.basename(row["uri"]) for row in rows}


@pytest.mark.parametrize("format", ["parquet", "images"])
def test_three_videos_more_than_a_hundred_decode_three(
    copies, plain, tmp_path, format, monkeypatch
):
    monkeypatch.setattr(buckets, "BUCKET_ROWS", 40)
    copies(100)
    videos, out, options = (
        tmp_path / "videos",
        tmp_path / "out",
        {"format": format, "append": True, **HERE},
    )
    rd.extract(videos, out, **options)
    before = ids_of(out)
    for name in ("!first", "050b", "last"):
        shutil.copy(plain, videos / f"{name}.mp4")
    report = rd.extract(videos, out, **options)
    assert (report.stats.videos, report.rows_added, report.videos, report.samples) == (
        3,
        3,
        103,
        206,
    )
    assert ids_of(out) == before | {100: "!first.mp4", 101: "050b.mp4", 102: "last.mp4"}
    assert rd.extract(videos, out, format=format, **HERE).units_run == 0


def test_removed_and_changed_rows_are_reported_and_block_nothing(copies, tmp_path, caplog):
    a, b, c, d = copies(4)

    def extract(*rows):
        (tmp_path / "m.csv").write_text(
            "uri,label\n" + "".join(f"{uri},{label}\n" for uri, label in rows)
        )
        report = rd.extract(tmp_path / "m.csv", tmp_path / "out", append=True, **HERE)
        return report.rows_added, report.rows_removed, report.rows_changed

    extract((a, "cat"), (b, "dog"), (c, "cow"))
    assert extract((d, 1), (c, 7), (a, 2), (a, 3)) == (2, 1, 2)
    assert f"--prune deletes them: {b}\n" in caplog.text
    labels = [row["label"] for row in extracted_rows(tmp_path / "out")[::2]]
    assert labels == ["2", "dog", "7", "1", "3"]
    assert extract((a, "cat"), (b, "dog"), (c, "cow"), (d, 1), (a, 3), (a, 3)) == (1, 0, 2)
    assert [row["label"] for row in extracted_rows(tmp_path / "out")[::2]] == [
        "cat",
        "dog",
        "cow",
        "1",
        "3",
        "3",
    ]


def test_what_the_folder_could_not_hold_is_refused_and_nothing_changes(copies, tmp_path):
    a, b = copies(2)
    rd.extract([{"uri": a, "n": 1}], out := tmp_path / "out", **HERE)
    for rows, options, cause in [
        ([{"uri": b, "n": "007"}], {}, "new values of 'n'"),
        ([{"uri": b, "n": True}], {}, "new values of 'n'"),
        ([{"uri": b, "n": 1, "more": 2}], {}, "'more'"),
        ([{"uri": b, "n": 1}], {"size": 8}, "size was unset"),
    ]:
        with pytest.raises(rd.RaydecodeError, match=cause):
            rd.extract(rows, out, append=True, **HERE, **options)
    assert ids_of(out) == {0: "000.mp4"}


def test_an_append_that_died_while_planning_leaves_no_trace(copies, tmp_path, monkeypatch):
    a, b, c = copies(3)
    rd.extract([a], out := tmp_path / "out", **HERE)
    with monkeypatch.context() as patch:
        patch.setattr(run, "update", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            rd.extract([a, b], out, append=True, **HERE)
    rd.extract([c, a], out, append=True, **HERE)
    assert ids_of(out) == {0: "000.mp4", 1: "002.mp4"}


def test_a_folder_that_holds_its_output_is_compared_each_time(copies, long_video, tmp_path):
    first, _ = copies(2)
    videos = tmp_path / "videos"
    options = HERE | {"sample": "clips:2", "format": "images", "encoding": "mp4", "append": True}
    rd.extract(videos, videos / "out", **options)
    shutil.copy(long_video, first)
    report = rd.extract(videos, videos / "out", **options)
    assert (report.rows_added, report.rows_changed, report.samples) == (0, 1, 2)

    moved = videos.rename(tmp_path / "moved")
    report = rd.extract(moved, moved / "out", **options)
    assert (report.rows_moved, report.stats.videos, report.samples) == (2, 0, 2)
