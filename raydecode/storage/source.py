"""The bytes of one video, wherever they lie."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raydecode.errors import VideoError
from raydecode.storage.locations import redact

Range = tuple[int, int]
"""A start and a stop, in bytes from the start of the video."""


@dataclass(frozen=True)
class VideoId:
    """A video's identity: the bytes of ``uri`` that hold it. No length means to the end."""

    uri: str
    offset: int = 0
    length: int | None = None

    def __str__(self) -> str:
        name = redact(self.uri)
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
    def pin(self) -> str:
        """What a job holds the file to. Unlike `version`, it is the same for a copy."""
        return self.version

    def is_stale(self) -> bool:
        """Whether the file is known, without a request, to have changed since it was opened."""
        return False

    @property
    def held_bytes(self) -> int:
        return 0

    @abstractmethod
    def close(self) -> None: ...


def replaced() -> VideoError:
    return VideoError("changed", "the file was replaced while it was being read")
