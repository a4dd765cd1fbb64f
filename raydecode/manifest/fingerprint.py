"""Hashes Arrow rows by their values, whatever their layout in memory.

An output folder stores the digest, and a resumed job compares it, so it must never change for the
same rows.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest.schema import is_binary, is_list, is_text, plain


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
