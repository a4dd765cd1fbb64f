import gzip
import json

import pytest

from raydecode.errors import ManifestError
from raydecode.manifest import open_manifest
from tests.manifest.reading import columns_of, read, requested, table_of, write

ROWS = [
    {"uri": "été.mp4", "timestamp": 62.5, "id": "007", "meta": {"day": "2024-01-02", "n": [1]}},
    {"uri": "b.mp4", "timestamp": 1.0, "id": "2024-01-02", "meta": {"day": None, "n": []}},
]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


CLEAN = lines(ROWS)
AS_SAVED = {
    "clean": CLEAN,
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n"),
    "indented": "".join(json.dumps(row, indent=1) + "\n" for row in ROWS),
    "joined without a line end": CLEAN.replace("}\n{", "}{"),
    "keys in another case": CLEAN.replace('"uri"', '"URI"'),
    "a clock time": CLEAN.replace("62.5", '"00:01:02.5"'),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_values_keep_their_json_types(tmp_path, form):
    table = read(write(tmp_path / "m.jsonl", AS_SAVED[form]))
    assert table.select(list(ROWS[0])).to_pylist() == ROWS


def test_gzip_is_read(tmp_path):
    path = write(tmp_path / "m.jsonl.gz", gzip.compress(CLEAN.encode()))
    assert requested(path, "timestamp") == [[62.5], [1.0]]


def test_a_list_of_times_is_a_clip(tmp_path):
    path = write(tmp_path / "m.jsonl", lines([{"uri": "a.mp4", "timestamp": [0, 0.5]}]))
    assert requested(path, "timestamp") == [[0.0, 0.5]]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([7, "007"], ["7", "007"]),
        ([1, 2.5], [1.0, 2.5]),
        ([None, True], [None, True]),
        ([True, 2.5], ["true", "2.5"]),
        ([1, 2**70 + 1], ["1", str(2**70 + 1)]),
        ([2**53 + 1, 0.5], [str(2**53 + 1), "0.5"]),
        ([{"a": 1}, {"b": "x"}], [{"a": 1, "b": None}, {"a": None, "b": "x"}]),
    ],
)
@pytest.mark.parametrize("apart", [False, True], ids=["one file", "two files"])
def test_a_column_gets_one_type_that_loses_no_value(tmp_path, values, expected, apart):
    rows = [{"uri": "a.mp4", "x": value} for value in values]
    for number, some in enumerate([rows[:1], rows[1:]] if apart else [rows]):
        write(tmp_path / f"{number}.jsonl", lines(some))
    assert columns_of(tmp_path)["x"] == expected


def test_line_ends_do_not_change_how_mixed_values_become_text(tmp_path, small_shards):
    # Where a block ends decides whether 2.0 is cast to "2" or kept as "2.0".
    text = lines({"uri": "a", "x": 2.0 if n % 7 else "z"} for n in range(60))
    for padding in range(24):
        content = "\n" * padding + text
        crlf = write(tmp_path / "a.jsonl", content.replace("\n", "\r\n"))
        assert columns_of(crlf) == columns_of(write(tmp_path / "b.jsonl", content))


def test_a_long_integer_inside_an_object_is_not_rounded(tmp_path):
    path = write(tmp_path / "m.jsonl", lines([{"uri": "a.mp4", "x": {"ids": [2**64 - 1]}}]))
    assert json.loads(columns_of(path)["x"][0]) == {"ids": [2**64 - 1]}


def test_a_long_file_is_cut_into_shards_that_share_its_late_columns(tmp_path, small_shards):
    rows = [{"uri": "a.mp4", "frame_index": n} for n in range(40)]
    rows[-1]["label"] = "cat"
    manifest = open_manifest(write(tmp_path / "m.jsonl", lines(rows)))
    assert max(shard.num_rows for shard in manifest.shards) <= 10
    table = table_of(manifest)
    assert table["frame_index"].to_pylist() == list(range(40))
    assert table["label"].to_pylist() == [None] * 39 + ["cat"]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ('{"uri": "a.mp4",}', "is not a JSON object"),
        ('{"uri": "a.m', "is not a JSON object"),
        ('["a.mp4"]', "is not a JSON object"),
        ("null", "is not a JSON object"),
        ('{"uri": "\\ud800"}', "is not a JSON object"),
        ('{"uri": "a.mp4", "frame_index": 1.5}', "frame_index is 1.5"),
    ],
)
def test_a_bad_line_is_refused_with_its_number(tmp_path, small_shards, last, message):
    path = write(tmp_path / "m.jsonl", '{"uri": "a.mp4"}\n\n' * 9 + last)
    with pytest.raises(ManifestError, match=rf"m\.jsonl, row 19: .*{message}"):
        open_manifest(path)


def test_an_array_may_have_nan_and_a_last_comma(tmp_path):
    path = write(tmp_path / "m.json", '[{"uri": "a.mp4", "x": NaN}, {"uri": "b.mp4", "x": 1e5},]')
    assert str(columns_of(path)["x"]) == "[nan, 100000.0]"
