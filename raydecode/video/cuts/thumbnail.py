"""`Thumbnail`: a small copy of a picture's YUV planes, by which frames are compared."""

import math
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from raydecode.video.picture import Picture, raw_picture

BLACK, WHITE = 16, 235
_ROWS, _COLUMNS = 18, 32
_BAR_LEVEL = BLACK + 3


class Thumbnail:
    """All of its measures are in levels of 255, and leave out black bars.

    Attributes:
        yuv: Each luma is the mean of 16 pixels, which takes out most grain.
        box: The rows and the columns between the bars.
        pattern: ``yuv`` less each plane's mean, flattened.
        edges: The differences between neighbouring lumas.
        detail: The sum of the squares of ``edges``.
        contrast: The standard deviation of the luma.
        nbytes: About what the picture itself takes.
    """

    def __init__(self, picture: Picture) -> None:
        raw = raw_picture(picture)
        if raw and (planes := raw.yuv_planes()):
            scale, self.nbytes = 2 ** (8 - raw.bit_depth), sum(each.nbytes for each in planes)
            luma, *chroma = map(_sampled, planes, (4, 2, 2))
        else:
            rgb = picture.to_rgb()
            scale, self.nbytes = 1, rgb.nbytes
            red, green, blue = (_sampled(rgb[..., at], 4) for at in range(3))
            grey = 0.3 * red + 0.59 * green + 0.11 * blue
            luma = BLACK + 0.86 * grey
            chroma = [128 + _halved(0.5 * (blue - grey)), 128 + _halved(0.63 * (red - grey))]
        self._measure(_halved(luma) * scale, [_halved(each) * scale for each in chroma])

    def _measure(self, fine: Any, chroma: list[Any]) -> None:
        self._fine = fine
        self.yuv = np.array([_halved(fine), *chroma])
        self.box = rows, columns = _between_bars(self.yuv[0])
        inside = self.yuv[:, rows, columns]
        means = inside.sum(axis=(1, 2), keepdims=True) / inside[0].size
        pattern = np.zeros_like(self.yuv)
        np.subtract(inside, means, out=pattern[:, rows, columns])
        self.pattern, luma = pattern.ravel(), pattern[0]
        self.edges = np.concatenate([luma[1:] - luma[:-1], luma[:, 1:] - luma[:, :-1]], axis=None)
        self.detail = float(self.edges @ self.edges)
        self.brightness = float(means[0, 0, 0])
        self.contrast = math.sqrt(np.vdot(luma, luma) / inside[0].size)

    def change_from(self, other: "Thumbnail") -> float:
        """The mean difference of Y, plus those of U and V."""
        box = self._shared_box(other)
        return _difference(self.yuv[:, *box], other.yuv[:, *box])

    def distance(self, other: "Thumbnail") -> float:
        """The change that is left after the shift that fits best, so that a pan counts little."""
        product = self._spectrum * other._spectrum.conj()
        match = np.fft.irfft2(product / np.sqrt(abs(product) + 1e-6))
        down, right = divmod(int(match.argmax()), 2 * _COLUMNS)
        box = self._shared_box(other)
        one, two = self._fine_yuv[:, *_doubled(box)], other._fine_yuv[:, *_doubled(box)]
        ours, theirs = zip(
            _overlap(down, 2 * _ROWS, one.shape[1]),
            _overlap(right, 2 * _COLUMNS, one.shape[2]),
            strict=True,
        )
        shifted = _halved(one[:, *ours] - two[:, *theirs])
        return min(self.change_from(other), _difference(shifted, 0))

    def changed_share(self, other: "Thumbnail") -> float:
        """About what share of the picture differs. Between unrelated ones it is over a half."""
        box = self._shared_box(other)
        change = np.abs(self.yuv[0][box] - other.yuv[0][box])
        return float(change.mean() ** 2 / (np.square(change).mean() + 1e-6))

    def likeness(self, other: "Thumbnail") -> float:
        """The correlation of their lumas, which a change of light leaves near 1."""
        ours, theirs = (each.pattern[: _ROWS * _COLUMNS] for each in (self, other))
        return float(ours @ theirs) / math.sqrt((ours @ ours + 100) * (theirs @ theirs + 100))

    def _shared_box(self, other: "Thumbnail") -> tuple[slice, ...]:
        if self.box == other.box:
            return self.box
        pairs = zip(self.box, other.box, strict=True)
        return tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)

    @property
    def _fine_yuv(self) -> Any:
        return np.concatenate([self._fine[None], self.yuv[1:].repeat(2, axis=1).repeat(2, axis=2)])

    @cached_property
    def _spectrum(self) -> Any:
        box, windowed = _doubled(self.box), np.zeros_like(self._fine)
        inside = self._fine[box] - self.brightness
        windowed[box] = inside * _window(*inside.shape)
        return np.fft.rfft2(windowed)


def _sampled(plane: Any, density: int) -> Any:
    """Evenly spread pixels, ``density`` of them along each side of a thumbnail's pixel."""
    rows, columns = _places(*plane.shape, density)
    return plane[rows].take(columns, axis=1).astype(np.float32)


@lru_cache(16)
def _places(height: int, width: int, density: int) -> tuple[Any, ...]:
    pairs = (height, density * _ROWS), (width, density * _COLUMNS)
    return tuple((2 * np.arange(count) + 1) * side // (2 * count) for side, count in pairs)


def _halved(planes: Any) -> Any:
    pairs = planes[..., :-1:2, :] + planes[..., 1::2, :]
    return (pairs[..., :-1:2] + pairs[..., 1::2]) * 0.25


def _between_bars(luma: Any) -> tuple[slice, slice]:
    """Bars come in pairs. The pixel next to a bar is partly of it, and is left out too."""
    if luma[0, 0] > _BAR_LEVEL:
        return slice(0, _ROWS), slice(0, _COLUMNS)

    def span(is_lit: Any) -> slice:
        bar = int(min(is_lit.argmax(), is_lit[::-1].argmax()))
        bar = bar + 1 if 0 < bar < 0.4 * len(is_lit) - 1 else 0
        return slice(bar, len(is_lit) - bar)

    is_lit = luma > _BAR_LEVEL
    return span(is_lit.any(axis=1)), span(is_lit.any(axis=0))


def _doubled(box: tuple[slice, ...]) -> tuple[slice, ...]:
    return tuple(slice(2 * each.start, 2 * each.stop) for each in box)


@lru_cache(16)
def _window(rows: int, columns: int) -> Any:
    return np.outer(np.hanning(rows), np.hanning(columns)).astype(np.float32)


def _difference(one: Any, other: Any) -> float:
    return 3 * float(np.abs(one - other).sum()) / int(one.size)


def _overlap(shift: int, period: int, side: int) -> tuple[slice, slice]:
    """``shift`` is modulo the period. One of more than half the side is not believed."""
    shift -= period * (shift > period // 2)
    shift *= abs(shift) <= side // 2
    return slice(max(shift, 0), side + min(shift, 0)), slice(max(-shift, 0), side - max(shift, 0))
