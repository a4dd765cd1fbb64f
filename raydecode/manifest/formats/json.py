"""JSON Lines files and JSON arrays: one object for each row."""

import contextlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from raydecode.errors import ManifestError
from raydecode.manifest.formats import Format, Piece, Scan, bytes_by_column, text_pieces
from raydecode.manifest.formats.json_array import array_blocks, is_array
from raydecode.manifest.inference import is_rounded, rounded
from raydecode.manifest.inputs import InputFile, TextPosition, TextRange, map_files, text_blocks
from raydecode.manifest.schema import (
    ColumnRoles,
    check_keys,
    normalised,
    observed_schema,
    unify,
    with_default_types,
)
from raydecode.manifest.values import BadCell, parse_roles, shown

_MAX_CELLS = 4 << 20
"""Objects times keys, in text that is parsed at once: every object gets every key."""
_KEY = re.compile(r'"[^"]*+"(?=\s*+:)')
_ROW_START = re.compile(r"^\{", re.MULTILINE)
_NESTED = "make a list of rows of it in Python, as docs/recipes.md does for ActivityNet"
_SPACE = re.compile(r"\s*")
# Numbers that a float may not hold. This is quick to look for, and `_FLOAT` finds them whole.
_LONG_FLOAT = r"[:,\[]\s*-?(?:[0-9.]{16}|[0-9.]+[eE][+-]?[0-9]{3})"
_FLOAT = re.compile(r"[:,\[]\s*+(-?[0-9]++(?:\.[0-9]++(?:[eE][+-]?[0-9]++)?|[eE][+-]?[0-9]++))")


class JsonLines(Format):
    extensions = (".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz")
    generic_extensions = (".json", ".json.gz")

    def recognises(self, head: bytes) -> bool:
        return bool(re.match(rb'\s*(\{|\[\s*[{"])', head))

    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        inexact: set[str] = set()  # Columns with an integer that float64 would round.
        reader = _Reader(columns)

        def scan_file(file: InputFile) -> tuple[pa.Schema, Iterator[Piece], Counter[str]]:
            schema, counts, sizes = pa.schema([]), [], Counter[str]()
            if in_array := is_array(file):
                reader.arrays.add(file.location)
            for block, start, end in reader.blocks(TextRange(file)):
                rows = 0
                for table in reader.learn(file, block, start):
                    both = (_with_text(schema, reader.verbatim), observed_schema(table))
                    schema = unify(((file, each) for each in both), or_text=True)
                    reader.check_keys(schema, file)
                    named = zip(table.schema.names, table.columns, strict=True)
                    inexact.update(name for name, each in named if _is_long(each, pa.int64()))
                    sizes.update(bytes_by_column(table))
                    rows += len(table)
                counts.append((rows, end))
            is_one_object = not in_array and sum(rows for rows, _ in counts) == 1
            is_nested = is_one_object and any(map(pa.types.is_nested, schema.types))
            if (
                is_nested
                and columns.video not in schema.names
                and file.path.endswith(self.generic_extensions)
            ):
                raise ManifestError(
                    f"{file} is one JSON object, with no {columns.video}; {_NESTED}"
                )
            return schema, text_pieces(file, counts, reader.read), sizes

        schemas, pieces, sizes = zip(*map_files(scan_file, files), strict=True)
        # The blocks that came before a column's first long number gave it another type.
        schemas = tuple(_with_text(schema, reader.verbatim) for schema in schemas)
        schema = unify(zip(files, schemas, strict=True), or_text=True)
        reader.check_keys(schema, "the manifest, over all its files,")
        roles = columns.present(schema.names)
        floats = {field.name for field in schema if field.type == pa.float64()}
        schema = _with_text(schema, inexact.difference(roles.values()) & floats)
        return Scan(
            with_default_types(schema, roles),
            [piece for some in pieces for piece in some],
            unchecked_pieces=0,
            column_bytes=sum(sizes, Counter[str]()).copy,
        )


def _with_text(schema: pa.Schema, names: set[str]) -> pa.Schema:
    return pa.schema(each.with_type(pa.string()) if each.name in names else each for each in schema)


def _count_keys(kind: pa.DataType) -> int:
    return sum(_count_keys(kind.field(at).type) for at in range(kind.num_fields)) or 1


