import gzip
import math

import pyarrow as pa
import pytest

from raydecode.errors import ManifestError
from raydecode.manifest import open_manifest
from tests.manifest.reading import columns_of, read, requested, table_of, write

CLEAN = """\
uri,frame_index,end,id,score
clips/été #1.mp4,12,62.5,007,0.5
clips/100% [a].mp4,0,3.25,010,2.0
"""
HEADER, *ROWS = CLEAN.splitlines()
BODY = "\n".join(ROWS) + "\n"
AS_SAVED = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "Excel's Unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace(",mp4", ".mp4"),
    "Excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "pipes": CLEAN.replace(",", "|"),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in [HEADER, *ROWS]),
    "spaces after commas": CLEAN.replace(",", ", "),
    "spaces before quotes": CLEAN.replace(",", ", ").replace("id", '"id"').replace("007", '"007"'),
    "two files joined": f"{HEADER}\n{ROWS[0]}\n{HEADER}\n{ROWS[1]}\n",
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "headers in another case": "URI,Frame Index,END,id,score\n" + BODY,
    "headers with spaces": " uri ,frame_index ,end,id ,score\n" + BODY,
    "blank rows": f"\n{HEADER}\n\n{ROWS[0]}\n,,,,\n   \n{ROWS[1]}\n,,\n\n",
    "title": "Clips to check, by uri\nExported on Monday,,,,\n\n" + CLEAN,
    "title that is a column's name": "URI,,,,\n" + CLEAN,
    "index with a point": CLEAN.replace(",12,", ",12.0,"),
    "clock times": CLEAN.replace("62.5", "00:01:02.5").replace("3.25", "0:03.25"),
}


def test_a_clean_file_gives_typed_columns(tmp_path):
    path = write(tmp_path / "m.csv", CLEAN)
    assert columns_of(path) == {
        "uri": ["clips/été #1.mp4", "clips/100% [a].mp4"],
        "frame_index": [12, 0],
        "end": [62.5, 3.25],
        "id": ["007", "010"],
        "score": [0.5, 2.0],
    }
    assert requested(path, "uri")[1] == f"{tmp_path}/clips/100% [a].mp4"


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_equals_the_clean_one(tmp_path, form):
    saved, clean = write(tmp_path / "a.csv", AS_SAVED[form]), write(tmp_path / "b.csv", CLEAN)
    assert read(saved) == read(clean)


def test_tsv_and_gzip_equal_csv(tmp_path):
    clean = read(write(tmp_path / "m.csv", CLEAN))
    assert read(write(tmp_path / "m.tsv", CLEAN.replace(",", "\t"))) == clean
    assert read(write(tmp_path / "m.csv.gz", gzip.compress(CLEAN.encode()))) == clean


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "", "-3"], [1, None, -3]),
        (["1", "2.5", "1e-3"], [1.0, 2.5, 0.001]),
        (["0.5", "inf", "-Infinity"], [0.5, math.inf, -math.inf]),
        (["True", "false"], [True, False]),
        (["007", "12"], None),
        (["+4412345", "12"], None),
        (["1e5", "12"], None),
        (["0x10", "12"], None),
        (["12345678901234567890", "12"], None),
        (["9007199254740993", "0.5"], None),
        (["NA", "null", "None"], None),
        (["nan", "inf"], None),
        (["2024-01-02", "01/02/2024"], None),
        ([" cat ", "👩‍🎨"], None),
    ],
)
def test_a_column_is_typed_only_if_no_value_changes(tmp_path, cells, expected):
    path = write(tmp_path / "m.csv", "uri,x\n" + "".join(f"a.mp4,{cell}\n" for cell in cells))
    assert read(path)["x"].combine_chunks() == pa.array(expected or cells)


def test_a_nan_does_not_turn_a_column_of_numbers_into_text(tmp_path):
    scores = columns_of(write(tmp_path / "m.csv", "uri,x\na.mp4,NaN\nb.mp4,0.5\n"))["x"]
    assert scores == pytest.approx([math.nan, 0.5], nan_ok=True)


def test_quoted_text_keeps_its_delimiters_quotes_and_lines(tmp_path):
    path = write(tmp_path / "m.csv", 'uri,caption\n"a, b.mp4","he said ""hi"";\n\nthen left"\n')
    assert columns_of(path) == {"uri": ["a, b.mp4"], "caption": ['he said "hi";\n\nthen left']}


