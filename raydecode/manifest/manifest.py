"""An open manifest, and the shards in which workers read it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import ManifestError
from raydecode.manifest.discover import find_files
from raydecode.manifest.fingerprint import Fingerprint
from raydecode.manifest.formats import MAX_TABLE_ROWS, Piece, Survey
from raydecode.manifest.formats.csv import survey_delimited
from raydecode.manifest.formats.in_memory import (
    is_dataset,
    survey_dataset,
    survey_memory,
    survey_videos,
)
from raydecode.manifest.formats.json import survey_jsonl
from raydecode.manifest.formats.parquet import survey_parquet
from raydecode.manifest.formats.tar import survey_tars
from raydecode.manifest.inputs import File, changed, kind_of
from raydecode.manifest.rows import REQUEST_SCHEMA, ROW_ID, SIZE, URI, Layout, request_columns
from raydecode.manifest.schema import FRAME_ROLES, IN_MEMORY, Columns, conform, without_views
from raydecode.manifest.values import (
    BadCell,
    is_binary,
    is_list,
    is_text,
    needs_checking,
    parse_descriptors,
    plain,
    resolve_uri,
    role_numbers,
)
from raydecode.storage.urls import StorageOptions, is_local, redact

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


_VIDEOS_TRIED = 8


def open_manifest(
    source: object,
    *,
    columns: Mapping[str, str | None] | None = None,
    root: str | os.PathLike[str] | None = None,
    storage_options: StorageOptions | None = None,
    allow_empty: bool = False,
) -> Manifest:
    """Survey a manifest and cut it into shards.

    >>> manifest = open_manifest([{"path": "a.mp4", "frame_index": 7}], columns={"uri": "path"})
    >>> [table["row_id"].to_pylist() for shard in manifest.shards for table in shard.read()]
    [[0]]

    What spoils the whole manifest raises `ManifestError`; what spoils one row sets its
    ``PROBLEM``. No file's rows are held here: shards read them again.
    """
    naming = Columns(columns)
    name = redact(os.fspath(source)) if isinstance(source, str | os.PathLike) else IN_MEMORY
    survey = _survey(source, naming, storage_options)
    pieces = [piece for piece in survey.pieces if piece.num_rows]
    if not pieces:
        if not allow_empty:
            where = "" if name is IN_MEMORY else f"{name}: "
            raise ManifestError(f"{where}the manifest is empty: it has no rows")
        roles = naming.present(survey.schema.names)
        wants_frames = any(role in roles for role in FRAME_ROLES)
        return Manifest(survey.schema, roles, (), 0, wants_frames, None, ())

    layout = _layout(survey, pieces, naming, name)
    _check_cells(pieces[: survey.unchecked_pieces], layout)
    here = os.getcwd()
    given = None if root is None else resolve_uri(os.fspath(root), here)
    shards, count = [], 0
    for piece in pieces:
        base = given or (piece.file.folder if piece.file else here)
        shards.append(Shard(count, piece.num_rows, piece, layout, base))
        count += piece.num_rows
    return Manifest(
        schema=layout.schema,
        roles=layout.roles,
        shards=tuple(shards),
        num_rows=count,
        wants_frames=layout.wants_frames,
        clip_length=layout.clip_length,
        local_paths=_local_paths(shards[0]),
        content_versions=survey.content_versions,
    )


def _survey(source: object, columns: Columns, storage_options: StorageOptions | None) -> Survey:
    if isinstance(source, str | os.PathLike):
        source = [source]
    elif is_dataset(source):
        return survey_dataset(source, columns)
    elif not (isinstance(source, list | tuple) and source and all(map(_is_manifest_file, source))):
        return survey_memory(source, columns)
    found = [find_files(os.fspath(path), storage_options) for path in source]
    kind = found[0][0]
    if any(other != kind for other, _ in found):
        raise ManifestError("the manifest's files are of different formats; give them one")
    files = sorted({file for _, some in found for file in some}, key=lambda file: file.location)
    match kind:
        case "video":
            return survey_videos(files)
        case "tar":
            return survey_tars(files)
        case "parquet":
            return survey_parquet(files, columns)
        case "jsonl" | "json":
            return survey_jsonl(files, columns)
    return survey_delimited(files, columns)


def _is_manifest_file(item: object) -> bool:
    """Whether a list's item names a table or a tar shard, not a video."""
    if not isinstance(item, str | os.PathLike):
        return False
    return kind_of(File(os.fspath(item)).path) in ("parquet", "delimited", "jsonl", "tar")


