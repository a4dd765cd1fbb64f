"""Range requests on Google Cloud Storage, Azure, the Hugging Face Hub and any other fsspec store.

fsspec's own calls need a second request for each range, to learn the object's version, and their
errors don't tell a forbidden object from an outage. So the three named stores have code of their
own. Their libraries are optional, and imported where they are used.
"""

import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from fsspec.asyn import sync

from raydecode.errors import StorageError, VideoError
from raydecode.storage.filesystems import filesystem
from raydecode.storage.replies import Refused, Reply, Transport, Unauthorized, http_error
from raydecode.storage.retry import Throttled, stall_seconds
from raydecode.storage.urls import StorageOptions, host_of, protocol_of, redact

Web = Callable[[str, StorageOptions | None], Transport]
"""Gives the transport of a web URL."""


def other_transport(uri: str, storage_options: StorageOptions | None, web: Web) -> Transport:
    protocol, generic = protocol_of(uri), partial(_get_any, uri, storage_options)
    if protocol in ("gs", "gcs"):
        return _GoogleObject(*filesystem(uri, storage_options), generic)
    if protocol in ("az", "abfs", "abfss"):
        store, path = filesystem(uri, storage_options)
        return partial(sync, store.loop, _get_azure, store, path)
    if protocol == "hf" and not uri.startswith("hf://buckets/"):
        return _HubFile(*filesystem(uri, storage_options), web)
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
            if not str(error).startswith("Forbidden"):  # gcsfs has no type for a 403.
                raise _translated(error) from None
            if re.search(r"(?i)rate ?limit|quota", str(error).partition("\n")[2]):
                raise Throttled("the server answered 403, over a quota") from None
            raise http_error(403, "Forbidden", {}) from None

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


class _HubFile:
    """Resolved once, to a URL whose content never changes, and again when that URL expires."""

    def __init__(self, store: Any, path: str, web: Web) -> None:
        self._store, self._path, self._web = store, path, web
        self._resolved: tuple[Transport, str] | None = None
        self._resolving = threading.Lock()

    def __call__(self, start: int, stop: int) -> Reply:
        with self._resolving:
            is_new = self._resolved is None
            get, version = self._resolved = self._resolved or self._resolve()
        try:
            return replace(get(start, stop), version=version, lookups=int(is_new))
        except (Refused, Unauthorized):
            if is_new:
                raise
            self._resolved = None
            raise ConnectionError("the file's signed URL has expired") from None

    def _resolve(self) -> tuple[Transport, str]:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
        from huggingface_hub.utils import build_hf_headers

        endpoint, token = self._store.endpoint, self._store.token
        try:
            place = self._store.resolve_path(self._path)
            url = partial(
                hf_hub_url,
                place.repo_id,
                place.path_in_repo,
                repo_type=place.repo_type,
                endpoint=endpoint,
            )
            found = get_hf_file_metadata(url(revision=place.revision), token, endpoint=endpoint)
        except HfHubHTTPError as error:
            reply = error.response
            if isinstance(error, GatedRepoError) or reply.status_code == 401:
                raise StorageError(
                    f"hf://{self._path}: the repository is gated or private; accept its terms, "
                    "and set HF_TOKEN"
                ) from None
            raise http_error(reply.status_code, "", reply.headers) from None
        except OSError as error:
            raise _translated(error) from None
        version = f"{found.size}-{found.etag}"
        if host_of(found.location) != host_of(endpoint):  # The token is for the Hub alone.
            return self._web(found.location, None), version
        headers = build_hf_headers(token=token)
        return self._web(url(revision=found.commit_hash), {"headers": headers}), version
