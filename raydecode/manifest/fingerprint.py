"""Hashes Arrow rows by their values, whatever their layout in memory.

An output folder stores the digest, and a resumed job compares it, so it must never change for the
same rows.
"""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest.manifest import Manifest, Shard
from raydecode.manifest.rows import LENGTH, OFFSET, URI, of_camera
from raydecode.manifest.schema import is_binary, is_list, is_text, plain
from raydecode.manifest.secrets import (
    columns_without_secrets,
    may_have_secrets,
    with_columns,
)


@dataclass(frozen=True)
class Identity:
    fingerprint: str
    is_signed: bool
    """Whether any secret was left out of it."""
    signed_columns: frozenset[str]
    shards: tuple[Shard, ...]
    """All of the manifest's if some URL may have a secret, which a plan would lack; else none."""


Cleaning = Callable[[pa.Table], Mapping[str, pa.ChunkedArray]]
"""Gives the columns that have secrets, without them."""


def identify(
    manifest: Manifest,
    cleaning: Cleaning = columns_without_secrets,
    name_of: Callable[[str], str] = str,
) -> Identity:
    """Digests the rows and the videos that they name, but not their URLs' secrets.

    A file's ETag stands for its rows, unless they are signed: signing them again changes it.
    ``name_of`` is given the location of each table that holds videos.
    """
    digest, names = Fingerprint(manifest.schema, manifest.roles), [*manifest.schema.names, URI]
    names += [
        of_camera(name, n)
        for n in range(manifest.num_videos)
        for name in (OFFSET, LENGTH)
        if manifest.placed
    ]
    has_etags = any(shard.piece.file and shard.piece.file.etag for shard in manifest.shards)
    urls = [*manifest.sample_urls, *{shard.base for shard in manifest.shards}] if has_etags else []
    is_signed = bool(cleaning(pa.table({URI: pa.array(urls, pa.string())})))
    is_suspect, signed_columns = False, set[str]()
    versions = manifest.table_videos.versions if manifest.table_videos else {}
    if manifest.table_videos:
        digest.add_facts({name_of(table): version for table, version in versions.items()})
    for shard in manifest.shards:
        file = shard.piece.file
        if file and file.etag and not (is_signed or manifest.placed):
            if not shard.piece.first_row:  # Once a file, however it is cut into shards.
                digest.add_facts(shard.first_row_id, file.path, file.size, file.etag, shard.base)
            is_suspect |= not manifest.listed or "@" in file.location or "?" in file.location
            continue
        for table in (table.select(names) for table in shard.read()):
            columns = cleaning(table)
            is_suspect = is_suspect or bool(columns) or may_have_secrets(table)
            signed_columns.update(columns)
            digest.add_rows(with_columns(table, columns))
    is_signed = is_signed or bool(signed_columns) or any("?" in table for table in versions)
    shards = manifest.shards if is_suspect else ()
    return Identity(digest.hexdigest(), is_signed, frozenset(signed_columns), shards)


class Fingerprint:
    """Nulls, lengths and values each have a running hash, so chunk boundaries don't matter."""

    def __init__(self, schema: pa.Schema, roles: Mapping[str, str]) -> None:
        self._hashes: dict[str, Any] = defaultdict(hashlib.sha256)
        self.add_facts(_kind(pa.struct(schema)), sorted(roles.items()))

    def add_facts(self, *facts: object) -> None:
        self._hashes["facts"].update(json.dumps(facts).encode())

    def add_rows(self, table: pa.Table) -> None:
        for number, column in enumerate(table.columns):
            for chunk in column.chunks:
                self._add(str(number), chunk)

    def hexdigest(self) -> str:
        digests = {key: running.hexdigest() for key, running in self._hashes.items()}
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()

    def _add(self, key: str, array: pa.Array) -> None:
        if not len(array):
            return
        array = plain(array)
        if is_text(array.type) or is_binary(array.type):
            array = array.cast(pa.large_binary())
        elif pa.types.is_map(array.type):
            array = array.cast(pa.list_(array.type.field(0)))
        elif pa.types.is_boolean(array.type):
            array = array.cast(pa.uint8())
        self._hashes[f"{key} nulls"].update(np.asarray(array.is_null()).tobytes())
        if array.null_count == len(array):
            return
        # The bytes of a null slot are arbitrary.
        array = array.drop_null() if array.null_count else array
        kind, first, count = array.type, array.offset, len(array)
        if pa.types.is_struct(kind):
            for number, child in enumerate(array.flatten()):
                self._add(f"{key}.{number}", child)
        elif is_list(kind):
            lengths = pc.list_value_length(array).to_numpy().astype("<i8")
            self._hashes[f"{key} lengths"].update(lengths.tobytes())
            self._add(f"{key}.0", array.flatten())
        elif kind == pa.large_binary():
            _, offsets, data = array.buffers()
            bounds = np.frombuffer(offsets, np.int64)[first : first + count + 1]
            self._hashes[f"{key} lengths"].update(np.diff(bounds).tobytes())
            self._hashes[key].update(data[bounds[0] : bounds[-1]])
        elif pa.types.is_primitive(kind) or pa.types.is_decimal(kind):
            width = kind.byte_width
            self._hashes[key].update(array.buffers()[1][first * width : (first + count) * width])
        else:
            self._hashes[key].update("".join(f"{v!r}\n" for v in array.to_pylist()).encode())


def _kind(kind: pa.DataType) -> object:
    """A type's description, without its memory layout or Arrow's names for nested fields."""
    if isinstance(kind, pa.BaseExtensionType):
        return _kind(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _kind(kind.value_type)
    if pa.types.is_struct(kind):
        return {"fields": [(field.name, _kind(field.type)) for field in kind]}
    if pa.types.is_map(kind):
        return {"keys": _kind(kind.key_type), "values": _kind(kind.item_type)}
    if is_list(kind):
        return [_kind(kind.value_type)]
    return "text" if is_text(kind) else "bytes" if is_binary(kind) else str(kind)
