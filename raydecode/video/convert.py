"""Converts decoded pictures to RGB pixels, and rotates, resizes and mirrors them."""

from __future__ import annotations

import functools
import platform
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa

from raydecode.errors import VideoError
from raydecode.video import limits, scale
from raydecode.video.backends import Picture, Pixels
from raydecode.video.index import START, Stream, VideoIndex

if TYPE_CHECKING:
    from torch import Tensor


Size = int | tuple[int, int] | None
Image: TypeAlias = "Pixels | Tensor"
"""uint8 ``[H, W, 3]``: an array on the host, or a tensor on a GPU."""

_LEAST_REDUCTION = 2.8
_MOST_DRIFT = 2500
"""A GOP's length over its bits a pixel. Some footage falls below 32 dB from about 4,000."""


@dataclass(frozen=True)
class Converted:
    """A picture that has been converted already: by another thread, or from a proxy."""

    shape: tuple[int, int]
    """That of the source's picture."""
    image: Any
    packet = None

    def checksum(self) -> int:
        return zlib.crc32(np.ascontiguousarray(self.image).data)

    def to_rgb(self) -> Pixels:
        return np.asarray(self.image)


@dataclass(frozen=True)
class Converter(ABC):
    """Turns a decoded picture into pixels. `raydecode.reader.opener.converter_for` picks one."""

    size: Size

    def output_shape(self, shape: tuple[int, int], stream: Stream) -> tuple[int, int]:
        """The height and width that a picture of this shape will have."""
        return resized_shape(upright_shape(shape, stream), self.size)

    def skips_loop_filter(self, index: VideoIndex) -> str | None:
        """The pictures, in FFmpeg's words, whose deblocking the decoder may leave out."""
        return None

    @abstractmethod
    def convert(self, picture: Picture, stream: Stream) -> Image:
        """The upright, resized image, in memory that the decoder won't touch."""


@dataclass(frozen=True)
class ExactRgb(Converter):
    """Converts to RGB at full size, then resizes as `torchvision.transforms.v2` would."""

    device: str

    def convert(self, picture: Picture, stream: Stream) -> Image:
        image = upright(on_device(picture.to_rgb(), self.device), stream)
        height, width, _ = image.shape
        shape = resized_shape((height, width), self.size)
        if shape == (height, width):
            return image
        if not isinstance(image, np.ndarray):
            return resize(image, shape)
        import torch

        return copied(resize(torch.from_numpy(np.ascontiguousarray(image)), shape).numpy())


class FastRgb(Converter):
    """Resizes in YUV, so that colour is converted only at the output's size. It needs no torch."""

    def convert(self, picture: Picture, stream: Stream) -> Pixels:
        shape = upright_shape(self.output_shape(picture.shape, stream), stream)
        return np.asarray(upright(scale.resized(picture, shape), stream))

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


def resized_shape(shape: tuple[int, int], size: Size) -> tuple[int, int]:
    if not isinstance(size, int):
        return size or shape
    height, width = shape
    longer = int(size * max(shape) / min(shape))
    limits.check_pixels(size, longer)
    return (longer, size) if width <= height else (size, longer)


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
    copy: Pixels = np.ndarray(image.shape, np.uint8, pa.allocate_buffer(image.size))
    copy[...] = image
    return copy


def resize(image: Tensor, shape: tuple[int, int]) -> Tensor:
    """Resize uint8 ``[H, W, 3]``, on whichever device it lies."""
    import torch

    batch = image.unsqueeze(0).permute(0, 3, 1, 2)
    as_bytes = image.is_cpu and _resizes_bytes()
    batch = torch.nn.functional.interpolate(
        batch if as_bytes else batch.float(), shape, mode="bilinear", antialias=True
    )
    return (batch if as_bytes else batch.round_().byte())[0].permute(1, 2, 0)


@functools.cache
def _resizes_bytes() -> bool:
    """torchvision goes through float32 on other CPUs, which rounds differently."""
    import torch

    vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return vectors or platform.machine() in ("aarch64", "arm64")
