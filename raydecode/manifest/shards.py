"""An open manifest, and the shards in which workers read it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from raydecode.manifest.cells import BadCell
from raydecode.manifest.files import changed
from raydecode.manifest.fingerprint import Fingerprint
from raydecode.manifest.requests import Layout, request_columns
from raydecode.manifest.rows import REQUEST_SCHEMA, ROW_ID, SIZE, URI
from raydecode.manifest.schemas import conform
from raydecode.manifest.survey import MAX_TABLE_ROWS, Piece

IN_MEMORY = "the manifest"
_ADDED = [pa.field(ROW_ID, pa.int64()), *REQUEST_SCHEMA]


@dataclass(frozen=True)
class Shard:
    """Consecutive rows of a manifest, to be read in any process."""

    first_row_id: int
    num_rows: int
    piece: Piece = field(repr=False)
    layout: Layout = field(repr=False)
    base: str = field(repr=False)  # The absolute folder of relative URIs.

    def read(self) -> Iterator[pa.Table]:
        """The row tables, in order: the manifest's schema, ``row_id`` and ``REQUEST_SCHEMA``."""
        done = 0
        for table in self.piece.tables():
            if done + len(table) > self.num_rows:
                done = -1
                break
            for start in range(0, len(table), MAX_TABLE_ROWS):
                yield self._row_table(table.slice(start, MAX_TABLE_ROWS), done + start)
            done += len(table)
        if done != self.num_rows:
            raise changed(self.piece.file)

    def _row_table(self, table: pa.Table, start: int) -> pa.Table:
        source, schema = self.piece.file or IN_MEMORY, self.layout.schema
        columns = conform(table, schema, source)
        user = pa.Table.from_arrays(columns, schema=schema)
        if SIZE in table.schema.names:
            user = user.append_column(SIZE, table[SIZE])
        try:
            requests = request_columns(user, self.layout, self.base)
        except BadCell as bad:
            raise bad.at(source, self.piece.first_row + start + bad.index + 1) from None
        first = self.first_row_id + start
        row_ids = pa.array(np.arange(first, first + len(table), dtype=np.int64))
        return pa.Table.from_arrays(
            [*columns, row_ids, *requests], schema=pa.schema([*schema, *_ADDED])
        )


@dataclass(frozen=True)
class Manifest:
    """What is known of a manifest before its rows are read."""

    schema: pa.Schema  # The user's columns, as they will be output.
    roles: Mapping[str, str]  # The column of each role that is present.
    shards: tuple[Shard, ...]  # None of them is empty.
    num_rows: int
    wants_frames: bool  # The rows name their frames.
    clip_length: int | None  # How many each names, if they do so in lists.
    local_paths: tuple[str, ...]  # A few paths that exist here and that workers must see too.
    content_versions: Mapping[str, str] = field(
        default_factory=dict, kw_only=True
    )  # As in `Survey`.

    def fingerprint(self) -> str:
        """A digest of the rows, their order and the videos that they name.

        It reads the rows again, unless the store's ETags vouch for them.
        """
        fingerprint = Fingerprint(self.schema, self.roles)
        for shard in self.shards:
            file = shard.piece.file
            if file and file.etag:
                if not shard.piece.first_row:  # How a file is cut into shards must leave no mark.
                    fingerprint.add_facts(
                        shard.first_row_id, file.path, file.size, file.etag, shard.base
                    )
                continue
            for table in shard.read():
                fingerprint.add_rows(table.select([*self.schema.names, URI]))
        return fingerprint.hexdigest()
