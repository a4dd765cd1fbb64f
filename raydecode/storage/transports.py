"""One attempt at one byte range of one object, on S3, over HTTP or on any other store.

fsspec's `cat_file` hides a reply's status, total size and version, so S3 and HTTP are asked
through their file systems' own clients. One request then also tells an object's size.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import fsspec
from fsspec.asyn import sync

from raydecode.errors import VideoError
from raydecode.storage.filesystems import filesystem
from raydecode.storage.replies import BodyReader, Reply
from raydecode.storage.urls import S3, WEB, StorageOptions, protocol_of, redact

Transport = Callable[[int, int], Reply]


def transport_for(uri: str, storage_options: StorageOptions | None) -> Transport:
    """It works from any thread, but only in this process."""
    protocol = protocol_of(uri)
    if protocol in S3:
        from raydecode.storage.s3 import get
    elif protocol in WEB:
        from raydecode.storage.web import get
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
        # Asked after the bytes, so that new bytes never pass under an old version.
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
    """The best mark of an object's content in what a store says about it."""
    keys = ("ETag", "etag", "generation", "md5Hash", "mtime", "last_modified", "modify", "created")
    mark = next((info[key] for key in keys if info.get(key)), "")
    return f"{info['size']}-{mark}"
