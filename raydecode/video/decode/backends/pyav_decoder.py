"""PyAV's decoder, on the FFmpeg in its wheel."""

import re
import threading
import zlib
from collections import defaultdict
from typing import Any, cast

import av
import numpy as np
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from raydecode.errors import VideoError
from raydecode.video.container import demux
from raydecode.video.decode.backends import (
    Colors,
    DecodeError,
    Picture,
    Pixels,
    RawPicture,
    raise_if_damaged,
)
from raydecode.video.index.model import SideData, Stream

# A reformatter keeps its scaler from one video to the next, but only one thread may use it.
_thread = threading.local()

# swscale refuses other matrix tags than these. The ffmpeg 5 command reads them as BT.601, or as
# BT.2020 for that standard's constant luminance.
_MATRICES = (1, 2, 4, 5, 6, 7, 9)
_CONSTANT_LUMINANCE = 10
PLANAR_YUV = re.compile(r"yuvj?4\d\dp(\d+le)?").fullmatch


def ffmpeg_version() -> str:
    return str(av.ffmpeg_version_info)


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

    def as_torchcodec_sees_it(self, is_hdr: bool) -> "PyavPicture":
        """Without its chroma's position and its interlacing, which only PyAV's conversion heeds.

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
    tag, matrix = frame.colorspace, None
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


class _Decoder:
    def __init__(self, context: VideoCodecContext) -> None:
        self._context = context

    def decode(self, data: bytes, number: int, side_data: SideData, is_key: bool) -> list[Picture]:
        # Unlike `av.Packet(data)`, this has the padding that decoders read into.
        packet = av.Packet(len(data))
        packet.update(data)
        packet.pts = number
        packet.is_keyframe = is_key
        for name, value in side_data.items():
            kind = packet_sidedata_type_from_literal(cast(Any, name))
            extra = cast(Any, PacketSideData)(kind, len(value))
            extra.update(value)
            packet.set_sidedata(extra)
        try:
            with demux.capture_log() as log:
                frames = self._context.decode(packet)
        except av.FFmpegError as error:
            raise DecodeError(str(error.strerror)) from None
        return raise_if_damaged(
            [PyavPicture(frame) for frame in frames], (text for _, _, text in log)
        )

    def finish(self) -> list[Picture]:
        try:
            return [PyavPicture(frame) for frame in self._context.decode(None)]
        except av.FFmpegError:
            return []  # The engine notices the pictures that are missing.
        finally:
            self._context.flush_buffers()


def open_decoder(stream: Stream) -> _Decoder:
    codec = stream.codec
    try:
        context = cast(VideoCodecContext, av.CodecContext.create(codec.decoder, "r"))
        context.thread_count = 1
        context.extradata = codec.extradata or None
        context.codec_tag = codec.tag.to_bytes(4, "little").decode("latin-1")
        context.bits_per_coded_sample = codec.bits_per_coded_sample
        context.width, context.height = codec.width, codec.height
        if codec.pixel_format:
            context.pix_fmt = codec.pixel_format
        context.color_range, context.colorspace = codec.color_range, codec.color_space
        context.reorder_depth = codec.reorder_depth
        context.open()
    except (av.FFmpegError, ValueError) as error:
        raise VideoError(
            "unsupported_codec", f"PyAV's FFmpeg can't open this {codec.name} stream: {error}"
        ) from None
    return _Decoder(context)
