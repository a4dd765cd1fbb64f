"""`ProxyVideo`: gives a video's frames from its proxy, and from its source where that has none."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from raydecode.errors import VideoError
from raydecode.stats import Stats
from raydecode.storage import ByteSource, VideoRef
from raydecode.stores.proxies import quality
from raydecode.stores.proxies.encode import Piece
from raydecode.stores.proxies.quality import Shape, View
from raydecode.stores.proxies.store import ProxyStore, Record, segment_key, stamp_of
from raydecode.video.container.appearance import Appearance, appearance_of
from raydecode.video.decode.open_video import Decoded, OpenVideo, Renumbered, timeline_of
from raydecode.video.index.model import Ints, VideoIndex
from raydecode.video.index.plan import Cost, cost
from raydecode.video.index.timeline import Timeline
from raydecode.video.pixels import convert, hdr
from raydecode.video.pixels.convert import Converted, Converter

_SEGMENTS_AHEAD = 8
_log = logging.getLogger("raydecode")
_warned: set[str] = set()

Views = Callable[[Ints, Shape], Iterable[tuple[View, Ints]]]
"""Takes frames and their shape before the crop. Gives each view, and which of them it is of."""
_Started = tuple[Record | None, Ints, list[tuple[Piece, Ints, Iterator[Decoded]]]]
"""A segment's record, its wanted frames, and those that each piece is decoding."""


def whole_views(frames: Ints, shape: Shape) -> Iterator[tuple[View, Ints]]:
    yield View(shape), frames


def note_miss(video: VideoRef, reason: str, stats: Stats) -> None:
    stats.proxy_misses += 1
    warn_once(f"{video} is read from its source, like any other that {reason}", reason)


def warn_once(message: str, topic: str | None = None) -> None:
    if (topic or message) not in _warned:
        _warned.add(topic or message)
        _log.warning("%s", message)


class ProxyVideo:
    """Stands in for an `OpenVideo`. Its index and its timeline are the source's.

    A frame that the proxy lacks, or can't give within the bound, is asked of the source. So it
    fails as it would without a proxy.
    """

    def __init__(
        self,
        name: VideoRef,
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
        self.use(None)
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

    def use(self, converter: Converter | None, views: Views = whole_views) -> None:
        """A converter without a size gets the proxy's pictures as they are, to cut views from."""
        self._converter, self._views = converter or convert.FastRgb(None), views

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
                record, wanted, started = (
                    ahead.popleft().result() if ahead else self._start(waiting.popleft())
                )
                self._stats.storage_seconds += time.perf_counter() - began
                prefetch()
                try:
                    yield from self._merged(wanted, started)
                finally:
                    self._release(record)

        prefetch()
        return run()

    def cost(self, frames: Ints) -> Cost:
        costs = [Cost(0, 0)]
        for some in self._by_segment(frames):
            record = self._record_of(some)
            for piece, served in self._shares(record, some):
                costs.append(cost(piece.index, served - piece.first))
                some = np.setdiff1d(some, served)
            costs += [cost(self._index, some)] if len(some) else []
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

    def _shares(self, record: Record | None, frames: Ints) -> Iterator[tuple[Piece, Ints]]:
        """Each piece that gives some of these frames, and those that it gives."""
        for piece in record.pieces if record else ():
            own = frames[slice(*np.searchsorted(frames, [piece.first, piece.stop]))]
            if len(own) and self._has_right_colors(piece):
                views = self._views(own, self._shape(piece))
                unfit = [some[~self._keeps_bound(piece, view, some)] for view, some in views]
                if len(served := np.setdiff1d(own, np.concatenate([own[:0], *unfit]))):
                    yield piece, served

    def _has_right_colors(self, piece: Piece) -> bool:
        tone_maps = self._converter.tone_maps
        if piece.is_tone_mapped is None:
            return not (tone_maps and hdr.seems_hdr(self._index.survey) and self.appearance.is_hdr)
        # A random resized crop is tone-mapped before it is resized, and the probes were after.
        is_as_measured = self._converter.size is not None or not piece.is_reduced
        return not piece.is_tone_mapped or (tone_maps and is_as_measured)

    def _keeps_bound(self, piece: Piece, view: View, frames: Ints) -> NDArray[np.bool_]:
        interpolation, is_resized = self._converter.interpolation, self._converter.size is not None
        whole = convert.upright_shape(piece.source_shape, self._index.survey.stream)
        is_enlarged = np.greater(view.scales(piece.shape), 1.001) & np.less(piece.shape, whole)
        if is_enlarged.any():
            return np.zeros(len(frames), bool)
        if not piece.quality:
            was_checked = is_resized and interpolation == "bilinear" and view == View(view.shape)
            if not was_checked:
                warn_once(
                    f"{self._store.folder} holds proxies of version 0.1, which were checked only "
                    "for whole frames at a bilinear size, so their sources are read; for this "
                    "job, build proxies into a new folder"
                )
            return np.full(len(frames), was_checked)
        psnr = piece.quality.psnr(frames - piece.first, view, piece.shape, interpolation)
        return psnr >= quality.LEAST_PSNR

    def _shape(self, piece: Piece) -> Shape:
        return self._converter.output_shape(piece.source_shape, self._index.survey.stream)

    def _start(self, frames: Ints) -> _Started:
        record, started = self._record_of(frames), []
        for piece, served in self._shares(record, frames):
            assert record
            video = OpenVideo(record.data, "pyav", self._stats, piece.index)
            started.append((piece, served, video.decode(served - piece.first)))
        return record, frames, started

    def _merged(
        self, frames: Ints, started: list[tuple[Piece, Ints, Iterator[Decoded]]]
    ) -> Iterator[Decoded]:
        """A segment's frames in order, with one pass over the proxy and one over the source."""
        is_served = np.isin(frames, np.concatenate([frames[:0], *(each[1] for each in started)]))
        by_proxy, by_source = self._from_proxy(started), self._from_source(frames[~is_served])
        for at, is_by_proxy in enumerate(is_served):
            if (decoded := next(by_proxy if is_by_proxy else by_source, None)) is None:
                yield from self._from_source(frames[at:])
                return
            yield decoded
        if not is_served.all():
            next(by_source, None)  # Lets its last run end.

    def _from_proxy(
        self, started: list[tuple[Piece, Ints, Iterator[Decoded]]]
    ) -> Iterator[Decoded]:
        """It ends early at a damaged or vanished shard, which is no fault of the video's."""
        interpolation = self._converter.interpolation
        with suppress(VideoError):
            for piece, _, decoded in started:
                shape = piece.shape if self._converter.size is None else self._shape(piece)
                sharpens = piece.is_reduced and piece.quality is not None
                for frame, picture in decoded:
                    if isinstance(picture, VideoError):
                        return
                    began = time.perf_counter()
                    image = quality.resized(picture, shape, interpolation, sharpens)
                    self._stats.convert_seconds += time.perf_counter() - began
                    yield piece.first + frame, Converted(piece.source_shape, image)

    def _decode_source(self, frames: Ints) -> Iterator[Decoded]:
        self._open_source().use(self._converter)
        return self._open_source().decode(frames)

    def _from_source(self, frames: Ints) -> Iterator[Decoded]:
        try:
            for frame, picture in self._decode_source(frames):
                if not (self._has_missed or isinstance(picture, VideoError)):
                    self._has_missed = True
                    reason = "has frames whose proxy is missing, too small or not close enough"
                    note_miss(self._name, reason, self._stats)
                yield frame, picture
        except Renumbered:
            self._is_renumbered = True
            raise
