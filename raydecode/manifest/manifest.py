"""`open_manifest`, and the `Manifest` and `Shard` that it returns."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import ManifestError, logger
from raydecode.manifest.cameras import camera_roles, with_cameras
from raydecode.manifest.discover import Discovery, discover
from raydecode.manifest.formats import MAX_TABLE_ROWS, TABLE_BYTES, Piece, Scan, Scannable
from raydecode.manifest.formats.csv import Csv
from raydecode.manifest.formats.in_memory import scan_object
from raydecode.manifest.formats.mcap import Logs, topics_in
from raydecode.manifest.in_archives import looked_up, names_archives
from raydecode.manifest.inputs import InputFile, file_changed
from raydecode.manifest.row_sizes import null_bytes
from raydecode.manifest.rows import (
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
    FRAME_ROLES,
    IN_MEMORY,
    UNUSED,
    ColumnRoles,
    Roles,
    conform,
    holds_files,
    is_binary,
    is_list,
    is_text,
    needs_checking,
    plain,
    without_views,
)
from raydecode.manifest.table_videos import TableVideos, take_out_videos
from raydecode.manifest.template import UriTemplate
from raydecode.manifest.values import (
    BadCell,
    parse_descriptors,
    resolve_uri,
    resolve_uris,
    role_numbers,
)
from raydecode.storage import Storage
from raydecode.storage.frame_files import is_pattern
from raydecode.storage.urls import (
    MOST_WITNESSES,
    StorageOptions,
    host_of,
    is_local,
    is_log,
    is_whole_log,
    local_path,
    redact,
    split_topic,
)

_SCANNED = URI, OFFSET, LENGTH, SIZE, PROBLEM
"""The request columns that a piece may give itself."""
_VIDEOS_TRIED = 8
WHERE_VIDEOS_ARE = (
    "root (--root) sets the folder that relative paths start from, and uri_template "
    '(--uri-template) makes paths of IDs, as in "videos/{id}.mp4"'
)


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

    @cached_property
    def sample_urls(self) -> list[str]:
        return sample_urls(self)


def open_manifest(
    source: object,
    *,
    columns: Mapping[str, str | None] | None = None,
    column_names: Sequence[str] | None = None,
    delimiter: str | None = None,
    uri_template: str | None = None,
    root: str | os.PathLike[str] | None = None,
    storage_options: StorageOptions | None = None,
    allow_empty: bool = False,
    cameras: Sequence[str] | None = None,
) -> Manifest:
    """Scans a manifest and cuts it into shards.

    >>> manifest = open_manifest([{"path": "a.mp4", "frame_index": 7}], columns={"uri": "path"})
    >>> [table["row_id"].to_pylist() for shard in manifest.shards for table in shard.read()]
    [[0]]

    An invalid manifest raises `ManifestError`, while an invalid row only has its ``PROBLEM`` set.
    No file's rows are kept in memory: each shard reads its own again. If ``cameras`` is None, and
    the first video is a log with several, those are taken.
    """
    template = None if uri_template is None else UriTemplate(uri_template, storage_options)
    used = template.fields if template else None
    name = redact(os.fspath(source)) if isinstance(source, str | os.PathLike) else IN_MEMORY
    found, named = discover(source, storage_options), [*dict.fromkeys(cameras or ())]
    are_topics = (
        isinstance(source, Scannable)
        or any(each[:1] == "/" for each in named)
        or bool(found and isinstance(found[0], Logs))
    )
    naming = ColumnRoles(
        columns,
        header=column_names,
        fields=used,
        delimiter=delimiter,
        cameras=() if are_topics else named,
        topics=named if are_topics else (),
    )
    if (column_names or delimiter) and not (found and isinstance(found[0], Csv)):
        option = "column_names" if column_names else "delimiter"
        raise ManifestError(f"{option} is for CSV and text files, and {name} is neither")
    scan = _scanned(source, found, naming)
    pieces = [piece for piece in scan.pieces if piece.num_rows]
    if not pieces:
        if not allow_empty:
            where = "" if name is IN_MEMORY else f"{name}: "
            raise ManifestError(f"{where}the manifest is empty: it has no rows")
        roles = naming.present(scan.schema.names)
        wants_frames = any(role in roles for role in FRAME_ROLES)
        return Manifest(
            scan.schema, roles, wants_frames, None, scan.listed, cameras=dict.fromkeys(named)
        )

    if not scan.placed:
        _check_videos(scan.schema, naming, name)
    roles = (
        naming.present(scan.schema.names) if scan.placed else naming.roles(scan.schema.names, name)
    )
    here = os.getcwd()
    given = None if root is None else resolve_uri(os.fspath(root), here)
    bases = [given or (piece.file.folder if piece.file else here) for piece in pieces]
    scan, table_videos = replace(scan, pieces=pieces), None
    if template:
        scan, roles["uri"] = _with_paths(scan, template, bases)
    elif "data" in roles:
        scan, table_videos = take_out_videos(scan, roles["data"], bases, Storage(storage_options))
    if naming.cameras:
        roles |= camera_roles(named, False, scan.schema.names)
    if given and names_archives(given) and not (scan.listed or scan.placed):
        scan, roles = _in_archives(scan, roles, naming, given, storage_options)
    layout = replace(_layout(scan, roles, naming, name), placed=scan.placed)
    first_uris = _first_uris(Shard(0, pieces[0].num_rows, scan.pieces[0], layout, bases[0]))
    if cameras is None and not scan.placed and first_uris and is_whole_log(first_uris[0]):
        named = several if len(several := _topics_of(first_uris, storage_options)) > 1 else []
    if named and not naming.cameras:
        roles |= camera_roles(named, True, scan.schema.names)
        if table_videos or (scan.placed and not isinstance(source, Scannable)):
            raise ManifestError(f"cameras names the topic {named[0]}, but a log must be a file")
    layout = replace(
        layout,
        roles=roles,
        cameras=dict.fromkeys(named),
        has_topics=bool(named and not (naming.cameras or scan.placed)),
    )
    _check_cells(scan.pieces[: scan.unchecked_pieces], layout)
    shards, count = [], 0
    for piece, base in zip(scan.pieces, bases, strict=True):
        shards.append(Shard(count, piece.num_rows, piece, layout, base))
        count += piece.num_rows
    return Manifest(
        **vars(layout),
        shards=tuple(shards),
        num_rows=count,
        local_paths=_local_paths(shards[0].piece.file, first_uris),
        has_logs=any(map(is_log, first_uris)),
        content_versions=scan.content_versions,
        measured_bytes=cache(scan.column_bytes),
        table_videos=table_videos,
    )


def _scanned(source: object, found: Discovery | None, naming: ColumnRoles) -> Scan:
    if isinstance(source, Scannable):
        return source.scan(naming)
    scan = found[0].scan(found[1], naming) if found else scan_object(source, naming)
    schema = pa.schema(each for each in scan.schema if not each.name.startswith(UNUSED))
    if len(schema) == len(scan.schema):
        return scan
    return replace(scan, schema=schema, pieces=[each.select(schema.names) for each in scan.pieces])


def _check_videos(schema: pa.Schema, naming: ColumnRoles, source: str) -> None:
    """Of the column that says which video a row is about."""
    if naming.fields or "data" in naming.named:
        return
    name, wants_descriptors = naming.video, "descriptor" in naming.named
    if name not in schema.names:
        held = [each.name for each in schema if holds_files(each.type)]
        if held and name not in naming.named.values():
            raise ManifestError(
                f"{source} has no uri column. If {held[0]!r} holds the videos' bytes, say "
                f'columns={{"data": "{held[0]}"}} or --columns data={held[0]}; columns= also names '
                'the "uri" of paths, or Paimon\'s "descriptor"'
            )
        return
    kind = plain(pa.nulls(0, without_views(schema.field(name).type))).type
    if not (is_binary(kind) if wants_descriptors else is_text(kind)) and not pa.types.is_null(kind):
        wanted = "binary Paimon descriptors" if wants_descriptors else "paths or URLs as text"
        hints = {
            f'; if it holds Paimon descriptors, say columns={{"descriptor": "{name}"}}': is_binary(
                kind
            ),
            f'; if it holds the videos\' bytes, say columns={{"data": "{name}"}}': holds_files(
                kind
            ),
            f'; uri_template makes paths of IDs, as in "{{{name}}}.mp4"': pa.types.is_integer(kind),
        }
        raise ManifestError(
            f"{source}: column {name!r} is {kind}, but must hold {wanted}"
            + "".join(hint for hint, helps in hints.items() if helps)
        )


def _with_paths(scan: Scan, template: UriTemplate, bases: Sequence[str]) -> tuple[Scan, str]:
    """Adds a column, and gives its name."""
    name = "uri"
    while name in scan.schema.names:
        name = f"video_{name}"
    pairs = zip(scan.pieces, bases, strict=True)
    pieces = [template.applied(piece, scan.schema, name, base) for piece, base in pairs]
    schema = scan.schema.append(pa.field(name, pa.string()))
    return replace(scan, schema=schema, pieces=pieces, listed=False), name


def _in_archives(
    scan: Scan, roles: Roles, naming: ColumnRoles, root: str, options: StorageOptions | None
) -> tuple[Scan, dict[str, str]]:
    """The archives say where each video lies, so a column named like a byte range is the user's."""
    if clash := naming.named.keys() & {"offset", "length", "descriptor", "data"}:
        raise ManifestError(f"root names archives, so columns= can't name {min(clash)}")
    others = {role: name for role, name in roles.items() if role not in ("offset", "length")}
    return looked_up(scan, _uri_columns(roles), root, options), others


