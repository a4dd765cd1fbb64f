"""Annotation files as they are published: ids for paths, no header, JSON arrays."""

import gzip
import json

import pytest

import raydecode as rd
from tests.manifest.reading import columns_of, requested, write


def test_a_template_keeps_ids_as_they_are_written(tmp_path):
    path = write(tmp_path / "m.csv", "id,at\n1.10,7\n2.5,12.0\n,3\n")
    found = columns_of(path, uri_template="v/{id}_{at:03d}.mp4")
    assert found["uri"] == ["v/1.10_007.mp4", "v/2.5_012.mp4", None]
    assert requested(path, "uri", uri_template="{id}.mp4")[0] == str(tmp_path / "1.10.mp4")


def test_a_template_leaves_a_column_named_uri_alone():
    found = columns_of([{"uri": "yt/a", "id": "a"}], uri_template="{id}.mp4")
    assert found == {"uri": ["yt/a"], "id": ["a"], "video_uri": ["a.mp4"]}


def test_any_extension_prefers_mp4_and_takes_only_videos(tmp_path):
    for name in ("a.avi", "a.mp4", "b.1.WEBM", "b.1.json", "c.txt"):
        write(tmp_path / name)
    found = columns_of({"id": ["a", "b.1", "c"]}, uri_template="{id}.*", root=str(tmp_path))
    assert found["uri"] == ["a.mp4", "b.1.WEBM", "c.*"]


def test_an_id_in_a_web_address_is_quoted():
    found = requested({"id": ["a b#1"]}, "uri", uri_template="http://127.0.0.1:9/{id}.mp4")
    assert found == ["http://127.0.0.1:9/a%20b%231.mp4"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("a.mp4", "names no column"),
        ("{id", "malformed"),
        ("{name}.mp4", "name"),
        ("{id.__class__}", "id.__class__"),
        ("{id:999999999d}", "simple formats"),
        ("{id:06d}.mp4", "row 1: id is 'a'"),
    ],
)
def test_a_bad_template_is_refused(template, message):
    with pytest.raises(rd.ManifestError, match=message):
        columns_of({"id": ["a"]}, uri_template=template)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.txt", "my dog, Rex.mp4 3\nb 2.mp4 10\n"),
        ("m.txt", "\ufeffmy dog, Rex.mp4  3 \r\n\r\nb 2.mp4\t10"),
        ("m.csv", '"my dog, Rex.mp4",3\nb 2.mp4,10\n'),
        ("m.csv", "my dog, Rex.mp4 3\nb 2.mp4 10\n"),
        ("m.tsv", "my dog, Rex.mp4\t3\nb 2.mp4\t10\n"),
        ("m.csv", 'uri,label\n"my dog, Rex.mp4",3\nb 2.mp4,10\n'),
    ],
)
def test_named_columns_need_no_header(tmp_path, name, text):
    found = columns_of(write(tmp_path / name, text), column_names=("uri", "label"))
    assert found == {"uri": ["my dog, Rex.mp4", "b 2.mp4"], "label": [3, 10]}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", ["m.json", "m.json.gz"])
def test_a_json_array_equals_its_lines(tmp_path, name, indent, small_shards):
    rows = [{"uri": f"é]{n}.mp4", "score": n / 10, "tags": [{"a": "},{"}]} for n in range(300)]
    data = json.dumps(rows, indent=indent, ensure_ascii=False).encode()
    array = write(tmp_path / name, gzip.compress(data) if name.endswith("gz") else data)
    lines = write(tmp_path / "m.jsonl", "\n".join(map(json.dumps, rows)))
    assert columns_of(array) == columns_of(lines)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.csv", "youtube_id,label\nabc,cat\n", "uri_template"),
        ("m.csv", "abc,0902,0.1,80\nabd,0903,0.2,12\n", "column_names"),
        ("m.json", '{"database": {"a": {"annotations": []}}}', "recipes"),
        ("m.json", '[{"uri": "a.mp4"}, {"uri": "b', "m.json"),
        ("m.json", '[{"uri": "a.mp4"}] [{"uri": "b.mp4"}]', "m.json"),
        ("m.json", '[{"uri": "a.mp4"}, 3]', "m.json"),
    ],
)
def test_a_refusal_names_what_would_help(tmp_path, name, text, message):
    with pytest.raises(rd.ManifestError, match=message):
        columns_of(write(tmp_path / name, text))


@pytest.mark.parametrize(
    ("name", "text", "option"),
    [
        ("m.txt", "a.mp4 1\nb.mp4 2\n", "column_names"),
        ("m.csv", "uri\nabc\n", "uri_template"),
        ("m.csv", "uri\na.mp4\n", "root"),
    ],
)
def test_if_no_file_exists_the_error_names_an_option(tmp_path, name, text, option):
    with pytest.raises(rd.RaydecodeError, match=option):
        rd.extract(write(tmp_path / name, text), tmp_path / "out", num_actors=0, backend="pyav")


def test_a_folder_says_that_its_table_was_left_out(tmp_path, caplog):
    write(tmp_path / "a.mp4")
    write(tmp_path / "metadata.csv", "file_name,label\na.mp4,cat\n")
    assert list(columns_of(tmp_path)) == ["uri"]
    assert "metadata.csv" in caplog.text


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("a.mp4;1,5", 1.5),
        ("a.mp4|A man, running", "A man, running"),
        ("a.mp4,x;y", "x;y"),
        ("a.mp4,3,", 3),
    ],
)
def test_the_delimiter_is_the_one_after_the_path(tmp_path, text, label):
    found = columns_of(write(tmp_path / "m.csv", text), column_names=("uri", "label"))
    assert found == {"uri": ["a.mp4"], "label": [label]}


def test_ids_with_no_header(tmp_path):
    options = {"column_names": ("id", "label"), "uri_template": "{id:03}.mp4"}
    found = columns_of(write(tmp_path / "m.txt", "12 A man runs\n007 Rain\n"), **options)
    assert (found["uri"], found["label"]) == (["012.mp4", "007.mp4"], ["A man runs", "Rain"])
    for text, message in {"1;2,5": "could separate", "video_id,label\n1,cat": "a header"}.items():
        with pytest.raises(rd.ManifestError, match=message):
            columns_of(write(tmp_path / "m.csv", text), **options)
