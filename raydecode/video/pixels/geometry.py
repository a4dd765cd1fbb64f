"""The shape to which a ``size`` resizes a frame, and `Geometry`, the part that a sample shows."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Literal, NamedTuple

from raydecode.errors import OptionError
from raydecode.video import limits
from raydecode.video.limits import is_whole

_MOST_RATIOS = 256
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
        for each in fields(self):
            value = getattr(self, each.name)
            most = limits.MAX_PIXELS if each.name != "max_clip_pixels" else 1 << 62
            if value is None and each.default is None:
                continue
            if not is_whole(value) or not (each.name != "min_pixels") <= value <= most:
                raise OptionError(
                    f"PixelBudget's {each.name} must be a whole number above 0 and at most "
                    f"{most:,}, not {value!r:.80}"
                )
            object.__setattr__(self, each.name, int(value))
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


@dataclass(frozen=True, init=False)
class Buckets:
    """A ``size`` that gives each video the one of these sizes that is nearest to its proportions.

    >>> Buckets(["832x480", "624x624", "480x832"])

    Each is ``"WIDTHxHEIGHT"``, or a pair (height, width). Ratios are compared in log space.
    """

    sizes: tuple[tuple[int, int], ...]
    text: str = field(repr=False)
    """As it is typed on the command line."""
    _ratios: tuple[float, ...] = field(repr=False)
    """Width over height. Those of `by_area` are from before the sides were rounded."""

    def __init__(self, sizes: Iterable[str | Sequence[int]]) -> None:
        given = list(sizes) if isinstance(sizes, Iterable) and not isinstance(sizes, str) else []
        if not given:
            raise OptionError(f'Buckets needs a list of sizes like "832x480", not {sizes!r:.80}')
        pairs = tuple(dict.fromkeys(map(_pair, given)))
        for one, other in itertools.combinations(pairs, 2):
            if one[0] * other[1] == one[1] * other[0]:
                names = " and ".join(f"{width}x{height}" for height, width in (one, other))
                raise OptionError(f"the buckets {names} have the same proportions; keep one")
        text = f"buckets:{','.join(f'{width}x{height}' for height, width in pairs)}"
        vars(self).update(sizes=pairs, text=text, _ratios=tuple(w / h for h, w in pairs))

    @classmethod
    def by_area(cls, pixels: int, ratios: int = 7, multiple_of: int = 16) -> "Buckets":
        """Sizes of about this many pixels, in so many proportions from 1:2 to 2:1."""
        bounds = (pixels, limits.MAX_PIXELS), (ratios, _MOST_RATIOS), (multiple_of, 1 << 12)
        for name, (value, most) in zip(("pixels", "ratios", "multiple_of"), bounds, strict=True):
            if not (is_whole(value) and 1 <= value <= most):
                raise OptionError(f"{name} must be from 1 to {most:,}, not {value!r:.80}")
        powers = [2 * step / (ratios - 1) - 1 for step in range(ratios)] if ratios > 1 else [0]
        widths = (math.sqrt(pixels * 2**power) for power in powers)
        sides = ((pixels / width, width) for width in widths)
        sizes = [
            [max(round(side / multiple_of), 1) * multiple_of for side in pair] for pair in sides
        ]
        buckets = cls(sizes[:1])
        vars(buckets).update(
            sizes=tuple(map(_pair, sizes)),
            text=f"buckets:pixels={pixels},ratios={ratios},multiple_of={multiple_of}",
            _ratios=tuple(2**power for power in powers),
        )
        return buckets

    def nearest(self, shape: tuple[int, int]) -> tuple[int, int]:
        gaps = [abs(math.log(ratio * shape[0] / shape[1])) for ratio in self._ratios]
        return self.sizes[gaps.index(min(gaps))]


def _pair(size: object) -> tuple[int, int]:
    typed = isinstance(size, str) and re.fullmatch(r"\s*(\d+)\s*[xX]\s*(\d+)\s*", size)
    sides = (int(typed[2]), int(typed[1])) if typed else size
    if isinstance(sides, list | tuple) and len(sides) == 2 and all(map(is_whole, sides)):
        height, width = map(int, sides)
        if min(height, width) > 0 and height * width <= limits.MAX_PIXELS:
            return height, width
    raise OptionError(
        f"{size!r:.80} is no bucket; give WIDTHxHEIGHT or a pair (height, width), above 0 and of "
        f"at most {limits.MAX_PIXELS:,} pixels"
    )


Size = int | tuple[int, int] | PixelBudget | Buckets
"""The shorter side, the height and width, a budget, or a choice of sizes."""
Fit = Literal["stretch", "cover", "contain"]
"""How a frame comes to a size of other proportions: stretched, cropped, or padded."""


def resized_shape(
    shape: tuple[int, int], size: Size | None, fit: Fit | None = None
) -> tuple[int, int]:
    """The height and width to which ``size`` resizes a frame of this shape.

    Under ``cover`` or ``contain``, that is before it is cropped or padded to the size itself.
    """
    if isinstance(size, PixelBudget):
        return size.shape_for(shape)
    size = size.nearest(shape) if isinstance(size, Buckets) else size
    if isinstance(size, tuple) and fit in ("cover", "contain"):
        scale = (max if fit == "cover" else min)(size[0] / shape[0], size[1] / shape[1])
        height, width = (max(round(side * scale), 1) for side in shape)
        limits.check_pixels(height, width)
        return height, width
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
