"""All that relies on TorchCodec's internals: ctypes calls into the FFmpeg that it loaded.

TorchCodec has no API for FFmpeg's log level, version string or thread count, nor for a picture's
error flags, for which we read the log. tests/video/test_library_internals.py checks each call.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import av.logging
import torchcodec

from raydecode.video.container import demux

_QUIET = -8

# TorchCodec imports without FFmpeg. It then has no library, and ctypes would open Python itself.
if not (_library := torchcodec.core_library_path):  # type: ignore[attr-defined]
    raise ImportError("TorchCodec found none of FFmpeg's libraries")

# A symbol is also looked for in what a library depends on, so this finds the right libavutil.
_ffmpeg = ctypes.PyDLL(_library)
_set_callback = _ffmpeg.av_log_set_callback
_set_callback.restype = None

_lock = threading.Lock()
_captures: dict[int, list[demux.LogMessage]] = {}


def _on_message(component: int, level: int, text: int, arguments: int) -> None:
    if level <= av.logging.INFO and (messages := _captures.get(threading.get_ident())) is not None:
        messages.append((level, "", ctypes.string_at(text).decode("latin-1")))


_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_callback = _Callback(_on_message)


@contextmanager
def _capture_log() -> Iterator[list[demux.LogMessage]]:
    """Collect this thread's format strings. The callback is global, so it is removed after."""
    thread = threading.get_ident()
    messages: list[demux.LogMessage] = []
    with _lock:
        _captures[thread] = messages
        _set_callback(_callback)
    try:
        yield messages
    finally:
        with _lock:
            del _captures[thread]
            if not _captures:
                _set_callback(_ffmpeg.av_log_default_callback)


def _is_pyavs_ffmpeg() -> bool:
    theirs = ctypes.PyDLL(av.logging.__file__).av_log_set_callback
    return len({ctypes.cast(each, ctypes.c_void_p).value for each in (_set_callback, theirs)}) == 1


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _captures.clear()


def ffmpeg_version() -> str:
    version = _ffmpeg.av_version_info
    version.restype = ctypes.c_char_p
    return str(version().decode())


def limit_threads(count: int) -> None:
    """For the whole process. At some widths, a converter starts two threads for every core."""
    with suppress(AttributeError):  # FFmpeg 4 has no such call.
        _ffmpeg.av_cpu_force_count(count)


# One FFmpeg has one callback, so where both libraries share it, PyAV's does the work.
capture_log = demux.capture_log if _is_pyavs_ffmpeg() else _capture_log

os.register_at_fork(after_in_child=_after_fork)
if "TORCHCODEC_FFMPEG_LOG_LEVEL" not in os.environ:
    _ffmpeg.av_log_set_level(_QUIET)  # As TorchCodec's own `VideoDecoder` does.
