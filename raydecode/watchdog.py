"""Ends a worker process that has stopped making progress.

The engine calls `beat` as it works, which does nothing outside `watching`. The timer is
`faulthandler`'s, a C thread, so it also fires when the stuck code holds the GIL.
"""

from __future__ import annotations

import faulthandler
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeVar

T = TypeVar("T")

_REARM_SECONDS = 0.25

_lock = threading.Lock()
_timeout: float | None = None
_log: IO[Any] | int = 2
_excuses = 0
_next_rearm = 0.0


def beat() -> None:
    """Report progress. Cheap enough to call for every packet."""
    if _timeout is not None and time.monotonic() >= _next_rearm:
        with _lock:
            _rearm()


@contextmanager
def watching(timeout: float, log: IO[Any] | None = None) -> Iterator[None]:
    """Exit the process, after writing every thread's stack to ``log``, if beats stop."""
    global _timeout, _log
    with _lock:
        _timeout, _log = timeout, log or sys.__stderr__ or 2
        _rearm()
    try:
        yield
    finally:
        with _lock:
            _timeout = None
            _rearm()


def watched(items: Iterator[T], timeout: float, log: IO[Any] | None = None) -> Iterator[T]:
    """The items, with the clock running only while the next is being made."""
    while True:
        with watching(timeout, log):
            try:
                item = next(items)
            except StopIteration:
                return
        yield item


@contextmanager
def excused() -> Iterator[None]:
    """Stop the clock during a wait that is no video's fault and has a deadline of its own."""
    global _excuses
    if _timeout is None:
        yield
        return
    with _lock:
        _excuses += 1
        _rearm()
    try:
        yield
    finally:
        with _lock:
            _excuses -= 1
            _rearm()


def _rearm() -> None:
    global _next_rearm
    _next_rearm = time.monotonic() + _REARM_SECONDS
    if _timeout is None or _excuses:
        faulthandler.cancel_dump_traceback_later()
    else:
        faulthandler.dump_traceback_later(_timeout + _REARM_SECONDS, exit=True, file=_log)
