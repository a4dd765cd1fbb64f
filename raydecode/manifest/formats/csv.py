"""CSV and TSV files, and text files with one path on each line."""

import contextlib
import csv
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raydecode.errors import ManifestError
from raydecode.manifest import inputs
from raydecode.manifest.formats import (
    Format,
    Piece,
    Scan,
    bytes_by_column,
    text_pieces,
)
from raydecode.manifest.formats.csv_header import (
    EXTENSIONS,
    Header,
    delimited,
    find_header,
    split_line,
)
from raydecode.manifest.inference import ANY_TYPE, cast_text, choose_type, narrow_types
from raydecode.manifest.inputs import MAX_ROW_CHARS, InputFile, TextPosition, TextRange, text_blocks
from raydecode.manifest.schema import (
    ColumnRoles,
    Roles,
    observed_schema,
    plain,
    unify,
    with_default_types,
)
from raydecode.manifest.values import BadCell, parse_roles, shown

_Rows = tuple[pa.Table, npt.NDArray[np.int64]]  # With each row's number as a spreadsheet shows it.

_QUOTING = "put a cell that holds a quote in quotes, and double the one inside"


class Csv(Format):
    extensions = EXTENSIONS
    generic_extensions = (".list", ".lst", ".txt", ".txt.gz")

    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        scans = inputs.map_files(lambda file: _scan_file(file, columns), files)
        possible: dict[str, frozenset[str]] = {}
        sizes: Counter[str] = Counter()
        for scan in scans:
            sizes.update(scan.sizes)
            for name, candidates in scan.possible.items():
                possible[name] = possible.get(name, ANY_TYPE) & candidates
        types = {name: choose_type(each) for name, each in possible.items()}
        for name, is_verbatim in columns.fields.items():  # In a path, 1.50 is not 1.5.
            if is_verbatim and types.get(name, pa.int64()) != pa.int64():
                types[name] = pa.string()
        schema = unify((file, scan.schema) for file, scan in zip(files, scans, strict=True))
        schema = pa.schema((field.name, types.get(field.name, field.type)) for field in schema)
        roles = columns.present(schema.names)
        pieces: list[Piece] = []
        for file, scan in zip(files, scans, strict=True):
            read = functools.partial(_read, scan.header, roles, types)
            pieces += text_pieces(file, scan.blocks, read)
        return Scan(
            with_default_types(schema, roles), pieces, unchecked_pieces=0, column_bytes=sizes.copy
        )


@dataclass(frozen=True)
class _FileScan:
    header: Header
    blocks: Sequence[tuple[int, TextPosition]]
    schema: pa.Schema
    possible: Mapping[str, frozenset[str]]  # The types that each column without a role could have.
    sizes: Mapping[str, int]  # Each column's bytes.


class _SpaceBeforeQuote(ManifestError):
    """A row such as ``a.mp4, "dog,cat"`` shows that a file is padded, though its header isn't."""


def _scan_file(file: InputFile, columns: ColumnRoles) -> _FileScan:
    try:
        return _scan_text(TextRange(file), columns)
    except ManifestError as error:
        if not isinstance(error.__cause__, UnicodeDecodeError):
            raise
        # A table has an encoding, but a list such as `find` writes has each name's own bytes.
        part = TextRange(file, has_raw_names=True)
        try:
            header = find_header(file, next(text_blocks(part))[0], columns)
        except ManifestError:
            raise error from None
        is_named_table = file.path.lower().endswith(Csv.extensions)
        if len(header.names) > 1 or (header.cells and is_named_table):
            raise
        return _scan_text(part, columns)


def _scan_text(part: TextRange, columns: ColumnRoles, padded: bool = False) -> _FileScan:
    file, blocks = part.file, text_blocks(part)
    first = next(blocks, ("", part.start))
    header = find_header(file, first[0], columns)
    header = replace(header, padded=padded or header.padded, has_raw_names=part.has_raw_names)
    roles = columns.present(header.names)
    candidates = ANY_TYPE if header.delimiter == ";" else ANY_TYPE - {"decimal comma"}
    possible = {name: candidates for name in header.names if name not in roles.values()}
    schema, counts = pa.schema((name, pa.null()) for name in header.names), []
    sizes: Counter[str] = Counter()
    try:
        for table, end in _tables(part, itertools.chain([first], blocks), header, roles):
            counts.append((len(table), end))
            schema = unify([(file, schema), (file, observed_schema(table))])
            sizes.update(bytes_by_column(table))
            types = narrow_types([plain(table[name]) for name in possible], [*possible.values()])
            possible = dict(zip(possible, types, strict=True))
    except _SpaceBeforeQuote:
        return _scan_text(part, columns, padded=True)
    # A delimiter at the end of every line makes a column with no name and no values.
    unnamed = (header.names[at] for at, cell in enumerate(header.cells) if not cell.strip())
    dropped = {name for name in unnamed if "null" in possible.get(name, ())}
    possible = {
        name: types | {"float64"} if "decimal comma" in types else types
        for name, types in possible.items()
        if name not in dropped
    }
    schema = pa.schema(field for field in schema if field.name not in dropped)
    return _FileScan(header, counts, schema, possible, sizes)


