"""Videos in object storage or behind a URL."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from raydecode.errors import StorageError
from raydecode.stats import Stats
from raydecode.storage.ahead import ReadAhead, pool
from raydecode.storage.locations import StorageOptions
from raydecode.storage.replies import Reply
from raydecode.storage.retries import describe, with_retries
from raydecode.storage.source import ByteSource, Range, VideoId, replaced
from raydecode.storage.transports import Transport, transport_for

SMALL_BYTES = 2 << 20
HEAD_BYTES = 128 << 10


def _edge_bytes(size: int) -> int:
    """A container's index lies at one end of it, and is seldom larger than this."""
    return min(size // 256, SMALL_BYTES)


@dataclass(frozen=True)
class _Link:
    """What a forked child can't take over from its parent."""

    get: Transport
    pid: int = field(default_factory=os.getpid)
    counting: threading.Lock = field(default_factory=threading.Lock)


class RemoteSource(ByteSource):
    """Fetches ranges, checking each reply's length and version.

    A small video is fetched whole, once. Of a large one, both ends are kept. `open_source`
    explains ``size_hint``.
    """

    def __init__(
        self,
        video: VideoId,
        stats: Stats,
        storage_options: StorageOptions | None,
        size_hint: int | None = None,
    ) -> None:
        self._video = video
        self._stats = stats
        self._options = storage_options
        self._link = _Link(transport_for(video.uri, storage_options))
        self._download: Reply | None = None
        self._head = self._tail = b""
        self._changed = False
        self._open(video.length or size_hint or 0)
        self.is_small = self.size <= SMALL_BYTES
        if self.is_small and len(self._head) < self.size:
            self._head += self._fetch(len(self._head), self.size, None)

    def read(self, start: int, stop: int) -> bytes:
        stop, tail_at = min(stop, self.size), self.size - _edge_bytes(self.size)
        if self.is_small or self._tail or stop <= max(start, tail_at):
            return self._read(start, stop)
        # Whoever reads part of the end is after the index there, and will want the rest.
        first = min(start, tail_at)
        data = self._read(first, self.size)
        self._tail = data[tail_at - first :]
        return data[start - first : stop - first]

    def read_ahead(self, ranges: Sequence[Range]) -> Iterator[bytes]:
        if len(self._head) == self.size or self._download:
            return super().read_ahead(ranges)
        return ReadAhead(self._read, ranges, self._stats)

    def is_stale(self) -> bool:
        return self._changed

    @property
    def held_bytes(self) -> int:
        return self.size if self.is_small else len(self._head) + len(self._tail)

    def close(self) -> None:
        if self._download and self._download.whole:
            self._download.whole.close()

    def _open(self, expected: int) -> None:
        """Learn the size and version. Given the likely size, fetch both ends side by side."""
        edge, abandoned = _edge_bytes(expected), threading.Event()
        is_large = expected > SMALL_BYTES
        end = is_large and pool().submit(self._request, expected - edge, expected, abandoned)
        try:
            head = self._request(0, max(edge, HEAD_BYTES) if is_large else expected or HEAD_BYTES)
            self.size, self.version = self._video.size_within(head.total), head.version
            self._head = head.data
            if end and self.size == expected:
                self._tail = self._checked(end.result()).data
        finally:
            abandoned.set()

    def _read(self, start: int, stop: int, abandoned: threading.Event | None = None) -> bytes:
        stop = min(stop, self.size)
        head, tail = self._head, self._tail
        tail_at = self.size - len(tail)
        first, last = max(start, len(head)), min(stop, tail_at)
        middle = self._fetch(first, last, abandoned) if first < last else b""
        return head[start:stop] + middle + tail[max(0, start - tail_at) : max(0, stop - tail_at)]

    def _fetch(self, start: int, stop: int, abandoned: threading.Event | None) -> bytes:
        reply = self._checked(self._download or self._request(start, stop, abandoned))
        if reply.whole is None:
            return reply.data
        return os.pread(reply.whole.fileno(), stop - start, self._video.offset + start)

    def _checked(self, reply: Reply) -> Reply:
        if reply.version != self.version:
            self._changed = True
            raise replaced()
        return reply

    def _linked(self) -> _Link:
        if self._link.pid != os.getpid():
            self._link = _Link(transport_for(self._video.uri, self._options))
        return self._link

    def _request(self, start: int, stop: int, abandoned: threading.Event | None = None) -> Reply:
        link = self._linked()
        start, stop = start + self._video.offset, stop + self._video.offset

        def attempt() -> Reply:
            with link.counting:
                self._stats.requests += 1
            reply = link.get(start, stop)
            with link.counting:
                self._stats.bytes_read += len(reply.data)
                if reply.whole and self._download is None:
                    self._stats.bytes_read += reply.total
                    self._download = reply
            return reply.covering(start, stop)

        try:
            return with_retries(attempt, self._video, abandoned=abandoned)
        except OSError as error:
            raise StorageError(f"{self._video}: can't be fetched: {describe(error)}") from None
