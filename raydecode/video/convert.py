"""Converts decoded pictures to RGB pixels, and rotates, resizes and mirrors them."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa

from raydecode.errors import VideoError
from raydecode.sizing import Size, resized_shape
from raydecode.video import limits, resize, scale
from raydecode.video.backends import Picture, Pixels, raw_picture
from raydecode.video.index import START, Stream, VideoIndex

if TYPE_CHECKING:
    from torch import Tensor


Image: TypeAlias = "Pixels | Tensor"
"""``[H, W, C]``: an array on the host, or a tensor on a GPU."""

_BT2020 = 9
_LEAST_REDUCTION = 2.8
_MOST_DRIFT = 2500
"""A GOP's length over its bits a pixel. Some footage falls below 32 dB from about 4,000."""


@dataclass(frozen=True)
class Converted:
    """A picture that has been converted already: by another thread, or from a proxy."""

    shape: tuple[int, int]
    """That of the source's picture."""
    image: Any
    loses: str | None = None
    """What `lost_in_rgb` said of the picture."""
    packet = None

    def checksum(self) -> int:
        return zlib.crc32(np.ascontiguousarray(self.image).data)

    def to_rgb(self) -> Pixels:
        return np.asarray(self.image)


@dataclass(frozen=True)
class Converter(ABC):
    """Turns a decoded picture into pixels. `raydecode.reader.converters` picks one."""

    size: Size | None
    _: KW_ONLY
    interpolation: str = "bilinear"
    pixel_aspect: float = 1.0
    """Stored pixels are stretched by this much in width."""

    @property
    def pixel_bytes(self) -> int:
        return 3

    def output_shape(self, shape: tuple[int, int], stream: Stream) -> tuple[int, int]:
        """The height and width that a picture of this shape will have."""
        if self.pixel_aspect != 1:
            shape = shape[0], max(1, round(shape[1] * self.pixel_aspect))
            limits.check_pixels(*shape)
        return resized_shape(upright_shape(shape, stream), self.size)

    def skips_loop_filter(self, index: VideoIndex) -> str | None:
        """The pictures, in FFmpeg's words, whose deblocking the decoder may leave out."""
        return None

    @abstractmethod
    def convert(self, picture: Picture, stream: Stream) -> Image:
        """The upright, resized image, in memory that the decoder won't touch."""

    @abstractmethod
    def resized(self, image: Image, shape: tuple[int, int]) -> Image:
        """A part of a converted image at another size."""


@dataclass(frozen=True)
class ExactRgb(Converter):
    """Converts to RGB at full size, then resizes as `torchvision.transforms.v2` would."""

    device: str
    _: KW_ONLY
    antialias: bool = True

    def pixels(self, picture: Picture) -> Image:
        return on_device(picture.to_rgb(), self.device)

    def convert(self, picture: Picture, stream: Stream) -> Image:
        image, shape = (
            upright(self.pixels(picture), stream),
            self.output_shape(picture.shape, stream),
        )
        return image if shape == tuple(image.shape[:2]) else self.resized(image, shape)

    def resized(self, image: Image, shape: tuple[int, int]) -> Image:
        small: Image = resize.resized(image, shape, self.interpolation, self.antialias)
        return copied(small) if isinstance(small, np.ndarray) else small


class FastRgb(Converter):
    """Resizes in YUV, so that colour is converted only at the output's size. It needs no torch."""

    def convert(self, picture: Picture, stream: Stream) -> Pixels:
        shape = upright_shape(self.output_shape(picture.shape, stream), stream)
        return np.asarray(upright(scale.resized(picture, shape, self.interpolation), stream))

    def resized(self, image: Image, shape: tuple[int, int]) -> Pixels:
        return scale.resized_rgb(np.asarray(image), shape, self.interpolation)

    def skips_loop_filter(self, index: VideoIndex) -> str | None:
        """Pictures drift from unfiltered references: more in long GOPs, with few bits, and in HEVC.

        The choice is for all of a video, so that a frame is the same whatever else is asked.
        """
        stream, shape = index.survey.stream, index.survey.picture_size
        wanted = upright_shape(self.output_shape(shape, stream), stream)
        is_reduced = (np.divide(shape, wanted) >= _LEAST_REDUCTION).all()
        if stream.codec.name not in ("h264", "hevc") or not is_reduced:
            return None
        starts = np.union1d(0, np.flatnonzero(index.packets.having(START)))
        lengths = np.diff(starts, append=len(index.packets))
        bits_per_pixel = 8 * np.add.reduceat(index.packets.size, starts) / lengths / np.prod(shape)
        drifts = stream.codec.name == "hevc" or (lengths > _MOST_DRIFT * bits_per_pixel).any()
        return "noref" if drifts else "all"


def upright(image: Image, stream: Stream) -> Image:
    if stream.mirrored:
        image = mirrored(image)
    if turns := stream.quarter_turns:
        image = np.rot90(image, turns) if isinstance(image, np.ndarray) else image.rot90(turns)
    return image


def upright_shape(shape: tuple[int, int], stream: Stream) -> tuple[int, int]:
    return (shape[1], shape[0]) if stream.quarter_turns % 2 else shape


def lost_in_rgb(picture: Picture, stream: Stream) -> str | None:
    """``"hdr"`` or ``"deep"`` if plain 8-bit RGB would misrepresent the picture."""
    if (raw := raw_picture(picture)) is None:
        return picture.loses if isinstance(picture, Converted) else None
    if raw.is_hdr or (raw.bit_depth == 10 and stream.codec.color_space == _BT2020):
        return "hdr"
    return "deep" if raw.bit_depth > 10 else None


def check_crop(shape: tuple[int, ...], crop: tuple[int, int]) -> None:
    if crop[0] > shape[0] or crop[1] > shape[1]:
        cause = f"a frame of {shape[1]}x{shape[0]} has no crop of {crop[1]}x{crop[0]}"
        raise VideoError("too_small", f"{cause}; give a size that it fits in")


def on_device(image: Image, device: str) -> Image:
    """A picture that the CPU had to decode joins the others on the GPU."""
    if device == "cpu" or not isinstance(image, np.ndarray):
        return image
    import torch

    return torch.from_numpy(np.ascontiguousarray(image)).to(device)


def mirrored(image: Image) -> Image:
    return image[:, ::-1] if isinstance(image, np.ndarray) else image.flip(1)


def copied(image: Image) -> Image:
    """A copy that is safe to keep.

    In glibc's heap, each small frame that is kept splits the hole that a full-size one left, so
    the next takes fresh pages: 800 MB for a few seconds of 1080p. Arrow's pool sorts by size.
    """
    if not isinstance(image, np.ndarray):
        return image.clone()
    copy: Pixels = np.ndarray(image.shape, image.dtype, pa.allocate_buffer(image.nbytes))
    copy_into(copy, image)
    return copy


def copy_into(target: Any, source: Any) -> None:
    is_packed = source.ndim != 3 or (source.strides[1] > 0 and source.strides[2] == source.itemsize)
    if is_packed or source.shape[2] > 4:
        target[...] = source
    else:
        # NumPy would copy a mirrored or planar image three bytes at a time, which is much slower.
        for channel in range(source.shape[2]):
            target[..., channel] = source[..., channel]
