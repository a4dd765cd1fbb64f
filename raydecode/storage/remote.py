"""Reads objects in a store or behind a URL by byte range, with read-ahead."""

import io
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from raydecode.errors import StorageError
from raydecode.stats import Stats
from raydecode.storage.filesystems import CONNECTIONS
from raydecode.storage.hosts import Hosts
from raydecode.storage.replies import Reply, Transport, in_pieces
from raydecode.storage.retry import describe, with_retries
from raydecode.storage.source import ByteSource, Range, VideoRef, replaced, same_version
from raydecode.storage.transports import transport_for
from raydecode.storage.urls import StorageOptions

AHEAD_BYTES = 16 << 20
"""How far one video's fetches may run ahead of its decoder."""

Fetch = Callable[[int, int, threading.Event], bytes]
"""Takes a start, a stop, and an event that is set once nobody waits for the bytes."""

_pools: dict[int, ThreadPoolExecutor] = {}


def pool() -> ThreadPoolExecutor:
    """This process's fetching threads. A forked child has none of its parent's."""
    pid = os.getpid()
    return _pools.get(pid) or _pools.setdefault(
        pid, ThreadPoolExecutor(CONNECTIONS, "raydecode-fetch")
    )


class ReadAhead(Iterator[bytes]):
    """Keeps requests for the coming ranges in flight, from the moment that it is made."""

    def __init__(self, fetch: Fetch, ranges: Sequence[Range], stats: Stats) -> None:
        self._fetch = fetch
        self._stats = stats
        self._pid = os.getpid()
        self._abandoned = threading.Event()
        self._waiting = deque(ranges)
        self._started: deque[tuple[Future[bytes], Range]] = deque()
        self._bytes = 0
        self._start_more()

    def __next__(self) -> bytes:
        if self._pid != os.getpid():
            self._start_again()
        if not self._started:
            raise StopIteration
        future, (start, stop) = self._started.popleft()
        self._bytes -= stop - start
        self._start_more()
        began = time.perf_counter()
        try:
            return future.result()
        except BaseException:
            self.close()
            raise
        finally:
            self._stats.storage_seconds += time.perf_counter() - began

    def close(self) -> None:
        """Drop the requests not yet made, and end the retries of the others."""
        if self._pid == os.getpid():
            self._abandoned.set()
            for future, _ in self._started:
                future.cancel()

    __del__ = close

    def _start_more(self) -> None:
        while self._waiting and self._bytes < AHEAD_BYTES and len(self._started) < 4 * CONNECTIONS:
            start, stop = span = self._waiting.popleft()
            self._started.append((pool().submit(self._fetch, start, stop, self._abandoned), span))
            self._bytes += stop - start

    def _start_again(self) -> None:
        """After a fork, the requests in flight answer only the parent."""
        self._waiting.extendleft(span for _, span in reversed(self._started))
        self._pid, self._abandoned = os.getpid(), threading.Event()
        self._started, self._bytes = deque(), 0
        self._start_more()


SMALL_BYTES = 2 << 20
HEAD_BYTES = 128 << 10


def _edge_bytes(size: int) -> int:
    """A container's index lies at one end of it, and is seldom larger than this."""
    return min(size // 256, SMALL_BYTES)


@dataclass(frozen=True)
class _Connection:
    """Per-process state, which a forked child must create again."""

    get: Transport
    pid: int = field(default_factory=os.getpid)
    counting: threading.Lock = field(default_factory=threading.Lock)


class RemoteSource(ByteSource):
    """Fetches ranges, checking each reply's length and version.

    A small video is fetched whole, once. Of a large one, both ends are kept. `Storage.open`
    explains the last four arguments.
    """

    def __init__(
        self,
        video: VideoRef,
        stats: Stats,
        storage_options: StorageOptions | None,
        size_hint: int | None,
        hosts: Hosts,
        head_bytes: int | None,
        version: str | None,
    ) -> None:
        self._video = video
        self._stats = stats
        is_part = bool(video.offset or video.length)
        self._transport = partial(
            transport_for, video.uri, storage_options, version=version, is_part=is_part
        )
        self._hosts = hosts
        self._connection = _Connection(self._transport())
        self._download: Reply | None = None
        self._head = self._tail = b""
        self._changed = False
        self._keeps_tail = head_bytes is None
        if head_bytes is not None:
            self._keep_head(self._request(0, head_bytes))
            self.is_small = len(self._head) == self.size
            return
        self._open(video.length or size_hint or 0)
        self.is_small = self.size <= SMALL_BYTES
        if self.is_small and len(self._head) < self.size:
            self._head += self._fetch(len(self._head), self.size, None)

    def read(self, start: int, stop: int) -> bytes:
        stop, tail_at = min(stop, self.size), self.size - _edge_bytes(self.size)
        if self.is_small or self._tail or not self._keeps_tail or stop <= max(start, tail_at):
            return self._read(start, stop)
        # A read near the end is for the container's index, so fetch and keep all of the tail.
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
            count = max(edge, HEAD_BYTES) if is_large else expected or HEAD_BYTES
            self._keep_head(self._request(0, count))
            if end and self.size == expected:
                self._tail = self._checked(end.result()).data
        finally:
            abandoned.set()

    def _keep_head(self, head: Reply) -> None:
        self.size, self.version = self._video.size_within(head.total), head.version
        self._head = head.data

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
        if not same_version(reply.version, self.version):
            self._changed = True
            raise replaced()
        return reply

    def _connected(self) -> _Connection:
        if self._connection.pid != os.getpid():
            self._connection = _Connection(self._transport())
        return self._connection

    def _request(self, start: int, stop: int, abandoned: threading.Event | None = None) -> Reply:
        offset = self._video.offset
        return in_pieces(partial(self._retried, abandoned), start + offset, stop + offset)

    def _retried(self, abandoned: threading.Event | None, start: int, stop: int) -> Reply:
        connection = self._connected()

        def attempt() -> Reply:
            with connection.counting:
                self._stats.requests += 1
            reply = connection.get(start, stop)
            with connection.counting:
                self._stats.requests += reply.lookups
                self._stats.bytes_read += len(reply.data)
                if reply.whole and self._download is None:
                    self._stats.bytes_read += reply.total
                    self._download = reply
            return reply.covering(start, stop)

        try:
            return self._hosts.request(self._video.uri, attempt, self._video, abandoned)
        except OSError as error:
            raise StorageError(f"{self._video}: can't be fetched: {describe(error)}") from None


class RemoteStream(io.RawIOBase):
    """A seekable file over a remote object. Reads are complete, retried, and of one version.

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
        reply = in_pieces(self._retried, start, stop)
        if self._first and not same_version(reply.version, self._first.version):
            raise replaced()
        if self._first is None or reply.whole:
            self._first = Reply(reply.total, reply.version, whole=reply.whole)
        return reply

    def _retried(self, start: int, stop: int) -> Reply:
        return with_retries(lambda: self._get(start, stop).covering(start, stop), self._location)
