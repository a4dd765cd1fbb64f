"""`ProxyVideo`: gives a video's frames from its proxy, and from its source where that has none."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from raydecode.errors import VideoError, logger
from raydecode.stats import Stats
from raydecode.storage import ByteSource, VideoRef
from raydecode.stores.proxies import quality
from raydecode.stores.proxies.decode import pictures
from raydecode.stores.proxies.encode import Piece
from raydecode.stores.proxies.store import ProxyStore, Record, segment_key, stamp_of
from raydecode.video.container.appearance import Appearance
from raydecode.video.decode.open_video import OpenVideo
from raydecode.video.decode.source import Cuts, Decoded, Framed, FrameSource, Renumbered
from raydecode.video.index.model import Ints, VideoIndex
from raydecode.video.index.plan import Cost, cost
from raydecode.video.picture import Picture, Pixels, Shape
from raydecode.video.pixels import hdr, images, swscale
from raydecode.video.pixels.color import gray_of
from raydecode.video.pixels.frame import Frame
from raydecode.video.pixels.geometry import Box, Geometry
from raydecode.video.pixels.images import Image, upright_shape
from raydecode.video.pixels.resample import resampled
from raydecode.video.pixels.spec import PixelSpec

_SEGMENTS_AHEAD = 8
_LEAST_SIDE = 8
"""Below this, swscale cuts its kernel short, and no probe says how far off that is."""
_KNOWN_STEPS = (
    *("pixel_format", "tone_map", "square_pixels", "size", "fitting", "interpolation"),
    *("device", "is_fast", "central_crop", "has_torchcodec_colors"),
)
"""The fields of a `PixelSpec` that a proxy can honour. A job that sets another reads the source."""
_warned: set[str] = set()

_Decoding = list[tuple[Piece, Ints, Iterator[Decoded]]]
"""Pieces, each with the frames that it gives, and its decoding of them."""
_Started = tuple[Record | None, Ints, _Decoding]
"""A segment's record, its wanted frames, and the pieces that are decoding some."""
T = TypeVar("T")


def note_miss(video: VideoRef, reason: str, stats: Stats) -> None:
    stats.proxy_misses += 1
    warn_once(f"{video} is read from its source, like any other that {reason}", reason)


def warn_once(message: str, topic: str | None = None) -> None:
    if (topic or message) not in _warned:
        _warned.add(topic or message)
        logger.warning("%s", message)


