"""A decoded picture in the codec's own format, with its colour tags, whichever decoder gave it."""

from __future__ import annotations

import re
import threading
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any, NamedTuple, Protocol, cast

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray

from raydecode.errors import VideoError
from raydecode.video.index.model import Stream

Pixels = NDArray[np.uint8]
"""RGB, ``[height, width, 3]``."""
Shape = tuple[int, int]
"""A height and a width."""


class Picture(Protocol):
    """A decoded picture in the codec's own format."""

    @property
    def packet(self) -> int | None:
        """The number of the packet that it came from."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def checksum(self) -> int:
        """A CRC-32 of its planes, shape and colour settings."""

    def to_rgb(self) -> Pixels:
        """Its pixels, not yet upright, in memory that the decoder won't touch."""


TRANSFERS = {16: "pq", 18: "hlg"}
"""The transfer functions of HDR, by FFmpeg's numbers."""


BT2020, IPT = (9, 10), (14, 15)
"""HDR's matrices. The last two are ICtCp and Dolby's IPT-C2, which are not YUV."""


YCGCO = (8, 16, 17)
"""Matrices that swscale can't convert, and that TorchCodec would take for another."""


UNSPECIFIED = 2


_ORDINARY_TRANSFERS, ORDINARY_MATRICES = (1, 4, 5, 6, 7, 13), (1, 4, 5, 6, 7)


_FULL_RANGE = 2


class Colors(NamedTuple):
    """A picture's colour tags, in FFmpeg's numbers."""

    transfer: int = UNSPECIFIED
    matrix: int = UNSPECIFIED
    range: int = 0
    bit_depth: int = 8

    @property
    def is_hdr(self) -> bool:
        return self.transfer in TRANSFERS or self.matrix in IPT

    @property
    def suit_hdr(self) -> bool:
        """Whether it is likely enough that the container names an HDR transfer."""
        return self.matrix in BT2020 or (
            self.bit_depth > 8 and self.matrix not in ORDINARY_MATRICES
        )

    @property
    def may_be_dolby_vision(self) -> bool:
        """Profiles 5 and 10.0 have ten bits in full range, and name no transfer."""
        is_untagged = self.transfer == UNSPECIFIED and self.matrix not in ORDINARY_MATRICES
        return is_untagged and self.range == _FULL_RANGE and self.bit_depth == 10

    def hdr_transfer(self, of_the_video: str | None) -> str | None:
        """The picture's HDR transfer, or else the video's. None if it is plainly ordinary."""
        if self.transfer in _ORDINARY_TRANSFERS and self.matrix not in BT2020:
            return None
        return TRANSFERS.get(self.transfer, of_the_video)


class RawPicture(ABC):
    """A `Picture` on the host, which can give more than 8-bit RGB."""

    __slots__ = ()

    @property
    @abstractmethod
    def bit_depth(self) -> int: ...

    @property
    @abstractmethod
    def colors(self) -> Colors: ...

    @abstractmethod
    def yuv_planes(self) -> list[NDArray[Any]] | None:
        """Views of Y, U and V, if it is planar YUV."""

    @abstractmethod
    def as_frame(self) -> av.VideoFrame:
        """Its planes as PyAV's frame, for swscale."""


def raw_picture(picture: Picture) -> RawPicture | None:
    """The whole picture under any crop, or None if it lies on a GPU."""
    whole = picture.whole if isinstance(picture, CroppedPicture) else picture
    return whole if isinstance(whole, RawPicture) else None


def visible(shape: tuple[int, int], stream: Stream) -> tuple[range, range]:
    """The rows and columns of a decoded picture that are shown."""
    rows, columns = map(range, shape)
    for height, width, left in stream.left_crops:
        # FFmpeg keeps some of these columns, so that its rows stay aligned in memory.
        if height == len(rows) and width < len(columns) <= width + left:
            columns = columns[-width:]
            break
    left, right, top, bottom = stream.crop
    height, width = len(rows) - top - bottom, len(columns) - left - right
    # Some muxers repeat a crop that the bitstream has made already.
    is_made = (len(rows) + top + bottom, len(columns) + left + right) == (
        stream.codec.height,
        stream.codec.width,
    )
    if is_made or min(height, width) <= 0:
        return rows, columns
    return rows[top : top + height], columns[left : left + width]


class CroppedPicture:
    """The visible part of a back end's `Picture`."""

    def __init__(self, whole: Picture, stream: Stream) -> None:
        self.whole = whole
        self._rows, self._columns = visible(whole.shape, stream)
        self.packet = whole.packet
        self.shape = len(self._rows), len(self._columns)

    def checksum(self) -> int:
        return self.whole.checksum()

    def to_rgb(self) -> Pixels:
        return self.cropped(self.whole.to_rgb())

    def cropped(self, pixels: Pixels) -> Pixels:
        rows, columns = self._rows, self._columns
        return pixels[rows.start : rows.stop, columns.start : columns.stop]