def _uri_columns(roles: Roles) -> list[str]:
    """The column of paths, or one for each camera."""
    return [name for role, name in roles.items() if role.partition("#")[0] == "uri"]


def _topics_of(logs: Sequence[str], storage_options: StorageOptions | None) -> list[str]:
    """The cameras of the first of these logs that can be read."""
    found = (topics_in(uri, storage_options) for uri in dict.fromkeys(logs))
    return next(filter(None, found), [])


def _layout(scan: Scan, roles: Roles, naming: ColumnRoles, source: str) -> RowLayout:
    schema = pa.schema([field.with_type(without_views(field.type)) for field in scan.schema])
    pieces = scan.pieces
    if "descriptor" in roles and _describes_frames(pieces, schema, roles["descriptor"]):
        if clash := [role for role in FRAME_ROLES if role in naming.named]:
            raise ManifestError(
                f"{source}: the descriptors name their frames, so columns= can't name {clash[0]}"
            )
        roles = {role: name for role, name in roles.items() if role not in FRAME_ROLES}
        return RowLayout(schema, roles, True, None, scan.listed)
    names = [roles[role] for role in FRAME_ROLES if role in roles]
    return RowLayout(schema, roles, bool(names), _clip_length(pieces, schema, names), scan.listed)


def _column(pieces: Sequence[Piece], schema: pa.Schema, name: str) -> Iterator[pa.Array]:
    """One column's chunks, read lazily."""
    wanted = pa.schema([schema.field(name)])
    for piece in pieces:
        for table in piece.tables([name]):
            if len(table):
                yield plain(conform(table, wanted, piece.file or IN_MEMORY)[0])


