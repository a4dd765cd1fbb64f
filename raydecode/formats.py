"""What every stored format shares: a name and a version, and Arrow tables as bytes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, TypeVar, cast

import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import RunError

T = TypeVar("T")

VERSIONS = {"raydecode-run": 1, "raydecode-index": 1}
_SMALL_DICTIONARY = 256


class Damaged(RunError):
    """A stored file is missing or can't be parsed."""


def header(name: str) -> dict[str, Any]:
    return {"format": name, "version": VERSIONS[name]}


def check_header(found: Mapping[str, Any], name: str, where: object) -> None:
    if found.get("format") != name or not isinstance(found.get("version"), int):
        raise RunError(f"{where} was not written by raydecode")
    if found["version"] > VERSIONS[name]:
        raise RunError(
            f"{where} has format version {found['version']}, but this raydecode reads up to "
            f"{VERSIONS[name]}; upgrade it"
        )


def restored(kind: type[T], found: Mapping[str, Any], name: str, where: object) -> T:
    """The dataclass that a stored JSON object holds."""
    check_header(found, name, where)
    try:
        return kind(**{each.name: found[each.name] for each in fields(cast(Any, kind))})
    except KeyError as missing:
        raise Damaged(f"{where} is damaged: it lacks {missing}") from None


def stamped(schema: pa.Schema, name: str) -> pa.Schema:
    return schema.with_metadata(
        {"raydecode.format": name, "raydecode.version": str(VERSIONS[name])}
    )


def to_parquet(table: pa.Table, name: str) -> pa.Buffer:
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    metadata = stamped(table.schema, name).metadata
    pq.write_table(table.replace_schema_metadata(metadata), sink, compression="zstd")
    return sink.getvalue()


def from_parquet(data: bytes | None, where: object, columns: list[str] | None = None) -> pa.Table:
    with _opened(data, where) as file:
        return file.read(columns, use_threads=False)


def row_groups(data: bytes | None, where: object) -> Iterator[pa.Table]:
    with _opened(data, where) as file:
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, use_threads=False)


@contextmanager
def _opened(data: bytes | None, where: object) -> Iterator[Any]:
    import pyarrow.parquet as pq

    if data is None:
        raise Damaged(f"{where} is missing")
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        stamp = file.metadata.metadata or {}
        name, version = stamp.get(b"raydecode.format", b""), stamp.get(b"raydecode.version", b"")
        if version.isdigit() and (known := name.decode("latin-1")) in VERSIONS:
            check_header({"format": known, "version": int(version)}, known, where)
        yield file
    except (pa.ArrowException, OSError) as error:
        raise Damaged(f"{where} is damaged: {error}") from None


def to_stream(table: pa.Table) -> bytes:
    """An Arrow IPC stream. Unlike a pickle, it holds only the rows of a slice."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(compacted(table))
    data: bytes = sink.getvalue().to_pybytes()
    return data


def compacted(table: pa.Table) -> pa.Table:
    """Without the entries that rows taken from a large dictionary column don't use."""
    for at, column in enumerate(table.columns):
        if pa.types.is_dictionary(column.type) and len(column):
            whole = column.combine_chunks()
            if len(whole.dictionary) > _SMALL_DICTIONARY:
                used = whole.indices.unique().drop_null().sort()
                indices = pc.index_in(whole.indices, used).cast(column.type.index_type)
                entries, ordered = whole.dictionary.take(used), column.type.ordered
                small = pa.DictionaryArray.from_arrays(indices, entries, ordered=ordered)
                table = table.set_column(at, table.field(at), small)
    return table


def from_stream(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()
