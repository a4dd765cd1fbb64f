"""Range requests on Google Cloud Storage, Azure and any other fsspec store.

fsspec's own calls need a second request for each range, to learn the object's version, and their
errors don't tell a forbidden object from an outage. So the two named stores have code of their
own. Their libraries are optional, and imported where they are used.
"""

import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

from fsspec.asyn import sync

from raydecode.errors import StorageError, VideoError
from raydecode.storage.clients import is_forbidden_by_google
from raydecode.storage.filesystems import filesystem
from raydecode.storage.replies import Reply, Transport, http_error
from raydecode.storage.retry import Throttled, stall_seconds
from raydecode.storage.urls import AZURE, GCS, StorageOptions, protocol_of, redact


def other_transport(uri: str, storage_options: StorageOptions | None) -> Transport:
    protocol, generic = protocol_of(uri), partial(_get_any, uri, storage_options)
    if protocol in GCS:
        return _GoogleObject(*filesystem(uri, storage_options), generic)
    if protocol in AZURE:
        store, path = filesystem(uri, storage_options)
        return partial(sync, store.loop, _get_azure, store, path)
    return generic


def _get_any(uri: str, storage_options: StorageOptions | None, start: int, stop: int) -> Reply:
    # fsspec keeps a blocking file system for each thread, as they can't all be shared.
    store, path = filesystem(uri, storage_options)
    try:
        try:
            data, failure = store.cat_file(path, start=start, end=stop), None
        except Exception as error:
            data, failure = b"", error
        # Read after the bytes, so that new bytes are never labelled with an old version.
        info = _current_info(store, path)
        if failure and start < info["size"]:
            raise failure
    except OSError as error:
        raise _translated(error) from None
    return Reply(info["size"], _version_of(info), data, lookups=1)


def _current_info(store: Any, path: str) -> Mapping[str, Any]:
    store.invalidate_cache(path)
    info: Mapping[str, Any] = store.info(path)
    if info["type"] == "directory":
        raise IsADirectoryError("the path is a folder")
    return info


def _translated(error: OSError) -> Exception:
    if isinstance(error, FileNotFoundError):
        return VideoError("not_found", "the file does not exist")
    if isinstance(error, PermissionError | IsADirectoryError | NotADirectoryError):
        return VideoError("unreadable", redact(f"the file can't be read: {error}"))
    return error


def _version_of(info: Mapping[str, Any]) -> str:
    """An object's size, with the ETag or the nearest equivalent in its fsspec ``info``."""
    keys = ("ETag", "etag", "generation", "md5Hash", "mtime", "last_modified", "modify", "created")
    validator = next((info[key] for key in keys if info.get(key)), "")
    return f"{info['size']}-{validator}"


class _GoogleObject:
    """Looked up once, and again only if a reply is of another generation."""

    def __init__(self, store: Any, path: str, generic: Transport) -> None:
        self._store, self._path, self._generic = store, path, generic
        self._info: Mapping[str, Any] | None = None
        self._looking_up = threading.Lock()

    def __call__(self, start: int, stop: int) -> Reply:
        from gcsfs.retry import HttpError

        try:
            return self._get(start, stop)
        except HttpError as error:
            if error.code == 401:
                raise StorageError(f"gs://{self._path}: the credentials are refused") from None
            raise http_error(int(error.code or 500), "", {}) from None
        except OSError as error:
            if is_forbidden_by_google(error):
                raise http_error(403, "Forbidden", {}) from None
            if str(error).startswith("Forbidden"):
                raise Throttled("the server answered 403, over a quota") from None
            raise _translated(error) from None

    def _get(self, start: int, stop: int) -> Reply:
        with self._looking_up:
            lookups = int(self._info is None)
            info = self._info = self._info or _current_info(self._store, self._path)
        if info.get("storageClass") == "RAPID":  # A zonal bucket is read over gRPC.
            return self._generic(start, stop)
        if start >= info["size"]:
            return Reply(info["size"], _version_of(info), lookups=lookups)
        span = {"Range": f"bytes={start}-{stop - 1}"}
        try:
            headers, data = self._store.call("GET", self._store.url(self._path), headers=span)
        except Exception as error:
            if getattr(error, "code", None) != 416:  # Else it has shrunk.
                raise
            headers, data = {"x-goog-generation": "none"}, b""
        if headers.get("x-goog-generation", info.get("generation")) != info.get("generation"):
            self._info = None
            raise ConnectionError("the object was replaced")  # The retry tells its new version.
        return Reply(info["size"], _version_of(info), data, lookups=lookups)


async def _get_azure(store: Any, path: str, start: int, stop: int) -> Reply:
    from azure.core.exceptions import HttpResponseError

    container, name, version_id = store.split_path(path)
    if not name:
        raise VideoError("unreadable", "the path is a container")
    settings = {"version_id": version_id, "retry_total": 0, "read_timeout": stall_seconds()}
    async with store.service_client.get_blob_client(container, name) as blob:
        try:
            try:
                download = await blob.download_blob(start, stop - start, **settings)
            except HttpResponseError as error:
                if error.status_code != 416:
                    raise
                return Reply((await blob.get_blob_properties(**settings)).size, "")
            data, found = await download.readall(), download.properties
        except HttpResponseError as error:
            code = str(getattr(error, "error_code", None) or "").rpartition(".")[2]
            is_ours = code.replace("_", "").lower() in _AZURE_CREDENTIALS
            if is_ours or error.status_code in (None, 401):
                raise StorageError(f"az://{path}: the credentials are refused ({code})") from None
            if error.status_code in (206, 412):  # It broke off, or was replaced, in mid-reply.
                raise
            raise http_error(error.status_code or 500, error.reason or "", {}) from None
    total = int(found.content_range.rpartition("/")[2])
    return Reply(total, f"{total}-{found.etag}", data)


_AZURE_CREDENTIALS = ("authenticationfailed", "accountisdisabled", "invalidauthenticationinfo")
