"""Finds a text table's header and delimiter, or fits ``column_names`` to one that has no header."""

import csv
import itertools
import re
from dataclasses import dataclass
from typing import Any

from raydecode.errors import ManifestError
from raydecode.manifest.formats import VIDEO_EXTENSIONS
from raydecode.manifest.inputs import InputFile
from raydecode.manifest.schema import ColumnRoles, normalised
from raydecode.manifest.values import shown

EXTENSIONS = (".csv", ".csv.gz", ".tsv", ".tsv.gz")
_DELIMITERS = (",", "\t", ";", "|")
_NO_DELIMITER = "\x1f"  # For files of one column, where a comma belongs to the path.
_LINES_SEARCHED = 50
_EXTENSION = f"(?i:{'|'.join(map(re.escape, VIDEO_EXTENSIONS))})"


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]  # As they will be output.
    lines: int = 0  # Before the first row of data.
    delimiter: str = _NO_DELIMITER
    cells: tuple[str, ...] = ()  # As typed. Empty for a list of paths, which has no header.
    padded: bool = True  # Written as `uri, label`, so spaces around cells mean nothing.
    has_raw_names: bool = False  # As in `TextRange`.
    spaced: tuple[re.Pattern[str], ...] = ()  # If spaces separate the cells: what a line may match.


def find_header(file: InputFile, text: str, columns: ColumnRoles) -> Header:
    """Finds the header, and with it the delimiter: the line that names the video column."""
    lines = text.split("\n", _LINES_SEARCHED)[:_LINES_SEARCHED]
    if columns.header:
        return _given_header(file, lines, columns)
    video, delimiters = normalised(columns.video), columns.delimiter or _DELIMITERS
    if columns.cameras and not any(video in normalised(line) for line in lines):
        video = normalised(columns.cameras[0])
    # The first line with several names wins, since a title may be just the column's name.
    candidates = [
        ((sum(bool(cell.strip()) for cell in cells) == 1, number, -len(cells)), delimiter, cells)
        for number, line in enumerate(lines, 1)
        if video in normalised(line)
        for delimiter in delimiters
        if video in map(normalised, cells := split_line(line, delimiter))
    ]
    if candidates:
        (_, number, _), delimiter, cells = min(candidates, key=lambda candidate: candidate[0])
        names = [cell.strip().strip('"') or f"column_{at}" for at, cell in enumerate(cells, 1)]
        # A delimiter at the end of the line has no space after it.
        later = list(filter(None, cells[1:]))
        padded = bool(later) and all(cell != cell.strip() for cell in later)
        delimiter = delimiter if len(cells) > 1 else _NO_DELIMITER
        return Header(tuple(columns.rename(names, file)), number, delimiter, tuple(cells), padded)

    filled = [line for line in lines if line.strip(' \t,;"')]
    splits = [split_line(*pair) for pair in itertools.product(filled[:5], delimiters)]
    widest = [cell.strip() for cell in max(splits, key=len, default=[])]
    fix = f"name its columns with column_names, as in --column-names {columns.video},label"
    if filled and all(map(_has_spaced_columns, filled[:5])):
        raise ManifestError(f"{file} has more than a path on each line; {fix}")
    if not filled or (
        _is_path_list(file, filled, widest) and (len(widest) == 1 or not columns.fields)
    ):
        return Header((columns.video,))
    if any(_is_video(cell) for cell in widest) and not any(
        len(cells) == len(widest) and not any(map(_is_video, cells)) for cells in splits
    ):
        raise ManifestError(f"{file} has no header; {fix}")
    columns.roles(widest, file)  # Raises, listing the columns that the file does have.
    raise ManifestError(f"{file} has no header with a {columns.video} column")


