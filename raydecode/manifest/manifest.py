"""An open `Manifest`, and the `Shard` that reads some of its rows."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest.cameras import with_cameras
from raydecode.manifest.formats import MAX_TABLE_ROWS, TABLE_BYTES, Piece
from raydecode.manifest.inputs import file_changed
from raydecode.manifest.row_sizes import null_bytes
from raydecode.manifest.rows import (
    CLOCK,
    LENGTH,
    OFFSET,
    PROBLEM,
    REQUEST_SCHEMA,
    ROW_ID,
    SIZE,
    URI,
    RowLayout,
    of_camera,
    request_columns,
)
from raydecode.manifest.schema import (
    IN_MEMORY,
    conform,
    plain,
)
from raydecode.manifest.table_videos import TableVideos
from raydecode.manifest.values import (
    BadCell,
    parse_descriptors,
    resolve_uris,
)
from raydecode.storage.urls import (
    MOST_WITNESSES,
    host_of,
    is_local,
)

_SCANNED = URI, OFFSET, LENGTH, SIZE, PROBLEM, CLOCK
"""The request columns that a piece may give itself."""


@dataclass(frozen=True)
class Shard:
    """Consecutive rows of a manifest, to be read in any process."""

    first_row_id: int
    num_rows: int
    piece: Piece = field(repr=False)
    layout: RowLayout = field(repr=False)
    base: str = field(repr=False)  # The absolute folder of relative URIs.

    def read(self) -> Iterator[pa.Table]:
        """Reads its rows as row tables: the manifest's columns, ``row_id`` and the requests."""
        schema, done = self.layout.schema, 0
        # Columns that a table lacks become nulls, which take room too.
        fitting = TABLE_BYTES // max(1, sum(map(null_bytes, schema.types)))
        step = min(max(fitting, 1), MAX_TABLE_ROWS)
        for table in self.piece.tables(frozenset(schema.names)):
            if done + len(table) > self.num_rows:
                raise file_changed(self.piece.file)
            for start in range(0, len(table), step):
                yield self._row_table(table.slice(start, step), done + start)
            done += len(table)
        if done != self.num_rows:
            raise file_changed(self.piece.file)

    def may_have(self, row_ids: np.ndarray) -> bool:
        """``row_ids`` are sorted."""
        low, high = np.searchsorted(row_ids, [self.first_row_id, self.first_row_id + self.num_rows])
        return bool(low < high)

    def _row_table(self, table: pa.Table, start: int) -> pa.Table:
        source, schema = self.piece.file or IN_MEMORY, self.layout.schema
        columns = conform(table, schema, source)
        scanned = [name for name in table.schema.names if name.startswith(_SCANNED)]
        user = pa.table([*columns, *table.select(scanned).columns], [*schema.names, *scanned])
        try:
            requests = request_columns(user, self.layout, self.base)
            first = self.first_row_id + start
            row_ids = pa.array(np.arange(first, first + len(table), dtype=np.int64))
            schema = pa.schema([*schema, (ROW_ID, pa.int64()), *REQUEST_SCHEMA])
            rows = pa.Table.from_arrays([*columns, row_ids, *requests], schema=schema)
            return with_cameras(rows, user, self.layout, self.base) if self.layout.cameras else rows
        except BadCell as bad:
            raise bad.at(source, self.piece.first_row + start + bad.index + 1) from None


@dataclass(frozen=True)
class Manifest(RowLayout):
    """An open manifest: its schema and size, and the shards that hold its rows."""

    shards: tuple[Shard, ...] = ()  # None of them is empty.
    num_rows: int = 0
    local_paths: tuple[str, ...] = ()  # A few paths that exist here and that workers must see too.
    has_logs: bool = False  # Whether some of its first videos lie in MCAP logs.
    content_versions: Mapping[str, str] = field(default_factory=dict)  # As in `Scan`.
    measured_bytes: Callable[[], Mapping[str, int]] = field(default=dict, repr=False)
    table_videos: TableVideos | None = field(default=None, repr=False)

    def select(self, names: Collection[str] | None) -> Self:
        """The manifest with only these columns and those that have a role. None keeps all."""
        kept = {*(self.schema.names if names is None else names), *self.roles.values()}
        if kept.issuperset(self.schema.names):
            return self
        schema = pa.schema(field for field in self.schema if field.name in kept)
        own = {each.name: getattr(self, each.name) for each in fields(RowLayout)}
        layout = RowLayout(**own | {"schema": schema})
        shards = (replace(s, piece=s.piece.select(kept), layout=layout) for s in self.shards)
        return replace(self, schema=schema, shards=tuple(shards))

    def column_bytes(self) -> dict[str, int]:
        """About what each column takes in memory, over all the rows."""
        measured = self.measured_bytes()
        return {
            field.name: max(measured.get(field.name, 0), self.num_rows * null_bytes(field.type))
            for field in self.schema
        }

    @property
    def names_members(self) -> bool:
        """Whether its rows name their videos in the archives of ``root``."""
        return self.placed and bool(self.content_versions)

    @cached_property
    def sample_urls(self) -> list[str]:
        return sample_urls(self)


_URL = r"^\s*([a-z]+::)*[A-Za-z][A-Za-z0-9+.-]+://"
_HOST = r"^(?P<host>[^/]*//[^/?#]*)"


def sample_urls(manifest: Manifest, *, of_every_shard: bool = False) -> list[str]:
    """A video's URL on each of the commonest hosts and buckets.

    By default only the first, the middle and the last shard are read, which is quick at any size.
    """
    shards, counts, urls = manifest.shards, Counter[str](), dict[str, str]()
    some = sorted({0, len(shards) // 2, len(shards) - 1})
    for at in range(len(shards)) if of_every_shard or not shards else some:
        for found in _urls_in(shards[at]):
            starts = pc.extract_regex(found, _HOST).field("host")
            distinct, tally = starts.value_counts().flatten()
            firsts = found.take(pc.index_in(distinct, starts))
            for url, count in zip(firsts.to_pylist(), tally.to_pylist(), strict=True):
                if not is_local(url):
                    urls.setdefault(host_of(url), url)
                    counts[host_of(url)] += count
    return [urls[host] for host, _ in counts.most_common(MOST_WITNESSES)]


def _urls_in(shard: Shard) -> Iterator[pa.Array]:
    roles, schema = shard.layout.roles, shard.layout.schema
    if shard.layout.placed or len(shard.layout.cameras) > 1:
        columns = [of_camera(URI, n) for n in range(shard.layout.num_videos)]
        found = (plain(rows[name]) for rows in shard.read() for name in columns)
        yield from (uris.filter(pc.match_substring_regex(uris, _URL)) for uris in found)
        return
    if (name := roles.get("descriptor") or roles.get("uri")) is None:
        yield pa.array([] if is_local(shard.base) else [shard.base], pa.string())
        return
    for table in shard.piece.tables([name]):
        cells = plain(conform(table, pa.schema([schema.field(name)]), shard.piece.file)[0])
        uris = parse_descriptors(cells).uri if "descriptor" in roles else cells.cast(pa.string())
        if not (shard.layout.listed or is_local(shard.base)):
            uris = resolve_uris(uris, shard.base)
        if len(urls := uris.filter(pc.match_substring_regex(uris, _URL))):
            yield pc.utf8_trim_whitespace(urls)
