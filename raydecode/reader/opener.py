"""Opens videos: from the cache, by a stored index, or from their own bytes."""

from __future__ import annotations

from raydecode.errors import VideoError
from raydecode.indexes import entries
from raydecode.indexes.lookup import StoredIndexes
from raydecode.options import FrameOptions
from raydecode.reader.devices import on_gpu
from raydecode.stats import Stats
from raydecode.storage import ByteSource, VideoId, open_source
from raydecode.storage.folder import Folder
from raydecode.video.backends import BackendName
from raydecode.video.cache import VideoCache
from raydecode.video.index import VideoIndex
from raydecode.video.open_video import OpenVideo


def stored_indexes(options: FrameOptions) -> StoredIndexes | None:
    return StoredIndexes(Folder(options.index, options.storage_options)) if options.index else None


class Opener:
    """Whoever takes a video either puts it back or closes it."""

    def __init__(self, options: FrameOptions, backend: BackendName) -> None:
        self.stats = Stats()
        self._options = options
        self._backend = backend
        self._cache = VideoCache(options.max_open_videos, options.max_cache_bytes)
        self._stored = stored_indexes(options)

    def take(self, key: VideoId, size: int | None = None, pin: bytes | None = None) -> OpenVideo:
        """``pin`` is a packed entry. Any other version of the video is then an error."""
        entry = None if pin is None else entries.unpack(pin)
        if (video := self._cache.take(key)) is not None:
            if entry is None or entries.describes(entry, video.source):
                self.stats.cache_hits += 1
                return video
            video.close()
        search = self._stored.search(key) if self._stored and entry is None else None
        source = open_source(key, self.stats, self._options.storage_options, size)
        try:
            if entry and not entries.describes(entry, source):
                raise VideoError("changed", "the file was replaced after the job was planned")
            known = self._found(search.result(), source) if search else None
        except BaseException:
            source.close()
            raise
        known = entries.index_in(entry) if entry else known
        video = OpenVideo(source, self._backend, self.stats, known)
        return on_gpu(video, self.stats) if self._options.device == "cuda" else video

    def put(self, key: VideoId, video: OpenVideo) -> None:
        self._cache.put(key, video)

    def close(self) -> None:
        self._cache.clear()

    def _found(self, entry: entries.Entry | None, source: ByteSource) -> VideoIndex | None:
        if entry is None:
            return None
        index = entries.index_in(entry) if entries.describes(entry, source) else None
        self.stats.stale_indexes += index is None
        self.stats.index_hits += index is not None
        return index
