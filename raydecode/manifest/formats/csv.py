"""Where the header of a delimited text file is, and what separates its cells."""

from __future__ import annotations

import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raydecode.errors import ManifestError
from raydecode.manifest.formats import Survey
from raydecode.manifest.inputs import File, changed, kind_of, map_files
from raydecode.manifest.schema import (
    ANY_TYPE,
    Columns,
    convert,
    loosely,
    possible_types,
    settle,
    unify,
)
from raydecode.manifest.text import (
    MAX_ROW_CHARS,
    WHOLE,
    Place,
    Stretch,
    TextPiece,
    extend,
    final_schema,
    observed_schema,
    text_blocks,
)
from raydecode.manifest.values import BadCell, plain, role_numbers, shown

# For files of one column, where a comma belongs to the path.
NO_DELIMITER = "\x1f"
_DELIMITERS = (",", "\t", ";", "|")
_LINES_SEARCHED = 50


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]  # As they will be output.
    unnamed: frozenset[str]  # Those that we made up for blank cells.
    lines: int  # Before the first row of data.
    delimiter: str
    padded: bool = False  # Written as `uri, label`, so spaces around cells mean nothing.
    bare_paths: bool = False
    cells: tuple[str, ...] = ()  # As typed.


def find_header(file: File, text: str, columns: Columns) -> Header:
    """The header among a file's first lines: the line that names the videos' column."""
    lines = text.split("\n", _LINES_SEARCHED)[:_LINES_SEARCHED]
    video = loosely(columns.video)
    candidates = [
        (number, delimiter, cells)
        for number, line in enumerate(lines, 1)
        if video in loosely(line)
        for delimiter in _DELIMITERS
        if video in map(loosely, cells := _split(line, delimiter))
    ]
    if candidates:
        number, delimiter, cells = min(candidates, key=_rank)
        names = [
            cell.strip().strip('"') or f"column_{place}" for place, cell in enumerate(cells, 1)
        ]
        return Header(
            tuple(columns.rename(names, file)),
            frozenset(name for name, cell in zip(names, cells, strict=True) if not cell.strip()),
            number,
            delimiter if len(cells) > 1 else NO_DELIMITER,
            padded=len(cells) > 1 and all(cell != cell.strip() for cell in cells[1:]),
            cells=tuple(cells),
        )

    filled = [line for line in lines if line.strip(' \t,;"')]
    splits = [_split(*pair) for pair in itertools.product(filled[:5], _DELIMITERS)]
    widest = [cell.strip() for cell in max(splits, key=len, default=[])]
    if filled and all(map(_has_spaced_columns, filled[:5])):
        raise ManifestError(
            f"{file} has more than a path on each line; separate the columns with commas or tabs, "
            f"and add a first line that names them, with {columns.video} for the videos' paths"
        )
    if not filled or _is_bare_paths(file, filled, widest):
        return Header((columns.video,), frozenset(), 0, NO_DELIMITER, bare_paths=True)
    if any(_is_video(cell) for cell in widest) and not any(
        len(cells) == len(widest) and not any(map(_is_video, cells)) for cells in splits
    ):
        raise ManifestError(
            f"{file} has no header; add a first line that names the columns, with "
            f"{columns.video} for the videos' paths"
        )
    columns.roles(widest, file)
    raise ManifestError(f"{file} has no header with a {columns.video} column")


def _rank(candidate: tuple[int, str, list[str]]) -> tuple[bool, int, int]:
    """The first line with several names wins: a title may be just the column's name."""
    number, _, cells = candidate
    return sum(bool(cell.strip()) for cell in cells) == 1, number, -len(cells)


def _has_spaced_columns(line: str) -> bool:
    """Such as ``clips/a.mp4 17``, as the lists of Kinetics and UCF101 have it."""
    return not _is_video(line) and any(map(_is_video, line.split(" ")[:-1]))


def _is_bare_paths(file: File, lines: list[str], widest: list[str]) -> bool:
    if _is_video(lines[0]) and not any(map(_is_video, widest[:-1])):
        return True
    # A path needs no extension, but a header over such paths or a label after them is no path.
    has_columns = any(map(_is_video, widest[:-1])) or (
        len(lines) > 1 and _is_video(lines[1]) and lines[0].strip().isidentifier()
    )
    return kind_of(file.path) != "delimited" and not has_columns


