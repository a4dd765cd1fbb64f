"""A least-recently-used cache of open videos."""

from __future__ import annotations

import threading
from collections import OrderedDict

from raydecode.storage.source import VideoId
from raydecode.video.open_video import OpenVideo


class VideoCache:
    """Bounded in count and in bytes. It closes what it evicts.

    A video is taken out while in use and put back after, so threads never share a decoder.
    """

    def __init__(self, max_videos: int, max_bytes: int) -> None:
        self._max_videos = max_videos
        self._max_bytes = max_bytes
        self._videos: OrderedDict[VideoId, tuple[OpenVideo, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._videos)

    def __contains__(self, key: VideoId) -> bool:
        return key in self._videos

    def take(self, key: VideoId) -> OpenVideo | None:
        """The open video, or None and room for it."""
        with self._lock:
            video = self._remove(key)
            if video is not None and video.source.is_stale():
                video.close()
                video = None
            self._shrink(self._max_videos - 1)
            return video

    def put(self, key: VideoId, video: OpenVideo) -> None:
        with self._lock:
            if (other := self._remove(key)) is not None:
                other.close()
            if video.nbytes > self._max_bytes:
                video.close()
                return
            self._videos[key] = video, video.nbytes
            self._bytes += video.nbytes
            self._shrink(self._max_videos)

    def clear(self) -> None:
        with self._lock:
            self._shrink(0)

    def _remove(self, key: VideoId) -> OpenVideo | None:
        video, size = self._videos.pop(key, (None, 0))
        self._bytes -= size
        return video

    def _shrink(self, count: int) -> None:
        while len(self._videos) > count or self._bytes > self._max_bytes:
            _, (video, size) = self._videos.popitem(last=False)
            self._bytes -= size
            video.close()
