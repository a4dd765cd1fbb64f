"""Opens videos: from the cache, by a proxy or a stored index, or from their own bytes."""

import threading
from collections import OrderedDict
from contextlib import ExitStack, closing
from functools import partial

from raydecode.errors import OptionError, VideoError
from raydecode.manifest.table_videos import TableReader
from raydecode.options.models import FrameOptions, JobOptions, SourceOptions
from raydecode.sampling import Scenes
from raydecode.stats import Stats
from raydecode.storage import ByteSource, Storage, VideoRef
from raydecode.storage.folder import Folder
from raydecode.storage.frame_files import FrameFiles
from raydecode.storage.source import DeferredSource, same_version
from raydecode.storage.urls import is_local, split_topic
from raydecode.storage.zip_member import ZipMember, unzipped
from raydecode.stores import index_store
from raydecode.stores.index_store import Entry, StoredIndexes
from raydecode.stores.proxies.forecast import size_for, what_rules_out
from raydecode.stores.proxies.store import ProxyStore
from raydecode.stores.proxies.video import ProxyVideo, note_miss, warn_once
from raydecode.video.container import webp
from raydecode.video.container.mcap_messages import MAGIC
from raydecode.video.decode import backends
from raydecode.video.decode.backends import BackendName
from raydecode.video.decode.open_video import OpenVideo
from raydecode.video.decode.source import FrameSource
from raydecode.video.index.model import LOG, VideoIndex

_MOST_CHECKED = 200_000
"""About 50 MB of remembered versions. Later videos are looked at each time."""


def stored_indexes(options: FrameOptions) -> StoredIndexes | None:
    return StoredIndexes(Folder(options.index, options.storage_options)) if options.index else None


def stored_proxies(options: FrameOptions) -> ProxyStore | None:
    if not options.proxies:
        return None
    store = ProxyStore(options.proxies, options.storage_options)
    side = options.shorter_side
    if side is None or side > store.size:
        what = f"a shorter side of {side}" if side else "full-size frames"
        other = f"build proxies at size {size_for(options)}, " if side else ""
        raise OptionError(
            f"{store.folder} holds proxies of size {store.size}, which {what} would enlarge; give "
            f"a size up to {store.size}, {other}or leave out proxies"
        )
    if (suited := size_for(options)) > store.size and not what_rules_out(options):
        warn_once(
            f"{store.folder} holds proxies of size {store.size}, so the smaller random crops "
            f"come from the sources; for nine in ten by proxy, build them at size {suited}"
        )
    return store


def check_folders(options: FrameOptions) -> None:
    """Raises in the driver, not in every worker, if the index or the proxies won't do."""
    stored_indexes(options)
    stored_proxies(options)


def frame_source(
    name: VideoRef,
    source: ByteSource,
    options: SourceOptions,
    backend: BackendName,
    stats: Stats,
    known: VideoIndex | None = None,
) -> FrameSource:
    """Opens a video's bytes as the kind of `FrameSource` that suits them, which then owns them.

    ``known`` is their index, if one is stored. Otherwise they are indexed now.
    """
    stream = getattr(options, "stream_index", None)
    # Cuts are found in the CPU's pictures, so that they are the same on any device.
    finds_cuts = isinstance(getattr(options, "sample", None), Scenes)
    with ExitStack() as undo:
        undo.callback((source := unzipped(name, source)).close)
        video: FrameSource
        if isinstance(source, FrameFiles):
            from raydecode.video.decode.images import folder_of_frames  # It imports Pillow.

            video = folder_of_frames(source, stream, known, stats)
        elif (kind := known.survey.stream.container if known else _kind_of(source)) == LOG:
            from raydecode.video.decode.logged_video import open_topic  # It needs an extra.

            topic, is_auto = split_topic(name.uri)[1], options.backend == "auto"
            video = open_topic(
                source, topic, stream, known, backend, is_auto, options.threads, stats
            )
            if options.needs_keyframes:
                video.find_keyframes()
        elif kind == "webp":
            from raydecode.video.decode.animated_webp import AnimatedWebp  # It imports Pillow.

            video = AnimatedWebp(source, webp.survey(source, stream), stats)
        elif (device := options.gpu) and not finds_cuts:
            from raydecode.video.decode.gpu_video import GpuVideo  # It imports torch.

            video = GpuVideo(name, device, source, backend, stats, known, options.threads, stream)
        else:
            try:
                video = opened = OpenVideo(source, backend, stats, known, options.threads, stream)
            except VideoError as error:
                if error.kind == "not_a_video" and isinstance(source, ZipMember):
                    source.check_header()
                raise
            opened.takes_quickest = options.backend == "auto"
        undo.pop_all()
    return video


