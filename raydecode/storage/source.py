"""`ByteSource`, random access to one video's bytes, in memory or in a local file."""

import errno
import hashlib
import os
import stat
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import IO, cast

from raydecode.errors import OptionError, RaydecodeError, StorageError, VideoError
from raydecode.stats import Stats
from raydecode.storage.secrets import without_secrets
from raydecode.storage.urls import local_path

Range = tuple[int, int]
"""A start and a stop, in bytes from the start of the video."""


@dataclass(frozen=True)
class VideoRef:
    """Where a video's bytes are: in a range of a file, in a table's row, or with the caller.

    In a file, they are ``length`` bytes from ``offset`` on, or without a length all that follow.
    """

    uri: str
    offset: int = 0
    length: int | None = None
    given: "ByteSource | None" = None
    """The caller's own bytes or file object."""

    @property
    def table_row(self) -> int | None:
        """The row of the table ``uri`` that holds it. Plans store it as an offset with length 0."""
        return self.offset if self.length == 0 else None

    @property
    def is_in_file(self) -> bool:
        return self.given is None and self.table_row is None

    def __str__(self) -> str:
        name = without_secrets(self.uri)
        if self.table_row is not None:
            return f"{name}, row {self.table_row + 1}"
        if self.length is not None:
            return f"{name} (bytes {self.offset} to {self.offset + self.length})"
        return f"{name} (bytes {self.offset} to the end)" if self.offset else name

    def size_within(self, total: int) -> int:
        """The video's size, given that of its file."""
        if total == 0:
            raise VideoError("empty_file", "the file is empty")
        if self.offset >= total or self.offset + (self.length or 0) > total:
            raise VideoError(
                "bad_byte_range", f"the byte range lies outside the file, which has {total} bytes"
            )
        return total - self.offset if self.length is None else self.length


class ByteSource(ABC):
    """Random access to one version of one video. It keeps no position, so threads can share it."""

    size: int
    version: str
    """Changes when the file is replaced or rewritten."""
    is_small: bool
    """Whether reading all of it costs about as much as choosing what to read."""

    @abstractmethod
    def read(self, start: int, stop: int) -> bytes:
        """The bytes in a range, which is cut to the video's size."""

    def read_ahead(self, ranges: Sequence[Range]) -> Iterator[bytes]:
        """The bytes of each range in turn. A slow store starts on them at once."""
        return (self.read(start, stop) for start, stop in ranges)

    @property
    def stored(self) -> "ByteSource":
        """The bytes as they lie in their file, by whose size and digest a video is known."""
        return self

    @property
    def content_version(self) -> str:
        """Recorded in a job's plan to detect a replaced file. Unlike `version`, copies share it."""
        return self.version

    def is_stale(self) -> bool:
        """Whether the file is known, without a request, to have changed since it was opened."""
        return False

    @property
    def held_bytes(self) -> int:
        return 0

    @abstractmethod
    def close(self) -> None: ...


class MemorySource(ByteSource):
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.size, self.version, self.is_small = len(data), f"{len(data)}-", True

    def read(self, start: int, stop: int) -> bytes:
        return self._data[start:stop]

    def close(self) -> None:
        pass


class DeferredSource(ByteSource):
    """A video whose size and version are known, and that is opened only if it is read."""

    is_small = False

    def __init__(self, size: int, version: str, open_it: Callable[[], ByteSource]) -> None:
        self.size, self.version, self._opened = size, version, cache(open_it)

    def read(self, start: int, stop: int) -> bytes:
        return self._opened().read(start, stop)

    def read_ahead(self, ranges: Sequence[Range]) -> Iterator[bytes]:
        return self._opened().read_ahead(ranges)

    def close(self) -> None:
        if self._opened.cache_info().currsize:
            self._opened().close()


class FileSource(ByteSource):
    """A caller's seekable file object, which is left open, at the position that it had."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock = file, threading.Lock()
        position = file.tell()
        file.seek(0, os.SEEK_END)
        self.size = file.tell()
        file.seek(position)
        self.version, self.is_small = f"{self.size}-", self.size <= SMALL_BYTES

    def read(self, start: int, stop: int) -> bytes:
        with self._lock:
            position, data = self._file.tell(), b""
            self._file.seek(start)
            while (left := min(stop, self.size) - start - len(data)) > 0:
                if not (more := self._file.read(left)):
                    raise replaced()
                data += more
            self._file.seek(position)
        return data

    def close(self) -> None:
        pass


def given_video(video: object) -> VideoRef | None:
    """Refers to a caller's bytes or binary file object. None for anything else."""
    if isinstance(video, bytes | bytearray | memoryview):
        return VideoRef("the given video", given=MemorySource(bytes(video)))
    if not hasattr(video, "read"):
        return None
    file = cast(IO[bytes], video)
    if getattr(file, "closed", False) or not isinstance(file.read(0), bytes):
        raise OptionError("a video's file object must be open, and binary")
    source = FileSource(file) if getattr(file, "seekable", bool)() else MemorySource(file.read())
    return VideoRef("the given video", given=source)


