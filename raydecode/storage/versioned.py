"""Version stamps for raydecode's own files, and Arrow tables to and from Parquet or IPC."""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import IO, Any, TypeVar, cast

import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import RunError

T = TypeVar("T")

RUN_FORMAT, INDEX_FORMAT, PROXY_FORMAT = "raydecode-run", "raydecode-index", "raydecode-proxies"
RESUME_FORMAT, LOADER_FORMAT = "raydecode-resume", "raydecode-loader"
CATALOG_FORMAT = "raydecode-catalog"
VERSIONS = {RUN_FORMAT: 1, INDEX_FORMAT: 1, PROXY_FORMAT: 3, RESUME_FORMAT: 1}
VERSIONS |= {LOADER_FORMAT: 1, CATALOG_FORMAT: 1}
APPENDED_VERSION = 2
"""Of a run's record once an append has been there, which version 0.1 would misread."""
_SEAL = b"raydecode-crc32:"
BLANK_SEAL = _SEAL.decode() + "0" * 8
"""Where `sealed` puts a file's checksum."""
_SMALL_DICTIONARY = 256
_SMALL_BYTES = 256 << 10


class Damaged(RunError):
    """A stored file is missing or can't be parsed."""


def sealed(data: bytes) -> bytes:
    """The data with its own CRC-32 in the last `BLANK_SEAL`, which may lie in any text field."""
    at = data.rindex(BLANK_SEAL.encode()) + len(_SEAL)
    return data[:at] + _checksum(data, at) + data[at + 8 :]


def check_seal(data: bytes, where: object) -> bool:
    """Whether the data has a checksum, as that of version 0.1 doesn't. A wrong one is `Damaged`.

    It needs no parsing, which damaged bytes can crash.
    """
    if (found := data.rfind(_SEAL)) < 0:
        return False
    at = found + len(_SEAL)
    if data[at : at + 8] != _checksum(data, at):
        raise Damaged(f"{where} is damaged: its checksum is wrong")
    return True


def _checksum(data: bytes, at: int) -> bytes:
    view = memoryview(data)
    return b"%08x" % zlib.crc32(view[at + 8 :], zlib.crc32(view[:at]))


def header(name: str) -> dict[str, Any]:
    return {"format": name, "version": VERSIONS[name]}


def check_header(found: Mapping[str, Any], name: str, where: object) -> None:
    if found.get("format") != name or not isinstance(found.get("version"), int):
        raise RunError(f"{where} was not written by raydecode")
    newest = APPENDED_VERSION if name == RUN_FORMAT else VERSIONS[name]
    if found["version"] > newest:
        raise RunError(
            f"{where} has format version {found['version']}, but this raydecode reads up to "
            f"{newest}; upgrade it"
        )


def restored(kind: type[T], found: Mapping[str, Any], required: Collection[str], where: str) -> T:
    """The dataclass that a JSON file of a run holds.

    ``required`` are the fields of version 1. One that was added later has its default if the file
    lacks it, and one that is newer than this code is ignored.
    """
    check_header(found, RUN_FORMAT, where)
    if missing := [name for name in required if name not in found]:
        raise Damaged(f"{where} is damaged: it lacks {missing[0]!r}")
    names = (each.name for each in fields(cast(Any, kind)))
    return kind(**{name: found[name] for name in names if name in found})


def stamped(schema: pa.Schema, name: str) -> pa.Schema:
    return schema.with_metadata(
        {
            **(schema.metadata or {}),
            b"raydecode.format": name,
            b"raydecode.version": str(VERSIONS[name]),
        }
    )


def check_stamp(stamp: Mapping[bytes, bytes], where: object) -> None:
    name, version = stamp.get(b"raydecode.format", b""), stamp.get(b"raydecode.version", b"")
    if version.isdigit() and (known := name.decode("latin-1")) in VERSIONS:
        check_header({"format": known, "version": int(version)}, known, where)


def to_parquet(table: pa.Table, name: str) -> pa.Buffer:
    import pyarrow.parquet as pq

    sink, metadata = pa.BufferOutputStream(), stamped(pa.schema([]), name).metadata
    is_sealed = name in (INDEX_FORMAT, PROXY_FORMAT)
    metadata |= {b"raydecode.checksum": BLANK_SEAL} if is_sealed else {}
    pq.write_table(table.replace_schema_metadata(metadata), sink, compression="zstd")
    data = sink.getvalue()
    return pa.py_buffer(sealed(data.to_pybytes())) if is_sealed else data


def from_parquet(data: bytes | None, where: object, columns: list[str] | None = None) -> pa.Table:
    with _opened(data, where) as file:
        return file.read(columns, use_threads=False)


def row_groups(
    data: bytes | IO[bytes] | None, where: object, columns: Sequence[str] | None = None
) -> Iterator[pa.Table]:
    with _opened(data, where) as file:
        for group in range(file.num_row_groups):
            yield file.read_row_group(group, columns, use_threads=False)


def schema_of(data: IO[bytes], where: object) -> pa.Schema:
    with _opened(data, where) as file:
        return file.schema_arrow


def key_values(data: IO[bytes], where: object) -> Mapping[bytes, bytes]:
    """The metadata in a Parquet file's footer."""
    with _opened(data, where) as file:
        return file.metadata.metadata or {}


@contextmanager
def _opened(data: bytes | IO[bytes] | None, where: object) -> Iterator[Any]:
    import pyarrow.parquet as pq

    if data is None:
        raise Damaged(f"{where} is missing")
    try:
        file = pq.ParquetFile(
            pa.BufferReader(data) if isinstance(data, bytes | pa.Buffer) else data
        )
        check_stamp(file.metadata.metadata or {}, where)
        yield file
    except (pa.ArrowException, OSError) as error:
        raise Damaged(f"{where} is damaged: {error}") from None


def to_stream(table: pa.Table) -> bytes:
    """An Arrow IPC stream, compressed if large. Unlike a pickle, it holds only a slice's rows."""
    sink, table = pa.BufferOutputStream(), compacted(table)
    codec = "zstd" if table.nbytes > _SMALL_BYTES else None
    options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    data: bytes = sink.getvalue().to_pybytes()
    return data


def compacted(table: pa.Table) -> pa.Table:
    """Without the entries that rows taken from a large dictionary column don't use."""
    for at, column in enumerate(table.columns):
        if pa.types.is_dictionary(column.type) and len(column):
            whole = column.combine_chunks()
            if len(whole.dictionary) > _SMALL_DICTIONARY or whole.dictionary.nbytes > _SMALL_BYTES:
                used = whole.indices.unique().drop_null().sort()
                indices = pc.index_in(whole.indices, used).cast(column.type.index_type)
                entries, ordered = whole.dictionary.take(used), column.type.ordered
                small = pa.DictionaryArray.from_arrays(indices, entries, ordered=ordered)
                table = table.set_column(at, table.field(at), small)
    return table


def from_stream(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
