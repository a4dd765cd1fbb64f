"""Rows that need no parsing: Python objects, Ray Datasets, and listings of video files."""

import contextlib
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.errors import ManifestError
from raydecode.manifest import row_sizes
from raydecode.manifest.formats import (
    MAX_TABLE_ROWS,
    TABLE_BYTES,
    VIDEO_EXTENSIONS,
    Format,
    Piece,
    Rank,
    Scan,
    bytes_by_column,
    cells_from,
)
from raydecode.manifest.inputs import InputFile
from raydecode.manifest.rows import SIZE
from raydecode.manifest.schema import IN_MEMORY, ColumnRoles, check_keys, plain, unify
from raydecode.manifest.values import shown
from raydecode.storage import versioned
from raydecode.storage.urls import escaped, redact

_UNCONVERTIBLE = (pa.ArrowException, ValueError, TypeError, OverflowError)
_LONG_TEXT = 1024

_LongTexts = dict[str, list[Any]]
"""Lists of long strings or bytes, which are copied into Arrow only a piece at a time."""


class Videos(Format):
    """The files are videos themselves, so each is one row."""

    extensions = VIDEO_EXTENSIONS
    rank = Rank.VIDEOS

    def recognises(self, head: bytes) -> bool:
        is_utf16 = head.startswith((b"\xff\xfe", b"\xfe\xff"))
        return bool(re.search(rb"[\x00-\x08]", head)) and not is_utf16

    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        uris = [escaped(file.location) for file in files]
        sizes = pa.array([file.size for file in files], pa.int64())
        table = pa.table({"uri": pa.array(uris, pa.string()), SIZE: sizes})
        return Scan(pa.schema({"uri": pa.string()}), _pieces(table, {}), listed=True)


def scan_object(source: object, columns: ColumnRoles) -> Scan:
    """Scans a list, a dict of columns, an Arrow table, a DataFrame or a ``ray.data.Dataset``."""
    # Importing Ray is slow, and a caller who holds a Dataset has already done it.
    if isinstance(source, getattr(sys.modules.get("ray.data"), "Dataset", ())):
        return _scan_dataset(source, columns)
    table, texts = _to_table(source, columns)
    names = columns.rename(table.schema.names, IN_MEMORY)
    if names != table.schema.names:
        texts = {names[table.schema.get_field_index(name)]: each for name, each in texts.items()}
        table = table.rename_columns(names)
    # pandas writes a missing path as NaN, so a column with no paths at all looks numeric.
    videos = table[columns.video] if columns.video in names else pa.nulls(0)
    if videos.type == pa.float64() and not plain(videos).is_null(nan_is_null=True).false_count:
        table = table.set_column(names.index(columns.video), columns.video, pa.nulls(len(table)))
    schema = pa.schema(zip(names, table.schema.types, strict=True))
    pieces, sizes = _pieces(table, texts), partial(_column_bytes, table, texts)
    videos = [piece.select([columns.video]) for piece in pieces] if "data" in columns.named else []
    return Scan(schema, pieces, column_bytes=sizes, cells={IN_MEMORY: partial(_cells, videos)})


def _cells(pieces: Sequence[Piece], name: str, row: int) -> Generator[pa.Scalar]:
    for piece in pieces:
        if row < piece.first_row + piece.num_rows:
            yield from cells_from(piece.tables([name]), name, max(row - piece.first_row, 0))


def _column_bytes(table: pa.Table, texts: _LongTexts) -> dict[str, int]:
    return bytes_by_column(table) | {name: _lengths(each).sum() for name, each in texts.items()}


def _lengths(values: list[Any]) -> Any:
    return np.fromiter((len(value or "") for value in values), np.int64, len(values))


def _pieces(table: pa.Table, texts: _LongTexts) -> list[Piece]:
    pieces: list[Piece] = []
    for first in range(0, len(table), MAX_TABLE_ROWS):
        rows, runs = table.slice(first, MAX_TABLE_ROWS), [slice(0, MAX_TABLE_ROWS)]
        lists = {name: values[first : first + MAX_TABLE_ROWS] for name, values in texts.items()}
        if lists or rows.get_total_buffer_size() > TABLE_BYTES:
            sizes = sum(map(_lengths, lists.values()), row_sizes.row_bytes(rows))
            runs = list(row_sizes.runs(sizes, TABLE_BYTES))
        for run in runs:
            part = _TableSlice(rows[run], {name: values[run] for name, values in lists.items()})
            pieces.append(_HeldPiece(None, first + run.start, len(part.table), part))
    return pieces


@dataclass
class _TableSlice:
    """Pickled as an IPC stream, since a pickled slice would carry the whole table with it."""

    table: pa.Table
    texts: _LongTexts  # These take the place of the table's columns of the same names.

    def __call__(self, needed: Collection[str]) -> Iterator[pa.Table]:
        table = self.table
        for name in self.texts.keys() & set(needed):
            at = table.schema.get_field_index(name)
            table = table.set_column(at, name, _to_array(name, self.texts[name]))
        yield table

    def __getstate__(self) -> bytes:
        return versioned.to_stream(next(self(self.texts)))

    def __setstate__(self, stream: bytes) -> None:
        self.table, self.texts = versioned.from_stream(stream), {}