def same_version(one: str, other: str) -> bool:
    """Whether two versions, each a size and a validator, can be of the same file.

    One that was stored may have an ETag that is marked as weak, or no validator.
    """
    (size, _, first), (other_size, _, second) = one.partition("-"), other.partition("-")
    is_same = first.removeprefix("W/") == second.removeprefix("W/")
    return size == other_size and (is_same or not first or not second)


def replaced() -> VideoError:
    return VideoError("changed", "the file was replaced while it was being read")


MAX_GAP = 48 << 10
"""Reading through a gap of this size costs less than another request."""
MAX_REQUEST = 4 << 20


def merge(ranges: Sequence[Range]) -> list[tuple[Range, int]]:
    """Join neighbours, keeping their order. Gives each request and how many ranges it serves."""
    requests: list[tuple[Range, int]] = []
    first = last = count = 0
    for start, stop in ranges:
        if count and last <= start <= last + MAX_GAP and stop - first <= MAX_REQUEST:
            last, count = stop, count + 1
            continue
        if count:
            requests.append(((first, last), count))
        first, last, count = start, stop, 1
    if count:
        requests.append(((first, last), count))
    return requests


def read_ranges(source: ByteSource, ranges: Sequence[Range]) -> Iterator[bytes]:
    """The bytes of each range in turn. Fetching starts now, not at the first `next`."""
    requests = merge(ranges)
    blocks = source.read_ahead([span for span, _ in requests])

    def cut() -> Iterator[bytes]:
        done = 0
        for ((first, _), count), block in zip(requests, blocks, strict=True):
            for start, stop in ranges[done : done + count]:
                yield block[start - first : stop - first]
            done += count

    return cut()


SMALL_BYTES = 16 << 20

_MISSING = {errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG}
_UNREADABLE = {errno.EACCES, errno.EPERM, errno.EISDIR, errno.ELOOP, errno.ENXIO, errno.EINVAL}

# Plans store content versions, so these can't change.
_EDGE_BYTES = 64 << 10
_BLOCKS, _BLOCK_BYTES = 32, 4 << 10

_content_versions: dict[tuple[int, int, str], str] = {}


class LocalSource(ByteSource):
    """Reads with `os.pread`, which shares no file position with a forked child."""

    def __init__(self, video: VideoRef, stats: Stats) -> None:
        self._video = video
        self._stats = stats
        self._path = local_path(video.uri)
        try:
            status = os.stat(self._path)
            # Opening a named pipe would block, and a device has no end.
            if not stat.S_ISREG(status.st_mode):
                what = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
                raise VideoError("unreadable", f"the path is {what}")
            self.size, self.version = video.size_within(status.st_size), _version(status)
            self._file = open(self._path, "rb", buffering=0)  # noqa: SIM115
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
    def content_version(self) -> str:
        try:
            return content_version_of(self._file.fileno())
        except OSError as error:
            raise self._translate(error) from None

    def is_stale(self) -> bool:
        try:
            status = os.stat(self._path)
        except OSError:
            return True
        return not os.path.samestat(status, os.fstat(self._file.fileno())) or (
            _version(status) != self.version
        )

    def close(self) -> None:
        self._file.close()

    def _translate(self, error: OSError) -> RaydecodeError:
        if error.errno in _MISSING:
            hint = "" if self._path == self._video.uri else ", under this name that isn't UTF-8"
            return VideoError("not_found", f"the file does not exist{hint}")
        if error.errno in _UNREADABLE:
            return VideoError("unreadable", f"the file can't be read: {error.strerror}")
        return StorageError(f"{self._video}: the file system failed: {error.strerror}")


def content_version_at(path: str) -> str:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe would block.
    try:
        return content_version_of(descriptor)
    finally:
        os.close(descriptor)


def content_version_of(descriptor: int) -> str:
    """An open file's size, and a digest of its ends and of blocks from all over it.

    The mtime can't be used: it differs between the nodes' copies, and after a fresh download.
    """
    status = os.fstat(descriptor)
    size, key = status.st_size, (status.st_dev, status.st_ino, _version(status))
    if (version := _content_versions.get(key)) is None:
        spans = [(_EDGE_BYTES, 0), (_EDGE_BYTES, max(0, size - _EDGE_BYTES))]
        spans += [(_BLOCK_BYTES, size * number // _BLOCKS) for number in range(1, _BLOCKS)]
        digest = hashlib.sha256(b"".join(os.pread(descriptor, *span) for span in spans))
        if len(_content_versions) >= 4096:
            _content_versions.clear()
        version = _content_versions[key] = f"{size}-{digest.hexdigest()[:32]}"
    return version


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"
