import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raydecode.errors import ManifestError
from raydecode.manifest import open_manifest
from raydecode.manifest.formats import parquet
from tests.manifest.reading import columns_of, read, requested, table_of, write


def save(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def frames(count):
    return {"uri": ["a.mp4"] * count, "frame_index": list(range(count))}


def test_columns_keep_their_types(tmp_path):
    table = pa.table(
        {
            "uri": pa.array(["a.mp4"]).dictionary_encode(),
            "frame_index": pa.array([3], pa.int16()),
            "a.b": pa.array([1], pa.timestamp("us", "UTC")),
            "a": pa.array([{"b": 1.5}]),
        }
    )
    assert read(save(tmp_path / "m.parquet", table)).select(table.schema.names) == table


def test_a_folder_is_read_in_order_without_its_writer_s_own_files(tmp_path):
    for name in ["part-1", "part-0", "_temporary/part-2", ".part-3"]:
        save(tmp_path / f"{name}.parquet", {"uri": [name]})
    save(tmp_path / "part-00.parquet", {"uri": pa.array([], pa.string())})
    write(tmp_path / "_SUCCESS", b"")
    assert columns_of(tmp_path) == columns_of(f"{tmp_path}/part-*") == {"uri": ["part-0", "part-1"]}


def test_partition_folders_become_columns(tmp_path):
    table = pa.table({"uri": ["a", "b"], "label": ["big cat/x", None], "fold": [1, 2]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["fold", "label"])
    assert columns_of(tmp_path) == table.to_pydict()


def test_types_agree_across_files(tmp_path):
    save(tmp_path / "0.parquet", {"uri": ["a"], "n": pa.array([1], pa.int8()), "note": [None]})
    uri = pa.array(["b"]).dictionary_encode()
    save(tmp_path / "1.parquet", {"note": ["x"], "n": [300], "URI": uri, "new": [0.5]})
    assert columns_of(tmp_path) == {
        "uri": ["a", "b"],
        "n": [1, 300],
        "note": [None, "x"],
        "new": [None, 0.5],
    }


def test_types_that_cannot_agree_are_refused_with_both_files(tmp_path):
    save(tmp_path / "0.parquet", {"uri": ["a"], "id": [7]})
    save(tmp_path / "1.parquet", {"uri": ["b"], "id": ["007"]})
    with pytest.raises(ManifestError, match=r"'id' is int64 in .*0.parquet but string in .*1.parq"):
        open_manifest(tmp_path)


def test_a_file_that_lacks_the_uri_column_fails_its_own_rows(tmp_path):
    save(tmp_path / "0.parquet", {"label": [1, 2]})
    save(tmp_path / "1.parquet", {"uri": ["a"], "frame_index": [1.0]})
    assert requested(tmp_path, "problem") == ["uri is empty", "uri is empty", None]


@pytest.mark.parametrize("group_rows", [1, 3, 8, 17, 41, 50])
def test_shards_are_of_similar_size_whatever_the_row_groups(tmp_path, small_shards, group_rows):
    manifest = open_manifest(save(tmp_path / "m.parquet", frames(50), row_group_size=group_rows))
    assert 4 <= len(manifest.shards) <= 7
    assert max(shard.num_rows for shard in manifest.shards) < 16
    assert table_of(manifest)["frame_index"].to_pylist() == list(range(50))


def test_wide_rows_are_read_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "TABLE_BYTES", 50_000)
    embeddings = list(np.random.default_rng(0).random((100, 1000)))
    manifest = open_manifest(save(tmp_path / "m.parquet", {**frames(100), "x": embeddings}))
    assert max(len(table) for shard in manifest.shards for table in shard.read()) <= 7


def test_a_bad_cell_is_found_on_opening_with_its_row(tmp_path, small_shards):
    path = save(tmp_path / "m.parquet", {**frames(50), "frame_index": [1.0] * 44 + [0.5] * 6})
    with pytest.raises(ManifestError, match=r"m.parquet, row 45: frame_index is 0.5"):
        open_manifest(path)


@pytest.mark.parametrize("kept", [0, 40])
def test_a_cut_off_file_is_refused_by_name(tmp_path, kept):
    path = save(tmp_path / "m.parquet", frames(3))
    with pytest.raises(ManifestError, match=r"m.parquet: can't be read"):
        open_manifest(write(path, path.read_bytes()[:kept]))


@pytest.mark.parametrize("columns", [frames(4), {"uri": ["a"] * 3}], ids=["rows", "columns"])
def test_a_file_that_changes_after_it_was_opened_is_noticed(tmp_path, columns):
    manifest = open_manifest(save(tmp_path / "m.parquet", frames(3)))
    save(tmp_path / "m.parquet", columns)
    with pytest.raises(ManifestError, match="changed while it was being read"):
        table_of(manifest)
