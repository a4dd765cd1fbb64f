"""JSON Lines manifests."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from raydecode.manifest.formats import Survey
from raydecode.manifest.inputs import File, map_files
from raydecode.manifest.schema import Columns, unify
from raydecode.manifest.text import (
    WHOLE,
    Place,
    Stretch,
    TextPiece,
    extend,
    final_schema,
    observed_schema,
    text_blocks,
)
from raydecode.manifest.values import BadCell, role_numbers, shown


@dataclass(frozen=True)
class JsonLinesPiece(TextPiece):
    columns: Columns

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        return (table for table, _ in _tables(self.file, self.stretch, self.columns))


def survey_jsonl(files: Sequence[File], columns: Columns) -> Survey:
    inexact: set[str] = set()

    def scan(file: File) -> tuple[pa.Schema, list[JsonLinesPiece]]:
        schema, stretches = pa.schema([]), [WHOLE]
        for table, end in _tables(file, WHOLE, columns):
            schema = unify([(file, schema), (file, observed_schema(table))], or_text=True)
            inexact.update(name for name in table.schema.names if _is_long(table[name], pa.int64()))
            extend(stretches, len(table), end)
        return schema, [JsonLinesPiece(file, stretch, columns) for stretch in stretches]

    schemas, pieces = zip(*map_files(scan, files), strict=True)
    schema = unify(zip(files, schemas, strict=True), or_text=True)
    roles = columns.present(schema.names)
    for name in inexact.difference(roles.values()):
        if schema.field(name).type == pa.float64():
            schema = schema.set(schema.get_field_index(name), pa.field(name, pa.string()))
    schema = final_schema(schema, roles)
    return Survey(schema, [piece for some in pieces for piece in some], unchecked_pieces=0)


def _tables(file: File, stretch: Stretch, columns: Columns) -> Iterator[tuple[pa.Table, Place]]:
    before = stretch.start.lines
    for block, end in text_blocks(file, stretch):
        try:
            table = _parse_quickly(block)
            if table is None:
                table = _parse_carefully(block)
            table = table.rename_columns(columns.rename(table.schema.names, file))
            roles = columns.present(table.schema.names)
            numbers = role_numbers(table, roles, in_text=True)
        except BadCell as bad:
            filled = [place for place, line in enumerate(block.split("\n"), 1) if line.strip()]
            raise bad.at(file, before + filled[min(bad.index, len(filled) - 1)]) from None
        for role, values in numbers.items():
            table = table.set_column(table.schema.names.index(roles[role]), roles[role], values)
        yield table, end
        before = end.lines


def _parse_quickly(block: str) -> pa.Table | None:
    """The block as Arrow parses it, or None where that fails or may have changed a value."""
    if not block.lstrip().startswith("{"):
        return None
    data = block.encode()
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        table = pyarrow.json.read_json(pa.BufferReader(data), options)
        # Arrow takes a string that looks like a date for a timestamp.
        schema = pa.schema(_without_dates(pa.struct(table.schema)))
        if schema != table.schema:
            parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
            table = pyarrow.json.read_json(pa.BufferReader(data), options, parsing)
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError, RecursionError):
        return None
    # Arrow rounds an integer that is too long for int64 to a float.
    if any(_is_long(column, pa.float64()) for column in table.columns):
        return None
    return table if table.num_columns else None


def _is_long(column: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> bool:
    """Whether the column has a number of this type with more digits than a float holds."""
    if pa.types.is_struct(column.type):
        return any(_is_long(child, kind) for child in column.flatten())
    if pa.types.is_list(column.type):
        return _is_long(pc.list_flatten(column), kind)
    if column.type != kind:
        return False
    return any(abs(end or 0) >= 2**53 for end in pc.min_max(column).as_py().values())


def _without_dates(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _without_dates(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_dates(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _parse_carefully(block: str) -> pa.Table:
    rows = []
    for index, line in enumerate(line for line in block.split("\n") if line.strip()):
        try:
            row = json.loads(line)
            json.dumps(row, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict) or not row:
            raise BadCell(
                index,
                f"{shown(line)} is not a JSON object; JSON Lines has a whole one on each line",
            )
        rows.append(row)
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: _to_array([row.get(name) for row in rows]) for name in names})


def _to_array(values: list[Any]) -> pa.Array:
    """The values in their one type, or else as text."""
    # Arrow would read `true` among floats as 1.0.
    if not {bool, float} <= set(map(type, values)):
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    texts = [
        value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
        for value in values
    ]
    return pa.array(texts, pa.string())