# A reformatter keeps its scaler from one video to the next, but only one thread may use it.
_thread = threading.local()


# swscale refuses other matrix tags than these. The ffmpeg 5 command reads them as BT.601, or as
# BT.2020 for that standard's constant luminance.
_MATRICES = (1, 2, 4, 5, 6, 7, 9)


_CONSTANT_LUMINANCE = 10


PLANAR_YUV = re.compile(r"yuvj?4\d\dp(\d+le)?").fullmatch


class PyavPicture(RawPicture):
    __slots__ = ("frame", "packet")

    def __init__(self, frame: av.VideoFrame) -> None:
        self.frame = frame
        self.packet = frame.pts

    @property
    def shape(self) -> tuple[int, int]:
        return self.frame.height, self.frame.width

    def checksum(self) -> int:
        frame = self.frame
        total = zlib.crc32(f"{self.shape} {frame.colorspace} {frame.color_range}".encode())
        if frame.format.name not in ("yuv420p", "yuvj420p"):
            return zlib.crc32(np.ascontiguousarray(self.to_rgb()).data, total)
        for plane in frame.planes:
            rows = np.frombuffer(cast(bytes, plane), np.uint8).reshape(plane.height, -1)
            total = zlib.crc32(np.ascontiguousarray(rows[:, : plane.width]).data, total)
        return total

    def to_rgb(self) -> Pixels:
        return rgb_of(self.frame)

    @property
    def bit_depth(self) -> int:
        return self.frame.format.components[0].bits

    @property
    def colors(self) -> Colors:
        frame = self.frame
        return Colors(frame.color_trc, frame.colorspace, frame.color_range, self.bit_depth)

    def yuv_planes(self) -> list[Any] | None:
        return planes_of(self.frame) if PLANAR_YUV(self.frame.format.name) else None

    def as_frame(self) -> av.VideoFrame:
        return self.frame

    def as_torchcodec_sees_it(self, is_hdr: bool) -> PyavPicture:
        """A copy that converts to the colours which TorchCodec would give this picture.

        It lacks the chroma's position and the interlacing, which only PyAV's conversion heeds.
        They make no difference to ordinary 8-bit video, which is not copied.
        """
        frame, colors = self.frame, self.colors
        is_odd = frame.height % 2 or frame.width % 2
        is_deep = colors.bit_depth > 8 or colors.is_hdr or is_hdr
        if not ((frame.interlaced_frame or is_odd or is_deep) and (planes := self.yuv_planes())):
            return self
        copy = av.VideoFrame(frame.width, frame.height, frame.format.name)
        for target, plane in zip(planes_of(copy), planes, strict=True):
            target[...] = plane
        copy.color_trc, copy.colorspace, copy.color_range, _ = colors
        return PyavPicture(copy)


def planes_of(frame: av.VideoFrame) -> list[Any]:
    """Views of a planar, little-endian frame's samples."""
    kind = np.uint16 if frame.format.components[0].bits > 8 else np.uint8
    return [
        np.frombuffer(cast(bytes, plane), kind).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]


def rgb_of(frame: av.VideoFrame) -> Pixels:
    # Bicubic is what TorchCodec uses for the chroma of odd sizes.
    converted = reformatted(frame, (frame.height, frame.width), "rgb24", Interpolation.BICUBIC)
    pixels = cast(Pixels, converted.to_ndarray())
    return pixels.copy() if converted is frame else pixels


def reformatted(
    frame: av.VideoFrame, shape: tuple[int, int], pixel_format: str, flags: int
) -> av.VideoFrame:
    """The frame at another size or in another pixel format, by swscale with these flags."""
    tag, matrix, flags = frame.colorspace, None, int(flags)  # An enum is slow to hash and to read.
    if tag not in _MATRICES and not frame.format.is_rgb:
        matrix = Colorspace.BT2020 if tag == _CONSTANT_LUMINANCE else Colorspace.ITU601
    if not hasattr(_thread, "reformatters"):
        _thread.reformatters = defaultdict(VideoReformatter)
    try:
        converted: av.VideoFrame = _thread.reformatters[pixel_format, flags].reformat(
            frame,
            *shape[::-1],
            format=pixel_format,
            src_colorspace=matrix,
            dst_colorspace=matrix,
            interpolation=flags,
            threads=1,
        )
    except av.FFmpegError as error:
        raise VideoError("unsupported_codec", f"can't convert to RGB: {error}") from None
    return converted


def in_torchcodec_colors(picture: Picture, stream: Stream) -> Picture:
    """The picture as TorchCodec would colour it. It is the same object if that is no different."""
    if not isinstance(raw := raw_picture(picture), PyavPicture):
        return picture
    if (whole := raw.as_torchcodec_sees_it(is_hdr=bool(stream.tagged_hdr))) is raw:
        return picture
    return whole if raw is picture else CroppedPicture(whole, stream)
