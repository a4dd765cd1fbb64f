"""How large videos are, for those whose size the manifest doesn't tell."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from raydecode.errors import OptionError, VideoError
from raydecode.storage.locations import CONNECTIONS, StorageOptions, is_local
from raydecode.storage.retries import with_retries
from raydecode.storage.source import VideoId
from raydecode.storage.transports import transport_for


def sizes_of(videos: Sequence[VideoId], storage_options: StorageOptions | None) -> list[float]:
    """NaN for a video that can't be opened; its actor will say why. An outage raises."""
    if all(is_local(video.uri) for video in videos):
        return [_size(video, storage_options) for video in videos]
    with ThreadPoolExecutor(CONNECTIONS) as threads:
        return list(threads.map(lambda video: _size(video, storage_options), videos))


def _size(video: VideoId, storage_options: StorageOptions | None) -> float:
    try:
        if is_local(video.uri):
            return os.stat(video.uri).st_size - video.offset
        # A signed URL allows no HEAD request.
        get = transport_for(video.uri, storage_options)
        reply = with_retries(lambda: get(0, 1), video)
    except (OSError, ValueError, OptionError, VideoError):
        return math.nan
    if reply.whole:
        reply.whole.close()
    return reply.total - video.offset
