"""`ProxyVideo`: gives a video's frames from its proxy, and from its source where that has none."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, cached_property

import numpy as np

from raydecode.errors import VideoError
from raydecode.proxies.encode import Piece
from raydecode.proxies.store import ProxyStore, Record, segment_key, stamp_of
from raydecode.stats import Stats
from raydecode.storage import ByteSource, VideoId
from raydecode.video import convert, scale
from raydecode.video.appearance import Appearance, appearance_of
from raydecode.video.backends import Picture
from raydecode.video.convert import Converted, Converter
from raydecode.video.index import Ints, VideoIndex
from raydecode.video.open_video import Decoded, OpenVideo, Renumbered, timeline_of
from raydecode.video.plan import Cost, cost
from raydecode.video.timeline import Timeline

_SEGMENTS_AHEAD = 8
_log = logging.getLogger("raydecode")
_warned: set[str] = set()

_Share = tuple[Piece | None, Ints]
"""Some consecutive wanted frames, and the piece that has them."""
_Started = tuple[Record | None, list[tuple[_Share, Iterator[Decoded] | None]]]


def note_miss(video: VideoId, reason: str, stats: Stats) -> None:
    stats.proxy_misses += 1
    if reason not in _warned:
        _warned.add(reason)
        _log.warning("%s is read from its source, like any other that %s", video, reason)


class ProxyVideo:
    """Stands in for an `OpenVideo`. Its index and its timeline are the source's.

    A frame that the proxy lacks is asked of the source, so it fails as it would without a proxy.
    """

    def __init__(
        self,
        name: VideoId,
        source: ByteSource,
        index: VideoIndex,
        head: Record,
        store: ProxyStore,
        open_source: Callable[[], OpenVideo],
        stats: Stats,
    ) -> None:
        self.source = source
        self._index, self._timeline = index, timeline_of(index)
        self._name = name
        self._head = head
        self._store = store
        self._open_source = cache(open_source)
        self._converter: Converter = convert.FastRgb(None)
        self._stats = stats
        self._is_renumbered = self._has_missed = False

    @property
    def index(self) -> VideoIndex:
        return self._open_source().index if self._is_renumbered else self._index

    @property
    def timeline(self) -> Timeline:
        return self._open_source().timeline if self._is_renumbered else self._timeline

    @property
    def nbytes(self) -> int:
        fallback = self._open_source().nbytes if self._open_source.cache_info().currsize else 0
        return self._index.nbytes + self._head.data.held_bytes + fallback

    @cached_property
    def appearance(self) -> Appearance:
        return appearance_of(self.source, self._index.survey)

    def use(self, converter: Converter | None) -> None:
        """One without a size gets the proxy's pictures as they are."""
        self._converter = converter or convert.FastRgb(None)

    def close(self) -> None:
        if self._open_source.cache_info().currsize:
            self._open_source().close()
        self._head.data.close()
        self.source.close()

    def decode(self, frames: Ints) -> Iterator[Decoded]:
        """As `OpenVideo.decode`. The proxy's pictures come converted."""
        if self._is_renumbered:
            return self._decode_source(frames)
        waiting = deque(self._by_segment(frames))
        ahead: deque[Future[_Started]] = deque()

        def prefetch() -> None:
            is_fetched = self._store.folder.is_local or self._is_short
            while waiting and len(ahead) < _SEGMENTS_AHEAD and not is_fetched:
                ahead.append(self._store.threads.submit(self._start, waiting.popleft()))

        def run() -> Iterator[Decoded]:
            while ahead or waiting:
                began = time.perf_counter()
                record, started = (
                    ahead.popleft().result() if ahead else self._start(waiting.popleft())
                )
                self._stats.storage_seconds += time.perf_counter() - began
                prefetch()
                try:
                    for share, decoded in started:
                        yield from self._frames_of(share, decoded)
                finally:
                    self._release(record)

        prefetch()
        return run()

    def cost(self, frames: Ints) -> Cost:
        costs = [Cost(0, 0)]
        for some in self._by_segment(frames):
            record = self._record_of(some)
            for piece, wanted in self._shares(record, some):
                own = piece and cost(piece.index, wanted - piece.first)
                costs.append(own or cost(self._index, wanted))
            self._release(record)
        return Cost(*map(sum, zip(*costs, strict=True)))

    def lost(self, frames: Ints) -> dict[int, VideoError]:
        return self._open_source().lost(frames)

    @cached_property
    def _stamp(self) -> int:
        return stamp_of(self._head.source or {})

    @property
    def _is_short(self) -> bool:
        return self._index.num_frames <= self._store.segment_frames

    def _by_segment(self, frames: Ints) -> list[Ints]:
        frames = np.unique(frames)
        cuts = np.flatnonzero(np.diff(frames // self._store.segment_frames)) + 1
        return np.split(frames, cuts) if len(frames) else []

    def _record_of(self, frames: Ints) -> Record | None:
        if self._is_short:
            return self._head
        key = segment_key(self._head.source or {}, int(frames[0]) // self._store.segment_frames)
        return self._store.fetch(key, self._stats, whole=False, stamp=self._stamp)

    def _release(self, record: Record | None) -> None:
        if record and record is not self._head:
            record.data.close()

    def _shares(self, record: Record | None, frames: Ints) -> Iterator[_Share]:
        for piece in filter(self._is_large_enough, record.pieces if record else ()):
            low, high = np.searchsorted(frames, [piece.first, piece.stop])
            if low:
                yield None, frames[:low]
            if high > low:
                yield piece, frames[low:high]
            frames = frames[high:]
        if len(frames):
            yield None, frames

    def _is_large_enough(self, piece: Piece) -> bool:
        whole = convert.upright_shape(piece.source_shape, self._index.survey.stream)
        return bool(
            (np.minimum(self._shape(piece), whole) <= piece.index.survey.picture_size).all()
        )

    def _shape(self, piece: Piece) -> tuple[int, int]:
        if self._converter.size is None:
            return piece.index.survey.picture_size
        return self._converter.output_shape(piece.source_shape, self._index.survey.stream)

    def _start(self, frames: Ints) -> _Started:
        record = self._record_of(frames)

        def decoding(piece: Piece | None, wanted: Ints) -> Iterator[Decoded] | None:
            if not (record and piece):
                return None
            return OpenVideo(record.data, "pyav", self._stats, piece.index).decode(
                wanted - piece.first
            )

        return record, [(share, decoding(*share)) for share in self._shares(record, frames)]

    def _frames_of(self, share: _Share, decoded: Iterator[Decoded] | None) -> Iterator[Decoded]:
        (piece, frames), done = share, 0
        if piece and decoded:
            shape = self._shape(piece)
            for frame, picture in _until_damage(decoded):
                began = time.perf_counter()
                image = scale.resized_in_yuv(picture, shape, self._converter.interpolation)
                self._stats.convert_seconds += time.perf_counter() - began
                yield piece.first + frame, Converted(piece.source_shape, image)
                done += 1
        if done < len(frames):
            yield from self._from_source(frames[done:])

    def _decode_source(self, frames: Ints) -> Iterator[Decoded]:
        self._open_source().use(self._converter)
        return self._open_source().decode(frames)

    def _from_source(self, frames: Ints) -> Iterator[Decoded]:
        try:
            for frame, picture in self._decode_source(frames):
                if not (self._has_missed or isinstance(picture, VideoError)):
                    self._has_missed = True
                    reason = "has frames whose proxy is missing, damaged or too small"
                    note_miss(self._name, reason, self._stats)
                yield frame, picture
        except Renumbered:
            self._is_renumbered = True
            raise


def _until_damage(decoded: Iterator[Decoded]) -> Iterator[tuple[int, Picture]]:
    """A damaged or vanished shard is no fault of the video's."""
    with suppress(VideoError):
        for frame, picture in decoded:
            if isinstance(picture, VideoError):
                return
            yield frame, picture
