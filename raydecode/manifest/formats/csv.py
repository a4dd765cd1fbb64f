"""CSV and TSV files, and text files with one path on each line."""

import contextlib
import csv
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raydecode.errors import ManifestError
from raydecode.manifest import inputs
from raydecode.manifest.formats import VIDEO_EXTENSIONS, Format, Piece, Scan, text_pieces
from raydecode.manifest.inputs import MAX_ROW_CHARS, InputFile, TextPosition, TextRange, text_blocks
from raydecode.manifest.schema import (
    ANY_TYPE,
    ColumnRoles,
    Roles,
    cast_text,
    choose_type,
    normalised,
    observed_schema,
    plain,
    possible_types,
    unify,
    with_default_types,
)
from raydecode.manifest.values import BadCell, parse_roles, shown

_Rows = tuple[pa.Table, npt.NDArray[np.int64]]  # With each row's number as a spreadsheet shows it.

_DELIMITERS = (",", "\t", ";", "|")
_NO_DELIMITER = "\x1f"  # For files of one column, where a comma belongs to the path.
_LINES_SEARCHED = 50
_QUOTING = "put a cell that holds a quote in quotes, and double the one inside"


class Csv(Format):
    extensions = (".csv", ".csv.gz", ".tsv", ".tsv.gz")
    generic_extensions = (".list", ".lst", ".txt", ".txt.gz")

    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        scans = inputs.map_files(lambda file: _scan_file(file, columns), files)
        possible: dict[str, frozenset[str]] = {}
        for scan in scans:
            for name, candidates in scan.possible.items():
                possible[name] = possible.get(name, ANY_TYPE) & candidates
        types = {name: choose_type(candidates) for name, candidates in possible.items()}
        schema = unify((file, scan.schema) for file, scan in zip(files, scans, strict=True))
        schema = pa.schema((field.name, types.get(field.name, field.type)) for field in schema)
        roles = columns.present(schema.names)
        pieces: list[Piece] = []
        for file, scan in zip(files, scans, strict=True):
            read = functools.partial(_read, scan.header, roles, types)
            pieces += text_pieces(file, scan.blocks, read)
        return Scan(with_default_types(schema, roles), pieces, unchecked_pieces=0)


@dataclass(frozen=True)
class _Header:
    names: tuple[str, ...]  # As they will be output.
    lines: int = 0  # Before the first row of data.
    delimiter: str = _NO_DELIMITER
    cells: tuple[str, ...] = ()  # As typed. Empty for a list of paths, which has no header.
    padded: bool = True  # Written as `uri, label`, so spaces around cells mean nothing.


@dataclass(frozen=True)
class _FileScan:
    header: _Header
    blocks: Sequence[tuple[int, TextPosition]]
    schema: pa.Schema
    possible: Mapping[str, frozenset[str]]  # The types that each column without a role could have.


class _SpaceBeforeQuote(ManifestError):
    """A row such as ``a.mp4, "dog,cat"`` shows that a file is padded, though its header isn't."""


def _scan_file(file: InputFile, columns: ColumnRoles, padded: bool = False) -> _FileScan:
    blocks = text_blocks(part := TextRange(file))
    first = next(blocks, ("", part.start))
    header = _find_header(file, first[0], columns)
    header = replace(header, padded=padded or header.padded)
    roles = columns.present(header.names)
    candidates = ANY_TYPE if header.delimiter == ";" else ANY_TYPE - {"decimal comma"}
    possible = {name: candidates for name in header.names if name not in roles.values()}
    schema, counts = pa.schema((name, pa.null()) for name in header.names), []
    try:
        for table, end in _tables(part, itertools.chain([first], blocks), header, roles):
            counts.append((len(table), end))
            schema = unify([(file, schema), (file, observed_schema(table))])
            for name in possible:
                possible[name] = possible_types(plain(table[name]), possible[name])
    except _SpaceBeforeQuote:
        return _scan_file(file, columns, padded=True)
    # A delimiter at the end of every line makes a column with no name and no values.
    unnamed = (header.names[at] for at, cell in enumerate(header.cells) if not cell.strip())
    dropped = {name for name in unnamed if "null" in possible.get(name, ())}
    possible = {
        name: types | {"float64"} if "decimal comma" in types else types
        for name, types in possible.items()
        if name not in dropped
    }
    schema = pa.schema(field for field in schema if field.name not in dropped)
    return _FileScan(header, counts, schema, possible)


