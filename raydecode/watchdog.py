"""Ends a worker process that has stopped making progress.

The engine calls `beat` as it works, which does nothing outside `watching`. The timer is
`faulthandler`'s, a C thread, so it also fires when the stuck code holds the GIL.

A wait for storage is `excused`: while any thread waits, a helper thread beats for it. Stopping
the timer instead would miss a hang that holds the GIL, as the wait could then never end.
"""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeVar

T = TypeVar("T")

_REARM_SECONDS = 0.25

_lock = threading.Lock()
# The `watching` and `excused` blocks that are open on any thread, each under a token.
_watches: dict[object, tuple[float, IO[Any] | int]] = {}
_waits: set[object] = set()
_has_helper = False
_next_rearm = 0.0


def beat() -> None:
    """Report progress. Cheap enough to call for every packet."""
    if _watches and time.monotonic() >= _next_rearm:
        with _lock:
            _rearm()


@contextmanager
def watching(timeout: float, log: IO[Any] | None = None) -> Iterator[None]:
    """Exit the process, after writing every thread's stack to ``log``, if beats stop.

    A process has one timer. Where watches overlap, the latest one's settings apply.
    """
    token = object()
    try:
        with _lock:
            _watches[token] = timeout, log or sys.__stderr__ or 2
            _rearm()
            _start_helper_if_needed()
        yield
    finally:
        with _lock:
            _watches.pop(token, None)
            faulthandler.cancel_dump_traceback_later()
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
    """Count a wait as progress. It must be no video's fault, and have a deadline of its own.

    It is recorded even outside `watching`, because a prefetch starts before the watch does.
    """
    token = object()
    try:
        with _lock:
            _waits.add(token)
            _start_helper_if_needed()
        yield
    finally:
        _waits.discard(token)
        beat()


def _rearm() -> None:
    global _next_rearm
    if _watches:
        timeout, log = next(reversed(_watches.values()))
        _next_rearm = time.monotonic() + _REARM_SECONDS
        faulthandler.dump_traceback_later(timeout + _REARM_SECONDS, exit=True, file=log)


def _start_helper_if_needed() -> None:
    global _has_helper
    if _watches and _waits and not _has_helper:
        threading.Thread(target=_beat_during_waits, name="raydecode-watchdog", daemon=True).start()
        _has_helper = True


def _beat_during_waits() -> None:
    global _has_helper
    while True:
        with _lock:
            if not (_watches and _waits):
                _has_helper = False
                return
            _rearm()
        time.sleep(_REARM_SECONDS / 2)


def _before_fork() -> None:
    """A child has no timer thread, so it would deadlock on cancelling a timer that it inherited."""
    _lock.acquire()
    if _watches:
        faulthandler.cancel_dump_traceback_later()


def _after_fork_in_parent() -> None:
    try:
        _rearm()
    finally:
        _lock.release()


def _after_fork_in_child() -> None:
    global _has_helper
    _watches.clear()
    _waits.clear()
    _has_helper = False
    _lock.release()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