class ProxyVideo(FrameSource):
    """A video whose `frames` come from its proxy. Its index and its timeline are the source's.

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
        open_source: Callable[[], FrameSource],
        stats: Stats,
    ) -> None:
        self.source = source
        self.use_index(index)
        self._name = name
        self._head = head
        self._store = store
        self._open_source = cache(open_source)
        self._stats = stats
        self._is_renumbered = self._has_missed = False

    @property
    def nbytes(self) -> int:
        fallback = self._open_source().nbytes if self._open_source.cache_info().currsize else 0
        return self.index.nbytes + self._head.data.held_bytes + fallback

    @cached_property
    def appearance(self) -> Appearance:
        return self._open_source().appearance

    @property
    def pixel_aspect(self) -> float:
        return self._head.pixel_aspect or super().pixel_aspect

    def close(self) -> None:
        if self._open_source.cache_info().currsize:
            self._open_source().close()
        self._head.data.close()
        self.source.close()

    def decode(self, indices: Ints) -> Iterator[Decoded]:
        return self._following_source(self._open_source().decode(indices))

    def frames(self, indices: Ints, spec: PixelSpec, cuts: Cuts | None = None) -> Iterator[Framed]:
        if self._is_renumbered:
            return self._following_source(self._open_source().frames(indices, spec))
        waiting = deque(self._by_segment(indices))
        ahead: deque[Future[_Started]] = deque()

        def prefetch() -> None:
            is_fetched = self._store.folder.is_local or self._is_short
            while waiting and len(ahead) < _SEGMENTS_AHEAD and not is_fetched:
                ahead.append(self._store.threads.submit(self._start, waiting.popleft(), spec, cuts))

        def run() -> Iterator[Framed]:
            while ahead or waiting:
                began = time.perf_counter()
                if ahead:
                    record, wanted, decoding = ahead.popleft().result()
                else:
                    record, wanted, decoding = self._start(waiting.popleft(), spec, cuts)
                self._stats.storage_seconds += time.perf_counter() - began
                prefetch()
                try:
                    yield from self._merged(wanted, decoding, spec)
                finally:
                    self._release(record)

        prefetch()
        return run()

    def cost(self, indices: Ints, spec: PixelSpec, cuts: Cuts | None = None) -> Cost:
        costs = [Cost(0, 0)]
        for some in self._by_segment(indices):
            record = self._record_of(some)
            for piece, served in self._shares(record, some, spec, cuts):
                costs.append(cost(piece.index, served - piece.first))
                some = np.setdiff1d(some, served)
            costs += [cost(self.index, some)] if len(some) else []
            self._release(record)
        return Cost(*map(sum, zip(*costs, strict=True)))

    def lost(self, indices: Ints) -> dict[int, VideoError]:
        return self._open_source().lost(indices)

    @cached_property
    def _stamp(self) -> int:
        return stamp_of(self._head.source or {})

    @property
    def _is_short(self) -> bool:
        return self.index.num_frames <= self._store.segment_frames

    def _by_segment(self, frames: Ints) -> list[Ints]:
        frames = np.unique(frames)
        if self._is_short and len(frames):
            return [frames]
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

    def _shares(
        self, record: Record | None, frames: Ints, spec: PixelSpec, cuts: Cuts | None
    ) -> Iterator[tuple[Piece, Ints]]:
        """Each piece that gives some of these frames, and those that it gives."""
        for piece in record.pieces if record else ():
            own = frames[slice(*np.searchsorted(frames, [piece.first, piece.stop]))]
            if not (len(own) and self._suits(piece, spec)):
                continue
            shape = spec.shape_for(piece.source_shape, self)
            views = cuts(own, shape) if cuts else [(Geometry(shape), own)]
            if spec.size is not None:  # A part is cut from the resized frame, whose error it has.
                views = [(view.unscaled(shape), some) for view, some in views]
            unfit = [some[~self._keeps_bound(piece, spec, view, some)] for view, some in views]
            if any(map(len, unfit)):
                own = np.setdiff1d(own, np.concatenate(unfit))
            if len(own):
                yield piece, own

    def _suits(self, piece: Piece, spec: PixelSpec) -> bool:
        """Whether the piece holds the kind of pixels that are wanted."""
        if spec != PixelSpec(**{name: getattr(spec, name) for name in _KNOWN_STEPS}):
            return False
        if not (spec.pixel_format == "rgb24" or (spec.pixel_format == "gray" and piece.quality)):
            return False
        if piece.is_tone_mapped is None:  # It is of version 0.1.
            seems_hdr = spec.tone_map and hdr.seems_hdr(self.index.survey)
            return not (seems_hdr and self.appearance.is_hdr)
        if not piece.quality:
            return False
        if spec.size is None and piece.is_reduced:
            # A random resized crop is tone-mapped and stretched first. No probe measured that.
            return not (piece.is_tone_mapped or (spec.square_pixels and self.pixel_aspect != 1))
        return spec.tone_map or not piece.is_tone_mapped

    def _keeps_bound(
        self, piece: Piece, spec: PixelSpec, view: Geometry, frames: Ints
    ) -> NDArray[np.bool_]:
        """For each of the frames, whether this view of its proxy is close enough to the exact."""
        whole = upright_shape(piece.source_shape, self.stream)
        is_enlarged = np.greater(view.scales(piece.shape), 1.001) & np.less(piece.shape, whole)
        if is_enlarged.any() or min(view.shape) < _LEAST_SIDE:
            return np.zeros(len(frames), bool)
        if not piece.quality:
            is_resized = spec.size is not None and spec.interpolation == "bilinear"
            if not (was_checked := is_resized and view.is_all_of(view.shape)):
                warn_once(
                    f"{self._store.folder} holds proxies of version 0.1, which were checked only "
                    "for whole frames at a bilinear size, so their sources are read; for this "
                    "job, build proxies into a new folder"
                )
            return np.full(len(frames), was_checked)
        psnr = piece.quality.psnr(frames - piece.first, view, piece.shape, spec)
        return psnr >= quality.LEAST_PSNR

    def _start(self, frames: Ints, spec: PixelSpec, cuts: Cuts | None) -> _Started:
        record, decoding = self._record_of(frames), []
        for piece, served in self._shares(record, frames, spec, cuts):
            assert record
            own = served - piece.first
            if piece.quality:
                decoded = pictures(piece.index, record.data, own, self._stats)
            else:  # Version 0.1's packets have no checksums.
                decoded = OpenVideo(record.data, "pyav", self._stats, piece.index).decode(own)
            decoding.append((piece, served, decoded))
        return record, frames, decoding

    def _merged(self, frames: Ints, decoding: _Decoding, spec: PixelSpec) -> Iterator[Framed]:
        """A segment's frames in order, with one pass over the proxy and one over the source."""
        served = {frame for _, some, _ in decoding for frame in some.tolist()}
        is_served = [frame in served for frame in frames.tolist()]
        by_proxy = self._from_proxy(decoding, spec)
        by_source = self._from_source(frames[~np.array(is_served)], spec)
        for at, is_by_proxy in enumerate(is_served):
            if (framed := next(by_proxy if is_by_proxy else by_source, None)) is None:
                yield from self._from_source(frames[at:], spec)
                return
            yield framed
        if not all(is_served):
            next(by_source, None)  # Lets its last run end.

    def _from_proxy(self, decoding: _Decoding, spec: PixelSpec) -> Iterator[Framed]:
        """The pieces' frames. They end early, with no error, at a damaged or vanished shard."""
        with suppress(VideoError):
            for piece, _, decoded in decoding:
                shape = spec.shape_for(piece.source_shape, self)
                for frame, picture in decoded:
                    if isinstance(picture, VideoError):
                        return
                    yield piece.first + frame, _ProxyFrame(picture, spec, self, shape, piece)

    def _from_source(self, frames: Ints, spec: PixelSpec) -> Iterator[Framed]:
        for index, frame in self._following_source(self._open_source().frames(frames, spec)):
            if not (self._has_missed or isinstance(frame, VideoError)):
                self._has_missed = True
                reason = "has frames whose proxy is missing, too small or not close enough"
                note_miss(self._name, reason, self._stats)
            yield index, frame

    def _following_source(self, items: Iterator[T]) -> Iterator[T]:
        """Passes on what the source gives. If it renumbers its frames, the proxy is given up."""
        try:
            yield from items
        except Renumbered:
            self._is_renumbered = True
            self.use_index(self._open_source().index)
            raise