def _read(
    header: _Header, roles: Roles, types: Mapping[str, pa.DataType], part: TextRange, _: object
) -> Iterator[pa.Table]:
    for table, _ in _tables(part, text_blocks(part), header, roles):
        cells = dict(zip(header.names, table.columns, strict=True))
        try:
            for name in cells.keys() & types.keys():
                cells[name] = cast_text(cells[name], types[name])
        except pa.ArrowInvalid:
            raise inputs.file_changed(part.file) from None
        yield pa.table(cells)


def _tables(
    part: TextRange, blocks: Iterator[tuple[str, TextPosition]], header: _Header, roles: Roles
) -> Iterator[tuple[pa.Table, TextPosition]]:
    """The rows that aren't blank, with numbers in the role columns and text in the others."""
    file, text, open_row = part.file, "", None
    before = part.start.lines if part.start.blocks else header.lines
    for block, end in blocks:
        text += block.split("\n", header.lines)[-1] if end.blocks == 1 else block
        # A quoted cell may hold line breaks, and so continue in the next block.
        if open_row := _check_quotes(file, text, before, header):
            if len(text) > MAX_ROW_CHARS:
                break
        elif text:
            rows, last = _parse(file, text, before, header)
            table, numbers = _drop_blanks(rows, header)
            try:
                table = parse_roles(table, roles, decimal_comma=header.delimiter == ";")
            except BadCell as bad:
                raise bad.at(file, numbers[bad.index]) from None
            before, text = last, ""
            yield table, replace(end, lines=last)
    if open_row:
        cause = "a quote is opened and never closed"
        raise ManifestError(f"{file}, row {open_row}: {cause}; {_QUOTING}")


def _check_quotes(file: InputFile, text: str, before: int, header: _Header) -> int | None:
    """Refuses bad quoting, and returns the number of a last row whose quote is still open.

    Arrow's parser has no strict mode: given a stray quote, it silently swallows whole rows.
    """
    if not header.cells or '"' not in text:
        return None
    # The limit is process-wide, and its default of 128 KiB is less than a cell may hold.
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_ROW_CHARS))
    text = text.removeprefix("\ufeff")  # As Arrow does.
    parse = functools.partial(csv.reader, delimiter=header.delimiter, strict=True)
    # With all other text masked, few lines are distinct, and each is usually a whole, valid row.
    mask = bytes(byte if chr(byte) in f'"\n{header.delimiter}' else ord("x") for byte in range(256))
    distinct = set(text.encode().translate(mask).decode().split("\n"))
    with contextlib.suppress(csv.Error):
        if sum(1 for _ in parse(distinct)) == len(distinct):
            return None
    # Spaces after a closing quote are harmless, but strict mode refuses them.
    lines = re.sub(rf'" +(?=[\n{header.delimiter}])', '"', text).split("\n")
    reader, row = parse(lines), before + 1
    try:
        for _ in reader:
            row += 1
    except csv.Error:
        if reader.line_num == len(lines):  # Only an open quote fails at the final, empty line.
            return row
        cause = f"text follows a closing quote: {shown(lines[reader.line_num - 1])}"
        raise ManifestError(f"{file}, row {row}: {cause}; {_QUOTING}") from None
    return None


def _parse(file: InputFile, text: str, before: int, header: _Header) -> tuple[_Rows, int]:
    """Parses whole rows into strings, and also returns the last row's number."""
    misfits = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misfits.append(row)
        return "skip"

    data, names = text.encode(), [str(index) for index in range(len(header.names))]
    types = dict.fromkeys(names, pa.string())
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=header.delimiter,
            quote_char='"' if header.cells else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=types, check_utf8=False),
    )
    last = before + len(table) + len(misfits)
    numbers = np.delete(np.arange(before + 1, last + 1), [row.number - 1 for row in misfits])
    spaced = {}
    for row in misfits:
        if row.text.strip(f' \t"{header.delimiter}'):
            # Arrow doesn't see a quote that follows a space, as in `a.mp4, "dog,cat"`.
            cells = _split(row.text.rstrip(), header.delimiter, skipinitialspace=True, strict=True)
            where = f"{file}, row {before + row.number}"
            if len(cells) != len(names) or len(names) == 1:
                raise ManifestError(
                    f"{where}: the header has {len(names)} cells, but this row has "
                    f"{row.actual_columns}: {shown(row.text)}. Give every row all of its cells, "
                    f"and quote one that holds {header.delimiter!r}"
                )
            if not header.padded:
                raise _SpaceBeforeQuote(f"{where}: there is a space before a quote")
            spaced[before + row.number] = dict(zip(names, cells, strict=True))
    if spaced:
        table = pa.concat_tables([table, pa.Table.from_pylist([*spaced.values()], table.schema)])
        numbers = np.append(numbers, list(spaced))
        table, numbers = table.take(np.argsort(numbers)), np.sort(numbers)
    return (table, numbers), last