def _layout(survey: Survey, pieces: Sequence[Piece], naming: Columns, source: str) -> Layout:
    schema = pa.schema([field.with_type(without_views(field.type)) for field in survey.schema])
    roles = naming.roles(schema.names, source)
    kind = plain(pa.nulls(0, schema.field(naming.video).type)).type
    fits = is_binary(kind) if "descriptor" in roles else is_text(kind)
    if not fits and not pa.types.is_null(kind):
        wanted = "binary Paimon descriptors" if "descriptor" in roles else "paths or URLs as text"
        hint = f'; if it holds Paimon descriptors, say columns={{"descriptor": "{naming.video}"}}'
        raise ManifestError(
            f"{source}: column {naming.video!r} is {kind}, but must hold {wanted}"
            + (hint if is_binary(kind) else "")
        )
    if "descriptor" in roles and _describes_frames(pieces, schema, roles["descriptor"]):
        if clash := [role for role in FRAME_ROLES if role in naming.named]:
            raise ManifestError(
                f"{source}: the descriptors name their frames, so columns= can't name {clash[0]}"
            )
        roles = {role: name for role, name in roles.items() if role not in FRAME_ROLES}
        return Layout(schema, roles, True, None, survey.listed)
    framing = [roles[role] for role in FRAME_ROLES if role in roles]
    return Layout(
        schema, roles, bool(framing), _clip_length(pieces, schema, framing), survey.listed
    )


def _column(pieces: Sequence[Piece], schema: pa.Schema, name: str) -> Iterator[pa.Array]:
    """One column, read only as far as the caller goes."""
    wanted = pa.schema([schema.field(name)])
    for piece in pieces:
        for table in piece.tables([name]):
            if len(table):
                yield plain(conform(table, wanted, piece.file or IN_MEMORY)[0])


def _describes_frames(pieces: Sequence[Piece], schema: pa.Schema, name: str) -> bool:
    """Whether the first sound descriptor is of a video frame, not of a whole blob."""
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


def _check_cells(pieces: Sequence[Piece], layout: Layout) -> None:
    """Find a bad cell now, not in a worker. Only columns whose type allows one are read."""
    names = needs_checking(layout.schema, layout.roles)
    roles = {role: name for role, name in layout.roles.items() if name in names}
    for piece in pieces if names else ():
        row = piece.first_row + 1
        for table in piece.tables(names):
            try:
                role_numbers(table, roles)
            except BadCell as bad:
                raise bad.at(piece.file or IN_MEMORY, row + bad.index) from None
            row += len(table)


def _local_paths(shard: Shard) -> tuple[str, ...]:
    """The first file and the first video that is there: a missing one is only its row's error."""
    file, roles = shard.piece.file, shard.layout.roles
    paths = [file.location] if file and is_local(file.location) else []
    name = roles.get("descriptor") or roles["uri"]
    cells = next(_column([shard.piece], shard.layout.schema, name), pa.nulls(0))[:_VIDEOS_TRIED]
    uris = parse_descriptors(cells).uri if "descriptor" in roles else cells
    for uri in filter(None, dict.fromkeys(uris.to_pylist())):
        path = resolve_uri(uri, shard.base)
        if is_local(path) and os.path.isfile(path):
            return tuple(dict.fromkeys([*paths, path]))
    return tuple(paths)
