"""Resizes with swscale, which needs no torch."""

import math
from bisect import bisect_left, bisect_right
from functools import lru_cache
from typing import Any, cast

import av
import numpy as np
from av.video.reformatter import Interpolation

from raydecode.video.picture import Picture, Pixels, PyavPicture, planes_of, reformatted
from raydecode.video.pixels.color import RGB, Layout, pixels_of
from raydecode.video.pixels.geometry import Box

_KERNELS = {
    "bilinear": Interpolation.BILINEAR,
    "bicubic": Interpolation.BICUBIC,
    "nearest": Interpolation.POINT,
}
_VECTOR_PIXELS = 16
_LEAST_SIDE, _MOST_REDUCTION = 16, 32
"""Beyond these, swscale cuts its kernel short."""
_SLIP = 0.01
"""Of an output pixel. It moves a value by under 3 levels, even at an edge from black to white."""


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
    """Some of a planar 8-bit picture, from even places on. It is a view unless a side is odd.

    The columns may reach into the padding at the end of each line.
    """
    assert isinstance(picture, PyavPicture)
    frame, name = picture.frame, picture.frame.format.name
    height, width = rows.stop - rows.start, columns.stop - columns.start
    planes = []
    for number, plane in enumerate(frame.planes):
        step, line = 2 if number and "420" in name else 1, plane.line_size
        shape = -(-height // step), -(-width // step)
        start = rows.start // step * line + columns.start // step
        planes.append(np.ndarray(shape, np.uint8, cast(bytes, plane), start, (line, 1)))
    if height % 2 or width % 2:  # PyAV makes no view of these.
        part = av.VideoFrame(width, height, name)
        for target, samples in zip(planes_of(part), planes, strict=True):
            target[...] = samples
    else:
        part = av.VideoFrame.from_dlpack(tuple(planes), name)
    part.colorspace, part.color_range = frame.colorspace, frame.color_range
    return PyavPicture(part)


def rgb_part(picture: Picture, rows: slice, columns: slice) -> Pixels:
    """``picture.to_rgb()[rows, columns]`` of a picture with even sides, converting little else."""
    around, inner = _rounded_out((rows, columns), (2, 2))
    return part_of(picture, *around).to_rgb()[inner]


def _rounded_out(box: Box, steps: tuple[int, int]) -> tuple[Box, Box]:
    """The box with its edges moved out to multiples of the steps, and its own place in that."""
    (rows, columns), (down, across) = box, steps
    top, left = rows.start - rows.start % down, columns.start - columns.start % across
    bottom, right = rows.stop + -rows.stop % down, columns.stop + -columns.stop % across
    inner = (
        slice(rows.start - top, rows.stop - top),
        slice(columns.start - left, columns.stop - left),
    )
    return (slice(top, bottom), slice(left, right)), inner


def is_plain(picture: Picture) -> bool:
    """Whether swscale converts any part of it straight to planes, with `to_rgb`'s result."""
    if not isinstance(picture, PyavPicture):
        return False
    frame = picture.frame
    if frame.format.name not in ("yuv420p", "yuvj420p") or frame.interlaced_frame:
        return False
    padded, (luma, chroma, _) = frame.width + -frame.width % _VECTOR_PIXELS, frame.planes
    has_room = padded <= min(luma.line_size, 2 * chroma.line_size)
    return has_room and not (frame.height % 2 or frame.width % 2)


def channels_of(picture: Picture, layout: Layout) -> list[Any]:
    """A new array for each channel of what `pixels_of` gives."""
    if layout is RGB and is_plain(picture):
        return _channels_in(picture, tuple(slice(0, side) for side in picture.shape))
    return split(pixels_of(picture, layout))


def _channels_in(picture: Picture, box: Box) -> list[Any]:
    around, inner = _rounded_out(box, (2, _VECTOR_PIXELS))
    part = part_of(picture, *around)
    green, blue, red = planes_of(reformatted(part.frame, part.shape, "gbrp", Interpolation.BICUBIC))
    return [red[inner], green[inner], blue[inner]]


def cropped_first(picture: Picture, shape: tuple[int, int], box: Box) -> Pixels:
    """The box of a plain picture that is shrunk to this shape, converting little else."""
    if shape == picture.shape:
        return rgb_part(picture, *box)
    source, output, inner = [], [], []
    for span, old, new in zip(box, picture.shape, shape, strict=True):
        lines = _shared_lines(old, new)
        low = lines[max(bisect_left(lines, span.start) - 1, 0)]  # The kernel reaches a line out.
        high = lines[min(bisect_right(lines, span.stop), len(lines) - 1)]
        source.append(slice(round(low * old / new), round(high * old / new)))
        output.append(high - low)
        inner.append(slice(span.start - low, span.stop - low))
    resized = bilinear(_channels_in(picture, tuple(source)), (output[0], output[1]))
    return cast(Pixels, resized[tuple(inner)])


@lru_cache(64)
def _shared_lines(old: int, new: int) -> list[int]:
    """The borders between output pixels that are also, within `_SLIP`, borders in the source.

    swscale resizes only whole pixels, so a part that is resized alone must end on these.
    """
    places = np.arange(new + 1) * old / new
    return np.flatnonzero(abs(places - places.round()) <= _SLIP * old / new).tolist()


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
