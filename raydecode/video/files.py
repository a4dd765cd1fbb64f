"""File objects through which FFmpeg's demuxers read a video's bytes."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence

from raydecode import watchdog
from raydecode.errors import RaydecodeError
from raydecode.storage.source import ByteSource, Range

_FIRST_BLOCK = 128 << 10
_LARGEST_BLOCK = 8 << 20


class SourceFile:
    """Reads in blocks that grow while reading goes straight on.

    A demuxer may take a failed read for the end of the file. So a failure is kept, and `check`
    raises it.
    """

    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self._position = 0
        self._blocks: deque[tuple[int, bytes]] = deque(maxlen=3)
        self._failure: RaydecodeError | None = None

    def read(self, count: int) -> bytes:
        watchdog.beat()
        if self._failure is not None:
            return b""
        try:
            data = self._next(self._position, self._position + count)
        except RaydecodeError as error:
            self._failure = error
            return b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.source.size)[whence]
        if position < 0:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def peek(self, start: int, stop: int) -> bytes:
        """The real bytes of a range, without moving."""
        data = self._from_block(start, stop)
        while more := self._from_block(start + len(data), stop):
            data += more
        return data

    def _next(self, start: int, stop: int) -> bytes:
        return self._from_block(start, stop)

    def _from_block(self, start: int, stop: int) -> bytes:
        if start >= min(stop, self.source.size):
            return b""
        size = _FIRST_BLOCK
        for first, block in self._blocks:
            if first <= start < first + len(block):
                return block[start - first : stop - first]
            if start == first + len(block):
                size = min(2 * len(block), _LARGEST_BLOCK)
        block = self.source.read(start, start + max(size, stop - start))
        self._blocks.append((start, block))
        return block[: stop - start]


class HollowFile(SourceFile):
    """An MP4 whose media reads as zeros, even past the end of a truncated file.

    The demuxer takes every packet's place and time from the header, so none need be fetched.
    """

    def __init__(self, source: ByteSource, header: tuple[int, bytes], media: Sequence[Range]):
        super().__init__(source)
        self._header = header
        self._media = media

    @property
    def header(self) -> bytes:
        """The moov box."""
        return self._header[1]

    def _next(self, start: int, stop: int) -> bytes:
        at, header = self._header
        if at <= start < at + len(header):
            return header[start - at : stop - at]
        for first, last in self._media:
            if first <= start < last:
                return bytes(min(stop, last) - start)
            if start < first:
                stop = min(stop, first)
        return self._from_block(start, stop)