def _read(
    header: Header,
    roles: Roles,
    types: Mapping[str, pa.DataType],
    part: TextRange,
    needed: Collection[str],
) -> Iterator[pa.Table]:
    part = replace(part, has_raw_names=header.has_raw_names)
    for table, _ in _tables(part, text_blocks(part), header, roles):
        # Columns of a type are cast together. It copies them, so the others' memory is freed.
        alike: dict[tuple[pa.DataType, pa.DataType | None], list[str]] = defaultdict(list)
        for name in filter(needed.__contains__, header.names):
            alike[table[name].type, types.get(name)].append(name)
        columns: dict[str, pa.Array] = {}
        for (_, kind), names in alike.items():
            cells = pa.concat_arrays([plain(table[name]) for name in names])
            try:
                cells = cells if kind is None else cast_text(cells, kind)
            except pa.ArrowInvalid:
                raise inputs.file_changed(part.file) from None
            columns.update(zip(names, _in_columns(cells, len(names)), strict=True))
        yield pa.table(columns) if columns else table


def _in_columns(cells: pa.Array, count: int) -> list[pa.Array]:
    rows = len(cells) // count
    return [cells.slice(at * rows, rows) for at in range(count)]


def _tables(
    part: TextRange, blocks: Iterator[tuple[str, TextPosition]], header: Header, roles: Roles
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
            text = delimited(file, text, before, header) if header.spaced else text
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


def _check_quotes(file: InputFile, text: str, before: int, header: Header) -> int | None:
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
    lines = re.sub(rf'" +(?=[\n{re.escape(header.delimiter)}])', '"', text).split("\n")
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


def _parse(file: InputFile, text: str, before: int, header: Header) -> tuple[_Rows, int]:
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
    if header.cells and ' "' in text:
        _check_spaced_quotes(file, (table, numbers), header)
    spaced = {}
    for row in misfits:
        if row.text.strip(f' \t"{header.delimiter}'):
            # Arrow doesn't see a quote that follows a space, as in `a.mp4, "dog,cat"`.
            cells = split_line(
                row.text.rstrip(), header.delimiter, skipinitialspace=True, strict=True
            )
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


def _check_spaced_quotes(file: InputFile, rows: _Rows, header: Header) -> None:
    """Of rows that Arrow found the right number of cells in, taking such a quote for text."""
    table, numbers = rows
    cells = pa.concat_arrays(list(map(plain, table.columns)))
    if len(unclosed := pc.indices_nonzero(pc.match_substring_regex(cells, '^ +"[^"]*$'))):
        raise ManifestError(
            f"{file}, row {numbers[unclosed[0].as_py() % len(table)]}: the header has "
            f"{table.num_columns} cells, but this row has fewer, or a quote that is never closed"
        )
    if not header.padded and pc.match_substring_regex(cells, '^ +".*" *$').true_count:
        raise _SpaceBeforeQuote(f"{file}: there is a space before a quote")


def _drop_blanks(rows: _Rows, header: Header) -> _Rows:
    """Makes blank cells null, and drops blank rows and the headers that joined files repeat."""
    table, numbers = rows
    shape = table.num_columns, len(table)
    cells = typed = pa.concat_arrays(list(map(plain, table.columns)))  # There may be thousands.
    if header.padded:
        cells = pc.utf8_trim_whitespace(cells)
        if pc.starts_with(cells, '"').true_count:
            inner = pc.replace_substring_regex(cells, '^"(.*)"$', r"\1")
            undoubled = pc.replace_substring(inner, '""', '"')
            cells = pc.if_else(pc.equal(inner, cells), cells, undoubled)
    blank = pc.or_(pc.utf8_is_space(cells), pc.equal(cells, ""))
    keep = ~np.asarray(blank).reshape(shape).all(axis=0)
    if header.cells and pc.any(pc.equal(table[0], header.cells[0])).as_py():
        titles = pa.array(header.cells).take(np.repeat(np.arange(shape[0]), shape[1]))
        keep &= ~np.asarray(pc.equal(typed, titles)).reshape(shape).all(axis=0)
    cells = pc.if_else(blank, None, cells) if blank.true_count else cells
    table = pa.Table.from_arrays(_in_columns(cells, shape[0]), header.names)
    return (table, numbers) if keep.all() else (table.filter(keep), numbers[keep])
