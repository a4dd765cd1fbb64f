"""Manifests that are already in memory: lists, dicts, Arrow tables, DataFrames and listings."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.errors import ManifestError
from raydecode.manifest.formats import MAX_TABLE_ROWS, Survey
from raydecode.manifest.inputs import File
from raydecode.manifest.rows import SIZE
from raydecode.manifest.schema import IN_MEMORY, Columns, unify
from raydecode.manifest.values import shown
from raydecode.storage.urls import redact

_UNCONVERTIBLE = (pa.ArrowException, ValueError, TypeError, OverflowError)


@dataclass(frozen=True)
class TablePiece:
    table: pa.Table
    first_row: int
    file = None

    @property
    def num_rows(self) -> int:
        return len(self.table)

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        yield self.table

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled slice would drag along the whole of the table that it was cut from.
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.table.schema) as writer:
            writer.write_table(self.table)
        return _unpickle, (sink.getvalue(), self.first_row)


def _unpickle(stream: pa.Buffer, first_row: int) -> TablePiece:
    return TablePiece(pa.ipc.open_stream(stream).read_all(), first_row)


def survey_memory(source: object, columns: Columns) -> Survey:
    table = _to_table(source, columns)
    names = columns.rename(table.schema.names, IN_MEMORY)
    if names != table.schema.names:
        table = table.rename_columns(names)
    # With no path among them, the NaNs that pandas puts for missing ones look like numbers.
    if (
        columns.video in names
        and (videos := table[columns.video]).type == pa.float64()
        and not videos.is_null(nan_is_null=True).combine_chunks().false_count
    ):
        table = table.set_column(names.index(columns.video), columns.video, pa.nulls(len(table)))
    return Survey(pa.schema(zip(names, table.schema.types, strict=True)), _pieces(table))


def survey_videos(files: Sequence[File]) -> Survey:
    # A name that isn't UTF-8 can't be held in Arrow. Escaped, it fails as its own row.
    uris = [os.fsencode(file.location).decode(errors="backslashreplace") for file in files]
    sizes = pa.array([file.size for file in files], pa.int64())
    table = pa.table({"uri": pa.array(uris, pa.string()), SIZE: sizes})
    return Survey(pa.schema({"uri": pa.string()}), _pieces(table), listed=True)


def _pieces(table: pa.Table) -> list[TablePiece]:
    starts = range(0, len(table), MAX_TABLE_ROWS)
    return [TablePiece(table.slice(start, MAX_TABLE_ROWS), start) for start in starts]


def _to_table(source: Any, columns: Columns) -> pa.Table:
    if isinstance(source, pa.Table):
        return source
    if isinstance(source, pa.RecordBatch):
        return pa.Table.from_batches([source])
    if isinstance(source, Mapping):
        return _from_columns(source.items())
    if isinstance(source, pa.Array | pa.ChunkedArray):
        return _from_rows(source.to_pylist(), columns)
    if hasattr(source, "columns") and hasattr(source, "iloc"):  # pandas
        named = [name for name in source.index.names if name is not None]
        levels = [(name, source.index.get_level_values(name)) for name in named]
        index = [(name, values) for name, values in levels if name not in source.columns]
        return _from_columns([*index, *source.items()])
    if hasattr(source, "columns") and hasattr(source, "to_arrow"):  # Polars
        return source.to_arrow()
    if isinstance(source, pa.RecordBatchReader):
        return source.read_all()
    if isinstance(source, set | frozenset):
        return _from_rows(sorted(source, key=str), columns)
    if (
        isinstance(source, Iterable)
        and not isinstance(source, bytes)
        and not hasattr(source, "read")
    ):
        return _from_rows(list(source), columns)
    raise ManifestError(
        f"a manifest can't be a {type(source).__name__}; give a path, a list, a dict of columns, "
        "an Arrow table, a DataFrame or a ray.data.Dataset"
    )


def _from_rows(rows: list[Any], columns: Columns) -> pa.Table:
    if not rows:
        return pa.table({columns.video: pa.array([], pa.string())})
    of_dicts = isinstance(rows[0], Mapping)
    kinds = (dict, Mapping) if of_dicts else (str, os.PathLike, bytes, type(None), float)
    for number, row in enumerate(rows, 1):
        if not isinstance(row, kinds):
            raise ManifestError(
                f"{IN_MEMORY}, row {number}: {shown(row)} doesn't belong; a list must hold only "
                "paths or only dicts"
            )
    if not of_dicts:
        return _from_columns([(columns.video, rows)])
    names = dict.fromkeys(name for row in rows for name in row)
    return _from_columns((name, [row.get(name) for row in rows]) for name in names)


def _from_columns(columns: Iterable[tuple[object, Any]]) -> pa.Table:
    named = [(str(name), _to_array(name, values)) for name, values in columns]
    if len({len(array) for _, array in named}) > 1:
        lengths = ", ".join(f"{name} has {len(array)}" for name, array in named)
        raise ManifestError(f"{IN_MEMORY}'s columns differ in length: {lengths}")
    return pa.Table.from_arrays([array for _, array in named], [name for name, _ in named])


def _to_array(name: object, values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        raise ManifestError(
            f"{IN_MEMORY}: {name!r} is {shown(values)}, but a dict holds a list for each column; "
            "for one row, put the dict in a list"
        )
    try:
        return pa.array(values)
    except _UNCONVERTIBLE:
        pass
    try:
        return pa.array([_to_python(value) for value in values], from_pandas=True)
    except _UNCONVERTIBLE as error:
        raise ManifestError(
            f"{IN_MEMORY}: the values of column {name!r} have no one type: {redact(str(error))}"
        ) from None


def _to_python(value: Any) -> Any:
    """Paths, and NumPy's and torch's arrays and scalars, as Arrow takes them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value
    return value.tolist() if hasattr(value, "tolist") else value


@dataclass(frozen=True)
class BlockPiece:
    block: Any  # An ObjectRef.
    names: list[str]
    first_row: int
    num_rows: int
    file = None

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        import ray

        table: pa.Table = ray.get(self.block)
        yield table.rename_columns(self.names)


def is_dataset(source: object) -> bool:
    # Whoever holds a Dataset has imported its module, so we need not.
    module = sys.modules.get("ray.data.dataset")
    return module is not None and isinstance(source, module.Dataset)


def survey_dataset(source: Any, columns: Columns) -> Survey:
    import ray.data

    # A deep copy has a context of its own. Without an order, row_id would differ between runs.
    dataset = ray.data.Dataset.copy(source, _deep_copy=True)
    dataset.context.execution_options.preserve_order = True
    blocks = dataset.materialize().to_arrow_refs()
    describe: Any = ray.remote(num_cpus=0.5)(lambda block: (block.num_rows, block.schema))
    schemas, pieces, first_row = [], [], 0
    described = ray.get([describe.remote(block) for block in blocks])
    for block, (count, schema) in zip(blocks, described, strict=True):
        if count:
            names = columns.rename(schema.names, IN_MEMORY)
            where = f"the block at row {first_row + 1}"
            schemas.append((where, pa.schema(zip(names, schema.types, strict=True))))
            pieces.append(BlockPiece(block, names, first_row, count))
            first_row += count
    return Survey(unify(schemas), pieces, unchecked_pieces=1)