def _describes_frames(pieces: Sequence[Piece], schema: pa.Schema, name: str) -> bool:
    """Whether the first valid descriptor is of a video frame, not of a whole blob."""
    for cells in _column(pieces, schema, name):
        found = parse_descriptors(cells)
        if len(frames := found.frame_index.filter(found.uri.is_valid())):
            return bool(frames[0].is_valid)
    return False


def _clip_length(pieces: Sequence[Piece], schema: pa.Schema, names: Sequence[str]) -> int | None:
    for name in names:
        kind = schema.field(name).type
        if is_list(getattr(kind, "storage_type", kind)):
            for lists in _column(pieces, schema, name):
                lengths = pc.list_value_length(lists)
                if len(filled := pc.indices_nonzero(lengths)):
                    return int(lengths[filled[0].as_py()].as_py())
    return None


def _check_cells(pieces: Sequence[Piece], layout: RowLayout) -> None:
    """Raises for a bad cell before the job starts. Reads only columns that could hold one."""
    both = all(role in layout.roles for role in FRAME_ROLES)  # No row may set both.
    roles = {
        role: name
        for role, name in layout.roles.items()
        if role != "data"
        and ((both and role in FRAME_ROLES) or needs_checking(role, layout.schema.field(name).type))
    }
    for piece in pieces if roles else ():
        row = piece.first_row + 1
        for table in piece.tables(list(roles.values())):
            try:
                role_numbers(table, roles)
            except BadCell as bad:
                raise bad.at(piece.file or IN_MEMORY, row + bad.index) from None
            row += len(table)


def _first_uris(shard: Shard) -> list[str]:
    """Those of the shard's first few rows."""
    roles = shard.layout.roles
    if shard.layout.placed:
        return list(next(shard.read())[URI].drop_null()[:_VIDEOS_TRIED].to_pylist())
    if (name := roles.get("descriptor") or roles.get("uri")) is None:
        return []
    cells = next(_column([shard.piece], shard.layout.schema, name), pa.nulls(0))[:_VIDEOS_TRIED]
    uris = parse_descriptors(cells).uri if "descriptor" in roles else cells
    return [resolve_uri(uri.strip(), shard.base) for uri in filter(None, uris.to_pylist())]


def _local_paths(file: InputFile | None, first_uris: Sequence[str]) -> tuple[str, ...]:
    """The manifest's first file and its first existing video, where these are local."""
    paths = [file.location] if file and is_local(file.location) else []
    tried = [os.path.dirname(u) if is_pattern(u) else split_topic(u)[0] for u in first_uris]
    for path in filter(is_local, tried):
        if os.path.exists(path):
            return tuple(dict.fromkeys([*paths, path]))
    if file and tried and all(is_local(p) and not os.path.exists(local_path(p)) for p in tried):
        logger.warning(
            "%s: its first videos don't exist, such as %s. %s",
            file,
            redact(tried[0]),
            WHERE_VIDEOS_ARE,
        )
    return tuple(paths)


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
