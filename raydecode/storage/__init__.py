"""Reads byte ranges of local files and of objects on any fsspec store.

`open_source` opens one video's bytes. `folder.Folder` reads and writes whole files.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from raydecode.errors import OptionError, VideoError
from raydecode.stats import Stats
from raydecode.storage.file_names import local_path
from raydecode.storage.source import ByteSource, LocalSource, VideoId, content_version_of
from raydecode.storage.urls import StorageOptions, chain_problem, is_local

if TYPE_CHECKING:
    from raydecode.storage.hosts import Hosts
    from raydecode.storage.replies import Reply

__all__ = ["ByteSource", "VideoId", "content_versions_of", "open_source", "sizes_of"]


def open_source(
    video: VideoId,
    stats: Stats,
    storage_options: StorageOptions | None = None,
    size_hint: int | None = None,
    hosts: Hosts | None = None,
    head_bytes: int | None = None,
    version: str | None = None,
) -> ByteSource:
    """Open a video's bytes. A local ``uri`` must be a plain path.

    ``size_hint`` is the video's likely size, from a listing or a manifest. It saves a round trip.
    ``hosts`` are the job's. Without them, a host that doesn't answer is an outage.
    ``head_bytes`` is how much to fetch now, for a caller that won't look for a container's header.
    ``version`` is the one that the caller needs, and will check. It may save a look-up.
    """
    if problem := chain_problem(video.uri):
        raise VideoError("unreadable", problem)
    if is_local(video.uri):
        return LocalSource(video, stats)
    from raydecode.storage.remote import RemoteSource

    return RemoteSource(video, stats, storage_options, size_hint, hosts, head_bytes, version)


T = TypeVar("T")


def sizes_of(
    uris: Iterable[str], storage_options: StorageOptions | None, witnesses: Iterable[str] = ()
) -> dict[str, int]:
    """Each file's size, without opening it as a video.

    A file that can't be opened, or whose host is dead, is left out; its reader will say why. An
    outage raises. `hosts` explains ``witnesses``.
    """
    return _of_each(
        uris, storage_options, witnesses, os.path.getsize, lambda r: r.total, downloads=False
    )


def content_versions_of(
    uris: Iterable[str], storage_options: StorageOptions | None, witnesses: Iterable[str] = ()
) -> dict[str, str]:
    """Each file's `ByteSource.content_version`. Files are left out as in `sizes_of`."""
    return _of_each(
        uris, storage_options, witnesses, _content_version, lambda r: r.version, downloads=True
    )


def _content_version(path: str) -> str:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe would block.
    try:
        return content_version_of(descriptor)
    finally:
        os.close(descriptor)


def _of_each(
    uris: Iterable[str],
    storage_options: StorageOptions | None,
    witnesses: Iterable[str],
    of_path: Callable[[str], T],
    of_reply: Callable[[Reply], T],
    *,
    downloads: bool,
) -> dict[str, T]:
    # Imported here, so that importing this package doesn't load fsspec.
    from raydecode.storage.filesystems import CONNECTIONS
    from raydecode.storage.hosts import Hosts
    from raydecode.storage.transports import transport_for

    hosts = Hosts(storage_options, witnesses)

    def look(uri: str) -> T | None:
        try:
            if is_local(uri):
                return of_path(local_path(uri))
            # A signed URL allows no HEAD request.
            get = transport_for(uri, storage_options, downloads=downloads)
            reply = hosts.request(uri, lambda: get(0, 1), uri)
        except (OSError, ValueError, OptionError, VideoError):
            return None
        if reply.whole:
            reply.whole.close()
        return of_reply(reply)

    distinct = list(set(uris))
    with ThreadPoolExecutor(CONNECTIONS) as threads:
        found = map(look, distinct) if all(map(is_local, distinct)) else threads.map(look, distinct)
        return {uri: fact for uri, fact in zip(distinct, found, strict=True) if fact is not None}