@pytest.mark.parametrize("header", ["uri,label", "uri, label"])
def test_a_quoted_cell_may_follow_a_space(tmp_path, small_shards, header):
    rows = 'a.mp4, "bird"\n' * 20 + 'b.mp4, "dog,cat"\n\nc.mp4, fish\n'
    labels = columns_of(write(tmp_path / "m.csv", f"{header}\n{rows}"))["label"]
    assert labels == ["bird"] * 20 + ["dog,cat", "fish"]


def test_spaces_may_follow_a_closing_quote(tmp_path):
    path = write(tmp_path / "m.csv", 'uri,x\n"a,b.mp4" ,1\n')
    assert requested(path, "uri") == [f"{tmp_path}/a,b.mp4"]


def test_a_quoted_cell_may_be_longer_than_the_csv_module_s_default_limit(tmp_path):
    caption = "word,\n" * 50_000
    assert columns_of(write(tmp_path / "m.csv", f'uri,x\na.mp4,"{caption}"\n'))["x"] == [caption]


def test_thousands_of_empty_columns_are_dropped(tmp_path):
    path = write(tmp_path / "m.csv", f"uri{',' * 20_000}\na.mp4{',' * 20_000}\n")
    assert open_manifest(path).schema.names == ["uri"]


def test_a_quote_inside_a_bare_cell_is_text(tmp_path):
    assert columns_of(write(tmp_path / "m.tsv", 'uri\tx\na.mp4\ta 5" nail\n'))["x"] == ['a 5" nail']


def test_a_row_that_mentions_the_column_s_name_is_no_header(tmp_path):
    path = write(tmp_path / "m.csv", "video,tags\na.mp4,fun;video;cats\n")
    assert columns_of(path, columns={"uri": "video"})["tags"] == ["fun;video;cats"]


def test_the_unnamed_index_that_pandas_writes_gets_a_name(tmp_path):
    assert columns_of(write(tmp_path / "m.csv", ",uri\n5,a.mp4\n"))["column_1"] == [5]


def test_lists_as_pandas_writes_them_are_clips(tmp_path):
    path = write(tmp_path / "m.csv", 'uri,frame_index\na.mp4,"[1, 2]"\nb.mp4,[ 9 10]\n')
    assert open_manifest(path).clip_length == 2
    assert requested(path, "frame_index") == [[1, 2], [9, 10]]


def test_types_and_columns_agree_across_files(tmp_path):
    write(tmp_path / "1.csv", "uri,id,score,late,end\na.mp4,7,1,,\n")
    write(tmp_path / "2.csv", "Score;score;id;URI;late\nx;2,5;007;b.mp4;3\n")
    write(tmp_path / "3.csv", "uri,id\n")
    assert columns_of(tmp_path) == {
        "uri": ["a.mp4", "b.mp4"],
        "id": ["7", "007"],
        "score": [1.0, 2.5],
        "late": [None, 3],
        "end": [None, None],
        "Score": [None, "x"],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\ufeff\r\n\r\n", "is empty"),
        ("uri,label\n,\n", "is empty"),
        ("a.mp4,cat\nb.mp4,dog\n", "has no header"),
        ("a.mp4 17\nb c.mp4 3\n", "more than a path on each line"),
        ("file_path,label\na.mp4,cat\n", 'no uri column.*{"uri": "file_path"}'),
        ("uri,x,x\na.mp4,1,2\n", "more than one column named 'x'"),
        ("Title\n\nuri,end\na.mp4,1\n\nb.mp4,soon\n", "row 6: end is 'soon'"),
        ("uri,frame_index\na.mp4,1.5\n", "row 2: frame_index is '1.5'"),
        ("uri,frame_index\na.mp4,1.200\n", "row 2: frame_index is '1.200', which is ambiguous"),
        ('uri,end\na.mp4,"1,200"\n', "row 2: end is '1,200', which is ambiguous"),
        ("uri,end\na.mp4,00:01:02:15\n", "row 2: end is '00:01:02:15'"),
        ("uri,label\na.mp4,cat\nb.mp4,big,dog\n", "row 3: the header has 2 cells.* has 3"),
        ("uri,label\na.mp4\n", "row 2: the header has 2 cells.* has 1"),
        ('uri,label\na.mp4,x\nb.mp4,"cat\nc.mp4,dog\n', "row 3: a quote is opened and never"),
        ('uri,x\na.mp4,"1\n2"\nb.mp4,"Hi" he said\n', "row 3: text follows a closing quote"),
        ('uri\tx\na.mp4\t"Hi\nb.mp4\ta 5" nail\n', "row 2: text follows a closing quote"),
        ("uri\ncafé.mp4\n".encode("cp1252"), "0xe9 after 'caf'; save it as UTF-8"),
        ("a.mp4\n".encode("utf-16-le"), "UTF-16 without a byte order mark.*save it as UTF-8"),
        ("a.mp4\n".encode("utf-32"), "UTF-32 .*save it as UTF-8"),
        ('uri,x\na.mp4, "dog,cat\n', "row 2: the header has 2 cells.* has 3"),
    ],
)
def test_a_malformed_or_ambiguous_file_is_refused_by_name(tmp_path, content, message):
    path = write(tmp_path / "m.csv", content)
    with pytest.raises(ManifestError, match=message) as caught:
        open_manifest(path)
    assert str(path) in str(caught.value)


