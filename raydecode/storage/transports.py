"""Makes one request for one byte range, on S3 or over HTTP. No retries here.

fsspec's `cat_file` hides a reply's status, total size and version, so S3 and HTTP are read through
their file systems' own clients. One request then also tells an object's size. botocore and aiohttp
are imported where they are used, because they are slow to import and local jobs don't need them.
"""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urljoin

import fsspec
from fsspec.asyn import sync

from raydecode.errors import OptionError, StorageError, VideoError
from raydecode.storage.credentials import options_after_redirect
from raydecode.storage.filesystems import filesystem
from raydecode.storage.hub import HubFile
from raydecode.storage.other_stores import other_transport
from raydecode.storage.replies import (
    CHUNK_BYTES,
    BodyReader,
    Reply,
    Transport,
    Unauthorized,
    http_error,
    is_transient,
    retry_after,
)
from raydecode.storage.retry import ProxyDown, Throttled, describe, stall_seconds
from raydecode.storage.urls import (
    S3,
    WEB,
    StorageOptions,
    is_hub_repository,
    origin_of,
    protocol_of,
    redact,
)

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10


def transport_for(
    uri: str,
    storage_options: StorageOptions | None,
    *,
    downloads: bool = True,
    version: str | None = None,
    is_part: bool = False,
) -> Transport:
    """A function of a start and a stop. It works from any thread, but only in this process.

    `BodyReader` explains ``downloads``. A store may reuse an earlier look-up of the file if that
    found the ``version`` that the caller needs, or if the caller wants just one of its videos,
    which ``is_part`` says.
    """
    protocol = protocol_of(uri)
    if is_hub_repository(uri):
        web = partial(transport_for, downloads=downloads)
        return HubFile(uri, storage_options, web, version, is_part)
    if protocol not in (*S3, *WEB):
        if protocol in fsspec.available_protocols() or protocol in fsspec.registry:
            return other_transport(uri, storage_options)
        raise VideoError("unreadable", f"no store is known for {protocol}://")
    store, path = filesystem(uri, storage_options, own_retries=True)
    if protocol in WEB:
        return partial(_following_redirects, store, path, storage_options, BodyReader(downloads))
    return partial(sync, store.loop, _get_s3, store, path, BodyReader(downloads))


def _following_redirects(
    own_store: Any,
    url: str,
    storage_options: StorageOptions | None,
    reader: BodyReader,
    start: int,
    stop: int,
) -> Reply:
    """aiohttp would send every header but ``Authorization`` on to whichever host comes next."""
    store, first = own_store, _as_typed(url)
    target, own = first, {origin_of(url), origin_of(url).replace("http://", "https://")}
    for _ in range(_MOST_REDIRECTS):
        found: Reply | str = sync(store.loop, _get_http, store, target, reader, start, stop)
        if isinstance(found, Reply):
            return found
        target = _redirected(target, found)
        if origin_of(place := str(target)) not in own:
            store, _ = filesystem(place, options_after_redirect(place, storage_options))
            continue
        store = own_store
        if target.user is None and first.user is not None:
            target = target.with_user(first.user).with_password(first.password)
    raise VideoError("unreadable", "the URL leads nowhere (too many redirects)")


def _redirected(url: Any, location: str) -> Any:
    with suppress(ValueError):
        if protocol_of(target := urljoin(str(url), location)) in WEB:
            return _as_typed(target)
    raise VideoError("unreadable", "the URL leads nowhere (it redirects to no web address)")


async def _get_http(store: Any, url: Any, reader: BodyReader, start: int, stop: int) -> Reply | str:
    """The reply, or the location that it redirects to."""
    import aiohttp

    options, stall = dict(store.kwargs), stall_seconds()
    follows, options["allow_redirects"] = options.get("allow_redirects", True), False
    path = str(url)
    options["headers"] = {
        **options.get("headers", {}),
        "Range": f"bytes={start}-{stop - 1}",
        "Accept-Encoding": "identity",
    }
    # A limit on each read would let a server trickle its headers for ever.
    seconds = None if "timeout" in options else stall
    options.setdefault("timeout", aiohttp.ClientTimeout())
    session = await store.set_session()
    try:
        async with asyncio.timeout(seconds):
            reply = await session.get(url, **options)
        async with reply:
            if reply.status == 200 or (reply.status == 206 and "content-range" in reply.headers):
                chunks = reply.content.iter_chunked(CHUNK_BYTES)
                return await reader.read(reply.headers, chunks, start, stop)
            if follows and reply.status in _REDIRECTS and "location" in reply.headers:
                return str(reply.headers["location"])
            if reply.status == 416:
                total = reply.headers.get("Content-Range", "").rpartition("/")[2]
                return Reply(int(total) if total.isdigit() else start, "")
            raise _status_error(path, reply.status, reply.reason or "", reply.headers)
    except aiohttp.InvalidURL as error:
        cause = f"the URL leads nowhere ({type(error).__name__})"
        raise VideoError("unreadable", cause) from None
    except aiohttp.ClientHttpProxyError as error:
        if error.status == 407:
            raise _status_error(path, error.status, error.message, {}) from None
        raise ConnectionError(f"the proxy answered {error.status} {error.message}") from None
    except aiohttp.ClientProxyConnectionError as error:
        raise ProxyDown(f"the proxy is down: {_connection_fault(error)}") from None
    except aiohttp.ClientConnectorError as error:
        raise ConnectionError(_connection_fault(error)) from None
    except TimeoutError:
        within = f"in {seconds:g} s" if seconds else "in time"
        raise ConnectionError(f"the server stalled: it did not answer {within}") from None


def _status_error(url: str, status: int, reason: str, headers: Mapping[str, str]) -> Exception:
    if status == 407:
        return StorageError(
            f"{redact(url)}: the proxy wants other credentials ({status} {reason}); give them in "
            "the URL in HTTPS_PROXY or HTTP_PROXY"
        )
    if status == 401:
        return Unauthorized(
            f"{redact(url)}: the credentials are wrong or missing ({status} {reason}); give them "
            f'as storage_options={{"{origin_of(url)}": {{"headers": {{...}}}}}}'
        )
    return http_error(status, reason, headers)


def _connection_fault(error: Any) -> str:
    import aiohttp

    cause = error.os_error
    if isinstance(error, aiohttp.ClientConnectorDNSError) or isinstance(cause, socket.gaierror):
        return f"the name {error.host} can't be resolved: {cause.strerror or describe(cause)}"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(cause, "verify_message", None) or describe(cause)
        return f"the certificate of {error.host} is refused: {why}"
    if isinstance(error, aiohttp.ClientSSLError):
        return f"the TLS handshake with {error.host} failed: {cause.reason or describe(cause)}"
    why = os.strerror(cause.errno) if cause.errno else describe(cause)
    return f"can't connect to {error.host}:{error.port}: {why}"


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
# Transient, though their status may be 400 or 403.
_THROTTLING = {
    "BandwidthLimitExceeded",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestTimeout",
    "RequestTimeoutException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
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
        return await reader.read(headers, found["Body"].iter_chunks(CHUNK_BYTES), start, stop)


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
    headers = error.response["ResponseMetadata"].get("HTTPHeaders", {})
    if code in _THROTTLING:
        return Throttled(f"the server answered {status} {code}", retry_after(headers))
    if code in _BAD_CREDENTIALS or status == 401 or not (is_read or is_transient(status)):
        return StorageError(f"s3://{path}: the credentials are refused ({code})")
    return http_error(status, "Not Found" if code == "NoSuchKey" else code, headers)
