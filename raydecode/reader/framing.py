"""Where each sample's crop lies, and whether it is mirrored. All of a clip's frames agree."""

import math
from typing import Any

import numpy as np

from raydecode.options.models import FrameOptions
from raydecode.reader import rng
from raydecode.reader.samples import Requests, Samples
from raydecode.video import convert
from raydecode.video.convert import Converter

_ATTEMPTS = 10
"""As in torchvision's RandomResizedCrop."""


class Framing:
    """``at`` is a sample's position in ``samples``."""

    def __init__(
        self,
        options: FrameOptions,
        converter: Converter,
        requests: Requests,
        samples: Samples,
        epoch: int,
    ) -> None:
        self._options, self._converter, self._index = options, converter, samples.index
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

    def check(self, image: Any) -> None:
        if self._options.crop and not self._options.random_resized_crop:
            convert.check_crop(image.shape, self._options.crop)

    def cropped(self, at: int, image: Any, whole: tuple[int, int]) -> Any:
        """``whole`` is the frame's shape, of which the image may be a proxy's smaller copy."""
        options = self._options
        if not options.crop:
            return image
        if options.random_resized_crop:
            return self._converter.resized(image[self._part(at, image.shape, whole)], options.crop)
        height, width = options.crop
        spare_rows, spare_columns = image.shape[0] - height, image.shape[1] - width
        if not (spare_rows or spare_columns):
            return image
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
        # A view would keep the whole frame alive.
        return convert.copied(image[top : top + height, left : left + width])

    def flipped(self, at: int, image: Any) -> Any:
        is_flipped = self._options.random_flip and self._flip[at] < 0.5
        return convert.mirrored(image) if is_flipped else image

    def _part(self, at: int, shape: tuple[int, ...], whole: tuple[int, int]) -> tuple[slice, ...]:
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
        return _scaled(top, height, shape[0] / rows), _scaled(left, width, shape[1] / columns)


def _scaled(start: int, count: int, scale: float) -> slice:
    stop = max(round((start + count) * scale), 1)
    return slice(min(round(start * scale), stop - 1), stop)
