"""Videos on a local or mounted file system."""

from __future__ import annotations

import errno
import hashlib
import os
import stat

from raydecode.errors import RaydecodeError, StorageError, VideoError
from raydecode.stats import Stats
from raydecode.storage.source import ByteSource, VideoId, replaced

SMALL_BYTES = 16 << 20

_MISSING = {errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG}
_UNREADABLE = {errno.EACCES, errno.EPERM, errno.EISDIR, errno.ELOOP, errno.ENXIO, errno.EINVAL}

# Plans store pins, so these can't change.
_EDGE_BYTES = 64 << 10
_BLOCKS, _BLOCK_BYTES = 32, 4 << 10

_pins: dict[tuple[int, int, str], str] = {}


class LocalSource(ByteSource):
    """Reads with `os.pread`, which shares no file position with a forked child."""

    def __init__(self, video: VideoId, stats: Stats) -> None:
        self._video = video
        self._stats = stats
        try:
            status = os.stat(video.uri)
            # Opening a named pipe would block, and a device has no end.
            if not stat.S_ISREG(status.st_mode):
                what = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
                raise VideoError("unreadable", f"the path is {what}")
            self.size, self.version = video.size_within(status.st_size), _version(status)
            self._file = open(video.uri, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._translate(error) from None
        except ValueError as error:
            raise VideoError("not_found", f"no file can have this name: {error}") from None
        self.is_small = self.size <= SMALL_BYTES
        self._uncounted = self.size

    def read(self, start: int, stop: int) -> bytes:
        count = min(stop, self.size) - start
        if count <= 0:
            return b""
        try:
            data = os.pread(self._file.fileno(), count, self._video.offset + start)
            rewritten = _version(os.fstat(self._file.fileno())) != self.version
        except OSError as error:
            raise self._translate(error) from None
        if rewritten or len(data) < count:
            raise replaced()
        if self.is_small:  # It is read again from the page cache, not from the disk.
            count = min(count, self._uncounted)
            self._uncounted -= count
        self._stats.bytes_read += count
        return data

    @property
    def pin(self) -> str:
        try:
            return pin_of(self._file.fileno())
        except OSError as error:
            raise self._translate(error) from None

    def is_stale(self) -> bool:
        try:
            status = os.stat(self._video.uri)
        except OSError:
            return True
        return not os.path.samestat(status, os.fstat(self._file.fileno())) or (
            _version(status) != self.version
        )

    def close(self) -> None:
        self._file.close()

    def _translate(self, error: OSError) -> RaydecodeError:
        if error.errno in _MISSING:
            return VideoError("not_found", "the file does not exist")
        if error.errno in _UNREADABLE:
            return VideoError("unreadable", f"the file can't be read: {error.strerror}")
        return StorageError(f"{self._video}: the file system failed: {error.strerror}")


def pin_of(descriptor: int) -> str:
    """An open file's size, and a digest of its ends and of blocks from all over it.

    A file's time won't do: it differs between the nodes' copies, and after a fresh download.
    """
    status = os.fstat(descriptor)
    size, key = status.st_size, (status.st_dev, status.st_ino, _version(status))
    if (pin := _pins.get(key)) is None:
        spans = [(_EDGE_BYTES, 0), (_EDGE_BYTES, max(0, size - _EDGE_BYTES))]
        spans += [(_BLOCK_BYTES, size * number // _BLOCKS) for number in range(1, _BLOCKS)]
        digest = hashlib.sha256(b"".join(os.pread(descriptor, *span) for span in spans))
        if len(_pins) >= 4096:
            _pins.clear()
        pin = _pins[key] = f"{size}-{digest.hexdigest()[:32]}"
    return pin


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"
