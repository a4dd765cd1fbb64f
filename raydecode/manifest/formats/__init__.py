"""The interface that every manifest file format implements.

To add a format, subclass `Format` in a new file here, and list it in `discover.FORMATS`.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa

from raydecode.manifest.inputs import InputFile, TextPosition, TextRange
from raydecode.manifest.schema import ColumnRoles

MAX_TABLE_ROWS = 65_536
TABLE_BYTES = 16 << 20
SHARD_TABLES = 4
_SHARD_BLOCKS = 32
_VIDEO_SUFFIXES = (
    "264 265 360 3g2 3gp 3gpp asf av1 avi dav divx dv dvr-ms f4v flv gif h264 h265 hevc insv ivf "
    "lrf lrv m1v m2t m2ts m2v m4v mj2 mjpeg mjpg mkv mod mov mp4 mpe mpeg mpg mts mxf nut obu ogm "
    "ogv qt rm rmvb tod ts vob vro webm wmv wtv y4m"
)
VIDEO_EXTENSIONS = tuple(f".{suffix}" for suffix in _VIDEO_SUFFIXES.split())

Cells = Callable[[str, int], Generator[pa.Scalar]]
"""Yields the cells of one file's column, from a row on."""


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of one file or table: the part of it that one shard reads."""

    file: InputFile | None  # None if the rows are in memory.
    first_row: int  # Counted within that file or table.
    num_rows: int
    # Yields the rows under their output names. It is pickled and called in workers, with the
    # names of the columns that are needed. It may yield more columns. A table should take no more
    # than about `TABLE_BYTES`.
    tables: Callable[[Collection[str]], Iterator[pa.Table]]

    def select(self, names: Collection[str]) -> "Piece":
        """The piece, for a job that needs only these columns. One that holds rows drops others."""
        return self


@dataclass(frozen=True)
class Scan:
    """What the driver learns about a source without keeping its rows."""

    schema: pa.Schema  # Each piece's tables are cast to this, with nulls for missing columns.
    pieces: Sequence[Piece]
    # Only this many pieces, from the first, still need their cells checked; None for all.
    unchecked_pieces: int | None = None
    listed: bool = False  # The URIs come from a listing, so they are not trimmed or resolved.
    # Each table also has ``URI``, ``OFFSET``, ``LENGTH`` and ``PROBLEM``, for each camera.
    placed: bool = False
    # By URI, the content version of each file in which the scan found byte ranges.
    content_versions: Mapping[str, str] = field(default_factory=dict)
    # Estimates the bytes that each column's values take in memory, over all the rows.
    column_bytes: Callable[[], Mapping[str, int]] = dict
    # By file, or under `IN_MEMORY`, for the formats whose cells can hold videos.
    cells: Mapping[str, Cells] = field(default_factory=dict)


class Scannable(ABC):
    """A source that is no file of a `Format`, and scans itself."""

    @abstractmethod
    def scan(self, columns: ColumnRoles) -> Scan: ...


class Rank(enum.IntEnum):
    """Where a folder holds several kinds of file, those of the lowest rank are the manifest."""

    VIDEOS, SHARDS, TABLES, ARCHIVES, GENERIC, UNKNOWN = range(6)


class Format(ABC):
    """How files of one format are recognised, and how they give rows."""

    extensions: tuple[str, ...] = ()  # In lower case, with the dot.
    # Extensions that other files have too, such as ".txt". These files have `Rank.GENERIC`.
    generic_extensions: tuple[str, ...] = ()
    rank = Rank.TABLES

    def recognises(self, head: bytes) -> bool:
        """Whether a file's first 512 bytes are this format's. Asked if its name leaves a doubt."""
        return False

    @abstractmethod
    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        """Finds the schema, with names passed through ``columns.rename``, and cuts the pieces."""


def bytes_by_column(table: pa.Table) -> dict[str, int]:
    return dict(zip(table.schema.names, (column.nbytes for column in table.columns), strict=True))


def cells_from(
    tables: Iterable[pa.Table | pa.RecordBatch], name: str, row: int
) -> Generator[pa.Scalar]:
    for table in tables:
        yield from table[name][row:]
        row = max(row - len(table), 0)


def text_pieces(
    file: InputFile,
    blocks: Sequence[tuple[int, TextPosition]],
    read: Callable[..., Iterator[pa.Table]],
) -> Iterator[Piece]:
    """Groups blocks, each given as (rows, end), into pieces that call ``read(part, needed)``."""
    start, first_row, count = TextPosition(), 0, 0
    for num_rows, end in blocks:
        count += num_rows
        full = count >= SHARD_TABLES * MAX_TABLE_ROWS or end.blocks - start.blocks >= _SHARD_BLOCKS
        if full and end.offset is not None:
            yield Piece(file, first_row, count, partial(read, TextRange(file, start, end.blocks)))
            start, first_row, count = end, first_row + count, 0
    yield Piece(file, first_row, count, partial(read, TextRange(file, start)))
