"""Where the header of a delimited text file is, and what separates its cells."""

from __future__ import annotations

import csv
import itertools
from dataclasses import dataclass

from raydecode.errors import ManifestError
from raydecode.manifest.columns import Columns, loosely
from raydecode.manifest.files import File, kind_of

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
