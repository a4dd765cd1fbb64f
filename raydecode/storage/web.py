"""One attempt at one byte range over HTTP."""

from __future__ import annotations

from typing import Any

import aiohttp
from yarl import URL

from raydecode.errors import StorageError, VideoError
from raydecode.storage.replies import CHUNK_BYTES, BodyReader, Reply, refusal
from raydecode.storage.retry import stall_seconds
from raydecode.storage.urls import redact


async def get(store: Any, path: str, reader: BodyReader, start: int, stop: int) -> Reply:
    options, stall = dict(store.kwargs), stall_seconds()
    options["headers"] = {
        **options.get("headers", {}),
        "Range": f"bytes={start}-{stop - 1}",
        "Accept-Encoding": "identity",
    }
    options.setdefault("timeout", aiohttp.ClientTimeout(sock_connect=stall, sock_read=stall))
    session = await store.set_session()
    try:
        async with session.get(_as_typed(path), **options) as reply:
            if reply.status in (200, 206):
                chunks = reply.content.iter_chunked(CHUNK_BYTES)
                return await reader.read(reply.headers, chunks, start)
            if reply.status == 416:
                total = reply.headers.get("Content-Range", "").rpartition("/")[2]
                return Reply(int(total) if total.isdigit() else start, "")
            if reply.status in (401, 407):
                raise StorageError(
                    f"{redact(path)}: the credentials are wrong or missing ({reply.status} "
                    f'{reply.reason}); give them as storage_options={{"headers": {{...}}}}'
                )
            raise refusal(reply.status, reply.reason or "")
    except (aiohttp.InvalidURL, aiohttp.TooManyRedirects, aiohttp.RedirectClientError) as error:
        cause = f"the URL leads nowhere ({type(error).__name__})"
        raise VideoError("unreadable", cause) from None


def _as_typed(url: str) -> URL:
    """Normalising a signed URL's escapes would break its signature."""
    try:
        parsed = URL(url, encoded="?" in url and url.isascii() and " " not in url)
        if not parsed.host or not parsed.port:
            raise ValueError("it names no host")
    except ValueError as error:
        raise VideoError("unreadable", redact(f"the URL is malformed: {error}")) from None
    return parsed
