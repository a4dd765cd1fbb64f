"""Makes one request for one byte range, on S3, over HTTP or on any other store. No retries here.

fsspec's `cat_file` hides a reply's status, total size and version, so S3 and HTTP are read through
their file systems' own clients. One request then also tells an object's size. botocore and aiohttp
are imported where they are used, because they are slow to import and local jobs don't need them.
"""

from __future__ import annotations

import asyncio
import re
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import fsspec
from fsspec.asyn import sync

from raydecode.errors import OptionError, StorageError, VideoError
from raydecode.storage.filesystems import filesystem
from raydecode.storage.retry import stall_seconds
from raydecode.storage.urls import S3, WEB, StorageOptions, protocol_of, redact

CHUNK_BYTES = 4 << 20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


@dataclass(frozen=True)
class Reply:
    """The result of one ranged request."""

    total: int
    """The size of the whole object."""
    version: str
    data: bytes = b""
    whole: IO[bytes] | None = None
    """The whole object in a temporary file, from a server that ignores ``Range``."""

    def covering(self, start: int, stop: int) -> Reply:
        """Return the reply, or raise a transient error if its length doesn't fit that range."""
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
        validator = headers.get("etag") or headers.get("last-modified", "")
        if span := _CONTENT_RANGE.match(headers.get("content-range", "")):
            if int(span[1]) != start:
                raise ConnectionError(f"asked for byte {start}, but the reply starts at {span[1]}")
            data = b"".join([chunk async for chunk in chunks])
            return Reply(int(span[2]), f"{span[2]}-{validator}", data)
        if "content-range" in headers:
            raise VideoError("unreadable", "the server does not tell the object's size")
        async with self._downloading:
            self._download = self._download or await _download(chunks, validator)
            return self._download


async def _download(chunks: AsyncIterator[bytes], validator: str) -> Reply:
    whole = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        async for chunk in chunks:
            whole.write(chunk)
        whole.flush()
    except BaseException:
        whole.close()
        raise
    return Reply(whole.tell(), f"{whole.tell()}-{validator}", whole=whole)


def _is_transient(status: int) -> bool:
    return status in (408, 425, 429) or status >= 500


def _http_error(status: int, reason: str) -> Exception:
    answer = f"{status} {reason}".strip()
    if status in (404, 410):
        return VideoError("not_found", f"the object does not exist ({answer})")
    if _is_transient(status):
        return ConnectionError(f"the server answered {answer}")
    return VideoError("unreadable", f"the server refuses the object ({answer})")


Transport = Callable[[int, int], Reply]


def transport_for(uri: str, storage_options: StorageOptions | None) -> Transport:
    """A function of a start and a stop. It works from any thread, but only in this process."""
    protocol = protocol_of(uri)
    if protocol in S3:
        get = _get_s3
    elif protocol in WEB:
        get = _get_http
    elif protocol in fsspec.available_protocols() or protocol in fsspec.registry:
        return partial(_get_other, uri, storage_options)
    else:
        raise VideoError("unreadable", f"no store is known for {protocol}://")
    store, path = filesystem(uri, storage_options, own_retries=True)
    return partial(sync, store.loop, get, store, path, BodyReader())


def _get_other(uri: str, storage_options: StorageOptions | None, start: int, stop: int) -> Reply:
    # fsspec keeps a blocking file system for each thread, as they can't all be shared.
    store, path = filesystem(uri, storage_options)
    try:
        try:
            data, failure = store.cat_file(path, start=start, end=stop), None
        except Exception as error:
            data, failure = b"", error
        # Read after the bytes, so that new bytes are never labelled with an old version.
        store.invalidate_cache(path)
        info = store.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError("the path is a folder")
        if failure and start < info["size"]:
            raise failure
    except FileNotFoundError:
        raise VideoError("not_found", "the file does not exist") from None
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise VideoError("unreadable", redact(f"the file can't be read: {error}")) from None
    return Reply(info["size"], version_of(info), data)