def test_a_cut_off_gzip_file_is_refused(tmp_path):
    with pytest.raises(ManifestError, match="can't be read"):
        open_manifest(write(tmp_path / "m.csv.gz", gzip.compress(CLEAN.encode())[:-12]))


@pytest.mark.parametrize(
    "content",
    [
        "a, b.mp4\n/v/c.mkv\n007",
        '\ufeff"a, b.mp4"\r\n\r\n /v/c.mkv \r\n007\r\n',
        "uri\na, b.mp4\n/v/c.mkv\n007\n",
    ],
)
@pytest.mark.parametrize("name", ["m.txt", "m.csv"])
def test_a_text_list_has_a_path_on_each_line(tmp_path, name, content):
    expected = [f"{tmp_path}/a, b.mp4", "/v/c.mkv", f"{tmp_path}/007"]
    assert requested(write(tmp_path / name, content), "uri") == expected


def long_text(count):
    return "uri,frame_index,note\n" + "".join(f'é.mp4,{n},"👩\n{n}"\n' for n in range(count))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_long_file_is_cut_into_shards_between_rows(tmp_path, small_shards, encoding, line_end):
    content = ("\ufeff" + long_text(60)).replace("\n", line_end).encode(encoding)
    manifest = open_manifest(write(tmp_path / "m.csv", content))
    assert max(shard.num_rows for shard in manifest.shards) <= 20
    table = table_of(manifest)
    assert table["frame_index"].to_pylist() == list(range(60))
    assert table["note"].to_pylist() == [f"👩\n{n}" for n in range(60)]


def test_a_line_without_end_is_refused_before_it_fills_memory(tmp_path):
    with pytest.raises(ManifestError, match="has a line of over 16 MiB"):
        open_manifest(write(tmp_path / "m.csv", "uri\n" + "x" * (20 << 20)))


def test_a_long_gzip_file_is_read_in_one_pass(tmp_path, small_shards):
    manifest = open_manifest(write(tmp_path / "m.csv.gz", gzip.compress(long_text(60).encode())))
    assert len(manifest.shards) == 1
    assert table_of(manifest)["frame_index"].to_pylist() == list(range(60))


def test_the_last_row_of_a_long_file_has_a_say_in_types(tmp_path, small_shards):
    path = write(tmp_path / "m.csv", "uri,id\n" + "a.mp4,7\n" * 50 + "a.mp4,007\n")
    assert columns_of(path)["id"] == ["7"] * 50 + ["007"]


def test_a_bad_cell_deep_in_a_file_has_its_spreadsheet_row_number(tmp_path, small_shards):
    with pytest.raises(ManifestError, match="row 62: frame_index is 'x'"):
        open_manifest(write(tmp_path / "m.csv", long_text(60) + "a.mp4,x,\n"))


@pytest.mark.parametrize(
    "content", ["uri,x\na.mp4,1\n", "uri,x\n" + "a.mp4,1\n" * 3, "uri,x\na.mp4,1\nb.mp4,cat\n"]
)
def test_a_file_that_changes_after_it_was_opened_is_noticed(tmp_path, content):
    path = write(tmp_path / "m.csv", "uri,x\na.mp4,1\nb.mp4,2\n")
    manifest = open_manifest(path)
    write(path, content)
    with pytest.raises(ManifestError, match="changed while it was being read"):
        table_of(manifest)


@pytest.mark.parametrize("word", ["n/a", " N/A", "NA", "#N/A"])
@pytest.mark.parametrize("column", ["start", "end", "offset", "length"])
def test_an_unknown_bound_is_not_taken_for_the_whole_video(tmp_path, column, word):
    path = write(tmp_path / "m.csv", f"uri,{column}\na.mp4,1\nb.mp4,{word}\n")
    with pytest.raises(ManifestError, match=rf"row 3: {column} is .* leave the cell empty for"):
        open_manifest(path)
