"""Reads files of a repository on the Hugging Face Hub, within the Hub's rate limits.

The Hub *resolves* a file to a signed URL on its CDN, whose content never changes. It counts those
requests, and not the CDN's, so the videos in one file share a resolution.
"""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from raydecode.errors import StorageError, VideoError
from raydecode.storage.credentials import options_for
from raydecode.storage.filesystems import filesystem
from raydecode.storage.replies import Refused, Reply, Transport, Unauthorized, http_error
from raydecode.storage.retry import OverQuota, Throttled
from raydecode.storage.source import same_version
from raydecode.storage.urls import StorageOptions, host_of

Web = Callable[[str, StorageOptions | None], Transport]
"""Gives the transport of a web URL."""

SHARED_SECONDS = 30
"""For how long the parts of a file share a resolution, if no plan says which version they need."""


@dataclass(frozen=True)
class _Resolution:
    url: str
    options: StorageOptions | None
    version: str
    made_at: float = field(default_factory=time.monotonic)


@dataclass
class _Latest:
    """The last resolution of a file in this process."""

    resolution: _Resolution | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@lru_cache(4096)
def _latest(pid: int, options: str, uri: str) -> _Latest:
    return _Latest()


_stores: dict[tuple[int, str], Any] = {}
"""fsspec has one for each thread, and each would ask the Hub whether the repository exists."""


class HubFile:
    """The `Transport` of one file. `transport_for` explains ``version`` and ``is_part``."""

    def __init__(
        self, uri: str, options: StorageOptions | None, web: Web, version: str | None, is_part: bool
    ) -> None:
        key = os.getpid(), repr(options_for(uri, options))
        self._store = _stores.get(key) or _stores.setdefault(key, filesystem(uri, options)[0])
        self._latest = _latest(*key, uri)
        self._uri, self._web, self._version, self._is_part = uri, web, version, is_part
        self._resolved: tuple[_Resolution, Transport] | None = None

    def __call__(self, start: int, stop: int) -> Reply:
        try:
            return self._get(start, stop)
        except Throttled as error:
            raise OverQuota(str(error), error.retry_after) from None

    def _get(self, start: int, stop: int) -> Reply:
        latest, is_new = self._latest, False
        with latest.lock:
            if self._resolved is None:
                if not (found := latest.resolution) or not self._will_do(found):
                    found = latest.resolution = self._resolve()
                    is_new = True
                self._resolved = found, self._web(found.url, found.options)
            found, get = self._resolved
        try:
            return replace(get(start, stop), version=found.version, lookups=int(is_new))
        except (Refused, Unauthorized):
            with latest.lock:
                self._resolved = None
                if latest.resolution is found:
                    latest.resolution = None
            if is_new:
                raise
            raise ConnectionError("the file's signed URL has expired") from None

    def _will_do(self, found: _Resolution) -> bool:
        if self._version:
            return same_version(found.version, self._version)
        return self._is_part and time.monotonic() - found.made_at < SHARED_SECONDS

    def _resolve(self) -> _Resolution:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
        from huggingface_hub.utils import build_hf_headers

        endpoint, token = self._store.endpoint, self._store.token
        try:
            place = self._store.resolve_path(self._uri)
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
                    f"{self._uri}: the repository is gated or private; accept its terms, "
                    "and set HF_TOKEN"
                ) from None
            raise http_error(reply.status_code, "", reply.headers) from None
        except FileNotFoundError:
            raise VideoError("not_found", "the file does not exist") from None
        version = f"{found.size}-{found.etag}"
        if host_of(found.location) != host_of(endpoint):  # The token is for the Hub alone.
            return _Resolution(found.location, None, version)
        options = {"headers": build_hf_headers(token=token)}
        return _Resolution(url(revision=found.commit_hash), options, version)