def version_of(info: Mapping[str, Any]) -> str:
    """An object's size, with the ETag or the nearest equivalent in its fsspec ``info``."""
    keys = ("ETag", "etag", "generation", "md5Hash", "mtime", "last_modified", "modify", "created")
    validator = next((info[key] for key in keys if info.get(key)), "")
    return f"{info['size']}-{validator}"


async def _get_http(store: Any, path: str, reader: BodyReader, start: int, stop: int) -> Reply:
    import aiohttp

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
            raise _http_error(reply.status, reply.reason or "")
    except (aiohttp.InvalidURL, aiohttp.TooManyRedirects, aiohttp.RedirectClientError) as error:
        cause = f"the URL leads nowhere ({type(error).__name__})"
        raise VideoError("unreadable", cause) from None


def _as_typed(url: str) -> Any:
    """Normalising a signed URL's escapes would break its signature."""
    from yarl import URL

    try:
        parsed = URL(url, encoded="?" in url and url.isascii() and " " not in url)
        if not parsed.host or not parsed.port:
            raise ValueError("it names no host")
    except ValueError as error:
        raise VideoError("unreadable", redact(f"the URL is malformed: {error}")) from None
    return parsed


_BAD_CREDENTIALS = {
    "AccountProblem",
    "AuthorizationHeaderMalformed",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidToken",
    "InvalidTokenId",
    "NotSignedUp",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}


async def _get_s3(store: Any, path: str, reader: BodyReader, start: int, stop: int) -> Reply:
    from botocore import exceptions

    bucket, key, version_id = store.split_path(path)
    client, span = await _s3_client(store, bucket), f"bytes={start}-{stop - 1}"
    request = {"Bucket": bucket, "Key": key} | ({"VersionId": version_id} if version_id else {})
    request = _s3_read_options(store, client) | request
    try:
        try:
            found = await client.get_object(Range=span, **request)
        except exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] != 416:
                raise
            head = await client.head_object(**request)
            return Reply(head["ContentLength"], "")
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise _no_credentials(path) from None
    except exceptions.ParamValidationError:
        raise VideoError("not_found", "this is not the name of an S3 object") from None
    except exceptions.ClientError as error:
        raise _s3_error(error, path) from None
    async with found["Body"]:
        headers = found["ResponseMetadata"]["HTTPHeaders"]
        return await reader.read(headers, found["Body"].iter_chunks(CHUNK_BYTES), start)


async def _s3_client(store: Any, bucket: str) -> Any:
    from botocore import exceptions

    try:
        await store.set_session()
    except exceptions.PartialCredentialsError:
        raise _no_credentials(bucket) from None
    except exceptions.ProfileNotFound as error:
        raise StorageError(f"s3://{bucket}: {error}") from None
    except (TypeError, ValueError) as error:
        raise OptionError(f"storage_options don't suit S3: {error}") from None
    return await store.get_s3(bucket)


def _s3_read_options(store: Any, client: Any) -> dict[str, Any]:
    """Those of the user's options that apply to a read, such as who pays or an encryption key."""
    options = dict(store.storage_options.get("s3_additional_kwargs") or {})
    if store.storage_options.get("requester_pays"):
        options["RequestPayer"] = "requester"
    accepted = client.meta.service_model.operation_model("GetObject").input_shape.members
    return {key: value for key, value in options.items() if key in accepted and value is not None}


def _no_credentials(path: str) -> StorageError:
    return StorageError(
        f"s3://{path}: there are no credentials; set AWS_ACCESS_KEY_ID and "
        'AWS_SECRET_ACCESS_KEY, or storage_options={"anon": True} for a public bucket'
    )


def _s3_error(error: Any, path: str) -> Exception:
    code = error.response.get("Error", {}).get("Code", "")
    # Renewing credentials is a request too, and no video is to blame when it is refused.
    is_read = error.operation_name in ("GetObject", "HeadObject")
    status = error.response["ResponseMetadata"]["HTTPStatusCode"]
    if code in _BAD_CREDENTIALS or status == 401 or not (is_read or _is_transient(status)):
        return StorageError(f"s3://{path}: the credentials are refused ({code})")
    reason = "Not Found" if code == "NoSuchKey" else code
    return _http_error(503 if code == "RequestTimeout" else status, reason)
