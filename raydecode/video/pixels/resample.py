"""Resamples any rectangle of an image, whose edges may lie between pixels, by matrix products.

swscale and torch take only whole pixels, and Pillow, whose weights these are, is slower.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from raydecode.video.picture import Pixels
from raydecode.video.pixels.geometry import Geometry

_BAND = 8
"""Output lines for each product. More would multiply by more zeros, and fewer cost more calls."""
_Bands = list[tuple[slice, slice, Any]]
"""For each few output lines: the input lines that they draw on, their own, and the weights."""


def resampled(image: Pixels, view: Geometry, kernels: tuple[str, str]) -> Pixels:
    """The view's rectangle of 8-bit ``[H, W, C]``, at its shape, with a kernel for each axis."""
    (height, width, channels), (down, across) = image.shape, kernels
    rows, by_row = _bands(view.rows, height, view.shape[0], down, 1)
    columns, by_column = _bands(view.columns, width, view.shape[1], across, channels)
    part = image.reshape(height, -1)[rows, columns].astype(np.float32)
    lower = np.empty((view.shape[0], part.shape[1]), np.float32)
    for lines, own, weights in by_row:
        np.matmul(weights.T, part[lines], out=lower[own])
    result = np.empty((view.shape[0], view.shape[1] * channels), np.float32)
    for lines, own, weights in by_column:
        np.matmul(lower[:, lines], weights, out=result[:, own])
    if "bicubic" in kernels:
        result.clip(0, 255, out=result)
    return np.rint(result, out=result).astype(np.uint8).reshape(*view.shape, channels)


@lru_cache(64)
def _bands(
    span: tuple[float, float], old: int, new: int, kernel: str, channels: int
) -> tuple[slice, _Bands]:
    """The input lines that a span draws on, and its bands within those, counted in values."""
    scale = (span[1] - span[0]) * old / new
    stretch = max(scale, 1)
    reach = stretch * (2 if kernel == "bicubic" else 1)
    centres = span[0] * old + (np.arange(-(-new // _BAND) * _BAND).clip(0, new - 1) + 0.5) * scale
    centres = centres.reshape(-1, 1, _BAND)
    count = min(math.ceil((_BAND - 1) * scale + 2 * reach) + 1, old)
    starts = (centres[:, 0, 0] - reach + 0.5).astype(np.int64).clip(0, old - count)
    x = abs(starts[:, None, None] + np.arange(count)[:, None] + 0.5 - centres) / stretch
    weights = cubic(x) if kernel == "bicubic" else (1 - x).clip(0)
    spread = np.zeros((len(starts), count * channels, _BAND * channels), np.float32)
    for channel in range(channels):
        spread[:, channel::channels, channel::channels] = weights / weights.sum(1, keepdims=True)
    first, bands, step = int(starts[0]) * channels, [], _BAND * channels
    for number, start in enumerate((starts * channels - first).tolist()):
        own = slice(number * step, min((number + 1) * step, new * channels))
        lines = slice(start, start + count * channels)
        bands.append((lines, own, spread[number, :, : own.stop - own.start]))
    return slice(first, (int(starts[-1]) + count) * channels), bands


def cubic(x: Any) -> Any:
    """Keys' cubic kernel with a = -0.5, at these distances."""
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return np.where(x < 1, near, np.where(x < 2, far, 0))
