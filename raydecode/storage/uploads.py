"""Uploads a file to an fsspec store, if need be only where there is none yet."""

import errno
import os
from collections.abc import Callable
from typing import IO, Any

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
