"""`Framing`: decides each sample's geometry, and cuts its images out of decoded frames."""

import math
import operator
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import numpy as np

from raydecode.errors import VideoError
from raydecode.reader import boxes, budget, heap, rng
from raydecode.reader.samples import Samples
from raydecode.reader.stages.stage import VideoReading
from raydecode.video.decode.source import Framed
from raydecode.video.index.model import Ints
from raydecode.video.index.plan import Cost
from raydecode.video.picture import Shape
from raydecode.video.pixels.frame import Frame
from raydecode.video.pixels.geometry import Box, Geometry, PixelBudget, centred, resized_shape
from raydecode.video.pixels.images import Image, upright_shape
from raydecode.video.pixels.placement import Placement, shape_of
from raydecode.video.pixels.spec import PixelSpec

_REMEMBERED = 256
_ATTEMPTS = 10
"""To place a random resized crop, as in torchvision's RandomResizedCrop."""


class Framing:
    """Crops and flips the frames of some samples of one video. All of a clip's frames agree.

    ``at`` is a sample's position in ``samples``. Its random choices depend only on the seed, the
    epoch, its row's ID and its own index.
    """

    def __init__(self, reading: VideoReading, samples: Samples, pixels: PixelSpec) -> None:
        self.reading, self.samples, self.pixels = reading, samples, pixels
        self._options = options = reading.options
        self.reshapes = bool(options.crop or options.fitting or options.box_column)
        """Whether a sample's image may have another shape than its frame."""
        self._cuts = self._geometries if self.reshapes else None
        self._known: dict[tuple[int, Shape], tuple[Placement, Geometry | None]] = {}
        self._check_frames = lru_cache(1)(partial(budget.check_frames, options))
        """It is asked the same for frame after frame."""
        is_random = options.random_crop or options.random_resized_crop or options.random_flip
        self.differs_by_sample = is_random or options.views > 1 or bool(options.box_column)
        if is_random:
            row_id = reading.requests.row_id[np.searchsorted(reading.requests.row, samples.row)]
            keys = options.seed, reading.unit.epoch, row_id, samples.index
            purposes = [[rng.CROP_TOP], [rng.CROP_LEFT], [rng.FLIP]]
            self._top, self._left, self._flip = rng.draws(purposes, *keys)
        if options.random_resized_crop:
            attempts = np.arange(_ATTEMPTS)[:, None, None]
            draws = rng.draws([[rng.CROP_AREA], [rng.CROP_RATIO]], *keys, attempts)
            self._area, self._ratio = draws.transpose(1, 2, 0)  # By sample and attempt.

    def frames(self, indices: Ints) -> Iterator[Framed]:
        """Starts decoding these frames of the video."""
        return self.reading.video.frames(indices, self.pixels, self._cuts)

    def cost(self, indices: Ints) -> Cost:
        """The packets and bytes that `frames` would fetch."""
        return self.reading.video.cost(indices, self.pixels, self._cuts)

    def convert(self, frame: Frame, count: int) -> None:
        """Converts a frame to its whole image, unless it crops first, and times that.

        It first raises `VideoError` if ``count`` such frames are too large for one output row.
        """
        reading, options, began = self.reading, self._options, time.perf_counter()
        pixel_bytes, held = self.pixels.layout.nbytes, options.crop or frame.shape
        if options.crop or not self.reshapes:  # Otherwise each sample's own shape is checked.
            self._check_frames(count, held, pixel_bytes, reading.reserved_bytes)
        if not reading.has_counted_losses and self.pixels.pixel_format == "rgb24":
            reading.has_counted_losses = True
            reading.stats.hdr_videos += frame.loses == "hdr"
            reading.stats.deep_videos += frame.loses == "deep"
        shape = frame.shape if frame.crops_first else frame.image.shape[:2]
        if shape != frame.decoded_shape or self.reshapes:
            heap.frame_freed(pixel_bytes * math.prod(frame.decoded_shape))
        reading.stats.convert_seconds += time.perf_counter() - began

    def cut(self, at: int, frame: Frame) -> Image:
        """A sample's image of a frame. Raises `VideoError` if its box or its crop doesn't fit."""
        began = time.perf_counter()
        placement, one_cut = self._placed(at, frame.shape)
        if one_cut:
            image = frame.cut(one_cut)
        else:
            image = placement.cut(frame, self.pixels, self._options.fill)
        self.reading.stats.convert_seconds += time.perf_counter() - began
        return image

    def placement(self, at: int, whole: Shape | None = None) -> Placement:
        """How a sample's image is made of a frame of shape ``whole``. Default: the video's first.

        Raises:
            VideoError: Its box or its crop doesn't fit, or it is too large.
        """
        return self._placed(at, whole or self._usual_shape)[0]

    @cached_property
    def source_shape(self) -> Shape:
        """The video's first picture's, upright. Boxes and points count in its pixels."""
        video = self.reading.video
        return upright_shape(video.index.survey.picture_size, video.stream)

    @cached_property
    def _usual_shape(self) -> Shape:
        return self.pixels.shape_for(
            self.reading.video.index.survey.picture_size, self.reading.video
        )

    def _placed(self, at: int, whole: Shape) -> tuple[Placement, Geometry | None]:
        if (at, whole) not in self._known:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[at, whole] = self._place(at, whole)
        return self._known[at, whole]

    def _place(self, at: int, whole: Shape) -> tuple[Placement, Geometry | None]:
        """A sample's placement, and its view if one cut makes the image."""
        options, size = self._options, self._options.size
        if (options.geometry or options.annotations) and whole != self._usual_shape:
            cause = "its size changes, so its boxes can't be moved; give size as WIDTHxHEIGHT"
            raise VideoError("mixed_sizes", cause)
        region: Box = slice(0, whole[0]), slice(0, whole[1])
        resized = fitted = whole
        if options.box_column:
            region = self._region(at, whole)
            size = size.for_clip(self._length(at)) if isinstance(size, PixelBudget) else size
            resized = resized_shape(shape_of(region), size, options.fitting)
            fitted = resized_shape(shape_of(region), size)
        elif options.fitting:
            video = self.reading.video
            fitted = replace(self.pixels, fitting=None).shape_for(
                video.index.survey.picture_size, video
            )
        crop = options.crop
        if crop and not options.random_resized_crop and any(map(operator.gt, crop, fitted)):
            cause = f"a frame of {fitted[1]}x{fitted[0]} has no crop of {crop[1]}x{crop[0]}"
            raise VideoError("too_small", f"{cause}; give a size that it fits in")
        if self.reshapes and not crop:
            reserved, pixel_bytes = self.reading.reserved_bytes, self.pixels.layout.nbytes
            budget.check_frames(options, self._length(at), fitted, pixel_bytes, reserved)
        window: Box = self._box(at, fitted) if crop else tuple(slice(0, side) for side in fitted)
        # The fitted frame lies at the centre of the resized one, or the other way round.
        shifts = (int((old - new) / 2) for old, new in zip(resized, fitted, strict=True))
        window = tuple(slice(s.start + n, s.stop + n) for s, n in zip(window, shifts, strict=True))
        flip = options.random_flip and bool(self._flip[at] < 0.5)
        placement = Placement(whole, region, resized, window, crop or fitted, flip)
        return placement, placement.view if placement.is_one_cut else None

    def _length(self, at: int) -> int:
        return int(self.samples.length[at])

    def _region(self, at: int, whole: Shape) -> Box:
        """The row's box, in a frame that is not resized, though it may be stretched."""
        name, source = self._options.box_column or "", self.source_shape
        cell = self.reading.unit.rows[name][int(self.samples.row[at])].as_py()
        return boxes.scaled(boxes.region(cell, name, source), source, whole)

    def _geometries(self, frames: Ints, whole: Shape) -> Iterator[tuple[Geometry, Ints]]:
        """The geometry of each sample that has some of these frames, and which of them it has."""
        uses: Iterable[tuple[int, Ints]] = [(0, frames)]
        if self.differs_by_sample:
            wanted, users = self._users
            near = np.unique(users[slice(*np.searchsorted(wanted, [frames[0], frames[-1] + 1]))])
            uses = ((at, np.intersect1d(self.samples.frames[at], frames)) for at in near.tolist())
        for at, some in uses:
            with suppress(VideoError):  # That sample will fail.
                if view := self.placement(at, whole).view:
                    yield view, some

    @cached_property
    def _users(self) -> tuple[Ints, Ints]:
        """All the samples' frames in order, and the sample of each."""
        frames = self.samples.frames
        order = np.argsort(frames, axis=None)
        return frames.ravel()[order], order // frames.shape[1]

    def _box(self, at: int, whole: Shape) -> tuple[slice, slice]:
        """The rows and columns of a sample's crop."""
        options = self._options
        assert options.crop
        if options.random_resized_crop:
            return self._random_box(at, whole)
        height, width = options.crop
        spare_rows, spare_columns = whole[0] - height, whole[1] - width
        top, left = (span.start for span in centred(whole, options.crop))
        if options.random_crop:
            top = int(self._top[at] * (spare_rows + 1))
            left = int(self._left[at] * (spare_columns + 1))
        elif options.views > 1:
            view, gaps = int(self.samples.index[at]) % options.views, options.views - 1
            if spare_rows > spare_columns:
                top = view * spare_rows // gaps
            else:
                left = view * spare_columns // gaps
        return slice(top, top + height), slice(left, left + width)

    def _random_box(self, at: int, whole: Shape) -> tuple[slice, slice]:
        """The rows and columns of a random resized crop. If no draw fits, a central one."""
        options, (rows, columns) = self._options, whole
        (least, most), (narrowest, widest) = options.crop_scale, options.crop_ratio
        for area_draw, ratio_draw in zip(self._area[at], self._ratio[at], strict=True):
            area = rows * columns * (least + area_draw * (most - least))
            ratio = narrowest * (widest / narrowest) ** ratio_draw
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= rows and 0 < width <= columns:
                top = int(self._top[at] * (rows - height + 1))
                left = int(self._left[at] * (columns - width + 1))
                break
        else:
            height = min(rows, max(round(columns / narrowest), 1))
            width = min(columns, max(round(rows * widest), 1))
            top, left = (rows - height) // 2, (columns - width) // 2
        return slice(top, top + height), slice(left, left + width)
