"""Listens to the log of PyAV's FFmpeg, the only place where demuxers report skipped damage."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import av.logging

Message = tuple[int, str, str]
"""A level, the name of the part that speaks, and the text."""

# While anyone listens, other threads' messages go to this logger, and would be printed.
logging.getLogger("libav").addHandler(logging.NullHandler())

_lock = threading.Lock()
_listeners = 0
_saved: tuple[int | None, bool] = (None, True)


@contextmanager
def listening() -> Iterator[list[Message]]:
    """Collect this thread's messages. PyAV's settings are global, so they are put back after."""
    global _listeners, _saved
    with _lock:
        if not _listeners:
            _saved = av.logging.get_level(), av.logging.get_skip_repeated()
            av.logging.set_level(av.logging.INFO)
            av.logging.set_skip_repeated(False)
        _listeners += 1
    try:
        with av.logging.Capture() as messages:
            yield messages
    finally:
        with _lock:
            _listeners -= 1
            if not _listeners:
                av.logging.set_level(_saved[0])
                av.logging.set_skip_repeated(_saved[1])


def first_error(messages: list[Message], speaker: str) -> str | None:
    """Empty the list, and give the speaker's first error in it."""
    errors = [
        text for level, name, text in messages if level <= av.logging.ERROR and name == speaker
    ]
    messages.clear()
    return errors[0].strip() if errors else None


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
