import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from raydecode.errors import ManifestError
from raydecode.manifest import open_manifest
from tests.manifest.reading import columns_of, read, requested, table_of, write

COLUMNS = {"uri": ["/v/a.mp4", "/v/b.mp4"], "frame_index": [3, 1], "label": ["007", "dog"]}
TABLE = pa.table(COLUMNS)
SOURCES = {
    "dicts": TABLE.to_pylist,
    "generator": lambda: iter(TABLE.to_pylist()),
    "columns": lambda: COLUMNS,
    "numpy columns": lambda: {name: np.array(values) for name, values in COLUMNS.items()},
    "table": lambda: TABLE,
    "chunked table": lambda: pa.concat_tables([TABLE[:1], TABLE[:0], TABLE[1:]]),
    "batch": lambda: TABLE.to_batches()[0],
    "batch reader": TABLE.to_reader,
    "dataframe": lambda: pd.DataFrame(COLUMNS, index=[9, 4]),
    "dataframe indexed by uri": lambda: pd.DataFrame(COLUMNS).set_index("uri"),
    "categorical": lambda: pd.DataFrame(COLUMNS).astype({"uri": "category"}),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_kind_of_table_gives_the_same_rows(kind):
    assert columns_of(SOURCES[kind]()) == COLUMNS
    assert requested(SOURCES[kind](), "uri") == COLUMNS["uri"]
    assert requested(SOURCES[kind](), "frame_index") == [[3], [1]]


@pytest.mark.parametrize("kind", [list, tuple, np.array, pd.Series, pa.array])
def test_a_list_of_paths_keeps_its_order_and_its_repeats(kind):
    paths = ["/b.mp4", "/a.mp4", "/b.mp4"]
    manifest = open_manifest(kind(paths))
    assert table_of(manifest)["uri"].to_pylist() == paths


def test_a_set_of_paths_is_sorted_so_that_row_ids_repeat():
    paths = [f"/{number:02}.mp4" for number in range(20)]
    assert requested(set(paths), "uri") == paths


def test_path_objects_and_numpy_values_are_understood():
    rows = [{"uri": Path("/a.mp4"), "frame_index": np.arange(2), "score": np.float32(0.5)}]
    assert columns_of(rows) == {"uri": ["/a.mp4"], "frame_index": [[0, 1]], "score": [0.5]}


def test_a_key_that_only_later_dicts_have_is_kept():
    rows = [{"uri": "a.mp4"}, {"uri": "b.mp4", "label": 1}]
    assert columns_of(rows)["label"] == [None, 1]


def test_other_columns_keep_their_types():
    others = {
        "small": pa.array([1], pa.uint8()),
        "when": pa.array([1], pa.timestamp("ms", "UTC")),
        "kind": pa.array(["x"]).dictionary_encode(),
        "nested": pa.array([{"a": [1.5]}]),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 2), np.float32)),
    }
    table = pa.table({"uri": ["a.mp4"], **others})
    assert read(table).select(table.schema.names) == table


def test_a_shard_of_a_long_table_carries_only_its_own_rows():
    table = pa.table({"uri": pa.repeat("/a.mp4", 300_000), "frame_index": np.arange(300_000)})
    manifest = open_manifest(table)
    assert max(len(pickle.dumps(shard)) for shard in manifest.shards) < table.nbytes / 4
    assert table_of(manifest)["frame_index"] == table["frame_index"]


@pytest.mark.parametrize("source", [[], {}, TABLE[:0], pd.DataFrame()], ids=type)
def test_an_empty_manifest_is_said_to_be_empty_unless_allowed(source):
    with pytest.raises(ManifestError, match="is empty"):
        open_manifest(source)
    manifest = open_manifest(source, allow_empty=True)
    assert (manifest.num_rows, manifest.shards) == (0, ())


def test_an_empty_table_keeps_its_schema():
    manifest = open_manifest(TABLE[:0], allow_empty=True)
    assert manifest.schema == TABLE.schema
    assert manifest.wants_frames


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "can't be a NoneType"),
        (b"a.mp4", "can't be a bytes"),
        (io.StringIO("uri"), "can't be a StringIO"),
        ({"uri": "a.mp4"}, "put the dict in a list"),
        ({"uri": ["a.mp4"], "label": [1, 2]}, "uri has 1, label has 2"),
        (["a.mp4", {"uri": "b.mp4"}], "row 2: .* only paths or only dicts"),
        ([("a.mp4", 3)], "row 1: .* only paths or only dicts"),
        ([{"uri": "a.mp4", "x": 1}, {"uri": "b.mp4", "x": "y"}], "'x' have no one type"),
        ({"uri": [1, 2]}, "'uri' is int64, but must hold paths"),
        ([{"uri": "a.mp4", "x": "\ud800"}], "'x' .* surrogates"),
    ],
)
def test_what_is_no_manifest_is_refused_with_the_cause(source, message):
    with pytest.raises(ManifestError, match=message):
        open_manifest(source)


def test_local_paths_skip_videos_that_are_missing(tmp_path):
    video = write(tmp_path / "b.mp4")
    assert open_manifest([None, tmp_path / "a.mp4", video]).local_paths == (str(video),)


def test_rows_in_memory_need_neither_ray_nor_torch_nor_pandas():
    # pyarrow itself imports pandas wherever it can, so here it can't.
    script = """
import sys

class WithoutPandas:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, WithoutPandas())
from raydecode.manifest import open_manifest

[shard] = open_manifest([{"uri": "a.mp4", "frame_index": 1}]).shards
print(len(next(shard.read())), sorted(sys.modules.keys() & {"ray", "torch", "s3fs"}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 []\n"


def test_a_ray_dataset_keeps_its_order_and_is_left_unchanged(ray_cluster):
    import ray.data

    blocks = [
        pd.DataFrame({"Path": ["/a.mp4", "/b.mp4"], "frame_index": [0, 1]}),
        pd.DataFrame({"Path": ["/c.mp4"], "frame_index": [2]}),
    ]
    dataset = ray.data.from_pandas(blocks)
    ordered = dataset.context.execution_options.preserve_order
    manifest = open_manifest(dataset, columns={"uri": "path"})
    assert len(manifest.shards) == 2
    assert table_of(manifest).select(["path", "frame_index"]).to_pydict() == {
        "path": ["/a.mp4", "/b.mp4", "/c.mp4"],
        "frame_index": [0, 1, 2],
    }
    assert dataset.context.execution_options.preserve_order == ordered
    with pytest.raises(ManifestError, match="is empty"):
        open_manifest(dataset.limit(0))
