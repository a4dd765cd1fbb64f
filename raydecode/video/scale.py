"""Resizes pictures with swscale, which is close to the exact resize and needs no torch."""

from functools import lru_cache
from typing import Any, cast

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation

from raydecode.video.backends import Picture, Pixels
from raydecode.video.backends.pyav_decoder import PyavPicture, reformatted

_PLANAR = {
    f"yuv{kind}p{depth}": (np.uint16, 4) if depth else (np.uint8, 1)
    for kind in ("420", "422", "444")
    for depth in ("", "10le")
} | dict.fromkeys(("yuvj420p", "yuvj422p", "yuvj444p"), (np.uint8, 1))
"""The formats that are resized in YUV, their samples' type, and their levels for each of 8 bits."""
_MOST_ERROR = 3.0
"""The mean square that resizing in YUV may add to its rounding. It then gives about 41 dB."""
_ERROR_OF_CHROMA_STEPS = 0.14
_BLOCKS, _SIDE = 256, 6
_BT709 = 1
_TO_RGB = {
    False: np.array([[1, 0, 1.402], [1, -0.344, -0.714], [1, 1.772, 0]], np.float32),
    True: np.array([[1, 0, 1.575], [1, -0.187, -0.468], [1, 1.856, 0]], np.float32),
}
"""By whether the matrix is BT.709."""
_KERNELS = {
    "bilinear": Interpolation.BILINEAR,
    "bicubic": Interpolation.BICUBIC,
    "nearest": Interpolation.POINT,
}
_FULL_CHROMA = Interpolation.FULL_CHR_H_INP | Interpolation.FULL_CHR_H_INT


def resized(picture: Picture, shape: tuple[int, int], interpolation: str = "bilinear") -> Pixels:
    """In YUV, unless the picture has the sharp edges on which that would show."""
    if shape == picture.shape:
        return picture.to_rgb()
    if isinstance(picture, PyavPicture) and _suits_yuv(picture.frame, shape):
        return resized_in_yuv(picture, shape, interpolation)
    return resized_rgb(picture.to_rgb(), shape, interpolation)


def resized_rgb(image: Pixels, shape: tuple[int, int], interpolation: str) -> Pixels:
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image))
    small = reformatted(frame, shape, "rgb24", _KERNELS[interpolation] | _FULL_CHROMA)
    return cast(Pixels, small.to_ndarray())


def resized_in_yuv(
    picture: Picture, shape: tuple[int, int], interpolation: str = "bilinear"
) -> Pixels:
    assert isinstance(picture, PyavPicture)
    planar = "yuvj444p" if "j" in picture.frame.format.name else "yuv444p"
    small = reformatted(picture.frame, shape, planar, _KERNELS[interpolation])
    return cast(Pixels, reformatted(small, shape, "rgb24", Interpolation.BILINEAR).to_ndarray())


def _suits_yuv(frame: av.VideoFrame, shape: tuple[int, int]) -> bool:
    """Estimates the error from small blocks all over the picture.

    The exact conversion repeats each chroma sample, where swscale would blend them. And it clips
    before it resizes, which matters where an edge overshoots black or white.
    """
    height, width, name = frame.height, frame.width, frame.format.name
    # swscale resizes an interlaced picture's fields apart.
    if name not in _PLANAR or frame.interlaced_frame or min(height, width) < 4 * _SIDE:
        return False
    kind, levels = _PLANAR[name]
    yuv = np.empty((3, _SIDE, _SIDE, _BLOCKS), np.float32)
    for blocks, plane in zip(yuv, frame.planes, strict=True):
        samples: Any = np.frombuffer(cast(bytes, plane), kind)
        layout = plane.height < height, plane.width < width, plane.line_size // samples.itemsize
        blocks[...] = samples.take(_block_places(height, width, *layout))
    chroma_error = 0.0
    for axis, reduction in ((1, shape[0] / height), (2, shape[1] / width)):
        steps = np.diff(yuv[1:], axis=axis)
        chroma_error += reduction**1.5 * 2 * float(np.vdot(steps, steps)) / steps.size / levels**2
    is_full = "j" in name or frame.color_range == ColorRange.JPEG
    black, gain = (0, 1) if is_full else (16, 255 / 219)
    yuv -= levels * np.array([black, 128, 128], np.float32)[:, None, None, None]
    matrix = _TO_RGB[frame.colorspace == _BT709] * np.float32(gain / levels)
    rgb = np.einsum("ij,jk->ik", matrix, yuv.reshape(3, -1)).reshape(3, -1, _BLOCKS)
    clipping = rgb.clip(0, 255).mean(axis=1) - rgb.mean(axis=1).clip(0, 255)
    return _ERROR_OF_CHROMA_STEPS * chroma_error + float(np.square(clipping).mean()) <= _MOST_ERROR


@lru_cache(64)
def _block_places(
    height: int, width: int, halves_rows: bool, halves_columns: bool, row: int
) -> Any:
    """The places in a plane of each block's pixels. No lines of text fall between the blocks."""
    numbers, within = np.arange(_BLOCKS), np.arange(_SIDE)[:, None]
    top = ((numbers + 0.5) / _BLOCKS * (height - _SIDE)).astype(np.intp)
    left = (numbers * 0.618034 % 1 * (width - _SIDE)).astype(np.intp)
    return ((top + within) >> halves_rows)[:, None] * row + ((left + within) >> halves_columns)
