"""How far a proxy's frames lie from the exact ones, as measured when it was built.

Every frame is compared with the exact one at a few sizes, the *probes*, in each tile of a grid. A
reader looks up the tiles under its crop, at the probes on either side of its own size, and takes
from the source any frame that falls short of the bound.
"""

import itertools
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from av.video.reformatter import Interpolation

from raydecode.video.index.model import Floats, Ints
from raydecode.video.picture import Picture, Pixels, PyavPicture, Shape, reformatted
from raydecode.video.pixels import swscale
from raydecode.video.pixels.color import gray_of
from raydecode.video.pixels.geometry import Geometry
from raydecode.video.pixels.resample import resampled
from raydecode.video.pixels.spec import PixelSpec

LEAST_PSNR = 35.3
"""In dB against the exact frame: the bound of 35, and room for sizes and crops between probes."""

# Proxies store measurements that were made by these and by `resized`, so they can't change.
PROBES = (*(("bilinear", size) for size in (1, 0.96, 0.875, 0.8, 0.5)), ("bicubic", 0.96))
"""An interpolation, and the output's size over the proxy's. Errors only shrink below the last.

At exactly 1 nothing is resampled, and each chroma sample fills four pixels.
"""
_GRAY = len(PROBES)
"""One more probe: the grey of the proxy at its own size, against the source's own grey."""
_OF_PARTS = (1, 3)
"""The last probes repeat these with `resized_part`, whose chroma is coarser."""
_PARTS_EXCESS = 1.15
"""How much larger a part's mean square may be, as its edges fall elsewhere than a probe's."""
_GRID = 8
_STEPS_A_DB, _MOST_DB = 2, 48
_NEAR = 0.01
"""A scale this close to a probe's counts as that."""


class Quality:
    """For each probe, the PSNR of ``[frame, tile]`` in steps of a byte, compressed with zlib."""

    def __init__(self, probes: Sequence[bytes]) -> None:
        self.probes = probes
        self._inflated: dict[int, Any] = {}

    @classmethod
    def of(cls, errors: Floats) -> "Quality":
        """From what `measured` gave for each frame."""
        steps = (_STEPS_A_DB * _decibels(errors).clip(0, _MOST_DB)).round().astype(np.uint8)
        return cls([zlib.compress(steps[:, probe].tobytes()) for probe in range(steps.shape[1])])

    def psnr(self, frames: Ints, view: Geometry, proxy: Shape, spec: PixelSpec) -> Floats:
        """The least PSNR that this view of each frame is expected to have."""
        weights = _tile_weights(view.rows, view.columns)
        scales = view.scales(proxy)
        probes = {at for each in scales for at in _probes_around(spec.interpolation, each)}
        if not spec.size:  # A probe of half the size would hide coarse chroma, so the next serves.
            probes |= {_GRAY + 1 + (PROBES[at][1] < PROBES[_OF_PARTS[1]][1]) for at in probes}
        probes |= {_GRAY} if spec.pixel_format == "gray" else set()
        worst = np.max([_ERRORS[self._steps(at)[frames]] @ weights for at in probes], axis=0)
        return _decibels(worst if spec.size else _PARTS_EXCESS * worst)

    def _steps(self, probe: int) -> Any:
        if probe not in self._inflated:
            data = zlib.decompress(self.probes[probe])
            self._inflated[probe] = np.frombuffer(data, np.uint8).reshape(-1, _GRID**2)
        return self._inflated[probe]


_ERRORS = 255**2 / 10 ** (np.arange(256) / _STEPS_A_DB / 10)
"""The mean square that each step stands for."""


def _decibels(errors: Floats) -> Floats:
    return 10 * np.log10(255**2 / np.maximum(errors, 1e-3))


@lru_cache(64)  # A central crop is the same for all videos of a shape.
def _tile_weights(rows: tuple[float, float], columns: tuple[float, float]) -> Floats:
    return np.outer(_weights(*rows), _weights(*columns)).ravel()


