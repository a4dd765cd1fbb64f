"""Where each sample's crop lies, and whether it is mirrored. All of a clip's frames agree."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from raydecode.options.models import FrameOptions
from raydecode.reader import rng
from raydecode.reader.opener import Video
from raydecode.reader.samples import Requests, Samples
from raydecode.stores.proxies import quality
from raydecode.stores.proxies.quality import Shape, View
from raydecode.stores.proxies.video import ProxyVideo
from raydecode.video.index.model import Ints
from raydecode.video.pixels import convert
from raydecode.video.pixels.convert import Converter

_ATTEMPTS = 10
"""As in torchvision's RandomResizedCrop."""


class Framing:
    """Crops and flips each sample's frames. ``at`` is a sample's position in ``samples``."""

    def __init__(
        self,
        options: FrameOptions,
        converter: Converter,
        requests: Requests,
        samples: Samples,
        epoch: int,
    ) -> None:
        self._options, self._converter, self._index = options, converter, samples.index
        self._frames = samples.frames
        is_random = options.random_crop or options.random_resized_crop
        self.differs_by_sample = is_random or options.views > 1
        if is_random or options.random_flip:
            row_id = requests.row_id[np.searchsorted(requests.row, samples.row)]
            keys = options.seed, epoch, row_id, samples.index
            self._top, self._left, self._flip = (
                rng.draws(purpose, *keys) for purpose in (rng.CROP_TOP, rng.CROP_LEFT, rng.FLIP)
            )
        if options.random_resized_crop:
            self._area, self._ratio = (
                np.column_stack([rng.draws(purpose, *keys, n) for n in range(_ATTEMPTS)])
                for purpose in (rng.CROP_AREA, rng.CROP_RATIO)
            )

    def prepare(self, video: Video) -> None:
        """Tells the video how its frames will be converted, and a proxy what will be cut out."""
        if isinstance(video, ProxyVideo) and self._options.crop:
            video.use(self._converter, self._views)
        else:
            video.use(self._converter)

    def check(self, image: Any) -> None:
        if self._options.crop and not self._options.random_resized_crop:
            convert.check_crop(image.shape, self._options.crop)

    def cropped(self, at: int, image: Any, whole: tuple[int, int]) -> Any:
        """``whole`` is the frame's shape, of which the image may be a proxy's smaller copy."""
        options = self._options
        if not options.crop:
            return image
        if not options.random_resized_crop:
            # A view would keep the whole frame alive.
            return image if whole == options.crop else convert.copied(image[self._box(at, whole)])
        if tuple(image.shape[:2]) == whole:
            return self._converter.resized(image[self._box(at, whole)], options.crop)
        return quality.resized_part(image, self._view(at, whole), options.interpolation)

    def flipped(self, at: int, image: Any) -> Any:
        is_flipped = self._options.random_flip and self._flip[at] < 0.5
        return convert.mirrored(image) if is_flipped else image

    def _views(self, frames: Ints, whole: Shape) -> Iterator[tuple[View, Ints]]:
        """The view of each sample that has some of these frames, and which of them it has."""
        if not self.differs_by_sample:
            yield self._view(0, whole), frames
            return
        wanted, users = self._users
        near = users[slice(*np.searchsorted(wanted, [frames[0], frames[-1] + 1]))]
        for at in np.unique(near).tolist():
            yield self._view(at, whole), np.intersect1d(self._frames[at], frames)

    @cached_property
    def _users(self) -> tuple[Ints, Ints]:
        """All the samples' frames in order, and the sample of each."""
        order = np.argsort(self._frames, axis=None)
        return self._frames.ravel()[order], order // self._frames.shape[1]

    def _view(self, at: int, whole: Shape) -> View:
        crop = self._options.crop
        assert crop
        if not self._options.random_resized_crop and np.greater(crop, whole).any():
            return View(whole)  # `check` will fail it.
        spans = zip(self._box(at, whole), whole, strict=True)
        return View(crop, *((span.start / side, span.stop / side) for span, side in spans))

    def _box(self, at: int, whole: Shape) -> tuple[slice, slice]:
        """The rows and columns of a sample's crop."""
        options = self._options
        assert options.crop
        if options.random_resized_crop:
            return self._random_box(at, whole)
        height, width = options.crop
        spare_rows, spare_columns = whole[0] - height, whole[1] - width
        top, left = round(spare_rows / 2), round(spare_columns / 2)
        if options.random_crop:
            top = int(self._top[at] * (spare_rows + 1))
            left = int(self._left[at] * (spare_columns + 1))
        elif options.views > 1:
            view, gaps = int(self._index[at]) % options.views, options.views - 1
            if spare_rows > spare_columns:
                top = view * spare_rows // gaps
            else:
                left = view * spare_columns // gaps
        return slice(top, top + height), slice(left, left + width)

    def _random_box(self, at: int, whole: Shape) -> tuple[slice, slice]:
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
