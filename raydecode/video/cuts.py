"""Finds hard cuts in a stream of pictures, from small copies of their YUV planes.

A frame starts a new scene if it differs from the one before far more than its neighbours differ
from theirs. A pan doesn't count, because the difference is taken after the best shift. Nor does a
flash: it leaves the picture's structure, or the picture soon returns.
"""

from collections import deque
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any, Generic, TypeVar

import numpy as np

from raydecode.video.backends import Picture, raw_picture

T = TypeVar("T")

LOOKAHEAD = 5
"""The frames that a decision waits for, and the longest flash."""
_ROWS, _COLUMNS = 36, 64
_LEAST_CHANGE = 4.0
"""In levels of 255: the mean difference of Y, plus those of U and V."""
_OVER_NEIGHBOURS = 2.0
_OVER_NEIGHBOURS_UNSHIFTED = 1.2
_RETURNS = 0.5
_SAME_STRUCTURE = 0.85
_FLASH_LEVELS = 12
_WINDOW = np.outer(np.hanning(_ROWS), np.hanning(_COLUMNS)).astype(np.float32)


class Mark(IntEnum):
    """How a frame stands to the one before it."""

    SAME_SHOT = 0
    NEW_SHOT = 1
    """It is the first frame after a cut or a transition."""
    TRANSITION = 2
    """It is part of a fade or a dissolve, and so of no shot."""


class Thumbnail:
    def __init__(self, picture: Picture) -> None:
        raw = raw_picture(picture)
        if raw and (planes := raw.yuv_planes()):
            scale = 1 / (4 << (raw.bit_depth - 8))
        else:
            red, green, blue = picture.to_rgb()[::2, ::2].transpose(2, 0, 1).astype(np.float32)
            luma = 0.3 * red + 0.59 * green + 0.11 * blue
            planes, scale = [luma, 128 + 0.56 * (blue - luma), 128 + 0.71 * (red - luma)], 1 / 4
        rows, columns = _places(*planes[0].shape, 2)
        self.yuv = np.empty((3, _ROWS, _COLUMNS), np.float32)
        fine = planes[0][rows].take(columns, axis=1)
        pairs = np.add(fine[:_ROWS], fine[_ROWS:], dtype=np.float32)
        np.add(pairs[:, :_COLUMNS], pairs[:, _COLUMNS:], out=self.yuv[0])
        rows, columns = _places(*planes[1].shape, 1)
        self.yuv[1], self.yuv[2] = (plane[rows].take(columns, axis=1) for plane in planes[1:])
        self.yuv[0] *= scale
        self.yuv[1:] *= 4 * scale

    @cached_property
    def spectrum(self) -> Any:
        return np.fft.rfft2((self.yuv[0] - self.yuv[0].mean()) * _WINDOW)

    def change_from(self, other: "Thumbnail") -> float:
        return _difference(self.yuv, other.yuv)

    def distance(self, other: "Thumbnail", enough: float) -> float:
        """After the shift that fits best, unless it is under ``enough`` without one."""
        if (still := self.change_from(other)) < enough:
            return still
        product = self.spectrum * other.spectrum.conj()
        match = np.fft.irfft2(product / np.sqrt(abs(product) + 1e-6), (_ROWS, _COLUMNS))
        down, right = divmod(int(match.argmax()), _COLUMNS)
        ours, theirs = zip(_overlap(down, _ROWS), _overlap(right, _COLUMNS), strict=True)
        return min(still, _difference(self.yuv[:, *ours], other.yuv[:, *theirs]))

    def is_relit(self, other: "Thumbnail") -> bool:
        """Whether it is the other under much more or much less light."""
        ours, theirs = self.yuv[0].ravel(), other.yuv[0].ravel()
        if abs(ours.mean() - theirs.mean()) < _FLASH_LEVELS or min(ours.std(), theirs.std()) < 1:
            return False
        return bool(np.corrcoef(ours, theirs)[0, 1] > _SAME_STRUCTURE)


class CutFinder(Generic[T]):
    """Gives each item back, a few frames late, with its `Mark`."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._waiting: deque[T] = deque()
        self._recent: deque[Thumbnail] = deque(maxlen=2 * LOOKAHEAD + 2)
        self._changes: deque[float] = deque(maxlen=2 * LOOKAHEAD + 2)
        """Each thumbnail's difference from the one before, with no shift."""

    def add(self, item: T, thumbnail: Thumbnail) -> Iterator[tuple[T, Mark]]:
        self._changes.append(thumbnail.change_from(self._recent[-1]) if self._recent else 0)
        self._recent.append(thumbnail)
        self._waiting.append(item)
        if len(self._waiting) > LOOKAHEAD:
            yield self._next()

    def finish(self) -> Iterator[tuple[T, Mark]]:
        while self._waiting:
            yield self._next()
        self._recent.clear()
        self._changes.clear()

    def _next(self) -> tuple[T, Mark]:
        is_cut = self._is_cut(len(self._recent) - len(self._waiting))
        return self._waiting.popleft(), Mark(is_cut)

    def _is_cut(self, at: int) -> bool:
        least, changes = _LEAST_CHANGE * self._threshold, list(self._changes)
        if changes[at] < least:
            return False
        near = [n for n in range(max(at - LOOKAHEAD, 0), len(changes)) if n != at]
        # Finding shifts is slow, so it is done only for a frame that stands out without them.
        if changes[at] < _OVER_NEIGHBOURS_UNSHIFTED * _usual([changes[n] for n in near]):
            return False
        recent = list(self._recent)
        before, after = recent[at - 1], recent[at]
        pairs = [(before, later) for later in recent[at + 1 :]]
        pairs += [(earlier, after) for earlier in recent[: at - 1]]
        if (change := after.distance(before, least)) < least:
            return False
        # The pair that is most alike, on either side of the frame.
        one, other = min(
            pairs, key=lambda pair: pair[0].change_from(pair[1]), default=(before, after)
        )
        if one.distance(other, _RETURNS * change) < _RETURNS * change or after.is_relit(before):
            return False
        most = (change - least) / (_OVER_NEIGHBOURS * self._threshold)
        busy = (n for n in near if changes[n] > most)
        return sum(recent[n].distance(recent[n - 1], most) > most for n in busy) < min(
            3, len(near) or 1
        )


def _usual(changes: list[float]) -> float:
    """The third largest: a flash nearby makes two large ones, and repeated frames many zeros."""
    return sorted(changes)[-3:][0] if changes else 0


@lru_cache(16)
def _places(height: int, width: int, density: int) -> tuple[Any, ...]:
    """The rows and the columns to sample. Those that are averaged lie a thumbnail's side apart."""
    counts = density * _ROWS, density * _COLUMNS
    pairs = zip((height, width), counts, strict=True)
    places = ((2 * np.arange(count) + 1) * side // (2 * count) for side, count in pairs)
    return tuple(each.reshape(-1, density).T.ravel() for each in places)


def _difference(one: Any, other: Any) -> float:
    return 3 * float(np.abs(one - other).sum()) / int(one.size)


def _overlap(shift: int, side: int) -> tuple[slice, slice]:
    """``shift`` is modulo the side."""
    shift -= side * (shift > side // 2)
    return slice(max(shift, 0), side + min(shift, 0)), slice(max(-shift, 0), side - max(shift, 0))
