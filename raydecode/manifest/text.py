"""Text files as a stream of whole lines, whatever their encoding and line ends."""

from __future__ import annotations

import gzip
import io
import json
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from raydecode.errors import ManifestError
from raydecode.manifest.formats import MAX_TABLE_ROWS, SHARD_TABLES
from raydecode.manifest.inputs import File, is_http
from raydecode.manifest.schema import INTEGER_ROLES, TIME_ROLES
from raydecode.manifest.values import number_type

BLOCK_CHARS = 2 << 20
MAX_ROW_CHARS = 16 << 20
_SHARD_BLOCKS = 32


@dataclass(frozen=True)
class Place:
    """A point between two rows of a text file."""

    position: int | None = 0  # As `TextIOWrapper.tell` gives it; None if we can't seek to it.
    encoding: str | None = None
    blocks: int = 0  # Before it.
    lines: int = 0  # Before it, as messages count them.


@dataclass(frozen=True)
class Stretch:
    """The part of a text file that one shard reads."""

    start: Place = Place()
    stop_block: int | None = None  # None: to the end of the file.
    first_row: int = 0
    num_rows: int = 0


WHOLE = Stretch()


@dataclass(frozen=True)
class TextPiece:
    file: File
    stretch: Stretch

    @property
    def first_row(self) -> int:
        return self.stretch.first_row

    @property
    def num_rows(self) -> int:
        return self.stretch.num_rows


def extend(stretches: list[Stretch], num_rows: int, end: Place) -> None:
    """Add a table's rows to the last stretch, and start another after them if it is full."""
    last = stretches[-1] = replace(stretches[-1], num_rows=stretches[-1].num_rows + num_rows)
    if end.position is not None and (
        last.num_rows >= SHARD_TABLES * MAX_TABLE_ROWS
        or end.blocks - last.start.blocks >= _SHARD_BLOCKS
    ):
        stretches[-1] = replace(last, stop_block=end.blocks)
        stretches.append(Stretch(end, first_row=last.first_row + last.num_rows))


def text_blocks(file: File, stretch: Stretch = WHOLE) -> Generator[tuple[str, Place]]:
    """The text in blocks that each end with a line's ``\\n``, and the place after each."""
    is_gzip, place = file.path.lower().endswith(".gz"), stretch.start
    with file.open(2 * BLOCK_CHARS) as stream:
        raw: Any = gzip.open(stream) if is_gzip else stream  # noqa: SIM115
        data = io.BufferedReader(_Readable(raw, not is_gzip and not is_http(file.location)))
        encoding = place.encoding or json.detect_encoding(data.peek(4)[:4])
        text = io.TextIOWrapper(data, encoding)
        try:
            if place.position:
                text.seek(place.position)
            while place.blocks != stretch.stop_block and (block := text.read(BLOCK_CHARS)):
                if not block.endswith("\n"):
                    rest = text.readline(MAX_ROW_CHARS)
                    if len(rest) == MAX_ROW_CHARS:
                        raise ManifestError(f"{file} has a line of over {MAX_ROW_CHARS >> 20} MiB")
                    block += rest.removesuffix("\n") + "\n"
                position = text.tell() if text.seekable() else None
                place = Place(position, encoding, place.blocks + 1, place.lines + block.count("\n"))
                yield block, place
        except UnicodeDecodeError as error:
            line = error.object[: error.start].rpartition(b"\n")[2][:40].partition(b"://")[0]
            raise ManifestError(
                f"{file} is not UTF-8 or UTF-16 text: it has the byte "
                f"0x{error.object[error.start]:02x} after {line.decode(errors='replace')!r}; "
                "save it as UTF-8"
            ) from None


class _Readable(io.RawIOBase):
    """Any store's file, as `io.BufferedReader` wants it."""

    def __init__(self, stream: Any, seekable: bool) -> None:
        self._stream = stream
        self._seekable = seekable

    def seekable(self) -> bool:
        return self._seekable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._stream.seek(offset, whence))

    def tell(self) -> int:
        return int(self._stream.tell())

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
