"""Reads and checks HTTP replies to range requests, whichever client made them."""

from __future__ import annotations

import asyncio
import email.utils
import re
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from raydecode.errors import StorageError, VideoError
from raydecode.storage.retry import Throttled, stall_seconds
from raydecode.storage.source import replaced, same_version

CHUNK_BYTES = 4 << 20
MIN_BYTES_PER_SECOND = 1 << 10
"""A slower reply counts as stalled."""
MIN_PIECE_BYTES = 4 << 10
"""A server may cut a range short, but not to less."""
MAX_DOWNLOAD_BYTES = 64 << 30
MAX_UNSIZED_BYTES = 2 << 30
"""For a download with no ``Content-Length``, which may be a live stream."""
UNSIZED_STALLS = 8
"""Such a download may take this many times `stall_seconds`."""

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_SPENT_QUOTA = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})")
"""As in ``"resolvers";r=0;t=55``: no request remains for 55 seconds."""


class Refused(VideoError):
    """The server is up, and says that it won't give this object."""


class Unauthorized(StorageError):
    """A web server wants other credentials."""


@dataclass(frozen=True)
class Reply:
    """The result of one ranged request."""

    total: int
    """The size of the whole object."""
    version: str
    data: bytes = b""
    whole: IO[bytes] | None = None
    """The whole object in a temporary file, from a server that ignores ``Range``."""
    is_cut: bool = False
    """The server says that it sent only the start of the range."""
    lookups: int = 0
    """How many requests for the object's metadata came with it."""

    def covering(self, start: int, stop: int) -> Reply:
        """Return the reply, or raise a transient error if its length doesn't fit that range."""
        expected = max(0, min(stop, self.total) - start)
        if not (self.whole or self.is_cut) and len(self.data) != expected:
            raise ConnectionError(f"the reply has {len(self.data)} bytes, not {expected}")
        return self


Transport = Callable[[int, int], Reply]


def in_pieces(request: Transport, start: int, stop: int) -> Reply:
    """The whole range, in as many requests as the server's limit on a reply takes."""
    first = reply = request(start, stop)
    pieces = [first.data]
    while reply.is_cut:
        start += len(reply.data)
        reply = request(start, stop)
        if not same_version(reply.version, first.version):
            raise replaced()
        pieces.append(reply.data)
    if reply is first or reply.whole:
        return reply
    return Reply(first.total, first.version, b"".join(pieces))


class BodyReader:
    """Reads the replies for one object, on the event loop.

    If the server ignores ``Range``, the object is downloaded once, however many requests are in
    flight. Without ``downloads``, such a reply only tells the size, and its body is left unread.
    """

    def __init__(self, downloads: bool = True) -> None:
        self._downloads = downloads
        self._downloading = asyncio.Lock()
        self._download: Reply | None = None

    async def read(
        self, headers: Mapping[str, str], chunks: AsyncIterator[bytes], start: int, stop: int
    ) -> Reply:
        # A cache or a compressing proxy marks the same ETag as weak on some replies.
        validator = headers.get("etag", "").removeprefix("W/") or headers.get("last-modified", "")
        if span := _CONTENT_RANGE.match(headers.get("content-range", "")):
            first, last, total = map(int, span.groups())
            if first != start:
                raise ConnectionError(f"asked for byte {start}, but the reply starts at {first}")
            wanted, pieces = min(stop, total) - start, list[bytes]()
            await _drain(chunks, pieces.append, wanted)
            data, sent = b"".join(pieces), last + 1 - first
            is_cut = MIN_PIECE_BYTES <= len(data) == sent < wanted
            data = data[:wanted] if sent > wanted else data
            return Reply(total, f"{total}-{validator}", data, is_cut=is_cut)
        length = headers.get("content-length", "")
        size = int(length) if length.isdecimal() else None
        if "content-range" in headers or (size is None and not self._downloads):
            raise Refused("unreadable", "the server does not tell the object's size")
        if size is not None and not self._downloads:
            return Reply(size, f"{size}-{validator}")
        async with self._downloading:
            self._download = self._download or await _download(chunks, size, validator)
            return self._download


async def _drain(chunks: AsyncIterator[bytes], write: Callable[[bytes], object], most: int) -> None:
    """Writes a body until it ends, or has given more than ``most`` bytes."""
    stall, now = stall_seconds(), asyncio.get_running_loop().time
    count = counted = 0
    try:
        async with asyncio.timeout(stall) as timer:
            async for chunk in chunks:
                write(chunk)
                if (count := count + len(chunk)) > most:
                    return
                if count - counted >= stall * MIN_BYTES_PER_SECOND:
                    counted = count
                    timer.reschedule(now() + stall)
    except TimeoutError:
        sent = f"it sent only {count - counted} bytes in {stall:g} s"
        raise ConnectionError(f"the server stalled during its reply: {sent}") from None


async def _download(chunks: AsyncIterator[bytes], size: int | None, validator: str) -> Reply:
    most = MAX_UNSIZED_BYTES if size is None else MAX_DOWNLOAD_BYTES
    seconds = UNSIZED_STALLS * stall_seconds() if size is None else None

    def too_large(limit: str) -> VideoError:
        what = "its reply, perhaps a live stream, goes on" if size is None else "the file goes on"
        return Refused("too_large", f"the server ignores Range, and {what} for more than {limit}")

    if (size or 0) > most:
        raise too_large(f"{most / 2**30:g} GiB")
    whole = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        try:
            async with asyncio.timeout(seconds):
                await _drain(chunks, whole.write, most)
        except TimeoutError:
            raise too_large(f"{seconds:g} s") from None
        if whole.tell() > most:
            raise too_large(f"{most / 2**30:g} GiB")
        whole.flush()
    except BaseException:
        whole.close()
        raise
    return Reply(whole.tell(), f"{whole.tell()}-{validator}", whole=whole)


def is_transient(status: int) -> bool:
    return status in (408, 425, 429) or status >= 500


def http_error(status: int, reason: str, headers: Mapping[str, str]) -> Exception:
    answer = f"{status} {reason}".strip()
    if status in (404, 410):
        return Refused("not_found", f"the object does not exist ({answer})")
    if not is_transient(status):
        return Refused("unreadable", f"the server refuses the object ({answer})")
    if (seconds := retry_after(headers)) or status == 429:
        return Throttled(f"the server answered {answer}", seconds)
    return ConnectionError(f"the server answered {answer}")


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a reply asks us to wait, in ``RateLimit`` or ``Retry-After``; else 0."""
    if spent := _SPENT_QUOTA.findall(headers.get("ratelimit", "")):
        return max(1.0, *map(float, spent))  # 0 is less than a second.
    text = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    with suppress(ValueError, OverflowError):
        return max(0.0, email.utils.parsedate_to_datetime(text).timestamp() - time.time())
    return 0.0