def _drop_blanks(rows: _Rows, header: _Header) -> _Rows:
    """Makes blank cells null, and drops blank rows and the headers that joined files repeat."""
    (table, numbers), columns = rows, []
    for column in map(plain, table.columns):
        if header.padded:
            column = pc.utf8_trim_whitespace(column)
            if pc.starts_with(column, '"').true_count:
                column = pc.replace_substring_regex(column, '^"(.*)"$', r"\1")
        blank = pc.or_(pc.utf8_is_space(column), pc.equal(column, ""))
        columns.append(pc.if_else(blank, None, column) if blank.true_count else column)
    keep = functools.reduce(pc.or_, (column.is_valid() for column in columns))
    if header.cells and pc.any(pc.equal(table[0], header.cells[0])).as_py():
        repeats = functools.reduce(pc.and_, map(pc.equal, table.columns, header.cells))
        keep = pc.and_not(keep, plain(repeats))
    table = pa.Table.from_arrays(columns, header.names)
    return (table.filter(keep), numbers[np.asarray(keep)]) if keep.false_count else (table, numbers)


def _find_header(file: InputFile, text: str, columns: ColumnRoles) -> _Header:
    """Finds the header, and with it the delimiter: the line that names the video column."""
    lines = text.split("\n", _LINES_SEARCHED)[:_LINES_SEARCHED]
    video = normalised(columns.video)
    # The first line with several names wins, since a title may be just the column's name.
    candidates = [
        ((sum(bool(cell.strip()) for cell in cells) == 1, number, -len(cells)), delimiter, cells)
        for number, line in enumerate(lines, 1)
        if video in normalised(line)
        for delimiter in _DELIMITERS
        if video in map(normalised, cells := _split(line, delimiter))
    ]
    if candidates:
        (_, number, _), delimiter, cells = min(candidates, key=lambda candidate: candidate[0])
        names = [cell.strip().strip('"') or f"column_{at}" for at, cell in enumerate(cells, 1)]
        padded = len(cells) > 1 and all(cell != cell.strip() for cell in cells[1:])
        delimiter = delimiter if len(cells) > 1 else _NO_DELIMITER
        return _Header(tuple(columns.rename(names, file)), number, delimiter, tuple(cells), padded)

    filled = [line for line in lines if line.strip(' \t,;"')]
    splits = [_split(*pair) for pair in itertools.product(filled[:5], _DELIMITERS)]
    widest = [cell.strip() for cell in max(splits, key=len, default=[])]
    fix = f"add a first line that names the columns, with {columns.video} for the videos' paths"
    if filled and all(map(_has_spaced_columns, filled[:5])):
        raise ManifestError(
            f"{file} has more than a path on each line; put commas or tabs between cells, and {fix}"
        )
    if not filled or _is_path_list(file, filled, widest):
        return _Header((columns.video,))
    if any(_is_video(cell) for cell in widest) and not any(
        len(cells) == len(widest) and not any(map(_is_video, cells)) for cells in splits
    ):
        raise ManifestError(f"{file} has no header; {fix}")
    columns.roles(widest, file)  # Raises, listing the columns that the file does have.
    raise ManifestError(f"{file} has no header with a {columns.video} column")


def _has_spaced_columns(line: str) -> bool:
    """Whether a line is like ``clips/a.mp4 17``, as in the lists of Kinetics and UCF101."""
    return not _is_video(line) and any(map(_is_video, line.split(" ")[:-1]))


def _is_path_list(file: InputFile, lines: list[str], widest: list[str]) -> bool:
    if any(map(_is_video, widest[:-1])):  # A label follows the path.
        return False
    # Paths need no extension, unless the file is named as a table or its first line is a name.
    has_header = len(lines) > 1 and _is_video(lines[1]) and lines[0].strip().isidentifier()
    return _is_video(lines[0]) or not (has_header or file.path.lower().endswith(Csv.extensions))


def _is_video(cell: str) -> bool:
    cell = cell.strip().strip('"').lower()
    return (cell.partition("?")[0] if "://" in cell else cell).endswith(VIDEO_EXTENSIONS)


def _split(line: str, delimiter: str, **dialect: Any) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, **dialect), [])
    except csv.Error:
        return [line]
