"""Converts decoded pictures to pixels, and rotates, resizes and mirrors them."""

from __future__ import annotations

import weakref
import zlib
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self, TypeAlias, cast

import numpy as np
import pyarrow as pa

from raydecode.errors import VideoError
from raydecode.video import limits
from raydecode.video.container.appearance import Appearance
from raydecode.video.index.model import Stream
from raydecode.video.picture import CroppedPicture, Picture, Pixels, PyavPicture, raw_picture
from raydecode.video.pixels import hdr, resize, swscale
from raydecode.video.pixels.color import LAYOUTS, pixels_of
from raydecode.video.pixels.geometry import Size, resized_shape

if TYPE_CHECKING:
    from torch import Tensor


Image: TypeAlias = "Pixels | Tensor"
"""``[H, W, C]``: an array on the host, or a tensor on a GPU."""

_BT709_LUMA = np.array([0.2126, 0.7152, 0.0722], np.float32)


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
    video: hdr.Described | None = field(default=None, compare=False, repr=False)
    """The video whose HDR pictures are tone-mapped. See `tone_mapping`."""

    def tone_mapping(self, video: hdr.Described) -> Self:
        """The same, but it tone-maps those of this video's pictures that are HDR."""
        return replace(self, video=weakref.proxy(video))  # The video holds its converter.

    @property
    def tone_maps(self) -> bool:
        return self.video is not None

    @property
    def pixel_bytes(self) -> int:
        return 3

    def output_shape(self, shape: tuple[int, int], stream: Stream) -> tuple[int, int]:
        """The height and width that a picture of this shape will have."""
        if self.pixel_aspect != 1:
            shape = shape[0], max(1, round(shape[1] * self.pixel_aspect))
            limits.check_pixels(*shape)
        return resized_shape(upright_shape(shape, stream), self.size)

    @abstractmethod
    def convert(self, picture: Picture, stream: Stream) -> Image:
        """The upright, resized image, in memory that the decoder won't touch."""

    @abstractmethod
    def resized(self, image: Image, shape: tuple[int, int]) -> Image:
        """A part of a converted image at another size."""


@dataclass(frozen=True)
class ExactRgb(Converter):
    """Converts to RGB at full size, then resizes as `torchvision.transforms.v2` would."""

    device: str = "cpu"
    _: KW_ONLY
    antialias: bool = True

    def pixels(self, picture: Picture) -> Image:
        return on_device(picture.to_rgb(), self.device)

    def convert(self, picture: Picture, stream: Stream) -> Image:
        if self.video is not None and (look := hdr.hdr_appearance(picture, stream, self.video)):
            return self.tone_mapped(picture, stream, look)
        return self.plain(picture, stream)

    def plain(self, picture: Picture, stream: Stream) -> Image:
        return self.shaped(self.pixels(picture), picture, stream)

    def tone_mapped(self, picture: Picture, stream: Stream, look: Appearance) -> Image:
        signal = self.shaped(pixels_of(picture, LAYOUTS["rgb48"]), picture, stream)
        return on_device(copied(hdr.tone_mapped(signal, look)), self.device)

    def shaped(self, pixels: Image, picture: Picture, stream: Stream) -> Image:
        """A picture's pixels, upright and at the output's size."""
        image, shape = upright(pixels, stream), self.output_shape(picture.shape, stream)
        return image if shape == tuple(image.shape[:2]) else self.resized(image, shape)

    def resized(self, image: Image, shape: tuple[int, int]) -> Image:
        small: Image = resize.resized(image, shape, self.interpolation, self.antialias)
        return copied(small) if isinstance(small, np.ndarray) else small


@dataclass(frozen=True, kw_only=True)
class FastRgb(ExactRgb):
    """Does the bilinear resize with swscale, which differs in its rounding and needs no torch."""

    as_torchcodec: bool = False
    """Whether PyAV's pictures are given the colours that the default back end would give them."""

    def convert(self, picture: Picture, stream: Stream) -> Image:
        raw = raw_picture(picture)
        if self.as_torchcodec and isinstance(raw, PyavPicture):
            whole = raw.as_torchcodec_sees_it(is_hdr=bool(stream.tagged_hdr))
            picture = whole if raw is picture else CroppedPicture(whole, stream)
        return super().convert(picture, stream)

    def plain(self, picture: Picture, stream: Stream) -> Image:
        shape = upright_shape(self.output_shape(picture.shape, stream), stream)
        if shape == picture.shape or self.interpolation != "bilinear":
            return super().plain(picture, stream)
        return copied(upright(swscale.bilinear(swscale.rgb_planes(picture), shape), stream))

    def resized(self, image: Image, shape: tuple[int, int]) -> Image:
        if self.interpolation != "bilinear":
            return super().resized(image, shape)
        return copied(swscale.bilinear(swscale.split(image), shape))


@dataclass(frozen=True, kw_only=True)
class OtherFormat(ExactRgb):
    """Gives a ``pixel_format`` other than rgb24. Those of 16 bits keep HDR's own values."""

    pixel_format: str

    @property
    def pixel_bytes(self) -> int:
        return LAYOUTS[self.pixel_format].nbytes

    def pixels(self, picture: Picture) -> Image:
        pixels: Image = pixels_of(picture, LAYOUTS[self.pixel_format])
        return pixels

    def tone_mapped(self, picture: Picture, stream: Stream, look: Appearance) -> Image:
        if self.pixel_format == "gray":
            rgb = np.asarray(super().tone_mapped(picture, stream, look))
            return copied((rgb @ _BT709_LUMA + 0.5).astype(np.uint8)[..., None])
        image: Any = self.plain(picture, stream)
        if self.pixel_format == "rgba":
            image[..., :3] = super().tone_mapped(picture, stream, look)
        return cast(Image, image)


@dataclass(frozen=True, kw_only=True)
class Metres(OtherFormat):
    """A depth camera's 12-bit levels as float32 metres."""

    levels: tuple[float, ...]
    """The metres that each stands for."""

    def convert(self, picture: Picture, stream: Stream) -> Image:
        raw = raw_picture(picture)
        if raw is None or raw.bit_depth != 12:
            raise VideoError("unsupported_codec", "a depth camera's video must have 12 bits")
        metres: Any = np.array(self.levels, np.float32)
        image: Image = metres[super().convert(picture, stream)]
        return image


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
    if raw.colors.is_hdr or stream.tagged_hdr:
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
