"""Byte ranges of local files and of objects on any fsspec store."""

from __future__ import annotations

from raydecode.stats import Stats
from raydecode.storage.source import ByteSource, LocalSource, VideoId
from raydecode.storage.urls import StorageOptions, is_local

__all__ = ["ByteSource", "VideoId", "open_source"]


def open_source(
    video: VideoId,
    stats: Stats,
    storage_options: StorageOptions | None = None,
    size_hint: int | None = None,
) -> ByteSource:
    """Open a video's bytes. A local ``uri`` must be a plain path.

    ``size_hint`` is the video's likely size, from a listing or a manifest. It saves a round trip.
    """
    if is_local(video.uri):
        return LocalSource(video, stats)
    from raydecode.storage.remote import RemoteSource

    return RemoteSource(video, stats, storage_options, size_hint)
