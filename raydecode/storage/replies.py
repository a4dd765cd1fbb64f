"""What one attempt at a byte range gives, and what an HTTP reply means."""

from __future__ import annotations

import asyncio
import re
import tempfile
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import IO

from raydecode.errors import VideoError

CHUNK_BYTES = 4 << 20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


@dataclass(frozen=True)
class Reply:
    total: int
    """The size of the whole object."""
    version: str
    data: bytes = b""
    whole: IO[bytes] | None = None
    """The whole object in a temporary file, from a server that ignores ``Range``."""

    def covering(self, start: int, stop: int) -> Reply:
        """Itself, unless it has fewer or more bytes than that range of the object."""
        expected = max(0, min(stop, self.total) - start)
        if not self.whole and len(self.data) != expected:
            raise ConnectionError(f"the reply has {len(self.data)} bytes, not {expected}")
        return self


class BodyReader:
    """Reads the replies for one object, on the event loop.

    If the server ignores ``Range``, the object is downloaded once, however many requests are in
    flight.
    """

    def __init__(self) -> None:
        self._downloading = asyncio.Lock()
        self._download: Reply | None = None

    async def read(
        self, headers: Mapping[str, str], chunks: AsyncIterator[bytes], start: int
    ) -> Reply:
        mark = headers.get("etag") or headers.get("last-modified", "")
        if span := _CONTENT_RANGE.match(headers.get("content-range", "")):
            if int(span[1]) != start:
                raise ConnectionError(f"asked for byte {start}, but the reply starts at {span[1]}")
            data = b"".join([chunk async for chunk in chunks])
            return Reply(int(span[2]), f"{span[2]}-{mark}", data)
        if "content-range" in headers:
            raise VideoError("unreadable", "the server does not tell the object's size")
        async with self._downloading:
            self._download = self._download or await _download(chunks, mark)
            return self._download


async def _download(chunks: AsyncIterator[bytes], mark: str) -> Reply:
    whole = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        async for chunk in chunks:
            whole.write(chunk)
        whole.flush()
    except BaseException:
        whole.close()
        raise
    return Reply(whole.tell(), f"{whole.tell()}-{mark}", whole=whole)


def may_pass(status: int) -> bool:
    return status in (408, 425, 429) or status >= 500


def refusal(status: int, reason: str) -> Exception:
    answer = f"{status} {reason}".strip()
    if status in (404, 410):
        return VideoError("not_found", f"the object does not exist ({answer})")
    if may_pass(status):
        return ConnectionError(f"the server answered {answer}")
    return VideoError("unreadable", f"the server refuses the object ({answer})")
