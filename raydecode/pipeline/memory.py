"""A worker process's dealings with memory."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_GROWTH_BYTES = 1 << 30
_RESERVE = 0.12
"""Ray kills workers at 5%, and would take the parent of a child that is to blame."""
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3


class RssMonitor:
    """Watches a process's memory from now on."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._before = self._resident()

    def is_exhausting_memory(self) -> bool:
        return self._resident() - self._before > _GROWTH_BYTES and _free_share() < _RESERVE

    def _resident(self) -> int:
        try:
            return int(psutil.Process(self._pid).memory_info().rss)
        except psutil.Error:
            return 0


def volunteer_for_the_oom_killer() -> None:
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


@contextmanager
def frozen_gc() -> Iterator[None]:
    """Spares the garbage collector the imports' many objects, now and in every later pass."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """glibc hands freed frames back to the kernel, and the next ones then fault page by page."""
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(_M_MXFAST, 0)  # Or scraps left by alignment keep frames' holes from joining.


def _free_share() -> float:
    machine = psutil.virtual_memory()
    share = float(machine.available / machine.total)
    with suppress(OSError, ValueError, KeyError):
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        share = min(share, 1 - (int(used["anon"]) + int(used["shmem"])) / limit)
    return share
