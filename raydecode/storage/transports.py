"""One attempt at one byte range of one object, on S3, over HTTP or on any other store.

fsspec's `cat_file` hides a reply's status, total size and version, so S3 and HTTP are asked
through their file systems' own clients. One request then also tells an object's size.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from fsspec.asyn import sync

from raydecode.errors import StorageError, VideoError
from raydecode.storage.locations import StorageOptions, filesystem, protocol_of, redact

STALL_SECONDS = 20
_CHUNK = 1 << 20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_BAD_CREDENTIALS = {
    "AuthorizationHeaderMalformed",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}


@dataclass(frozen=True)
class Reply:
    total: int
    """The size of the whole object."""
    version: str
    data: bytes = b""
    whole: IO[bytes] | None = None
    """The whole object in a temporary file, from a server that ignores ``Range``."""


Transport = Callable[[int, int], Reply]


def transport_for(uri: str, storage_options: StorageOptions | None) -> Transport:
    protocol = protocol_of(uri)
    store, path = filesystem(uri, storage_options, own_retries=True)
    if protocol in ("s3", "s3a"):
        return partial(sync, store.loop, _get_s3, store, path)
    if protocol in ("http", "https"):
        return partial(sync, store.loop, _get_http, store, path)
    return partial(_get_other, store, path)


async def _get_s3(store: Any, path: str, start: int, stop: int) -> Reply:
    from botocore import exceptions

    bucket, key, version_id = store.split_path(path)
    request = {"Bucket": bucket, "Key": key, **store.req_kw}
    if version_id:
        request["VersionId"] = version_id
    client = await store.get_s3(bucket) if store._s3 else await store.set_session()
    request = store._get_s3_method_kwargs(client.get_object, **request)
    try:
        reply = await client.get_object(Range=f"bytes={start}-{stop - 1}", **request)
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise StorageError(
            f"s3://{path}: there are no credentials; set AWS_ACCESS_KEY_ID and "
            'AWS_SECRET_ACCESS_KEY, or storage_options={"anon": True} for a public bucket'
        ) from None
    except exceptions.ParamValidationError:
        raise VideoError("not_found", "this is not the name of an S3 object") from None
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code", "")
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if code in _BAD_CREDENTIALS:
            raise StorageError(f"s3://{path}: S3 refuses the credentials ({code})") from None
        if status == 416:
            return Reply((await store._info(path, refresh=True))["size"], "")
        raise _refusal(503 if code == "RequestTimeout" else status, code) from None
    body = reply["Body"]
    try:
        return await _read(
            reply["ResponseMetadata"]["HTTPHeaders"], body.iter_chunks(_CHUNK), start
        )
    finally:
        body.close()


async def _get_http(store: Any, url: str, start: int, stop: int) -> Reply:
    import aiohttp

    options = dict(store.kwargs)
    options["headers"] = {
        **options.get("headers", {}),
        "Range": f"bytes={start}-{stop - 1}",
        "Accept-Encoding": "identity",
    }
    options.setdefault(
        "timeout", aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    )
    session = await store.set_session()
    try:
        async with session.get(_as_typed(url), **options) as reply:
            if reply.status == 416:
                total = reply.headers.get("Content-Range", "").rpartition("/")[2]
                return Reply(int(total) if total.isdigit() else start, "")
            if reply.status not in (200, 206):
                raise _refusal(reply.status, reply.reason or "")
            headers = {name.lower(): value for name, value in reply.headers.items()}
            return await _read(headers, reply.content.iter_chunked(_CHUNK), start)
    except (aiohttp.InvalidURL, aiohttp.TooManyRedirects, aiohttp.RedirectClientError) as error:
        cause = f"the URL leads nowhere ({type(error).__name__})"
        raise VideoError("unreadable", cause) from None


def _as_typed(url: str) -> Any:
    """Normalising a signed URL's escapes would break its signature."""
    from yarl import URL

    try:
        return URL(url, encoded="?" in url and url.isascii() and " " not in url)
    except ValueError as error:
        raise VideoError("unreadable", redact(f"the URL is malformed: {error}")) from None


def _get_other(store: Any, path: str, start: int, stop: int) -> Reply:
    try:
        info = store.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError("the path is a folder")
        stop = min(stop, info["size"])
        data = store.cat_file(path, start=start, end=stop) if start < stop else b""
    except FileNotFoundError:
        raise VideoError("not_found", "the file does not exist") from None
    except (PermissionError, IsADirectoryError) as error:
        raise VideoError("unreadable", redact(f"the file can't be read: {error}")) from None
    return Reply(info["size"], version_of(info), data)


def version_of(info: Mapping[str, Any]) -> str:
    """The best mark of an object's content in what a store says about it."""
    keys = ("ETag", "etag", "generation", "md5Hash", "mtime", "last_modified", "created")
    mark = next((info[key] for key in keys if info.get(key)), "")
    return f"{info['size']}-{mark}"


def _refusal(status: int, reason: str) -> Exception:
    answer = f"{status} {reason}".strip()
    if status in (404, 410):
        return VideoError("not_found", f"the object does not exist ({answer})")
    if status in (408, 425, 429) or status >= 500:
        return ConnectionError(f"the server answered {answer}")
    return VideoError("unreadable", f"the server refuses the object ({answer})")


async def _read(headers: Mapping[str, str], chunks: AsyncIterator[bytes], start: int) -> Reply:
    mark = headers.get("etag") or headers.get("last-modified", "")
    if span := _CONTENT_RANGE.match(headers.get("content-range", "")):
        if int(span[1]) != start:
            raise ConnectionError(f"asked for byte {start}, but the reply starts at {span[1]}")
        data = b"".join([chunk async for chunk in chunks])
        return Reply(int(span[2]), f"{span[2]}-{mark}", data)
    if "content-range" in headers:
        raise VideoError("unreadable", "the server does not tell the object's size")
    whole = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        async for chunk in chunks:
            whole.write(chunk)
        whole.flush()
    except BaseException:
        whole.close()
        raise
    return Reply(whole.tell(), f"{whole.tell()}-{mark}", whole=whole)
