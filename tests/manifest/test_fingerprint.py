import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raydecode.manifest import open_manifest
from raydecode.manifest.fingerprint import identify
from raydecode.manifest.formats import parquet
from tests.manifest.reading import write

COLUMNS = {
    "uri": ["a.mp4", "b.mp4", "c.mp4"],
    "frame_index": [1, 2, None],
    "note": ["ab", "c", None],
    "tags": [[1], [2, 3], None],
    "meta": [{"ok": True}, None, {"ok": False}],
}


def fingerprint(source, **options):
    return identify(open_manifest(source, **{"root": "/data", **options})).fingerprint


def test_the_fingerprint_ignores_how_the_rows_lie_in_memory():
    table = pa.table(COLUMNS)
    pieced = pa.concat_tables([table[:1], pa.concat_tables([table, table]).combine_chunks()[4:]])
    assert fingerprint(pieced) == fingerprint(table) == fingerprint(table.to_pylist())


def test_the_fingerprint_ignores_which_of_arrows_layouts_a_column_has():
    table = pa.table(COLUMNS)
    other = table.set_column(2, "note", table["note"].cast(pa.large_string()).dictionary_encode())
    tags = pa.large_list(pa.field("element", pa.int64()))
    assert fingerprint(other.set_column(3, "tags", table["tags"].cast(tags))) == fingerprint(table)


def test_a_files_etag_stands_for_its_rows_however_it_is_cut(s3, tmp_path, monkeypatch):
    pq.write_table(pa.table(COLUMNS), tmp_path / "m.parquet", row_group_size=1)
    url = s3.put("m.parquet", tmp_path / "m.parquet")
    whole = open_manifest(url, storage_options=s3.options)
    monkeypatch.setattr(parquet, "MAX_TABLE_ROWS", 1)
    monkeypatch.setattr(parquet, "SHARD_TABLES", 1)
    cut = open_manifest(url, storage_options=s3.options)
    assert len(cut.shards) > len(whole.shards)
    assert identify(cut).fingerprint == identify(whole).fingerprint


@pytest.mark.parametrize(
    "change",
    [
        {"uri": ["b.mp4", "a.mp4", "c.mp4"]},
        {"frame_index": [1, None, 2]},
        {"note": ["a", "bc", None]},
        {"note": ["ab", "c", ""]},
        {"tags": [[1, 2], [3], None]},
        {"meta": [{"ok": False}, None, {"ok": True}]},
        {"more": [None] * 3},
    ],
    ids=str,
)
def test_any_changed_value_changes_the_fingerprint(change):
    assert fingerprint({**COLUMNS, **change}) != fingerprint(COLUMNS)


@pytest.mark.parametrize("options", [{"root": "/other"}, {"columns": {"frame_index": None}}])
def test_another_meaning_changes_the_fingerprint(options):
    assert fingerprint(COLUMNS, **options) != fingerprint(COLUMNS)


def test_a_file_saved_again_keeps_its_fingerprint(tmp_path):
    before = fingerprint(write(tmp_path / "m.csv", "uri,label\na.mp4,1\n"))
    assert fingerprint(write(tmp_path / "m.csv", "\ufeffuri;label\r\na.mp4;1\r\n")) == before


def test_a_new_video_in_a_folder_changes_the_fingerprint(tmp_path):
    before = fingerprint(write(tmp_path / "a.mp4").parent)
    assert fingerprint(write(tmp_path / "b.mp4").parent) != before
