"""Reads and writes bytes, in local files and on any fsspec store.

`Storage` opens a job's videos. `folder.Folder` reads and writes whole files. `secrets` has the one
rule for what in a URL may never be stored or printed.
"""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from raydecode.errors import OptionError, VideoError
from raydecode.stats import Stats
from raydecode.storage.frame_files import USUAL_FPS, FrameFiles, may_be_folder, names_frames
from raydecode.storage.source import ByteSource, LocalSource, VideoRef, content_version_at
from raydecode.storage.urls import StorageOptions, chain_problem, is_local, local_path, split_topic

if TYPE_CHECKING:  # The modules for remote stores load fsspec, so they are imported when needed.
    from raydecode.storage.hosts import Hosts

__all__ = ["ByteSource", "Storage", "VideoRef"]


@dataclass(frozen=True, repr=False)
class Storage:
    """A job's access to its videos: its credentials, and what it knows of their hosts.

    Threads may share one, and it can be sent to a worker.
    """

    options: StorageOptions | None = None
    """The ``storage_options``. `credentials` says which host gets which of them."""
    witnesses: tuple[str, ...] = ()
    """URLs on some of the job's hosts, by which `hosts` tells a dead host from an outage."""
    image_fps: float = USUAL_FPS
    """The rate of a folder of frames."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.options, self.witnesses, self.image_fps)

    @cached_property
    def hosts(self) -> "Hosts":
        from raydecode.storage.hosts import Hosts

        return Hosts(self.options, self.witnesses)

    def open(
        self,
        video: VideoRef,
        stats: Stats,
        size_hint: int | None = None,
        head_bytes: int | None = None,
        version: str | None = None,
    ) -> ByteSource:
        """Opens a video's bytes. A local ``uri`` must be a plain path.

        ``size_hint`` is the video's likely size, which saves a round trip. ``head_bytes`` is how
        much to fetch now, for a caller that won't look for a container's header. ``version`` is the
        one that the caller needs and will check, which may save a look-up.
        """
        if problem := chain_problem(video.uri):
            raise VideoError("unreadable", problem)
        if (file := split_topic(video.uri)[0]) != video.uri:
            video = replace(video, uri=file)
        is_whole = not (video.offset or video.length)
        if is_whole and names_frames(video.uri):
            return self._frames(video.uri, stats)
        try:
            return self._file(video, stats, size_hint, head_bytes, version)
        except VideoError as error:
            if error.kind == "not_found" and is_whole and may_be_folder(video.uri):
                try:
                    return self._frames(video.uri, stats)
                except VideoError as other:
                    raise error if other.kind in ("not_found", "unreadable") else other from None
            raise

    def _frames(self, uri: str, stats: Stats) -> FrameFiles:
        def whole(file: VideoRef, size: int) -> ByteSource:
            return self._file(file, stats, size, size, None)

        return FrameFiles(uri, self.image_fps, self.options, whole, stats)

    def _file(
        self,
        video: VideoRef,
        stats: Stats,
        size_hint: int | None,
        head_bytes: int | None,
        version: str | None,
    ) -> ByteSource:
        if is_local(video.uri):
            return LocalSource(video, stats)
        from raydecode.storage.remote import RemoteSource

        return RemoteSource(video, stats, self.options, size_hint, self.hosts, head_bytes, version)

    def sizes_of(self, uris: Iterable[str]) -> dict[str, int]:
        """Each file's size, without opening it as a video.

        A file that can't be opened, or whose host is dead, is left out: its reader will say why. An
        outage raises.
        """
        return self._look_up(uris, wants_version=False)

    def content_versions_of(self, uris: Iterable[str]) -> dict[str, str]:
        """Each file's `ByteSource.content_version`. Files are left out as in `sizes_of`."""
        return self._look_up(uris, wants_version=True)

    def _look_up(self, uris: Iterable[str], wants_version: bool) -> dict[str, Any]:
        from raydecode.storage.filesystems import CONNECTIONS
        from raydecode.storage.transports import transport_for

        hosts = self.hosts

        def look(uri: str) -> str | int | None:
            uri = split_topic(uri)[0]
            try:
                if names_frames(uri):
                    frames = self._frames(uri, Stats())
                    return frames.content_version if wants_version else frames.size
                if is_local(uri):
                    path = local_path(uri)
                    return content_version_at(path) if wants_version else os.path.getsize(path)
                # A signed URL allows no HEAD request.
                get = transport_for(uri, self.options, downloads=wants_version)
                reply = hosts.request(uri, lambda: get(0, 1), uri)
            except (OSError, ValueError, OptionError, VideoError):
                return None
            if reply.whole:
                reply.whole.close()
            return reply.version if wants_version else reply.total

        distinct = list(set(filter(None, uris)))
        with ThreadPoolExecutor(CONNECTIONS) as threads:
            found = (map if all(map(is_local, distinct)) else threads.map)(look, distinct)
            return {
                uri: fact for uri, fact in zip(distinct, found, strict=True) if fact is not None
            }
