"""Calls to the stores' own fsspec clients: what their many kinds of error mean, and uploads."""

import errno
import os
import re
from collections.abc import Callable
from typing import IO, Any, TypeVar

from raydecode.storage.replies import retry_after
from raydecode.storage.retry import OverQuota, Throttled, describe, is_retryable

T = TypeVar("T")


def classified(request: Callable[[Any, str], T], store: Any, path: str) -> T:
    """Makes a request of a file system, and raises its errors as `with_retries` knows them."""
    try:
        return request(store, path)
    except Exception as error:
        if is_retryable(error) and (known := _known_as(error)):
            raise known from None
        raise


def is_forbidden_by_google(error: Exception) -> bool:
    """gcsfs has no type for a 403, which is also how Google answers a request over a quota."""
    first, _, cause = str(error).partition("\n")
    return first.startswith("Forbidden") and not re.search(r"(?i)rate ?limit|quota", cause)


def _known_as(error: Exception) -> Exception | None:
    # s3fs's errors leave out ``Retry-After``, but botocore's, which cause them, have it.
    if isinstance(reply := getattr(error.__cause__, "response", None), dict):
        seconds = retry_after(reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}))
        return Throttled(describe(error), seconds) if seconds else None
    reply = getattr(error, "response", None)  # Azure's and the Hub's errors have one.
    status = getattr(reply, "status_code", None) or getattr(error, "code", None)
    cause = describe(error).partition("\n")[0]
    if status in (401, 403) or is_forbidden_by_google(error):
        return PermissionError(cause)
    if status == 404:
        return FileNotFoundError(cause)
    if status == 429 and reply is not None:
        return OverQuota(cause, retry_after(reply.headers))
    return None


_MAX_S3_PUT = 5 << 30

Send = Callable[[Any, str, bool], None]
"""Uploads some content, given a file system, a path in it, and whether the file must be new."""
_unconditional: set[Any] = set()
"""The file systems that have rejected ``If-None-Match``."""


def create(send: Send, store: Any, path: str, content: IO[bytes]) -> None:
    """Where a store has no conditional writes, as on Backblaze B2, two writers can both succeed."""
    if store not in _unconditional:
        try:
            return send(store, path, True)
        except OSError as error:
            # s3fs gives EINVAL for MinIO's "it exists", and for some stores' "not implemented".
            if error.errno not in (errno.ENOSYS, errno.EINVAL):
                raise
            if error.errno == errno.ENOSYS:
                _unconditional.add(store)
    if store.exists(path):
        raise FileExistsError(path)
    content.seek(0)
    return send(store, path, False)


def send_bytes(data: bytes, store: Any, path: str, only_if_new: bool) -> None:
    store.pipe_file(path, data, **({"mode": "create"} if only_if_new else {}))


def send_file(local_path: str, store: Any, path: str, only_if_new: bool) -> None:
    store.put_file(local_path, path, **({"mode": "create"} if only_if_new else {}))


def send_file_to_s3(local_path: str, store: Any, path: str, only_if_new: bool) -> None:
    """Streams the file in one PUT.

    s3fs's `put_file` holds up to 500 MiB in memory, and a multipart upload that is cut off leaves
    invisible parts, which are billed.
    """
    if os.path.getsize(local_path) >= _MAX_S3_PUT:
        send_file(local_path, store, path, only_if_new)
        return
    bucket, key, _ = store.split_path(path)
    condition = {"IfNoneMatch": "*"} if only_if_new else {}
    with open(local_path, "rb") as body:
        store.call_s3("put_object", Bucket=bucket, Key=key, Body=body, **condition)
    store.invalidate_cache(path)
