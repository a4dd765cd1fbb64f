"""Opens videos: from the cache, by a stored index, or from their own bytes."""

from __future__ import annotations

from raydecode.errors import VideoError
from raydecode.indexes import entries
from raydecode.indexes.lookup import StoredIndexes
from raydecode.options import FrameOptions
from raydecode.reader.devices import on_gpu
from raydecode.stats import Stats
from raydecode.storage import ByteSource, VideoId, content_versions_of, open_source
from raydecode.storage.folder import Folder
from raydecode.video.backends import BackendName
from raydecode.video.index import VideoIndex
from raydecode.video.open_video import OpenVideo, VideoCache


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

    def take(
        self,
        key: VideoId,
        size: int | None = None,
        pin: str | None = None,
        packed: bytes | None = None,
    ) -> OpenVideo:
        """Given a ``pin`` or a ``packed`` entry, any other version of the file is an error."""
        entry = None if packed is None else entries.unpack(packed)
        pin = entry["file_version"] if entry else pin
        if (video := self._cache.take(key)) is not None:
            if pin is None or pin == video.source.content_version:
                self.stats.cache_hits += 1
                return video
            video.close()
        search = self._stored.search(key) if self._stored and entry is None else None
        source = self._open(key, size, pin)
        try:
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

    def _open(self, key: VideoId, size: int | None, pin: str | None) -> ByteSource:
        try:
            source = open_source(key, self.stats, self._options.storage_options, size)
        except VideoError as error:
            # A byte range may lie outside the file only because the file has shrunk.
            if not (pin and error.kind == "bad_byte_range" and self._is_other(key, pin)):
                raise
        else:
            if pin is None or pin == source.content_version:
                return source
            source.close()
        raise VideoError("changed", "the file was replaced after the job was planned")

    def _is_other(self, key: VideoId, pin: str) -> bool:
        return (
            content_versions_of([key.uri], self._options.storage_options).get(key.uri, pin) != pin
        )

    def _found(self, entry: entries.Entry | None, source: ByteSource) -> VideoIndex | None:
        if entry is None:
            return None
        index = entries.index_in(entry) if entries.describes(entry, source) else None
        self.stats.stale_indexes += index is None
        self.stats.index_hits += index is not None
        return index
