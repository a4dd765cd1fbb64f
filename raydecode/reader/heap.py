"""Returns to the system the holes that full-size frames leave in glibc's heap.

TorchCodec and torch allocate each converted frame anew, aligned, and take no buffer to fill. glibc
asks for a little more than an aligned block needs, so once a small object lands beside a freed
frame, the next frame no longer fits its hole and takes fresh pages: 25 MB for each frame of 4K.
`malloc_trim` frees those pages and changes no setting, so it may run in a user's own process.
"""

import ctypes
import math
from contextlib import suppress

import psutil
import pyarrow as pa

_LOOK_EVERY_BYTES = 32 << 20
_GROWTH_BYTES = 64 << 20
_ORDINARY_BYTES = 560 << 20
"""What a process with torch has of its own in any job, as batches come and go."""

_unseen = 0
_lowest = math.inf
"""The least resident memory since the last trim."""


def frame_freed(nbytes: int) -> None:
    """Trims the heap if the process has grown. While holes are reused, that would only be slow."""
    global _unseen, _lowest
    _unseen += nbytes
    if _unseen < _LOOK_EVERY_BYTES:
        return
    _unseen, process = 0, psutil.Process()
    memory = process.memory_info()
    resident, own = memory.rss, memory.rss - getattr(memory, "shared", 0)
    _lowest = min(_lowest, resident)
    if resident - _lowest > _GROWTH_BYTES and own > _ORDINARY_BYTES:
        _trim()
        _lowest = process.memory_info().rss


def release() -> None:
    """Gives back all that the heap and Arrow's pool keep for reuse."""
    pa.default_memory_pool().release_unused()
    _trim()


def _trim() -> None:
    with suppress(AttributeError):  # Other C libraries have neither the call nor the holes.
        ctypes.CDLL(None).malloc_trim(0)