@dataclass
class _Reader:
    """Parses blocks. The scan learns which slow steps are needed, and shards take only those."""

    columns: ColumnRoles
    verbatim: set[str] = field(default_factory=set)  # Columns with a number too long for a float.
    is_sparse: bool = False  # Some block has too many keys to be parsed at once.
    keys_per_row: float = 0  # On average, in the block that has the most.
    arrays: set[str] = field(default_factory=set)  # The files that hold one.

    def blocks(self, part: TextRange) -> Iterator[tuple[str, int, TextPosition]]:
        """Each block, how many lines come before it, and the position after it."""
        before, in_array = part.start.lines, part.file.location in self.arrays
        for block, end in array_blocks(part, self.columns.video) if in_array else text_blocks(part):
            yield block, before, end
            before = end.lines

    def check_keys(self, schema: pa.Schema, source: object) -> None:
        check_keys(sum(map(_count_keys, schema.types)), self.keys_per_row, source)

    def learn(self, file: InputFile, block: str, before: int) -> Iterator[pa.Table]:
        self.keys_per_row = max(self.keys_per_row, block.count(":") / block.count("\n"))
        parts = _in_parts(file, block)
        self.is_sparse |= len(parts) > 1
        if _may_be_rounded(block):
            roles = set(map(normalised, self.columns.expected.values()))
            with contextlib.suppress(BadCell):  # It is raised again below, with its row.
                found = {n for row in _objects(block) for n in row if _has_rounded(row[n])}
                self.verbatim.update(name for name in found if normalised(name) not in roles)
        return self._tables(file, parts, before)

    def read(self, part: TextRange, _needed: object) -> Iterator[pa.Table]:
        for block, before, _ in self.blocks(part):
            parts = _in_parts(part.file, block) if self.is_sparse else [block]
            yield from self._tables(part.file, parts, before)

    def _tables(self, file: InputFile, parts: list[str], before: int) -> Iterator[pa.Table]:
        columns = self.columns
        for text in parts:
            try:
                if self.verbatim or (table := _parse_with_arrow(text)) is None:
                    table = _parse_mixed_types(text, self.verbatim)
                table = table.rename_columns(columns.rename(table.schema.names, file))
                table = parse_roles(table, columns.present(table.schema.names))
            except BadCell as bad:
                filled = [number for number, line in enumerate(text.split("\n"), 1) if line.strip()]
                raise bad.at(file, before + filled[min(bad.index, len(filled) - 1)]) from None
            yield table
            before += text.count("\n")


def _in_parts(file: InputFile, block: str) -> list[str]:
    """Cuts a block between rows, so that no part has much over `_MAX_CELLS`."""
    objects = block.count("{")
    if objects * block.count(":") <= _MAX_CELLS:
        return [block]
    keys = _KEY.findall(block)
    distinct = len(set(keys))
    check_keys(distinct, len(keys) / objects, file)
    if (count := math.ceil(objects * distinct / _MAX_CELLS)) <= 1:
        return [block]
    starts = [match.start() for match in _ROW_START.finditer(block)]
    cuts = starts[:: max(1, len(starts) // count)][1:]
    return [block[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


def _may_be_rounded(block: str) -> bool:
    """Whether it has a number that a float would change, or a string that looks like one."""
    if not pc.match_substring_regex(block, _LONG_FLOAT).as_py():
        return False
    return bool(rounded(pa.array(_FLOAT.findall(block), pa.string())).any())


class _Float(float):
    """A number that remembers how it was written."""

    def __init__(self, text: str) -> None:
        self.text = text


def _has_rounded(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_rounded, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _Float) and is_rounded(value.text)


def _as_written(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{_as_written(k)}: {_as_written(v)}" for k, v in value.items()) + "}"
        )
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_written, value)) + "]"
    return value.text if isinstance(value, _Float) else json.dumps(value, ensure_ascii=False)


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


def _parse_mixed_types(block: str, verbatim: set[str]) -> pa.Table:
    """Reads what Arrow can't, such as a column of both 7 and "007", or finds the bad line.

    It is about three times slower than Arrow, so it doesn't get every block.
    """
    rows = list(_objects(block))
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({n: _to_array([row.get(n) for row in rows], n in verbatim) for n in names})


def _objects(block: str) -> Iterator[dict[str, Any]]:
    decoder, start = json.JSONDecoder(parse_float=_Float), 0
    while (start := _SPACE.match(block, start).end()) < len(block):  # type: ignore[union-attr]
        try:
            row, stop = decoder.raw_decode(block, start)
            json.dumps(row, ensure_ascii=False).encode()  # Half a surrogate pair is no text.
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict) or not row:
            *earlier, head = block[:start].split("\n")
            line = head + block[start : block.index("\n", start)]
            cause = f"{shown(line)} is not a JSON object; JSON Lines has a whole one on each line"
            cause += f". If the file is one object, {_NESTED}" * (line.strip() == "{")
            raise BadCell(sum(bool(each.strip()) for each in earlier), cause)
        yield row
        start = stop


def _to_array(values: list[Any], verbatim: bool) -> pa.Array:
    """The values in their one type, or else as text."""
    # Arrow would read `true` among floats as 1.0.
    kinds = set(map(type, values))
    if not verbatim and not (bool in kinds and kinds & {float, _Float}):
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    as_text = _as_written if verbatim else partial(json.dumps, ensure_ascii=False)
    texts = [value if isinstance(value, str | None) else as_text(value) for value in values]
    return pa.array(texts, pa.string())
