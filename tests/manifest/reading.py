"""Reading a manifest as a worker does, and making the files that the tests read."""

import io
import pickle
import struct
import tarfile
import zipfile

import pyarrow as pa

from raydecode.manifest import open_manifest
from raydecode.manifest.rows import PREFIX, REQUEST_SCHEMA, ROW_ID, user_columns


def table_of(manifest):
    """Every row, from shards that went through pickle, checked against what was promised."""
    tables = []
    for shard in pickle.loads(pickle.dumps(manifest.shards)):
        own = list(shard.read())
        assert sum(map(len, own)) == shard.num_rows > 0
        tables += own
    table = pa.concat_tables(tables)
    table.validate(full=True)
    assert table.schema == pa.schema([*manifest.schema, (ROW_ID, pa.int64()), *REQUEST_SCHEMA])
    assert table[ROW_ID].to_pylist() == list(range(manifest.num_rows))
    return table


def read(source, **options):
    return table_of(open_manifest(source, **options))


def columns_of(source, **options):
    """The user's columns, as they will be output."""
    table = read(source, **options)
    return table.select(user_columns(table.schema)).to_pydict()


def requested(source, name, **options):
    """One request column, named without its prefix."""
    return read(source, **options)[PREFIX + name].to_pylist()


def write(path, content=b"x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def tar_of(members, **options):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, **{"mode": "w", **options}) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return sink.getvalue()


class _Pipe(io.BytesIO):
    """A writer that can't go back puts each member's sizes after it."""

    def seek(self, *arguments):
        raise OSError


def zip_of(members, *, deflated=False, streamed=False, zip64=False):
    sink = _Pipe() if streamed else io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED * deflated) as archive:
        for name, data in members.items():
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(data)
    return sink.getvalue()


def frame_descriptor(uri, offset, length, frame):
    name = uri.encode()
    fields = struct.pack("<5q", offset, length, frame, -1, 0)
    return b"\x01MRFOEDIV" + struct.pack("<I", len(name)) + name + fields


def blob_descriptor(uri, offset, length, header=b"\x02CSEDBOLB"):
    name = uri.encode()
    return header + struct.pack("<i", len(name)) + name + struct.pack("<2q", offset, length)
