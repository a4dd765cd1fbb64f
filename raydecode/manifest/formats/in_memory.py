"""Rows that need no parsing: Python objects, Ray Datasets, and listings of video files."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode import formats
from raydecode.errors import ManifestError
from raydecode.manifest.formats import MAX_TABLE_ROWS, VIDEO_EXTENSIONS, Format, Piece, Rank, Scan
from raydecode.manifest.inputs import InputFile
from raydecode.manifest.rows import SIZE
from raydecode.manifest.schema import IN_MEMORY, ColumnRoles, plain, unify
from raydecode.manifest.values import shown
from raydecode.storage.urls import redact

_UNCONVERTIBLE = (pa.ArrowException, ValueError, TypeError, OverflowError)


class Videos(Format):
    """The files are videos themselves, so each is one row."""

    extensions = VIDEO_EXTENSIONS
    rank = Rank.VIDEOS

    def recognises(self, head: bytes) -> bool:
        is_utf16 = head.startswith((b"\xff\xfe", b"\xfe\xff"))
        return bool(re.search(rb"[\x00-\x08]", head)) and not is_utf16

    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        # Arrow can't hold a name that isn't UTF-8. Escaped, it fails only its own row.
        uris = [os.fsencode(file.location).decode(errors="backslashreplace") for file in files]
        sizes = pa.array([file.size for file in files], pa.int64())
        table = pa.table({"uri": pa.array(uris, pa.string()), SIZE: sizes})
        return Scan(pa.schema({"uri": pa.string()}), _pieces(table), listed=True)


def scan_object(source: object, columns: ColumnRoles) -> Scan:
    """Scans a list, a dict of columns, an Arrow table, a DataFrame or a ``ray.data.Dataset``."""
    # Importing Ray is slow, and a caller who holds a Dataset has already done it.
    if isinstance(source, getattr(sys.modules.get("ray.data"), "Dataset", ())):
        return _scan_dataset(source, columns)
    table = _to_table(source, columns)
    names = columns.rename(table.schema.names, IN_MEMORY)
    if names != table.schema.names:
        table = table.rename_columns(names)
    # pandas writes a missing path as NaN, so a column with no paths at all looks numeric.
    videos = table[columns.video] if columns.video in names else pa.nulls(0)
    if videos.type == pa.float64() and not plain(videos).is_null(nan_is_null=True).false_count:
        table = table.set_column(names.index(columns.video), columns.video, pa.nulls(len(table)))
    return Scan(pa.schema(zip(names, table.schema.types, strict=True)), _pieces(table))


def _pieces(table: pa.Table) -> list[Piece]:
    slices = {at: table.slice(at, MAX_TABLE_ROWS) for at in range(0, len(table), MAX_TABLE_ROWS)}
    return [Piece(None, at, len(rows), _TableSlice(rows)) for at, rows in slices.items()]


@dataclass
class _TableSlice:
    """Pickled as an IPC stream, since a pickled slice would carry the whole table with it."""

    table: pa.Table

    def __call__(self, _needed: object) -> Iterator[pa.Table]:
        yield self.table

    def __getstate__(self) -> bytes:
        return formats.to_stream(self.table)

    def __setstate__(self, stream: bytes) -> None:
        self.table = formats.from_stream(stream)


def _scan_dataset(dataset: Any, columns: ColumnRoles) -> Scan:
    """Executes the Dataset once. Its blocks stay in Ray's object store."""
    import ray

    # Without a fixed order, row_id would differ between runs.
    options = dataset.context.execution_options
    was_ordered, options.preserve_order = options.preserve_order, True
    try:
        blocks = dataset.materialize().to_arrow_refs()
    finally:
        options.preserve_order = was_ordered
    describe: Any = ray.remote(num_cpus=0.5)(lambda block: (block.num_rows, block.schema))
    schemas, pieces, first_row = [], [], 0
    described = ray.get([describe.remote(block) for block in blocks])
    for block, (count, schema) in zip(blocks, described, strict=True):
        if count:
            names = columns.rename(schema.names, IN_MEMORY)
            where = f"the block at row {first_row + 1}"
            schemas.append((where, pa.schema(zip(names, schema.types, strict=True))))
            pieces.append(Piece(None, first_row, count, partial(_read_block, block, names)))
            first_row += count
    return Scan(unify(schemas), pieces, unchecked_pieces=1)


def _read_block(block: Any, names: list[str], _needed: object) -> Iterator[pa.Table]:
    import ray

    yield ray.get(block).rename_columns(names)


def _to_table(source: Any, columns: ColumnRoles) -> pa.Table:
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
    if isinstance(source, Iterable) and not (isinstance(source, bytes) or hasattr(source, "read")):
        return _from_rows(list(source), columns)
    raise ManifestError(
        f"a manifest can't be a {type(source).__name__}; give a path, a list, a dict of columns, "
        "an Arrow table, a DataFrame or a ray.data.Dataset"
    )


def _from_rows(rows: list[Any], columns: ColumnRoles) -> pa.Table:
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
    with contextlib.suppress(*_UNCONVERTIBLE):
        return pa.array(values)
    try:
        return pa.array([_to_python(value) for value in values], from_pandas=True)
    except _UNCONVERTIBLE as error:
        raise ManifestError(
            f"{IN_MEMORY}: the values of column {name!r} have no one type: {redact(str(error))}"
        ) from None


def _to_python(value: Any) -> Any:
    """Converts paths, and NumPy's and torch's arrays and scalars, to types that Arrow accepts."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value
    return value.tolist() if hasattr(value, "tolist") else value
