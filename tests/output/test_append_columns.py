"""Append changes no value to fit a folder's columns: it widens them, or refuses."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from tests.support.tiny_videos import OPTIONS, assert_as_fresh, rows_in, video, write


@pytest.fixture
def uris(tmp_path):
    return [write(tmp_path / f"{number}.avi", video(number)) for number in range(3)]


def values_in(out):
    return [row["value"] for row in rows_in(out)[::2]]


@pytest.mark.parametrize("format", ["parquet", "webdataset"])
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([{"a": 1}], [{"a": 2, "b": "x"}], [{"a": 1, "b": None}, {"a": 2, "b": "x"}]),
        ([[{"a": 1}]], [[{"b": 2}]], [[{"a": 1, "b": None}], [{"a": None, "b": 2}]]),
        ([1700000000], [1700000000.123], [1700000000.0, 1700000000.123]),
        (pa.array([0.5], pa.float32()), [1700000000.123], [0.5, 1700000000.123]),
        (pa.array([5], pa.int8()), [300], [5, 300]),
        (pa.array([None], pa.string()), [1.1], [None, 1.1]),
        ([0.5], [5], [0.5, 5.0]),
    ],
)
def test_a_column_is_widened_to_hold_the_old_values_and_the_new(
    old, new, expected, format, uris, tmp_path
):
    out, options = tmp_path / "out", {**OPTIONS, "format": format, "append": True}
    rd.extract(pa.table({"uri": uris[:1], "value": old}), out, **options)
    report = rd.extract(pa.table({"uri": uris[1:2], "value": new}), out, **options)
    assert (repr(values_in(out)), report.stats.videos) == (repr(expected), 1)
    assert len({pq.read_schema(part) for part in out.glob("*.parquet")}) == (format == "parquet")


@pytest.mark.parametrize(
    ("old", "new"),
    [([True], [5]), ([5], [True]), (["v1"], [1.1]), (["v1"], [5]), ([2**60 + 1], [0.5])],
)
def test_values_that_no_one_type_holds_are_refused(old, new, uris, tmp_path):
    rd.extract({"uri": uris[:1], "value": old}, out := tmp_path / "out", **OPTIONS)
    with pytest.raises(rd.RunError, match=r"'value': it is .* no type holds"):
        rd.extract({"uri": uris[1:2], "value": new}, out, append=True, **OPTIONS)
    assert repr(values_in(out)) == repr(old)


def test_a_csv_cell_that_looks_like_a_number_keeps_its_text(uris, tmp_path):
    def append(*cells):
        lines = (f"{uri},{cell}\n" for uri, cell in zip(uris, cells, strict=False) if cell)
        (tmp_path / "m.csv").write_text("".join(["uri,value\n", *lines]))
        return rd.extract(tmp_path / "m.csv", tmp_path / "out", append=True, **OPTIONS)

    append("7")
    assert append("7", "v2").rows_changed == 0
    with pytest.raises(rd.RunError, match=r"string in .* and double in the manifest"):
        append(None, None, "1.10")
    append("7", "v2", "1.10")
    assert values_in(tmp_path / "out") == ["7", "v2", "1.10"]


def test_reordered_columns_are_stored_in_the_folders_order(uris, tmp_path):
    out = tmp_path / "out"
    rd.extract({"uri": uris[:1], "a": [1], "b": ["x"]}, out, **OPTIONS)
    manifest = {"b": ["x", "y"], "uri": uris[:2], "a": [1, 2]}
    assert rd.extract(manifest, out, append=True, **OPTIONS).rows_changed == 0
    max(out.glob("part-*")).unlink()
    assert rd.extract(manifest, out, **OPTIONS).units_run == 1
    assert {tuple(pq.read_schema(p).names[:3]) for p in out.glob("part-*")} == {("uri", "a", "b")}
    assert_as_fresh(out, manifest)


def with_label(frames, rows):
    return {"frame": frames, "seen": rows["label"].to_pylist()}


def test_a_transform_is_run_again_on_a_row_whose_columns_changed(uris, tmp_path):
    options = {**OPTIONS, "transform": with_label, "append": True}
    rd.extract({"uri": uris, "label": [1, 2, 3]}, out := tmp_path / "out", **options)
    assert rd.extract({"uri": uris, "label": [1, 9, 3]}, out, **options).stats.videos == 1
    assert [row["seen"] for row in rows_in(out)[::2]] == [1, 9, 3]


def test_rows_that_name_their_frames_are_relabelled_one_by_one(uris, tmp_path):
    out, options = tmp_path / "out", {**OPTIONS, "sample": None}
    rows = {"uri": uris[:1] * 3, "frame_index": [0, 1, -1], "value": ["a", "b", "c"]}
    rd.extract(rows, out, **options)
    rows["value"][1] = "new"
    assert rd.extract(rows, out, append=True, **options).stats.frames == 0
    assert_as_fresh(out, rows, **options)
    with pytest.raises(rd.RunError, match=r"frame of length 1, but .* clip of length 2"):
        rd.extract({**rows, "frame_index": [[0, 1]] * 3}, out, append=True, **options)
