"""Opens videos: from the cache, by a stored index or from their own bytes, on CPU or GPU."""

from raydecode import index_store
from raydecode.errors import VideoError
from raydecode.index_store import Entry, StoredIndexes
from raydecode.options.models import FrameOptions
from raydecode.stats import Stats
from raydecode.storage import ByteSource, VideoId, content_versions_of, open_source
from raydecode.storage.folder import Folder
from raydecode.storage.hosts import Hosts
from raydecode.storage.source import same_version
from raydecode.video import backends
from raydecode.video.backends import BackendName
from raydecode.video.index import VideoIndex
from raydecode.video.open_video import OpenVideo, VideoCache


def stored_indexes(options: FrameOptions) -> StoredIndexes | None:
    return StoredIndexes(Folder(options.index, options.storage_options)) if options.index else None


class Opener:
    """Lends out open videos. Whoever takes one must put it back or close it."""

    def __init__(self, options: FrameOptions, backend: BackendName) -> None:
        self.stats = Stats()
        self.hosts = Hosts(options.storage_options)
        self._options = options
        self._backend = backend
        self._cache = VideoCache(options.max_open_videos, options.max_cache_bytes)
        self._stored = stored_indexes(options)

    def take(
        self,
        key: VideoId,
        size: int | None = None,
        content_version: str | None = None,
        *,
        required: Entry | None = None,
        hint: Entry | None = None,
    ) -> OpenVideo:
        """Given a ``content_version``, any other version of the file is a ``changed`` error.

        A ``required`` index entry is used, and sets the content version. A ``hint`` is used if it
        still describes the file, as an entry of the stored index would be.
        """
        content_version = required["file_version"] if required else content_version
        if (video := self._cache.take(key)) is not None:
            if content_version is None or same_version(
                content_version, video.source.content_version
            ):
                self.stats.cache_hits += 1
                return video
            video.close()
        search = self._stored.search(key) if self._stored and not (required or hint) else None
        source = self._open(key, size, content_version)
        try:
            known = self._index_in(search.result() if search else hint, source)
            if required and not index_store.omits_the_header(required, source):
                known = index_store.index_in(required)
        except BaseException:
            source.close()
            raise
        if self._options.device == "cpu":
            return OpenVideo(source, self._backend, self.stats, known)
        from raydecode.video.gpu_video import GpuVideo  # It imports torch.

        return GpuVideo(key, source, self._options.device, self.stats, known)

    def put(self, key: VideoId, video: OpenVideo) -> None:
        self._cache.put(key, video)

    def close(self) -> None:
        self._cache.clear()

    def _open(self, key: VideoId, size: int | None, version: str | None) -> ByteSource:
        try:
            source = open_source(key, self.stats, self._options.storage_options, size, self.hosts)
        except VideoError as error:
            # A byte range may lie outside the file only because the file has shrunk.
            if not (
                version and error.kind == "bad_byte_range" and self._was_replaced(key, version)
            ):
                raise
        else:
            if version is None or same_version(version, source.content_version):
                return source
            source.close()
        raise VideoError("changed", "the file was replaced after the job was planned")

    def _was_replaced(self, key: VideoId, version: str) -> bool:
        found = content_versions_of([key.uri], self._options.storage_options)
        return not same_version(found.get(key.uri, version), version)

    def _index_in(self, entry: Entry | None, source: ByteSource) -> VideoIndex | None:
        if entry is None:
            return None
        index = index_store.index_in(entry) if index_store.describes(entry, source) else None
        self.stats.stale_indexes += index is None
        self.stats.index_hits += index is not None
        return index


def choose_backend(options: FrameOptions) -> BackendName:
    """Raises `BackendError` unless the decoder and the device work in this process."""
    if options.device == "cpu":
        return backends.choose(options.backend)
    backend = backends.choose("torchcodec")
    from raydecode.video.backends import nvdec_decoder

    nvdec_decoder.self_test(options.device)
    return backend
