"""Videos in object storage or behind a URL."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

from raydecode.errors import OptionError, VideoError
from raydecode.stats import Stats
from raydecode.storage.locations import CONNECTIONS, StorageOptions
from raydecode.storage.retries import with_retries
from raydecode.storage.source import ByteSource, Range, VideoId, replaced
from raydecode.storage.transports import Reply, transport_for

SMALL_BYTES = 2 << 20
HEAD_BYTES = 128 << 10
AHEAD_BYTES = 16 << 20
"""How far one video's fetches may run ahead of its decoder."""

_pools: dict[int, ThreadPoolExecutor] = {}


def _pool() -> ThreadPoolExecutor:
    """This process's fetching threads. A forked child has none of its parent's."""
    pid = os.getpid()
    return _pools.get(pid) or _pools.setdefault(
        pid, ThreadPoolExecutor(CONNECTIONS, "raydecode-fetch")
    )


class RemoteSource(ByteSource):
    """Fetches ranges, checking each reply's length and version. A small video is fetched whole.

    ``size_hint`` is the video's size if a listing or the manifest told it. It saves a request.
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
        self._lock = threading.Lock()
        self._whole: IO[bytes] | None = None
        self._head = b""
        self.version = ""
        try:
            self._get = transport_for(video.uri, storage_options)
        except OptionError as error:
            raise VideoError("unreadable", str(error).partition(": ")[2]) from None
        expected = video.length or size_hint
        first = expected if expected and expected <= SMALL_BYTES else HEAD_BYTES
        reply = self._request(0, first)
        self.size = video.size_within(reply.total)
        self.version = reply.version
        self.is_small = self.size <= SMALL_BYTES
        self._head = reply.data
        if self.is_small:
            self._head = self.read(0, self.size)

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        if stop <= len(self._head) or stop <= start:
            return self._head[start:stop]
        if self._whole is None:
            known = self._head[start:]
            reply = self._request(start + len(known), stop)
            if reply.version != self.version:
                raise replaced()
            if self._whole is None:
                return known + reply.data
        return os.pread(self._whole.fileno(), stop - start, self._video.offset + start)

    def read_ahead(self, ranges: Sequence[Range]) -> Iterator[bytes]:
        if self.is_small or self._whole is not None:
            return super().read_ahead(ranges)
        return _ReadAhead(self, ranges, self._stats)

    @property
    def held_bytes(self) -> int:
        return len(self._head)

    def close(self) -> None:
        if self._whole is not None:
            self._whole.close()

    def _request(self, start: int, stop: int) -> Reply:
        start, stop = start + self._video.offset, stop + self._video.offset

        def attempt() -> Reply:
            reply = self._get(start, stop)
            with self._lock:
                self._stats.requests += 1
                self._stats.bytes_read += reply.total if reply.whole else len(reply.data)
                if reply.whole and not self._whole:
                    self._whole = reply.whole
                elif reply.whole:
                    reply.whole.close()
            expected = max(0, min(stop, reply.total) - start)
            if not reply.whole and len(reply.data) != expected:
                raise ConnectionError(f"the reply has {len(reply.data)} bytes, not {expected}")
            return reply

        return with_retries(attempt, self._video)


class _ReadAhead(Iterator[bytes]):
    """Keeps requests for the coming ranges in flight, from the moment that it is made."""

    def __init__(self, source: RemoteSource, ranges: Sequence[Range], stats: Stats) -> None:
        self._source = source
        self._stats = stats
        self._waiting = deque(ranges)
        self._started: deque[tuple[Future[bytes], int]] = deque()
        self._bytes = 0
        self._start_more()

    def __next__(self) -> bytes:
        if not self._started:
            raise StopIteration
        future, size = self._started.popleft()
        self._bytes -= size
        self._start_more()
        began = time.perf_counter()
        data = future.result()
        self._stats.storage_seconds += time.perf_counter() - began
        return data

    def __del__(self) -> None:
        for future, _ in self._started:
            future.cancel()

    def _start_more(self) -> None:
        while self._waiting and self._bytes < AHEAD_BYTES and len(self._started) < 4 * CONNECTIONS:
            start, stop = self._waiting.popleft()
            self._started.append((_pool().submit(self._source.read, start, stop), stop - start))
            self._bytes += stop - start
