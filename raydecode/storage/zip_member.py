"""`ZipMember`: the contents of a zip's entry, which a manifest gives as a byte range.

Only an entry's local header says where its contents begin, and reading all of those would cost a
request a member. So the range runs from that header to the next entry, and is unpacked here.
"""

import os
import struct
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import IO, NamedTuple
from zipfile import ZIP_DEFLATED, ZIP_STORED

from raydecode import watchdog
from raydecode.errors import StorageError, VideoError
from raydecode.storage.source import MAX_REQUEST, SMALL_BYTES, ByteSource, Range, VideoRef
from raydecode.storage.urls import path_of

MAX_INFLATED_BYTES = 2 << 30
SIGNATURE = b"PK\x03\x04"
ENCRYPTED, _HAS_DESCRIPTOR = 1, 8
_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_DESCRIPTORS = struct.Struct("<IQQ"), struct.Struct("<III")
_IN_ZIP64 = 0xFFFFFFFF
_METHODS = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard", 95: "xz", 98: "PPMd"}


class _Entry(NamedTuple):
    start: int
    is_deflated: bool
    crc: int
    packed_size: int
    size: int


def unzipped(video: VideoRef, source: ByteSource) -> ByteSource:
    """The video in these stored bytes: a `ZipMember` if they are a range of a zip."""
    is_member = video.length and path_of(video.uri).lower().endswith(".zip")
    return ZipMember(source) if is_member else source


class ZipMember(ByteSource):
    """Reads a stored member in place. A deflated one is inflated whole, when it is first read.

    A range that begins with no header is given as it is.
    """

    def __init__(self, entry: ByteSource, limit: int = MAX_INFLATED_BYTES) -> None:
        self._stored, self._limit = entry, limit
        self.version, self.is_small = entry.version, entry.is_small

    @property
    def stored(self) -> ByteSource:
        return self._stored

    @property
    def size(self) -> int:  # type: ignore[override]
        return self._entry.size

    def check_header(self) -> None:
        if not self._entry.start:
            raise _damaged("no header begins it, so the zip is spoiled or was written anew")

    def read(self, start: int, stop: int) -> bytes:
        if start >= (stop := min(stop, self.size)):
            return b""
        if not self._entry.is_deflated:
            at = self._checked_start
            return self._stored.read(at + start, at + stop)
        if isinstance(inflated := self._inflated, bytes):
            return inflated[start:stop]
        return os.pread(inflated.fileno(), stop - start, start)

    def read_ahead(self, ranges: Sequence[Range]) -> Iterator[bytes]:
        if self._entry.is_deflated:
            return super().read_ahead(ranges)
        at, size = self._checked_start, self.size
        return self._stored.read_ahead(
            [(at + start, at + min(stop, size)) for start, stop in ranges]
        )

    @property
    def content_version(self) -> str:
        return self._stored.content_version

    def is_stale(self) -> bool:
        return self._stored.is_stale()

    @property
    def held_bytes(self) -> int:
        """A temporary file counts, as it may lie in memory."""
        return self._stored.held_bytes + (self.size if "_inflated" in vars(self) else 0)

    def close(self) -> None:
        if not isinstance(inflated := vars(self).pop("_inflated", b""), bytes):
            inflated.close()
        self._stored.close()

    @cached_property
    def _entry(self) -> _Entry:
        stored = self._stored
        head = stored.read(0, _HEADER.size)
        if len(head) < _HEADER.size or not head.startswith(SIGNATURE):
            return _Entry(0, False, 0, stored.size, stored.size)
        _, flags, method, crc, packed_size, size, name, extra = _HEADER.unpack(head)
        if flags & ENCRYPTED:
            raise VideoError("unreadable", "it is encrypted in its zip; unpack it")
        if method not in (ZIP_STORED, ZIP_DEFLATED):
            how = _METHODS.get(method, f"method {method}")
            raise VideoError("unreadable", f"it is zipped with {how}; store or deflate it")
        start = _HEADER.size + name + extra
        if flags & _HAS_DESCRIPTOR:
            crc, packed_size, size = _descriptor(stored, start)
        elif _IN_ZIP64 in (packed_size, size):
            size, packed_size = _zip64_sizes(stored.read(start - extra, start))
        if start + packed_size > stored.size or (method == ZIP_STORED and size != packed_size):
            raise _damaged("its sizes are wrong")
        if not size:
            raise VideoError("empty_file", "it is empty in its zip")
        if method == ZIP_DEFLATED and size > self._limit:
            cause = f"it inflates to {size:,} bytes, and the limit is {self._limit:,}"
            raise VideoError("too_large", f"{cause}; store it without compression (zip -0)")
        return _Entry(start, method == ZIP_DEFLATED, crc, packed_size, size)

    @cached_property
    def _checked_start(self) -> int:
        """Where a stored member begins. Its checksum is checked if that costs no more requests."""
        start, _, crc, _, size = self._entry
        if start and self.is_small and zlib.crc32(self._stored.read(start, start + size)) != crc:
            raise _damaged("its checksum is wrong")
        return start

    @cached_property
    def _inflated(self) -> bytes | IO[bytes]:
        if self.size <= SMALL_BYTES:
            return b"".join(_inflate(self._stored, self._entry))
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            file.writelines(_inflate(self._stored, self._entry))
            file.flush()
        except OSError as error:
            raise StorageError(
                f"a zip's member can't be inflated in {tempfile.gettempdir()}: {error.strerror}; "
                "TMPDIR names another folder"
            ) from None
        return file


def _damaged(cause: str) -> VideoError:
    return VideoError("damaged", f"its entry in the zip is damaged: {cause}")


def _descriptor(entry: ByteSource, start: int) -> tuple[int, ...]:
    """The CRC and the two sizes that end a streamed entry, perhaps after a signature."""
    tail = entry.read(entry.size - _DESCRIPTORS[0].size, entry.size)
    for layout in _DESCRIPTORS:
        found = layout.unpack(tail[-layout.size :])
        if entry.size - start - found[1] - layout.size in (0, len(SIGNATURE)):
            return found
    raise _damaged("its sizes are missing")


def _zip64_sizes(extra: bytes) -> tuple[int, ...]:
    while len(extra) >= 20:
        kind, length = struct.unpack_from("<HH", extra)
        if kind == 1:
            return struct.unpack_from("<QQ", extra, 4)
        extra = extra[4 + length :]
    raise _damaged("its sizes are missing")


def _inflate(stored: ByteSource, entry: _Entry) -> Iterator[bytes]:
    """Yields the contents in bounded pieces. It stops as soon as they pass their stated size."""
    inflater, left, crc = zlib.decompressobj(-zlib.MAX_WBITS), entry.size, 0
    end = entry.start + entry.packed_size
    ranges = [(at, min(at + MAX_REQUEST, end)) for at in range(entry.start, end, MAX_REQUEST)]
    try:
        for block in stored.read_ahead(ranges):
            while piece := inflater.decompress(block, MAX_REQUEST):
                watchdog.beat()
                if (left := left - len(piece)) < 0:
                    raise _damaged(f"it inflates past its stated {entry.size:,} bytes")
                block, crc = inflater.unconsumed_tail, zlib.crc32(piece, crc)
                yield piece
    except zlib.error as error:
        raise _damaged(str(error)) from None
    if left or crc != entry.crc:
        raise _damaged("its checksum is wrong")
