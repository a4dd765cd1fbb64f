"""Finds a table's videos by name in the zip or tar archives that ``root`` names."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import ManifestError
from raydecode.manifest.discover import discover
from raydecode.manifest.formats import VIDEO_EXTENSIONS, Piece, Scan
from raydecode.manifest.formats.archive import Archive
from raydecode.manifest.formats.tar import CompressedArchive, Tar
from raydecode.manifest.formats.zip_archive import Zip
from raydecode.manifest.inputs import InputFile, file_changed, map_files, stream_version
from raydecode.manifest.rows import LENGTH, OFFSET, PROBLEM, URI, of_camera
from raydecode.manifest.schema import IN_MEMORY, conform
from raydecode.storage.urls import StorageOptions, escaped, path_of, redact

ANY_EXTENSION = ".*"
_VIDEO_EXTENSION = f"(?i)({'|'.join(map(re.escape, VIDEO_EXTENSIONS))})$"
_SUFFIXES = (*Zip.extensions, *Tar.extensions, *CompressedArchive.extensions)
_MEMBERS = pa.schema({"path": pa.string(), OFFSET: pa.int64(), LENGTH: pa.int64()})


def names_archives(root: str) -> bool:
    return path_of(root).lower().endswith(_SUFFIXES) and not os.path.isdir(root)


def looked_up(
    scan: Scan, columns: Sequence[str], root: str, storage_options: StorageOptions | None
) -> Scan:
    """The scan, with the place of each row's videos. ``columns`` has a name for each camera.

    A name matches a member whose path ends with it. One that begins with ``/`` is a whole path.
    A final ``.*`` is any video's extension.
    """
    kind, files = discover(root, storage_options) or (None, [])
    if not isinstance(kind, Archive):
        raise ManifestError(f"root is {redact(root)}, which must name zips or uncompressed tars")
    versions, tables = zip(*map_files(partial(_listed, kind), files), strict=True)
    uris = [escaped(file.location) for file in files]
    owners = np.repeat(np.arange(len(files), dtype=np.int32), [*map(len, tables)])
    members = pa.concat_tables(tables).append_column(
        URI, pa.DictionaryArray.from_arrays(owners, pa.array(uris, pa.string()))
    )
    places: dict[str, pa.Array] = {}
    for camera, column in enumerate(columns):
        names = _names_in(scan.pieces, column)
        found = members.take(_matches(names, members))
        lack = pc.binary_join_element_wise(names, f"is in none of {redact(root)}", " ")
        problems = pc.if_else(found[URI].is_valid(), None, lack.fill_null(f"{column} is empty"))
        own = {URI: found[URI], OFFSET: found[OFFSET].fill_null(0), LENGTH: found[LENGTH]}
        places |= {of_camera(k, camera): v for k, v in (own | {PROBLEM: problems}).items()}
    pieces, first = [], 0
    for piece in scan.pieces:
        some = pa.table(places).take(np.arange(first, first := first + piece.num_rows))
        pieces.append(
            Piece(piece.file, piece.first_row, piece.num_rows, partial(_placed, piece, some))
        )
    return replace(
        scan, pieces=pieces, placed=True, content_versions=dict(zip(uris, versions, strict=True))
    )


def _listed(kind: Archive, file: InputFile) -> tuple[str, pa.Table]:
    """An archive's content version, and its members. Each path begins with a slash."""
    with file.open(kind.read_ahead) as stream:
        members = [each for each in kind.members(file, stream) if each.length]
        columns = [
            ["/" + each.name.lstrip("/") for each in members],
            [each.offset for each in members],
            [each.length for each in members],
        ]
        return stream_version(stream), pa.table(columns, schema=_MEMBERS)


def _names_in(pieces: Sequence[Piece], column: str) -> pa.Array:
    """The column over all the rows, with forward slashes, and null for a blank."""
    wanted = pa.schema({column: pa.string()})
    tables = ((piece, table) for piece in pieces for table in piece.tables([column]))
    chunks = [
        chunk
        for piece, table in tables
        for chunk in conform(table, wanted, piece.file or IN_MEMORY)[0].chunks
    ]
    names = pc.utf8_trim_whitespace(pa.concat_arrays(chunks))
    names = pc.replace_substring_regex(pc.replace_substring(names, "\\", "/"), r"^(\./)+", "")
    return pc.if_else(pc.equal(names, ""), None, names)


def _matches(names: pa.Array, members: pa.Table) -> pa.Array:
    """Each name's member, or null. Raises for a name that has two."""
    # macOS stores an accent apart from its letter.
    names, paths = (pc.utf8_normalize(each, "NFD") for each in (names, members["path"]))
    wanted, paths = names.drop_null().unique(), paths.combine_chunks()
    chosen = np.full(len(wanted) + 1, -1)
    depths = pc.count_substring(wanted, "/").unique().to_pylist()
    forms = [paths]
    if pc.any(pc.ends_with(wanted, ANY_EXTENSION)).as_py():
        forms.append(pc.replace_substring_regex(paths, _VIDEO_EXTENSION, ANY_EXTENSION))
    endings = (
        pc.extract_regex(form, rf"/(?P<end>(?:[^/]*/){{{n}}}[^/]*)$").flatten()[0]
        for form in forms
        for n in depths
    )
    for ends in (*forms, *endings):
        hits = pc.index_in(ends, wanted).fill_null(-1).to_numpy()
        found = np.flatnonzero(hits >= 0)
        chosen[hits[found]] = found
        if len(rivals := found[chosen[hits[found]] != found]):
            both = members.take([rivals[0], chosen[hits[rivals[0]]]]).to_pylist()
            first, second = (f"{each['path']} in {redact(each[URI])}" for each in both)
            raise ManifestError(
                f"{wanted[hits[rivals[0]]].as_py()!r} is in two places, as {first} and as "
                f"{second}; give more of its path, or fewer archives"
            )
    positions = chosen[pc.index_in(names, wanted).fill_null(-1).to_numpy()]
    return pa.array(positions, mask=positions < 0)


def _placed(piece: Piece, places: pa.Table, needed: Collection[str]) -> Iterator[pa.Table]:
    done = 0
    for table in piece.tables(needed):
        some, done = places.slice(done, len(table)), done + len(table)
        if len(some) < len(table):
            raise file_changed(piece.file)
        yield pa.table([*table.columns, *some.columns], [*table.schema.names, *some.schema.names])
