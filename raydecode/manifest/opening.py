"""`open_manifest`: from whatever a user has to a `Manifest`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import ManifestError
from raydecode.manifest.cells import (
    BadCell,
    is_list,
    is_text,
    needs_checking,
    plain,
    role_numbers,
)
from raydecode.manifest.columns import FRAME_ROLES, Columns
from raydecode.manifest.dataset import is_dataset, survey_dataset
from raydecode.manifest.delimited import survey_delimited
from raydecode.manifest.descriptors import is_binary, parse_descriptors
from raydecode.manifest.files import File, kind_of
from raydecode.manifest.jsonl import survey_jsonl
from raydecode.manifest.listing import find_files
from raydecode.manifest.memory import survey_memory, survey_videos
from raydecode.manifest.parquet import survey_parquet
from raydecode.manifest.requests import Layout
from raydecode.manifest.schemas import conform, without_views
from raydecode.manifest.shards import IN_MEMORY, Manifest, Shard
from raydecode.manifest.survey import Piece, Survey
from raydecode.manifest.tar import survey_tars
from raydecode.manifest.uris import resolve_uri
from raydecode.storage.urls import StorageOptions, is_local, redact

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
