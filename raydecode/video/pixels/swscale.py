"""Resizes with swscale, which needs no torch."""

import math
from functools import lru_cache
from typing import Any, cast

import av
import numpy as np
from av.video.reformatter import Interpolation

from raydecode.video.picture import Picture, Pixels, PyavPicture, planes_of, reformatted
from raydecode.video.pixels.color import RGB, Layout, pixels_of

_KERNELS = {
    "bilinear": Interpolation.BILINEAR,
    "bicubic": Interpolation.BICUBIC,
    "nearest": Interpolation.POINT,
}
_VECTOR_PIXELS = 16
_LEAST_SIDE, _MOST_REDUCTION = 16, 32
"""Beyond these, swscale cuts its kernel short."""


def resized_in_yuv(
    picture: Picture, shape: tuple[int, int], interpolation: str = "bilinear"
) -> Pixels:
    """The picture in RGB at this shape, with its colours converted only after the resize.

    That is faster, but sharp edges show it, so callers measure the result.
    """
    assert isinstance(picture, PyavPicture)
    planar = "yuvj444p" if "j" in picture.frame.format.name else "yuv444p"
    small = reformatted(picture.frame, shape, planar, _KERNELS[interpolation])
    return cast(Pixels, reformatted(small, shape, "rgb24", Interpolation.BILINEAR).to_ndarray())


def part_of(picture: Picture, rows: slice, columns: slice) -> PyavPicture:
    """Some of a planar 8-bit picture, from even places on. It is a view unless a side is odd."""
    assert isinstance(picture, PyavPicture)
    frame, name = picture.frame, picture.frame.format.name
    luma, *chroma = planes_of(frame)
    half = (slice(each.start // 2, (each.stop + 1) // 2) for each in (rows, columns))
    box = (rows, columns) if chroma[0].shape == luma.shape else tuple(half)
    planes = luma[rows, columns], chroma[0][box], chroma[1][box]
    height, width = planes[0].shape
    if height % 2 or width % 2:  # PyAV makes no view of these.
        part = av.VideoFrame(width, height, name)
        for target, plane in zip(planes_of(part), planes, strict=True):
            target[...] = plane
    else:
        part = av.VideoFrame.from_dlpack(planes, name)
    part.colorspace, part.color_range = frame.colorspace, frame.color_range
    return PyavPicture(part)


def rgb_part(picture: Picture, rows: slice, columns: slice) -> Pixels:
    """``picture.to_rgb()[rows, columns]`` of a picture with even sides, converting little else."""
    top, left = rows.start % 2, columns.start % 2
    even = (slice(each.start & ~1, each.stop + each.stop % 2) for each in (rows, columns))
    pixels = part_of(picture, *even).to_rgb()
    return pixels[top : top + rows.stop - rows.start, left : left + columns.stop - columns.start]


def channels_of(picture: Picture, layout: Layout) -> list[Any]:
    """A new array for each channel of what `pixels_of` gives."""
    height, width = picture.shape
    # swscale converts these straight to planes, with the same result.
    if (
        layout is RGB
        and isinstance(picture, PyavPicture)
        and picture.frame.format.name in ("yuv420p", "yuvj420p")
        and not (picture.frame.interlaced_frame or height % 2 or width % _VECTOR_PIXELS)
    ):
        green, blue, red = planes_of(
            reformatted(picture.frame, picture.shape, "gbrp", Interpolation.BICUBIC)
        )
        return [red, green, blue]
    return split(pixels_of(picture, layout))


def split(image: Any) -> list[Any]:
    """A copy of each channel of ``[H, W, C]``."""
    return [image[..., channel].copy() for channel in range(image.shape[2])]


def bilinear(planes: list[Any], shape: tuple[int, int]) -> Any:
    """Resizes planes of 8 or 16 bits to ``[H, W, C]``, with the exact resize's weights.

    It overwrites their edges.
    """
    return np.stack([_resized_plane(plane, shape) for plane in planes], axis=-1)


def _resized_plane(plane: Any, shape: tuple[int, int]) -> Any:
    reduction = max(old / new for old, new in zip(plane.shape, shape, strict=True))
    if min(*plane.shape, *shape) < _LEAST_SIDE or reduction > _MOST_REDUCTION:
        from PIL import Image  # torch's resize is a port of Pillow's.

        small = Image.fromarray(plane).resize(shape[::-1], Image.Resampling.BILINEAR)
        return np.asarray(small)
    for lines, count in zip((plane, plane.T), shape, strict=True):
        if count < len(lines):
            weights = _edge_weights(len(lines), count)
            for inwards in (lines, lines[::-1]):
                inwards[0] = weights @ inwards[: len(weights)] + 0.5
    name = "gray" if plane.dtype == np.uint8 else "gray16le"
    frame = av.VideoFrame.from_numpy_buffer(plane, name)
    return planes_of(reformatted(frame, shape, name, Interpolation.BILINEAR))[0]


@lru_cache(64)
def _edge_weights(old: int, new: int) -> Any:
    """The blend of the first few lines to put in place of the first, before swscale shrinks them.

    Where the kernel overhangs the picture, swscale repeats the edge, so a thin border would weigh
    too much. The exact resize shares the overhang's weight among all the lines under the kernel.
    """
    reduction = old / new
    centres = np.arange(math.ceil(1.5 * reduction)) + 0.5
    kernel = (1 - abs(centres / reduction - 0.5)).clip(0)
    overhang = (1 - abs(-centres / reduction - 0.5)).clip(0).sum()
    weights = overhang * kernel / kernel.sum()
    weights[0] += kernel[0]
    return (weights / weights.sum()).astype(np.float32)
