"""A remote file for readers that want a file object."""

from __future__ import annotations

import io
import os

from raydecode.storage.locations import StorageOptions
from raydecode.storage.replies import Reply
from raydecode.storage.retries import with_retries
from raydecode.storage.source import replaced
from raydecode.storage.transports import transport_for


class RemoteStream(io.RawIOBase):
    """Its reads are whole, retried, and all of one version of the object.

    fsspec's own files pass a short reply on as the end of the file. A request fetches
    ``read_ahead`` bytes more than were asked for.
    """

    _first: Reply | None = None

    def __init__(self, location: str, storage_options: StorageOptions | None, read_ahead: int):
        self._location = location
        self._get = transport_for(location, storage_options)
        self._read_ahead = read_ahead
        self._position = self._held_at = 0
        self._held = b""

    def read(self, count: int | None = -1) -> bytes:
        start = self._position
        stop = self._size() if count is None or count < 0 else start + count
        skipped = start - self._held_at
        if skipped < 0 or stop > self._held_at + len(self._held):
            kept = self._held[skipped:] if skipped >= 0 else b""
            self._held = kept + self._fetch(start + len(kept), stop + self._read_ahead)
            self._held_at, skipped = start, 0
        data = self._held[skipped : max(skipped, stop - self._held_at)]
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = self._size() if whence == os.SEEK_END else (0, self._position)[whence]
        self._position = max(0, base + offset)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if self._first and self._first.whole:
            self._first.whole.close()
        super().close()

    @property
    def version(self) -> str:
        return (self._first or self._request(0, 1)).version

    def _size(self) -> int:
        return (self._first or self._request(0, 1)).total

    def _fetch(self, start: int, stop: int) -> bytes:
        first = self._first
        if start >= (stop := min(stop, first.total) if first else stop):
            return b""
        reply = first if first and first.whole else self._request(start, stop)
        if reply.whole:
            return os.pread(reply.whole.fileno(), max(0, min(stop, reply.total) - start), start)
        return reply.data

    def _request(self, start: int, stop: int) -> Reply:
        reply = with_retries(lambda: self._get(start, stop).covering(start, stop), self._location)
        if self._first and reply.version != self._first.version:
            raise replaced()
        if self._first is None or reply.whole:
            self._first = Reply(reply.total, reply.version, whole=reply.whole)
        return reply
