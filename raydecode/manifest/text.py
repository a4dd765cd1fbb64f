"""Text files as a stream of whole lines, whatever their encoding and line ends."""

from __future__ import annotations

import gzip
import io
import json
from collections.abc import Generator, Mapping
from typing import Any

import pyarrow as pa

from raydecode.errors import ManifestError
from raydecode.manifest.cells import number_type
from raydecode.manifest.columns import INTEGER_ROLES, TIME_ROLES
from raydecode.manifest.files import File

BLOCK_CHARS = 2 << 20
MAX_ROW_CHARS = 16 << 20


def text_blocks(file: File) -> Generator[str]:
    """The file's text in blocks that each end with a line's ``\\n``."""
    with file.open(4 * BLOCK_CHARS, seekable=False) as stream:
        raw: Any = gzip.open(stream) if file.path.lower().endswith(".gz") else stream  # noqa: SIM115
        data = io.BufferedReader(_Readable(raw))
        text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]))
        try:
            while block := text.read(BLOCK_CHARS):
                if not block.endswith("\n"):
                    rest = text.readline(MAX_ROW_CHARS)
                    if len(rest) == MAX_ROW_CHARS:
                        raise ManifestError(f"{file} has a line of over {MAX_ROW_CHARS >> 20} MiB")
                    block += rest.removesuffix("\n") + "\n"
                yield block
        except UnicodeDecodeError as error:
            line = error.object[: error.start].rpartition(b"\n")[2][:40].partition(b"://")[0]
            raise ManifestError(
                f"{file} is not UTF-8 or UTF-16 text: it has the byte "
                f"0x{error.object[error.start]:02x} after {line.decode(errors='replace')!r}; "
                "save it as UTF-8"
            ) from None


class _Readable(io.RawIOBase):
    """Any store's file, as `io.BufferedReader` wants it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def observed_schema(table: pa.Table) -> pa.Schema:
    """The table's schema, leaving open the type of a column that has no values yet."""
    return pa.schema(
        (name, pa.null() if column.null_count == len(column) else column.type)
        for name, column in zip(table.schema.names, table.columns, strict=True)
    )


def final_schema(schema: pa.Schema, roles: Mapping[str, str]) -> pa.Schema:
    """The schema with a type for each column that never had a value."""
    numeric = [role for role in roles if role in INTEGER_ROLES + TIME_ROLES]
    types = {roles[role]: number_type(role) for role in numeric}
    return pa.schema(
        (field.name, types.get(field.name, pa.string())) if pa.types.is_null(field.type) else field
        for field in schema
    )