def _kind_of(source: ByteSource) -> str | None:
    """The container, if it is one that FFmpeg can't open."""
    if source.read(0, len(MAGIC)) == MAGIC:
        return LOG
    return "webp" if webp.is_webp(source) else None


class Opener:
    """Lends out open videos. Whoever takes one must put it back or close it."""

    def __init__(
        self, options: FrameOptions, backend: BackendName, storage: Storage | None = None
    ) -> None:
        self.stats = Stats()
        self.storage = storage or Storage(options.storage_options, image_fps=options.image_fps)
        self._options = options
        self._backend = backend
        self._proxies = stored_proxies(options)
        self._cache = VideoCache(options.max_open_videos, options.max_cache_bytes)
        self._stored = stored_indexes(options)
        self.checked: dict[bytes, tuple[int, str]] = {}
        """In a job: by its key, the size and version that a remote video with a proxy has had."""

    def is_remote(self, key: VideoRef) -> bool:
        is_here = is_local(key.uri) and is_local(self._options.proxies or key.uri)
        return key.is_in_file and not is_here

    def take(
        self,
        key: VideoRef,
        size: int | None = None,
        content_version: str | None = None,
        *,
        required: Entry | None = None,
        hint: Entry | None = None,
        tables: TableReader | None = None,
    ) -> FrameSource:
        """Lends a video: from the cache, or else opened by its proxy or from its own bytes.

        Args:
            key: The video.
            size: Its length in bytes, if known.
            content_version: The version that the file must have. Another is a ``changed`` error.
            required: The index entry by which the plan split it. It sets ``content_version``.
            hint: An index entry to use if it still describes the file.
            tables: Reads the videos whose bytes lie in a manifest's rows.
        """
        content_version = required["file_version"] if required else content_version
        if (video := self._cache.take(key)) is not None:
            with ExitStack() as undo:
                undo.callback(video.close)
                if self._is_current(key, video.source, content_version):
                    undo.pop_all()
                    self.stats.cache_hits += 1
                    return video
        if not key.is_in_file:
            source = tables.source(key, self.stats) if tables else key.given
            if not (source and source.size):
                raise VideoError("empty_file", "it has no bytes")
            return frame_source(key, source, self._options, self._backend, self.stats)
        if self._proxies and (video := self._by_proxy(self._proxies, key, size, content_version)):
            if not required or video.index.num_frames == required["num_frames"]:
                return video
            video.close()
        return self._open_video(key, size, content_version, required, hint)

    def _is_current(self, key: VideoRef, held: ByteSource, content_version: str | None) -> bool:
        """Whether a cached video is the version that was planned, or else the one that is there.

        The cache has looked at a local file. A remote one costs a request for its first byte.
        """
        if content_version is not None:
            return same_version(content_version, held.content_version)
        if is_local(key.uri) or index_store.key_of(key) in self.checked:
            return True
        if not held.version.partition("-")[2]:  # The server gives no ETag and no date.
            return False
        with closing(self._open(key, None, None, head_bytes=1)) as now:
            return now.version == held.version

    def _by_proxy(
        self, store: ProxyStore, key: VideoRef, size: int | None, content_version: str | None
    ) -> ProxyVideo | None:
        """Opens a video by its proxy. None, with a warning, if it has none that suits the job."""
        if option := what_rules_out(self._options):
            note_miss(key, f"is wanted with {option}, which a proxy would change", self.stats)
            return None
        fetch = partial(store.head_of, key, self.stats, whole=True)
        wait = fetch if store.folder.is_local else store.threads.submit(fetch).result
        with ExitStack() as undo:
            source = undo.enter_context(closing(self._looked_at(key, size, content_version)))
            if not ((head := wait()) and (entry := head.source)):
                note_miss(key, "has no proxy", self.stats)
                return None
            undo.callback(head.data.close)
            if not (index := index_store.index_for(entry, source)):
                note_miss(key, "has changed since its proxy was built", self.stats)
                return None
            if self._options.stream_index not in (store.stream_index, index.survey.stream.number):
                note_miss(key, "has a proxy of another stream", self.stats)
                return None
            undo.pop_all()
        self.stats.proxy_hits += 1

        def fall_back() -> FrameSource:
            return self._open_video(key, size, source.content_version, None, entry)

        return ProxyVideo(key, unzipped(key, source), index, head, store, fall_back, self.stats)

    def _looked_at(self, key: VideoRef, size: int | None, version: str | None) -> ByteSource:
        """Opens a video only to learn its version. A job asks a store for that just once."""
        if is_local(key.uri) or not isinstance(self._options, JobOptions):
            return self._open(key, size, version, head_bytes=1)
        known = self.checked.get(name := index_store.key_of(key))
        if known and same_version(version or known[1], known[1]):
            return DeferredSource(*known, partial(self._open, key, size, known[1], head_bytes=1))
        source = self._open(key, size, version, head_bytes=1)
        if len(self.checked) < _MOST_CHECKED:
            self.checked[name] = source.size, source.version
        return source

    def _open_video(
        self,
        key: VideoRef,
        size: int | None,
        content_version: str | None,
        required: Entry | None,
        hint: Entry | None,
    ) -> FrameSource:
        """Opens a video from its own bytes, with a given or stored index if one still holds."""
        search = self._stored.search(key) if self._stored and not (required or hint) else None
        source = self._open(key, size, content_version)
        try:
            known = self._index_in(search.result() if search else hint, source)
            if required and not index_store.omits_the_header(required, source):
                known = index_store.index_in(required)
        except BaseException:
            source.close()
            raise
        return frame_source(key, source, self._options, self._backend, self.stats, known)

    def put(self, key: VideoRef, video: FrameSource) -> None:
        """Takes back a video that `take` lent, and keeps it open if the cache has room."""
        if key.is_in_file:
            self._cache.put(key, video)
        else:
            video.close()  # The same row of another table would have this key.

    def close(self) -> None:
        self._cache.clear()

    def _open(
        self, key: VideoRef, size: int | None, version: str | None, head_bytes: int | None = None
    ) -> ByteSource:
        """Opens a video's bytes. Raises a ``changed`` error if they aren't of this ``version``."""
        try:
            source = self.storage.open(key, self.stats, size, head_bytes, version)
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
        self.checked.pop(index_store.key_of(key), None)
        raise VideoError("changed", "the file was replaced after the job was planned")

    def _was_replaced(self, key: VideoRef, version: str) -> bool:
        found = self.storage.content_versions_of([key.uri])
        return not same_version(found.get(key.uri, version), version)

    def _index_in(self, entry: Entry | None, source: ByteSource) -> VideoIndex | None:
        if entry is None:
            return None
        index = index_store.index_for(entry, source)
        self.stats.stale_indexes += index is None
        self.stats.index_hits += index is not None
        return index


