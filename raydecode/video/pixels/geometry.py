"""The shape to which a ``size`` resizes a frame, and `Geometry`, the part that a sample shows."""

import math
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import NamedTuple

from raydecode.errors import OptionError
from raydecode.video import limits
from raydecode.video.limits import is_whole

_ROOM = 1.05
"""Qwen-VL never lowers its upper bound further than this, times its lower one."""


@dataclass(frozen=True)
class PixelBudget:
    """A ``size`` that keeps a frame's proportions and bounds its area, as Qwen-VL's does.

    >>> PixelBudget(max_pixels=360 * 420, multiple_of=28)

    Each side becomes a multiple of ``multiple_of``. ``max_clip_pixels`` bounds the sum over a
    clip's frames, so a long clip gets smaller ones, down to about ``min_pixels``.
    """

    max_pixels: int
    _: KW_ONLY
    min_pixels: int = 0
    multiple_of: int = 1
    max_clip_pixels: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            most = limits.MAX_PIXELS if field.name != "max_clip_pixels" else 1 << 62
            if value is None and field.default is None:
                continue
            if not is_whole(value) or not (field.name != "min_pixels") <= value <= most:
                raise OptionError(
                    f"PixelBudget's {field.name} must be a whole number above 0 and at most "
                    f"{most:,}, not {value!r:.80}"
                )
            object.__setattr__(self, field.name, int(value))
        if self.max_pixels < (least := max(self.min_pixels, self.multiple_of**2)):
            raise OptionError(
                f"PixelBudget's max_pixels is {self.max_pixels:,}, but min_pixels and multiple_of "
                f"ask for at least {least:,}"
            )

    def for_clip(self, length: int) -> "PixelBudget":
        """The budget of each frame of a clip of this length."""
        if not self.max_clip_pixels:
            return self
        share = max(
            self.max_clip_pixels / length, int(self.min_pixels * _ROOM), self.multiple_of**2
        )
        if share >= self.max_pixels:
            return self
        # A share is seldom whole, and flooring it can cost a side a whole step.
        budget = replace(self)
        object.__setattr__(budget, "max_pixels", share)
        return budget

    def shape_for(self, shape: tuple[int, int]) -> tuple[int, int]:
        step, area = self.multiple_of, shape[0] * shape[1]
        steps = [max(round(side / step), 1) for side in shape]
        if math.prod(steps) * step**2 > self.max_pixels:
            scale = math.sqrt(area / self.max_pixels)
            steps = [max(math.floor(side / scale / step), 1) for side in shape]
        elif math.prod(steps) * step**2 < self.min_pixels:
            scale = math.sqrt(self.min_pixels / area)
            steps = [math.ceil(side * scale / step) for side in shape]
        return steps[0] * step, steps[1] * step


Size = int | tuple[int, int] | PixelBudget
"""The shorter side, the height and width, or a budget."""


def resized_shape(shape: tuple[int, int], size: Size | None) -> tuple[int, int]:
    """The height and width to which ``size`` resizes a frame of this shape."""
    if isinstance(size, PixelBudget):
        return size.shape_for(shape)
    if not isinstance(size, int):
        return size or shape
    height, width = shape
    longer = int(size * max(shape) / min(shape))
    limits.check_pixels(size, longer)
    return (longer, size) if width <= height else (size, longer)


Box = tuple[slice, ...]
"""Some rows, and some columns."""


def centred(whole: tuple[int, int], crop: tuple[int, int]) -> Box:
    """A crop at the centre of a frame that it fits in, as torchvision places it."""
    starts = (round((side - kept) / 2) for side, kept in zip(whole, crop, strict=True))
    return tuple(slice(start, start + kept) for start, kept in zip(starts, crop, strict=True))


class Geometry(NamedTuple):
    """What a sample shows of a frame: one rectangle, at one size, mirrored or not."""

    shape: tuple[int, int]
    """The height and width that the rectangle is given in."""
    rows: tuple[float, float] = 0, 1
    columns: tuple[float, float] = 0, 1
    """Where it starts and stops, as shares of the frame. So it suits a copy of any size."""
    flip: bool = False

    def is_all_of(self, image: tuple[int, ...]) -> bool:
        """Whether an image of this shape needs neither a crop nor a resize."""
        return self.shape == image[:2] and self.rows == self.columns == (0, 1)

    def box(self, frame: tuple[int, int]) -> Box:
        """The rectangle's rows and columns in a frame of this shape."""
        spans = zip((self.rows, self.columns), frame, strict=True)
        return tuple(slice(round(low * side), round(high * side)) for (low, high), side in spans)

    def touched(self, frame: tuple[int, int]) -> tuple[Box, "Geometry"]:
        """The rows and columns that the rectangle touches in a frame, and its place in those."""
        box, spans = [], []
        for (start, stop), side in zip((self.rows, self.columns), frame, strict=True):
            low, high = math.floor(start * side + 1e-6), math.ceil(stop * side - 1e-6)
            box.append(slice(low, high))
            spans.append(((start * side - low) / (high - low), (stop * side - low) / (high - low)))
        return tuple(box), self._replace(rows=spans[0], columns=spans[1])

    def unscaled(self, frame: tuple[int, int]) -> "Geometry":
        """The same rectangle, at the size that it has in a frame of this shape."""
        rows, columns = self.box(frame)
        return self._replace(shape=(rows.stop - rows.start, columns.stop - columns.start))

    def scales(self, frame: tuple[int, int]) -> tuple[float, ...]:
        """The pixels of output for each pixel of a frame of this shape, down and across."""
        spans = zip(self.shape, (self.rows, self.columns), frame, strict=True)
        return tuple(count / (stop - start) / side for count, (start, stop), side in spans)