def _is_video(cell: str) -> bool:
    cell = cell.strip().strip('"')
    return kind_of(cell.partition("?")[0] if "://" in cell else cell) == "video"


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter), [])
    except csv.Error:
        return [line]


RowNumbers = npt.NDArray[np.int64]
Blocks = Iterator[tuple[str, Place]]

# A last row that we add to each block. It comes back whole only if no quote was left open.
_END = "\x1eraydecode: end of block\x1e"
_QUOTING = "put a cell that holds a quote in quotes, and double the one inside"


@dataclass(frozen=True)
class DelimitedPiece(TextPiece):
    header: Header
    roles: Mapping[str, str]
    types: Mapping[str, pa.DataType]  # Of the columns that have no role.

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        blocks = text_blocks(self.file, self.stretch)
        for table, _ in _tables(self.file, blocks, self.stretch.start, self.header, self.roles):
            cells = dict(zip(table.schema.names, table.columns, strict=True))
            try:
                for name in cells.keys() & self.types.keys():
                    cells[name] = convert(cells[name], self.types[name])
            except pa.ArrowInvalid:
                raise changed(self.file) from None
            yield pa.table(cells)


@dataclass(frozen=True)
class _Scan:
    header: Header
    stretches: Sequence[Stretch]
    schema: pa.Schema
    possible: Mapping[str, frozenset[str]]


def survey_delimited(files: Sequence[File], columns: Columns) -> Survey:
    scans = map_files(lambda file: _scan(file, columns), files)
    possible: dict[str, frozenset[str]] = {}
    for scan in scans:
        for name, found in scan.possible.items():
            possible[name] = possible.get(name, ANY_TYPE) & found
    types = {name: settle(found) for name, found in possible.items()}
    schema = unify((file, scan.schema) for file, scan in zip(files, scans, strict=True))
    schema = pa.schema((field.name, types.get(field.name, field.type)) for field in schema)
    roles = columns.present(schema.names)
    pieces = [
        DelimitedPiece(file, stretch, scan.header, roles, types)
        for file, scan in zip(files, scans, strict=True)
        for stretch in scan.stretches
    ]
    return Survey(final_schema(schema, roles), pieces, unchecked_pieces=0)


def _scan(file: File, columns: Columns) -> _Scan:
    blocks = text_blocks(file)
    first = next(blocks, ("", WHOLE.start))
    header = find_header(file, first[0], columns)
    roles = columns.present(header.names)
    candidates = ANY_TYPE if header.delimiter == ";" else ANY_TYPE - {"decimal comma"}
    possible = {name: candidates for name in header.names if name not in roles.values()}
    schema, stretches = pa.schema((name, pa.null()) for name in header.names), [WHOLE]
    for table, end in _tables(file, itertools.chain([first], blocks), WHOLE.start, header, roles):
        extend(stretches, len(table), end)
        schema = unify([(file, schema), (file, observed_schema(table))])
        for name in possible:
            possible[name] = possible_types(plain(table[name]), possible[name])
    # A delimiter at the end of every line makes a column with no name and nothing in it.
    for name in header.unnamed & possible.keys():
        if "null" in possible[name]:
            del possible[name]
            schema = schema.remove(schema.get_field_index(name))
    for name, found in possible.items():
        if "decimal comma" in found:
            possible[name] = found | {"float64"}
    return _Scan(header, stretches, schema, possible)


def _tables(
    file: File, blocks: Blocks, start: Place, header: Header, roles: Mapping[str, str]
) -> Iterator[tuple[pa.Table, Place]]:
    """The rows that aren't blank, with numbers in the role columns and text in the others."""
    for table, row_numbers, end in _records(file, blocks, start, header):
        table, row_numbers = _tidy(table, row_numbers, header)
        try:
            numbers = role_numbers(
                table, roles, in_text=True, decimal_comma=header.delimiter == ";"
            )
        except BadCell as bad:
            raise bad.at(file, row_numbers[bad.index]) from None
        for role, values in numbers.items():
            table = table.set_column(header.names.index(roles[role]), roles[role], values)
        yield table, end


