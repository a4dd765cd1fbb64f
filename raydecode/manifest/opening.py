"""`open_manifest`: scans a source, gives its columns their roles, and cuts it into shards."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import ManifestError, logger
from raydecode.manifest.cameras import camera_roles
from raydecode.manifest.discover import Discovery, discover
from raydecode.manifest.extracted import SOURCE_ROW_ID
from raydecode.manifest.formats import Piece, Scan, Scannable
from raydecode.manifest.formats.archive import Archive
from raydecode.manifest.formats.csv import Csv
from raydecode.manifest.formats.in_memory import scan_object
from raydecode.manifest.formats.mcap import Logs, topics_in
from raydecode.manifest.in_archives import looked_up, names_archives
from raydecode.manifest.inputs import InputFile
from raydecode.manifest.manifest import Manifest, Shard
from raydecode.manifest.rows import (
    URI,
    RowLayout,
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
from raydecode.manifest.table_videos import take_out_videos
from raydecode.manifest.template import UriTemplate
from raydecode.manifest.values import (
    BadCell,
    parse_descriptors,
    resolve_uri,
    role_numbers,
)
from raydecode.storage import Storage
from raydecode.storage.frame_files import is_pattern
from raydecode.storage.urls import (
    StorageOptions,
    is_local,
    is_log,
    is_whole_log,
    local_path,
    redact,
    split_topic,
)

_VIDEOS_TRIED = 8
WHERE_VIDEOS_ARE = (
    "root (--root) sets the folder that relative paths start from, and uri_template "
    '(--uri-template) makes paths of IDs, as in "videos/{id}.mp4"'
)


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
    name = redact(os.fspath(source)) if isinstance(source, str | os.PathLike) else IN_MEMORY
    found = discover(source, storage_options)
    kind = found[0] if found else source
    if (column_names or delimiter) and not isinstance(kind, Csv):
        option = "column_names" if column_names else "delimiter"
        raise ManifestError(f"{option} is for CSV and text files, and {name} is neither")
    named = [*dict.fromkeys(cameras or ())]
    in_columns = not (isinstance(kind, Scannable | Logs) or any(n[:1] == "/" for n in named))
    naming = ColumnRoles(
        columns,
        header=column_names,
        fields=template.fields if template else None,
        delimiter=delimiter,
        cameras=named if in_columns else (),
        topics=() if in_columns else named,
    )
    scan = _scanned(source, found, naming)
    scan = replace(scan, pieces=[piece for piece in scan.pieces if piece.num_rows])
    roles = naming.present(scan.schema.names)
    if not scan.pieces:
        if not allow_empty:
            where = "" if name is IN_MEMORY else f"{name}: "
            lack = "its archives hold no videos" if isinstance(kind, Archive) else "it has no rows"
            raise ManifestError(f"{where}the manifest is empty: {lack}")
        wants_frames = any(role in roles for role in FRAME_ROLES)
        return Manifest(
            scan.schema, roles, wants_frames, None, scan.listed, cameras=dict.fromkeys(named)
        )

    if not scan.placed:
        _check_videos(scan.schema, naming, name)
        naming.roles(scan.schema.names, name)
    here, table_videos = os.getcwd(), None
    given = None if root is None else resolve_uri(os.fspath(root), here)
    bases = [given or (piece.file.folder if piece.file else here) for piece in scan.pieces]
    if naming.met_extracted and not (given or scan.placed):
        _refuse_relative_paths(scan, roles, uri_template, name)
    if template:
        scan, roles["uri"] = _with_paths(scan, template, bases)
    elif "data" in roles:
        scan, table_videos = take_out_videos(scan, roles["data"], bases, Storage(storage_options))
    roles |= camera_roles(naming.cameras, False, scan.schema.names)
    if given and names_archives(given) and not (scan.listed or scan.placed):
        if naming.topics:
            raise ManifestError(
                "cameras names topics, so root can't be archives: a log must be a file"
            )
        scan, roles = _in_archives(scan, roles, naming, given, storage_options)
    layout = _layout(scan, roles, naming, name)
    first_uris = _first_uris(Shard(0, scan.pieces[0].num_rows, scan.pieces[0], layout, bases[0]))
    topics = (
        _usual_topics(first_uris, storage_options)
        if cameras is None and not scan.placed
        else naming.topics
    )
    if topics and cameras is None and SOURCE_ROW_ID in scan.schema.names:
        raise ManifestError(
            f"{name} holds an extraction's rows, which don't say whose frames they number; give "
            f"cameras as that job had them. If it named none, they are {', '.join(topics)}"
        )
    layout = replace(
        layout,
        roles={**layout.roles, **camera_roles(topics, True, scan.schema.names)},
        cameras=dict.fromkeys(topics or naming.cameras),
        has_topics=bool(topics) and not scan.placed,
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


def _refuse_relative_paths(scan: Scan, roles: Roles, template: str | None, source: str) -> None:
    """An extraction's rows don't say which folder their paths started from."""
    cells = column_of(scan.pieces, scan.schema, roles["uri"]) if "uri" in roles else ()
    paths = (each for chunk in cells for each in chunk.unique().drop_null().to_pylist())
    for path in [template] if template else paths:
        if path.strip() and resolve_uri(path.strip(), "/a") != resolve_uri(path.strip(), "/b"):
            raise ManifestError(
                f"{source} holds an extraction's rows, with relative paths such as {path!r}; give "
                "root, the folder that they started from"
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
    chunks = column_of(scan.pieces, scan.schema, roles["uri"])
    first = next((uri.as_py() for chunk in chunks for uri in chunk.drop_null()), "")
    if "offset" in roles and names_archives(first):  # As in a catalog: they were looked up.
        return scan, dict(roles)
    others = {role: name for role, name in roles.items() if role not in ("offset", "length")}
    return looked_up(scan, _uri_columns(roles), root, options), others


def _uri_columns(roles: Roles) -> list[str]:
    """The column of paths, or one for each camera."""
    return [name for role, name in roles.items() if role.partition("#")[0] == "uri"]


def _usual_topics(uris: Sequence[str], storage_options: StorageOptions | None) -> list[str]:
    """The cameras of the first log that can be read, if the rows are of logs and it has several."""
    logs = dict.fromkeys(takewhile(is_whole_log, uris))
    found = (topics_in(uri, storage_options, usual=True) for uri in logs)
    topics = next(filter(None, found), list[str]())
    return ["/" + name.lstrip("/") for name in topics] if len(topics) > 1 else []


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
    length = _clip_length(pieces, schema, names)
    return RowLayout(schema, roles, bool(names), length, scan.listed, placed=scan.placed)


def column_of(pieces: Sequence[Piece], schema: pa.Schema, name: str) -> Iterator[pa.Array]:
    """One column's chunks, read lazily."""
    wanted = pa.schema([schema.field(name)])
    for piece in pieces:
        for table in piece.tables([name]):
            if len(table):
                yield plain(conform(table, wanted, piece.file or IN_MEMORY)[0])


def _describes_frames(pieces: Sequence[Piece], schema: pa.Schema, name: str) -> bool:
    """Whether the first valid descriptor is of a video frame, not of a whole blob."""
    for cells in column_of(pieces, schema, name):
        found = parse_descriptors(cells)
        if len(frames := found.frame_index.filter(found.uri.is_valid())):
            return bool(frames[0].is_valid)
    return False


def _clip_length(pieces: Sequence[Piece], schema: pa.Schema, names: Sequence[str]) -> int | None:
    for name in names:
        kind = schema.field(name).type
        if is_list(getattr(kind, "storage_type", kind)):
            for lists in column_of(pieces, schema, name):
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
    cells = next(column_of([shard.piece], shard.layout.schema, name), pa.nulls(0))[:_VIDEOS_TRIED]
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