def _given_header(file: InputFile, lines: list[str], columns: ColumnRoles) -> Header:
    names = tuple(columns.rename(columns.header or (), "column_names"))
    columns.roles(names, "column_names")
    numbered = [(n, line) for n, line in enumerate(lines, 1) if line.strip(' \t,;"')]
    video, skipped = names.index(columns.video), 0
    if numbered and re.findall(r"[^\W_]+", numbered[0][1].casefold()) == re.findall(
        r"[^\W_]+", " ".join(names).casefold()
    ):
        skipped = numbered.pop(0)[0]
    filled = [line for _, line in numbered]
    has_videos = [bool(re.search(_EXTENSION + r"\b", line)) for line in filled]
    if not filled:
        return Header(names, skipped)
    has_header = ManifestError(
        f"{file} seems to have a header, {shown(filled[0])}; leave out column_names, and use "
        "columns to say which is which"
    )
    if len(filled) > 1 and not has_videos[0] and all(has_videos[1:]):
        raise has_header
    if len(names) == 1:
        return Header(names, skipped)
    if columns.delimiter:
        firsts = {columns.delimiter: split_line(filled[0], columns.delimiter)}
    else:
        firsts = {each: row for each in _DELIMITERS if (row := _first_row(filled, each, video))}
    fitting = [
        each
        for each, row in firsts.items()
        if len(row) >= len(names) and not any(row[len(names) :])
    ]
    if len(fitting) > 1 and "\t" not in fitting:
        raise ManifestError(
            f"either {fitting[0]!r} or {fitting[1]!r} could separate the cells of {file}; give it "
            "a header line in place of column_names, or say which with delimiter"
        )
    if firsts and not fitting:
        count = len(next(iter(firsts.values())))
        raise ManifestError(
            f"column_names has {len(names)} names, but {file} has {count} cells on a "
            f"line: {shown(filled[0])}"
        )
    if not fitting:
        return Header(
            names, skipped, spaced=_spaced_patterns(filled, len(names), video, bool(columns.fields))
        )
    row = firsts[delimiter := "\t" if "\t" in fitting else fitting[0]]
    if any(
        cell.strip().casefold() == name.casefold() for cell, name in zip(row, names, strict=False)
    ):
        raise has_header
    is_padded = all(cell != cell.strip() for cell in split_line(filled[0], delimiter)[1:])
    empty = range(len(names), len(row))  # After a delimiter at the end of each line.
    cells = (*names, *("" for _ in empty))
    return Header((*names, *(f"column_{at}" for at in empty)), skipped, delimiter, cells, is_padded)


def _first_row(lines: list[str], delimiter: str, video: int) -> list[str] | None:
    """Its cells, if this delimiter makes a table of the lines and leaves one path in its cell."""
    rows = [split_line(line, delimiter, skipinitialspace=True) for line in lines]
    # A quoted cell may run over several lines, so not every line need be a whole row.
    if len(rows[0]) < 2 or 2 * sum(len(row) == len(rows[0]) for row in rows) <= len(rows):
        return None
    path = "".join(rows[0][video : video + 1]).strip()
    holds_more = _has_spaced_columns(path) or re.search(rf'{_EXTENSION}"?\s*[,;|]', path)
    return None if holds_more else list(rows[0])


def _spaced_patterns(
    lines: list[str], count: int, video: int, has_ids: bool
) -> tuple[re.Pattern[str], ...]:
    """For cells that spaces separate. The first that matches a line gives them."""
    before, after = r"(\S+)\s+" * video, [r"\s+(\S+)"] * (count - video - 1)
    if has_ids and not all(re.fullmatch(r"[-\d.]+", line.split()[-1]) for line in lines):
        return (re.compile(r"(\S+)\s+" * (count - 1) + "(.+)"),)  # It ends with a caption.
    # A path may hold spaces. If its extension shows where it ends, so may the last cell.
    patterns = [rf"{before}(.+?{_EXTENSION}){''.join(after[1:])}\s+(.+)"] if after else []
    return tuple(map(re.compile, [*patterns, rf"{before}(.+?){''.join(after)}"]))


def delimited(file: InputFile, text: str, before: int, header: Header) -> str:
    """Lines whose cells are separated by spaces, with the header's delimiter in their place."""
    lines = []
    for number, line in enumerate(map(str.strip, text.split("\n")), before + 1):
        # A line that ends with its path would be cut at a space inside that.
        is_short = (
            len(header.spaced) > 1 and _is_video(line) and not header.spaced[0].fullmatch(line)
        )
        match = next(filter(None, (pattern.fullmatch(line) for pattern in header.spaced)), None)
        if line and (is_short or not match):
            raise ManifestError(
                f"{file}, row {number}: column_names has {len(header.names)} names, but this row "
                f"has fewer cells: {shown(line)}"
            )
        lines.append(header.delimiter.join(match.groups()) if match else "")
    return "\n".join(lines)


def _has_spaced_columns(line: str) -> bool:
    """Whether a line is like ``clips/a.mp4 17``, as in the lists of Kinetics and UCF101."""
    return not _is_video(line) and any(map(_is_video, line.split(" ")[:-1]))


def _is_path_list(file: InputFile, lines: list[str], widest: list[str]) -> bool:
    if any(map(_is_video, widest[:-1])):  # A label follows the path.
        return False
    # Paths need no extension, unless the file is named as a table or its first line is a name.
    has_header = len(lines) > 1 and _is_video(lines[1]) and lines[0].strip().isidentifier()
    return _is_video(lines[0]) or not (has_header or file.path.lower().endswith(EXTENSIONS))


def _is_video(cell: str) -> bool:
    cell = cell.strip().strip('"').lower()
    return (cell.partition("?")[0] if "://" in cell else cell).endswith(VIDEO_EXTENSIONS)


def split_line(line: str, delimiter: str, **dialect: Any) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, **dialect), [])
    except csv.Error:
        return [line]