def _weights(start: float, stop: float) -> Floats:
    """What each tile adds to a span's mean. A part of a tile may hold more than its share."""
    covered = np.diff(np.clip(np.arange(_GRID + 1), _GRID * start, _GRID * stop))
    return np.sqrt(covered) / (_GRID * (stop - start))


def _probes_around(interpolation: str, wanted: float) -> list[int]:
    own = {at: size for at, (kernel, size) in enumerate(PROBES) if kernel == interpolation}
    if wanted > 1 - 1e-6:
        return [0, min(own)]
    above = [at for at, size in own.items() if size >= wanted - _NEAR]
    below = [at for at, size in own.items() if size <= wanted + _NEAR and at]
    return above[-1:] + below[:1]


def probe_shapes(proxy: Shape) -> list[Shape]:
    return [(max(1, int(proxy[0] * size)), max(1, int(proxy[1] * size))) for _, size in PROBES]


def measured(
    picture: Picture, exact: Sequence[Pixels], is_reduced: bool, is_tone_mapped: bool
) -> list[Floats]:
    """The errors of a proxy's picture by probe and tile, given the exact frame at each probe."""
    own = exact[0].shape[:2]
    images = [
        resized(picture, own, right.shape[:2], interpolation, is_reduced)
        for right, (interpolation, _) in zip(exact[:_GRAY], PROBES, strict=True)
    ]
    again = [exact[at] for at in _OF_PARTS]
    views = (Geometry(each.shape[:2]) for each in again)
    images.append(gray_of(images[0], is_tone_mapped))
    images += [resized_part(picture, own, view, "bilinear", is_reduced) for view in views]
    return [*map(_tile_errors, images, [*exact, *again])]


def _tile_errors(image: Pixels, exact: Pixels) -> Floats:
    """The mean square of the difference in each tile of the grid."""
    rows, columns = (np.arange(_GRID + 1) * side // _GRID for side in image.shape[:2])
    difference = np.subtract(image, exact, dtype=np.float32).reshape(len(image), -1)
    bands = [difference[top : max(bottom, top + 1)] for top, bottom in itertools.pairwise(rows)]
    means = [np.einsum("ij,ij->j", band, band) / len(band) for band in bands]
    by_column = np.reshape(means, (_GRID, *image.shape[1:]))
    sums = np.add.reduceat(by_column, columns[:-1], axis=1).mean(axis=2)
    return np.ravel(sums / np.maximum(np.diff(columns), 1))


def _kernels(scales: Sequence[float], interpolation: str) -> tuple[str, str]:
    """The kernel for each axis. A reduced proxy is blurred already, so a slight resize is sharp."""
    down, across = ("bicubic" if each > 0.8 else interpolation for each in scales)
    return down, across


def resized(
    picture: Picture, own: Shape, shape: Shape, interpolation: str, is_reduced: bool
) -> Pixels:
    """A proxy's picture in RGB, as near as it gets to the source's at this size.

    ``own`` is its shape without the line that pads an odd side.
    """
    if shape == own:  # swscale has vector code for this alone.
        return picture.to_rgb()[: own[0], : own[1]]
    picture = swscale.part_of(picture, slice(0, own[0]), slice(0, own[1]))
    if not is_reduced:
        return swscale.resized_in_yuv(picture, shape, interpolation)
    down, across = _kernels(Geometry(shape).scales(own), interpolation)
    if down != across:
        partly = (own[0], shape[1]) if down == "bicubic" else (shape[0], own[1])
        picture = PyavPicture(reformatted(picture.frame, partly, "yuv444p", Interpolation.BILINEAR))
    return swscale.resized_in_yuv(picture, shape, down if down == across else "bicubic")


def resized_part(
    picture: Picture, own: Shape, view: Geometry, interpolation: str, is_reduced: bool
) -> Pixels:
    """A view of a proxy's picture, converted and resized from the pixels that it touches.

    In a reduced picture its edges lie between pixels, and rounding them would show.
    """
    box, inner = view.touched(own)
    kernels = _kernels(view.scales(own) if is_reduced else (0, 0), interpolation)
    return resampled(swscale.rgb_part(picture, *box), inner, kernels)