@dataclass(frozen=True)
class _HeldPiece(Piece):
    tables: _TableSlice

    def select(self, names: Collection[str]) -> Piece:
        table, texts = self.tables.table, self.tables.texts
        table = table.select([name for name in table.schema.names if name in names or name == SIZE])
        return replace(self, tables=_TableSlice(table, {n: texts[n] for n in texts if n in names}))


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
    describe: Any = ray.remote(num_cpus=0.5)(
        lambda block: (block.num_rows, block.schema, [column.nbytes for column in block.columns])
    )
    schemas, pieces, first_row = [], [], 0
    sizes: Counter[str] = Counter()
    described = ray.get([describe.remote(block) for block in blocks])
    for block, (count, schema, nbytes) in zip(blocks, described, strict=True):
        if count:
            names = columns.rename(schema.names, IN_MEMORY)
            where = f"the block at row {first_row + 1}"
            schemas.append((where, pa.schema(zip(names, schema.types, strict=True))))
            pieces.append(Piece(None, first_row, count, partial(_read_block, block, names)))
            sizes.update(dict(zip(names, nbytes, strict=True)))
            first_row += count
    return Scan(unify(schemas), pieces, unchecked_pieces=1, column_bytes=sizes.copy)


def _read_block(block: Any, names: list[str], _needed: object) -> Iterator[pa.Table]:
    import ray

    yield ray.get(block).rename_columns(names)


def _to_table(source: Any, columns: ColumnRoles) -> tuple[pa.Table, _LongTexts]:
    if isinstance(source, pa.Table):
        return source, {}
    if isinstance(source, pa.RecordBatch):
        return pa.Table.from_batches([source]), {}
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
        return source.to_arrow(), {}
    if hasattr(source, "cache_files") and hasattr(source, "features"):  # Hugging Face
        return source.with_format("arrow")[:], {}
    if isinstance(source, pa.RecordBatchReader):
        return source.read_all(), {}
    if isinstance(source, set | frozenset):
        return _from_rows(sorted(source, key=str), columns)
    if isinstance(source, Iterable) and not (isinstance(source, bytes) or hasattr(source, "read")):
        return _from_rows(list(source), columns)
    raise ManifestError(
        f"a manifest can't be a {type(source).__name__}; give a path, a list, a dict of columns, "
        "an Arrow table, a DataFrame or a ray.data.Dataset"
    )


def _from_rows(rows: list[Any], columns: ColumnRoles) -> tuple[pa.Table, _LongTexts]:
    if not rows:
        return pa.table({columns.video: pa.array([], pa.string())}), {}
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
    keys = Counter(path for row in rows for path in _key_paths(row))
    check_keys(len(keys), keys.total() / len(rows), IN_MEMORY)
    return _from_columns((name, [row.get(name) for row in rows]) for name in names)


def _key_paths(value: Any, above: tuple[object, ...] = ()) -> Iterator[tuple[object, ...]]:
    """The keys of nested dicts become columns too."""
    for key, item in value.items():
        if isinstance(item, dict):
            yield from _key_paths(item, (*above, key))
        elif isinstance(item, list) and item and isinstance(item[0], dict):
            yield from {
                p for e in item if isinstance(e, dict) for p in _key_paths(e, (*above, key))
            }
        else:
            yield (*above, key)


def _from_columns(columns: Iterable[tuple[object, Any]]) -> tuple[pa.Table, _LongTexts]:
    named, texts = [], {}
    for name, values in columns:
        if kind := _long_text_type(values):
            texts[str(name)], values = list(values), pa.nulls(len(values), kind)
        named.append((str(name), _to_array(name, values)))
    if len({len(array) for _, array in named}) > 1:
        lengths = ", ".join(f"{name} has {len(array)}" for name, array in named)
        raise ManifestError(f"{IN_MEMORY}'s columns differ in length: {lengths}")
    return pa.Table.from_arrays([array for _, array in named], [name for name, _ in named]), texts


def _long_text_type(values: Any) -> pa.DataType | None:
    """The type of a list of long strings or bytes. Its rows may share them, but not in Arrow."""
    if not (isinstance(values, list | tuple) or str(getattr(values, "dtype", "")) == "object"):
        return None
    kinds = set(map(type, values)) - {type(None)}
    if kinds not in ({str}, {bytes}):
        return None
    is_long = sum(map(len, filter(None, values))) > max(TABLE_BYTES, _LONG_TEXT * len(values))
    return (pa.string() if kinds == {str} else pa.binary()) if is_long else None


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
        value = os.fspath(value)
    if isinstance(value, str):
        return escaped(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value
    return value.tolist() if hasattr(value, "tolist") else value