def choose_backend(options: SourceOptions) -> BackendName:
    """The back end to decode with. Raises `BackendError` unless it and the device work here."""
    if options.gpu:
        backends.choose("torchcodec")
        from raydecode.video.decode.backends import nvdec_decoder

        nvdec_decoder.self_test(options.gpu)
    return backends.choose(options.decoder)


class VideoCache:
    """An LRU cache, bounded in count and in bytes. It closes what it evicts.

    A video is taken out while in use and put back after, so threads never share a decoder.
    """

    def __init__(self, max_videos: int, max_bytes: int) -> None:
        self._max_videos = max_videos
        self._max_bytes = max_bytes
        self._videos: OrderedDict[VideoRef, tuple[FrameSource, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def take(self, key: VideoRef) -> FrameSource | None:
        """Remove and return the open video, if cached. Either way, a slot is freed for it."""
        with self._lock:
            video = self._remove(key)
            if video is not None and video.source.is_stale():
                video.close()
                video = None
            self._shrink(self._max_videos - 1)
            return video

    def put(self, key: VideoRef, video: FrameSource) -> None:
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

    def _remove(self, key: VideoRef) -> FrameSource | None:
        video, size = self._videos.pop(key, (None, 0))
        self._bytes -= size
        return video

    def _shrink(self, count: int) -> None:
        while len(self._videos) > count or self._bytes > self._max_bytes:
            _, (video, size) = self._videos.popitem(last=False)
            self._bytes -= size
            video.close()
