"""Videos that lie in a column of the manifest itself, as bytes or Hugging Face's {bytes, path}.

The column leaves the schema, and a row names its video by the table's file and its place there.
So plans and outputs never hold the bytes: only the worker that decodes a video reads them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from raydecode.errors import ManifestError, VideoError
from raydecode.manifest.formats import Cells, Piece, Scan
from raydecode.manifest.inputs import file_changed
from raydecode.manifest.rows import OFFSET, URI
from raydecode.manifest.schema import IN_MEMORY, holds_files
from raydecode.manifest.values import resolve_uri
from raydecode.stats import Stats
from raydecode.storage import ByteSource, Storage, VideoRef
from raydecode.storage.source import MemorySource, same_version
from raydecode.storage.urls import escaped, redact

NEIGHBOURS = 128
"""A table is read a row group at a time, so about this many videos in a row are kept together."""


@dataclass(frozen=True)
class _Table:
    cells: Cells
    base: str
    """The folder of a relative ``path``."""
    version: str


@dataclass(frozen=True)
class TableVideos:
    column: str
    tables: Mapping[str, _Table]
    """By the URI that their rows have."""
    storage: Storage

    @property
    def versions(self) -> dict[str, str]:
        return {redact(uri): table.version for uri, table in self.tables.items()}


def take_out_videos(
    scan: Scan, column: str, bases: Sequence[str], storage: Storage
) -> tuple[Scan, TableVideos]:
    """The scan without the column. ``bases`` has each piece's folder."""
    if not holds_files(kind := scan.schema.field(column).type):
        raise ManifestError(
            f"column {column!r} is {kind}, but data must hold bytes, or {{bytes, path}}; for paths "
            f'say columns={{"uri": "{column}"}}'
        )
    if not scan.cells:
        raise ManifestError(
            "videos as bytes are read from Parquet, Arrow files or a table in memory; write the "
            "dataset with write_parquet, and give that folder"
        )
    schema = scan.schema.remove(scan.schema.get_field_index(column))
    files = [piece.file.location for piece in scan.pieces if piece.file]
    versions = storage.content_versions_of(files)
    pieces, tables = [], {}
    for piece, base in zip(scan.pieces, bases, strict=True):
        location = piece.file.location if piece.file else IN_MEMORY
        if (uri := escaped(location)) not in tables:
            cells = scan.cells[location]
            cells(column, 0).close()  # A table that can't be read is refused before the job starts.
            version = versions.get(location, "") if piece.file else _digest(cells, column)
            tables[uri] = _Table(cells, base, version)
        read = partial(_numbered, piece.select(schema.names), uri, frozenset(schema.names))
        pieces.append(Piece(piece.file, piece.first_row, piece.num_rows, read))
    videos = TableVideos(column, tables, storage)
    return replace(scan, schema=schema, pieces=pieces), videos


def _numbered(
    piece: Piece, uri: str, names: frozenset[str], needed: Collection[str]
) -> Iterator[pa.Table]:
    row, wanted = piece.first_row, names.intersection(needed)
    for table in piece.tables(wanted) if wanted else [pa.table({URI: pa.nulls(piece.num_rows)})]:
        columns = {name: table[name] for name in table.schema.names if name in wanted}
        places = np.arange(row, row := row + len(table))
        yield pa.table({**columns, URI: pa.repeat(uri, len(table)), OFFSET: places})


def _digest(cells: Cells, column: str) -> str:
    digest = hashlib.sha256()
    for data, path in map(_contents, cells(column, 0)):
        digest.update(f"{len(data or b'')} {path} ".encode())
        digest.update(data or b"")
    return digest.hexdigest()


def _contents(cell: pa.Scalar) -> tuple[bytes | None, str | None]:
    value = cell.as_py()
    return (value["bytes"], value.get("path")) if isinstance(value, dict) else (value, None)


class TableReader:
    """Reads on from the last video where it can, so a unit's videos should be taken in order."""

    def __init__(self, videos: TableVideos) -> None:
        self._videos = videos
        self._cells: Generator[pa.Scalar] | None = None
        self._uri, self._row = "", 0

    def source(self, key: VideoRef, stats: Stats) -> ByteSource:
        videos = self._videos
        table = videos.tables[key.uri]
        if not (self._cells and key.uri == self._uri and 0 <= key.offset - self._row <= NEIGHBOURS):
            self.close()
            if key.uri not in (self._uri, IN_MEMORY):
                found = videos.storage.content_versions_of([key.uri])
                if not same_version(found.get(key.uri, ""), table.version):
                    raise file_changed(redact(key.uri))
            self._cells = table.cells(videos.column, key.offset)
            self._uri, self._row = key.uri, key.offset
        while self._row <= key.offset:
            cell, self._row = next(self._cells), self._row + 1
        data, path = _contents(cell)
        if data is not None:
            stats.bytes_read += len(data)
            return MemorySource(data)
        if not path:
            raise VideoError("invalid_row", f"{videos.column} is empty")
        try:
            return videos.storage.open(VideoRef(resolve_uri(path, table.base)), stats)
        except VideoError as error:
            cause = f"it has no bytes, only the path {redact(path)}, and {error.cause}"
            raise VideoError(error.kind, cause) from None

    def close(self) -> None:
        if self._cells:
            self._cells.close()
        self._cells = None