@lru_cache(16)  # It is the same for all of a clip's frames.
def _touched(geometry: Geometry, shape: Shape) -> tuple[Box, Geometry, bool]:
    """`Geometry.touched`, and whether that box is the sample's image with no resize."""
    box, inner = geometry.touched(shape)
    return box, inner, tuple(each.stop - each.start for each in box) == geometry.shape


class _ProxyFrame(Frame):
    """A proxy's picture, which stands for the source's. It is upright and tone-mapped already."""

    loses = None
    crops_first = True

    def __init__(
        self, picture: Picture, spec: PixelSpec, video: ProxyVideo, shape: Shape, piece: Piece
    ) -> None:
        super().__init__(picture, spec, video, shape)
        self._piece = piece

    @property
    def nbytes(self) -> int:
        """Its picture, and the resized image that a `size` may make it keep."""
        return 3 * math.prod(self.decoded_shape) + (super().nbytes if self._spec.size else 0)

    def settled(self) -> Frame:
        return self

    def _converted(self) -> Image:
        piece, kernel = self._piece, self._spec.interpolation
        if piece.quality is None:
            return self._in_format(swscale.resized_in_yuv(self._picture, self.shape, kernel))
        image = quality.resized(self._picture, piece.shape, self.shape, kernel, piece.is_reduced)
        return self._in_format(image)

    def _part(self, geometry: Geometry) -> Image:
        piece, picture, kernel = self._piece, self._picture, self._spec.interpolation
        is_as_stored = piece.shape == self.shape
        is_resized_first = not is_as_stored and (self._spec.size or not piece.is_reduced)
        if geometry.is_all_of(self.shape) and (is_as_stored or is_resized_first):
            return self.image
        box, inner, is_cut = _touched(geometry, self.shape)
        if is_as_stored and is_cut:
            return self._in_format(swscale.rgb_part(picture, *box))
        if not is_resized_first:
            part = quality.resized_part(picture, piece.shape, geometry, kernel, not is_as_stored)
            return self._in_format(part)
        whole = np.asarray(self.image)  # As the exact one is, it is cut from the resized frame.
        return (
            images.pooled(whole[box]) if is_cut else resampled(whole[box], inner, (kernel, kernel))
        )

    def _in_format(self, rgb: Pixels) -> Pixels:
        is_gray = self._spec.pixel_format == "gray"
        return gray_of(rgb, bool(self._piece.is_tone_mapped)) if is_gray else rgb
