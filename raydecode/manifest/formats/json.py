"""JSON Lines files: one object for each row."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from raydecode.manifest.formats import Format, Piece, Scan, text_pieces
from raydecode.manifest.inputs import InputFile, TextPosition, TextRange, map_files, text_blocks
from raydecode.manifest.schema import ColumnRoles, observed_schema, unify, with_default_types
from raydecode.manifest.values import BadCell, parse_roles, shown


class JsonLines(Format):
    extensions = (".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz")
    generic_extensions = (".json", ".json.gz")

    def recognises(self, head: bytes) -> bool:
        return head.lstrip().startswith(b"{")

    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        inexact: set[str] = set()  # Columns with an integer that float64 would round.

        def scan_file(file: InputFile) -> tuple[pa.Schema, Iterator[Piece]]:
            schema, counts = pa.schema([]), []
            for table, end in _tables(columns, TextRange(file)):
                schema = unify([(file, schema), (file, observed_schema(table))], or_text=True)
                inexact.update(n for n in table.schema.names if _is_long(table[n], pa.int64()))
                counts.append((len(table), end))
            return schema, text_pieces(file, counts, partial(_read, columns))

        schemas, pieces = zip(*map_files(scan_file, files), strict=True)
        schema = unify(zip(files, schemas, strict=True), or_text=True)
        roles = columns.present(schema.names)
        for name in inexact.difference(roles.values()):
            if schema.field(name).type == pa.float64():
                schema = schema.set(schema.get_field_index(name), pa.field(name, pa.string()))
        schema = with_default_types(schema, roles)
        return Scan(schema, [piece for some in pieces for piece in some], unchecked_pieces=0)


def _read(columns: ColumnRoles, part: TextRange, _needed: object) -> Iterator[pa.Table]:
    return (table for table, _ in _tables(columns, part))


def _tables(columns: ColumnRoles, part: TextRange) -> Iterator[tuple[pa.Table, TextPosition]]:
    file, start = part.file, part.start
    for block, end in text_blocks(part):
        try:
            if (table := _parse_with_arrow(block)) is None:
                table = _parse_mixed_types(block)
            table = table.rename_columns(columns.rename(table.schema.names, file))
            table = parse_roles(table, columns.present(table.schema.names))
        except BadCell as bad:
            filled = [number for number, line in enumerate(block.split("\n"), 1) if line.strip()]
            raise bad.at(file, start.lines + filled[min(bad.index, len(filled) - 1)]) from None
        yield table, end
        start = end


def _parse_with_arrow(block: str) -> pa.Table | None:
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


def _parse_mixed_types(block: str) -> pa.Table:
    """Reads what Arrow can't, such as a column of both 7 and "007", or finds the bad line.

    It is about three times slower than Arrow, so it doesn't get every block.
    """
    rows = []
    for index, line in enumerate(line for line in block.split("\n") if line.strip()):
        try:
            row = json.loads(line)
            json.dumps(row, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict) or not row:
            hint = "JSON Lines has a whole one on each line"
            raise BadCell(index, f"{shown(line)} is not a JSON object; {hint}")
        rows.append(row)
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: _to_array([row.get(name) for row in rows]) for name in names})


def _to_array(values: list[Any]) -> pa.Array:
    """The values in their one type, or else as text."""
    # Arrow would read `true` among floats as 1.0.
    if not {bool, float} <= set(map(type, values)):
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    as_text = partial(json.dumps, ensure_ascii=False)
    texts = [value if isinstance(value, str | None) else as_text(value) for value in values]
    return pa.array(texts, pa.string())
