import pyarrow as pa
import pytest

from raydecode.manifest import open_manifest
from tests.manifest.reading import write

COLUMNS = {
    "uri": ["a.mp4", "b.mp4", "c.mp4"],
    "frame_index": [1, 2, None],
    "note": ["ab", "c", None],
    "tags": [[1], [2, 3], None],
    "meta": [{"ok": True}, None, {"ok": False}],
}


def fingerprint(source, **options):
    return open_manifest(source, **{"root": "/data", **options}).fingerprint()


def test_the_fingerprint_ignores_how_the_rows_lie_in_memory():
    table = pa.table(COLUMNS)
    pieced = pa.concat_tables([table[:1], pa.concat_tables([table, table]).combine_chunks()[4:]])
    assert fingerprint(pieced) == fingerprint(table) == fingerprint(table.to_pylist())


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
