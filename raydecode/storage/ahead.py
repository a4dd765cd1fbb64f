"""The threads that fetch while the decoder works."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from raydecode.stats import Stats
from raydecode.storage.locations import CONNECTIONS
from raydecode.storage.source import Range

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
