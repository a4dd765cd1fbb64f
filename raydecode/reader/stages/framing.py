"""`Framing`: decides each sample's geometry, and cuts its images out of decoded frames."""

import math
import time
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from raydecode.errors import VideoError
from raydecode.reader import budget, heap, rng
from raydecode.reader.samples import Samples
from raydecode.reader.stages.stage import VideoReading
from raydecode.video.decode.source import Framed
from raydecode.video.index.model import Ints
from raydecode.video.index.plan import Cost
from raydecode.video.picture import Shape
from raydecode.video.pixels.frame import Frame
from raydecode.video.pixels.geometry import Geometry, centred
from raydecode.video.pixels.images import Image
from raydecode.video.pixels.spec import PixelSpec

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
        self._cuts = self._geometries if options.crop else None
        self._latest: tuple[object, Geometry | None] = None, None
        is_random = options.random_crop or options.random_resized_crop or options.random_flip
        self.differs_by_sample = is_random or options.views > 1
        if is_random:
            row_id = reading.requests.row_id[np.searchsorted(reading.requests.row, samples.row)]
            keys = options.seed, reading.unit.epoch, row_id, samples.index
            self._top, self._left, self._flip = (
                rng.draws(purpose, *keys) for purpose in (rng.CROP_TOP, rng.CROP_LEFT, rng.FLIP)
            )
        if options.random_resized_crop:
            self._area, self._ratio = (
                np.column_stack([rng.draws(purpose, *keys, n) for n in range(_ATTEMPTS)])
                for purpose in (rng.CROP_AREA, rng.CROP_RATIO)
            )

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
        budget.check_frames(options, count, held, pixel_bytes, reading.reserved_bytes)
        if not reading.has_counted_losses and self.pixels.pixel_format == "rgb24":
            reading.has_counted_losses = True
            reading.stats.hdr_videos += frame.loses == "hdr"
            reading.stats.deep_videos += frame.loses == "deep"
        shape = frame.shape if frame.crops_first else frame.image.shape[:2]
        if shape != frame.decoded_shape or options.crop:
            heap.frame_freed(pixel_bytes * math.prod(frame.decoded_shape))
        reading.stats.convert_seconds += time.perf_counter() - began

    def cut(self, at: int, frame: Frame) -> Image:
        """A sample's image of a frame. Raises `VideoError` if the crop doesn't fit in it."""
        began = time.perf_counter()
        if self._latest[0] != (at, frame.shape):  # All of a clip's frames share one.
            self.check_crop(frame.shape)
            self._latest = (at, frame.shape), self.geometry(at, frame.shape)
        image = frame.cut(self._latest[1])
        self.reading.stats.convert_seconds += time.perf_counter() - began
        return image

    def check_crop(self, whole: Shape) -> None:
        if (crop := self._options.crop) and not self._fits(crop, whole):
            cause = f"a frame of {whole[1]}x{whole[0]} has no crop of {crop[1]}x{crop[0]}"
            raise VideoError("too_small", f"{cause}; give a size that it fits in")

    def geometry(self, at: int, whole: Shape) -> Geometry:
        """The crop and flip of the sample at ``at``, in a resized frame of shape ``whole``."""
        crop, flip = self._options.crop, self._options.random_flip and bool(self._flip[at] < 0.5)
        if not (crop and self._fits(crop, whole)):
            return Geometry(whole, flip=flip)
        rows, columns = (
            (span.start / side, span.stop / side)
            for span, side in zip(self._box(at, whole), whole, strict=True)
        )
        return Geometry(crop, rows, columns, flip)

    def _fits(self, crop: Shape, whole: Shape) -> bool:
        return self._options.random_resized_crop or (crop[0] <= whole[0] and crop[1] <= whole[1])

    def _geometries(self, frames: Ints, whole: Shape) -> Iterator[tuple[Geometry, Ints]]:
        """The geometry of each sample that has some of these frames, and which of them it has."""
        if not self.differs_by_sample:
            yield self.geometry(0, whole), frames
            return
        wanted, users = self._users
        near = users[slice(*np.searchsorted(wanted, [frames[0], frames[-1] + 1]))]
        for at in np.unique(near).tolist():
            yield self.geometry(at, whole), np.intersect1d(self.samples.frames[at], frames)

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
