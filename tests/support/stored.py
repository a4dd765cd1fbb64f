"""Reads all that a folder holds, to search it."""

import io
import tarfile
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from raydecode.output.record import RunRecord
from raydecode.storage.folder import Folder


def everything_in(folder):
    """Each file's name and bytes, and the values of the tables in it, at any depth."""

    def values(value):
        if isinstance(value, dict | list):
            return b" ".join(map(values, value.values() if isinstance(value, dict) else value))
        if not isinstance(value, bytes):
            return str(value).encode()
        if value.startswith(b"PAR1"):
            table = pq.read_table(pa.BufferReader(value))
        elif value.startswith(b"\xff\xff\xff\xff"):
            table = pa.ipc.open_stream(value).read_all()
        elif value[257:262] == b"ustar":
            with tarfile.open(fileobj=io.BytesIO(value)) as tar:
                return value + values([tar.extractfile(each).read() for each in tar])
        else:
            return value
        columns = [chunk for column in table.columns for chunk in column.chunks]
        return value + values([getattr(c, "dictionary", c).to_pylist() for c in columns])

    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return values([[str(path.relative_to(folder)), path.read_bytes()] for path in files])


def as_of_first_version(out):
    """Makes an extraction's record say that version 0.1 wrote it."""
    folder = Folder(out, None)
    replace(RunRecord.load(folder), raydecode="0.1.0").save(folder)
