"""Very wide manifests, numbers that a float would change, and file names that aren't UTF-8."""

import json
import os
import shutil

import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.manifest import open_manifest
from tests.manifest.reading import columns_of, write
from tests.support.stored import as_of_first_version
from tests.support.tables import in_order, numbers

LONG = "20240101.123456789012"
HERE = {"sample": "uniform:1", "backend": "pyav", "num_actors": 0}


def wide(count):
    names = [f"c{number}" for number in range(count)]
    return f"uri,{','.join(names)}\na.mp4,{','.join(map(str, range(count)))}\n"


def test_20000_columns_are_read_and_many_more_are_refused(tmp_path):
    columns = columns_of(write(tmp_path / "m.csv", wide(20_000)))
    assert (len(columns), columns["c19999"]) == (20_001, [19_999])
    with pytest.raises(rd.ManifestError, match="60,001 columns, and the limit is 50,000"):
        open_manifest(write(tmp_path / "m.csv", wide(60_000)))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("in_memory", [False, True])
def test_keys_that_differ_by_row_are_refused_past_the_limit(tmp_path, nested, in_memory):
    def manifest(count):
        extras = [{f"id{number}": number} for number in range(count)]
        rows = [{"uri": "a.mp4", **({"meta": each} if nested else each)} for each in extras]
        return rows if in_memory else write(tmp_path / "m.jsonl", "\n".join(map(json.dumps, rows)))

    columns = columns_of(manifest(300))
    assert (columns["meta"][7]["id7"] if nested else columns["id7"][7]) == 7
    with pytest.raises(rd.ManifestError, match="different keys"):
        open_manifest(manifest(20_000))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ([LONG, "1.5"], [LONG, "1.5"]),
        (["0.1234567890123456789", "2"], ["0.1234567890123456789", "2"]),
        (["0.30000000000000004", "1.10"], [0.1 + 0.2, 1.1]),
        (["0.10000000000000001", "1.0000000000000000000"], [0.1, 1.0]),
    ],
)
def test_a_number_that_a_float_would_round_stays_text(tmp_path, cells, values):
    csv = "uri,x\n" + "".join(f"a.mp4,{cell}\n" for cell in cells)
    lines = "".join(f'{{"uri": "a.mp4", "x": {cell}}}\n' for cell in cells)
    assert columns_of(write(tmp_path / "m.csv", csv))["x"] == values
    assert columns_of(write(tmp_path / "m.jsonl", lines))["x"] == values


@pytest.mark.parametrize(
    "text",
    [
        'uri,label\na.mp4, "dog,cat"\n',
        'uri, label\na.mp4, "dog,cat"\n',
        'uri, label,\na.mp4, "dog,cat",\n',
    ],
)
def test_a_space_before_a_quoted_cell_is_padding(tmp_path, text):
    assert columns_of(write(tmp_path / "m.csv", text)) == {"uri": ["a.mp4"], "label": ["dog,cat"]}


@pytest.mark.parametrize(
    ("planned", "cell", "resumes"),
    [(float(LONG), LONG, True), (" dog ", "dog", True), (1.5, LONG, False), ("cat", "dog", False)],
)
def test_a_released_plan_of_rounded_or_padded_cells_resumes_with_a_warning(
    copies, tmp_path, caplog, planned, cell, resumes
):
    uris, out = copies(4), tmp_path / "out"
    rd.extract({"uri": uris, "id": [planned] * 4}, out, **HERE)
    as_of_first_version(out)
    manifest = write(tmp_path / "m.csv", "uri,id\n" + "".join(f"{uri},{cell}\n" for uri in uris))
    for _ in range(2):
        max((out / "_done").iterdir()).unlink()
        max(out.glob("part-*")).unlink()
        if not resumes:
            with pytest.raises(rd.RunError, match="its rows differ"):
                rd.extract(manifest, out, **HERE)
            return
        assert rd.extract(manifest, out, **HERE).units_run == 1
    assert pq.read_table(out)["id"].to_pylist() == [planned] * 4
    assert "rounded" in caplog.text


@pytest.mark.parametrize("given", ["folder", "file", "list", "python"])
@pytest.mark.parametrize("folder", [b"videos", b"vid\xe9os"])
def test_a_name_that_is_not_utf8_is_read(plain, tmp_path, given, folder):
    (videos := tmp_path / os.fsdecode(folder)).mkdir()
    paths = [videos / os.fsdecode(name) for name in (b"a.mp4", b"caf\xe9.mp4")]
    for path in paths:
        shutil.copy(plain, path)
    listing = write(tmp_path / "list.txt", b"".join(os.fsencode(path) + b"\n" for path in paths))
    manifest = {"folder": videos, "file": paths[1], "list": listing, "python": [*map(str, paths)]}
    report = rd.extract(manifest[given], tmp_path / "out", size=(96, 160), **HERE)
    table = in_order(pq.read_table(tmp_path / "out"))
    assert (report.errors, numbers(table)) == (0, [50] * (1 if given == "file" else 2))
    assert table["uri"][-1].as_py().endswith("caf\\xe9.mp4")
    assert rd.FrameReader(backend="pyav").probe(paths[1]).num_frames == 100


def test_a_quote_after_a_space_is_read_alike_in_every_row(tmp_path):
    assert columns_of(write(tmp_path / "m.csv", 'uri,label\na.mp4, "dog"\n'))["label"] == ["dog"]
    with pytest.raises(
        rd.ManifestError, match="row 3: the header has 3 cells, but this row has fe"
    ):
        open_manifest(write(tmp_path / "m.csv", 'uri,label,n\na.mp4,x,1\na.mp4, "dog,cat"\n'))


@pytest.mark.parametrize("mark", ["^", "]", "\\", " ", ";", "tab"])
@pytest.mark.parametrize("header", [True, False])
def test_a_delimiter_that_is_given_is_the_only_one(plain, tmp_path, mark, header):
    rows = [["uri", "label"]] * header + [[str(plain), "a,b|c"], [str(plain), '"x y"']]
    text = "".join(mark.replace("tab", "\t").join(row) + "\n" for row in rows)
    names = None if header else ["uri", "label"]
    reader = rd.FrameReader(delimiter=mark, column_names=names, sample="uniform:1", backend="pyav")
    assert reader.read(write(tmp_path / "m.csv", text))["label"].to_pylist() == ["a,b|c", "x y"]


@pytest.mark.parametrize("mark", ["", "::", '"', "\n", "x", "§", 3])
def test_a_delimiter_is_one_mark(mark):
    with pytest.raises(rd.OptionError, match="delimiter: must be a tab"):
        rd.FrameReader(delimiter=mark)


def test_a_delimiter_is_only_for_text_tables():
    with pytest.raises(rd.ManifestError, match="delimiter is for CSV"):
        open_manifest(["a.mp4"], delimiter=";")