def _tidy(table: pa.Table, row_numbers: RowNumbers, header: Header) -> tuple[pa.Table, RowNumbers]:
    columns, filled = [], []
    for column in map(plain, table.columns):
        if header.padded or header.bare_paths:
            column = pc.utf8_trim_whitespace(column)
            if pc.starts_with(column, '"').true_count:
                column = pc.replace_substring_regex(column, '^"(.*)"$', r"\1")
        blank = pc.or_(pc.utf8_is_space(column), pc.equal(column, ""))
        columns.append(pc.if_else(blank, None, column) if blank.true_count else column)
        filled.append(columns[-1].is_valid())
    keep = functools.reduce(pc.or_, filled)
    # Files that were joined end to end repeat their header.
    if header.cells and pc.any(pc.equal(table[0], header.cells[0])).as_py():
        repeats = functools.reduce(pc.and_, map(pc.equal, table.columns, header.cells))
        keep = pc.and_not(keep, plain(repeats))
    table = pa.Table.from_arrays(columns, header.names)
    if keep.false_count:
        return table.filter(keep), row_numbers[np.asarray(keep)]
    return table, row_numbers


def _records(
    file: File, blocks: Blocks, start: Place, header: Header
) -> Iterator[tuple[pa.Table, RowNumbers, Place]]:
    """Tables of strings, with each row's number as a spreadsheet would show it."""
    before, text = start.lines if start.blocks else header.lines, ""
    for block, end in blocks:
        text += block.split("\n", header.lines)[-1] if end.blocks == 1 else block
        table, misfits = _parse(text, header)
        numbers = np.arange(1, len(table) + len(misfits) + 1)
        numbers = before + np.delete(numbers, [row.number - 1 for row in misfits])
        for row in misfits:
            if _END not in row.text and row.text.strip(f' \t"{header.delimiter}'):
                raise ManifestError(
                    f"{file}, row {before + row.number}: the header has {row.expected_columns} "
                    f"cells, but this row has {row.actual_columns}: {shown(row.text)}. Give "
                    f"every row all of its cells, and quote one that holds {header.delimiter!r}"
                )
        last = before + len(table) + len(misfits)
        if len(table) and table[0][-1].as_py() == _END:
            _check_quotes(file, text, before, header)
            before, text = last - 1, ""
            yield table[:-1], numbers[:-1], dataclasses.replace(end, lines=before)
        elif len(text) > MAX_ROW_CHARS:
            break
    if text:
        raise ManifestError(f"{file}, row {last}: a quote is opened and never closed; {_QUOTING}")


def _check_quotes(file: File, text: str, before: int, header: Header) -> None:
    """Arrow accepts text after a closing quote, and so drops quotes or swallows whole rows."""
    if header.bare_paths or '"' not in text:
        return
    delimiter = f"\\x{ord(header.delimiter):02x}"
    cell = rf'(?:"[^"]*(?:""[^"]*)*" *|[^"{delimiter}\n][^{delimiter}\n]*|)'
    if pc.match_substring_regex(pa.scalar(text), rf"^(?:{cell}[{delimiter}\n])*$").as_py():
        return
    row, position = re.compile(rf"(?:{cell}{delimiter})*{cell}\n"), 0
    while match := row.match(text, position):
        before, position = before + 1, match.end()
    line = shown(text[position:].partition("\n")[0])
    raise ManifestError(
        f"{file}, row {before + 1}: text follows a closing quote: {line}; {_QUOTING}"
    )


def _parse(text: str, header: Header) -> tuple[pa.Table, list[pyarrow.csv.InvalidRow]]:
    """A block's rows, and those that have too many or too few cells."""
    misfits = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misfits.append(row)
        return "skip"

    data = f"{text}{_END}{header.delimiter * (len(header.names) - 1)}\n".encode()
    places = [str(place) for place in range(len(header.names))]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=places),
        pyarrow.csv.ParseOptions(
            delimiter=header.delimiter,
            quote_char=False if header.bare_paths else '"',
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(places, pa.string()), check_utf8=False
        ),
    )
    return table, misfits
