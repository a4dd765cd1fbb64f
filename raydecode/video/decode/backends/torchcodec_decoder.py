"""TorchCodec's packet decoder, on the system's FFmpeg."""

import ctypes
import os
import threading
import weakref
import zlib
from fractions import Fraction
from typing import Any

import av
import numpy as np
from torchcodec.decoders import (  # type: ignore[attr-defined]
    ColorConverter,
    Packet,
    RawFrame,
    VideoCodecParameters,
    VideoPacketDecoder,
)

from raydecode.errors import VideoError
from raydecode.video.decode.backends import _torchcodec_compat
from raydecode.video.decode.backends.errors import DecodeError, raise_if_damaged
from raydecode.video.index.model import SideData, Stream
from raydecode.video.picture import (
    PLANAR_YUV,
    UNSPECIFIED,
    Colors,
    Picture,
    Pixels,
    PyavPicture,
    RawPicture,
    planes_of,
)

_SIDE_DATA = {"new_extradata": "New Extradata", "palette": "Palette"}
_RANGES = {1: "tv", 2: "pc"}
_SPACES = {
    0: "gbr",
    1: "bt709",
    4: "fcc",
    5: "bt470bg",
    6: "smpte170m",
    7: "smpte240m",
    8: "ycgco",
    9: "bt2020nc",
    10: "bt2020c",
}
_RANGE_NUMBERS = {name: number for number, name in _RANGES.items()}
_SPACE_NUMBERS = {name: number for number, name in _SPACES.items()}
_SPACE_NUMBERS |= {"ycgco": 8, "ictcp": 14, "ipt-c2": 15, "ycgco-re": 16, "ycgco-ro": 17}
_TRANSFER_NUMBERS = {
    "bt709": 1,
    "bt470m": 4,
    "bt470bg": 5,
    "smpte170m": 6,
    "smpte240m": 7,
    "iec61966-2-1": 13,
    "bt2020-10": 14,
    "bt2020-12": 15,
    "smpte2084": 16,
    "arib-std-b67": 18,
}

# A converter keeps its scaler from one video to the next, but only one thread may use it.
_thread = threading.local()
_converters: weakref.WeakSet[ColorConverter] = weakref.WeakSet()
_at_fork: list[ColorConverter] = []

ffmpeg_version = _torchcodec_compat.ffmpeg_version


def self_test() -> None:
    """Raise unless FFmpeg really loads. TorchCodec itself imports without it."""
    VideoPacketDecoder(VideoCodecParameters("h264", time_base=Fraction(1)), "cpu")


class _Picture(RawPicture):
    __slots__ = ("_frame", "packet")

    def __init__(self, frame: RawFrame) -> None:
        self._frame = frame
        self.packet = frame.pts

    @property
    def shape(self) -> tuple[int, int]:
        return self._frame.height, self._frame.width

    def checksum(self) -> int:
        frame = self._frame
        try:
            planes = [plane.numpy() for plane in frame.planes]
        except RuntimeError:
            planes = [self.to_rgb()]  # Palettes and packed bits have no planes to show.
        total = zlib.crc32(f"{self.shape} {frame.color_space} {frame.color_range}".encode())
        for plane in planes:
            total = zlib.crc32(np.ascontiguousarray(plane).data, total)
        return total

    def to_rgb(self) -> Pixels:
        if not hasattr(_thread, "converter"):
            _thread.converter = ColorConverter("cpu")
            _converters.add(_thread.converter)
        try:
            pixels: Pixels = _thread.converter.convert(_with_a_matrix(self._frame)).data.numpy()
        except RuntimeError as error:
            del _thread.converter
            raise VideoError("unsupported_codec", f"can't convert to RGB: {error}") from None
        return pixels.transpose(1, 2, 0)

    @property
    def bit_depth(self) -> int:
        return self._frame.bit_depth

    @property
    def colors(self) -> Colors:
        frame = self._frame
        return Colors(
            _TRANSFER_NUMBERS.get(frame.color_transfer_characteristic, UNSPECIFIED),
            _SPACE_NUMBERS.get(frame.color_space, UNSPECIFIED),
            _RANGE_NUMBERS.get(frame.color_range, 0),
            frame.bit_depth,
        )

    def yuv_planes(self) -> list[Any] | None:
        frame = self._frame
        return [each.numpy() for each in frame.planes] if PLANAR_YUV(frame.pixel_format) else None

    def as_frame(self) -> av.VideoFrame:
        raw = self._frame
        is_gray = raw.pixel_format.startswith("gray")
        if not (planes := [raw.planes[0].numpy()] if is_gray else self.yuv_planes()):
            return av.VideoFrame.from_ndarray(np.ascontiguousarray(self.to_rgb()))
        frame = av.VideoFrame(raw.width, raw.height, raw.pixel_format)
        for target, plane in zip(planes_of(frame), planes, strict=True):
            target[...] = plane
        _, frame.colorspace, frame.color_range, _ = self.colors
        return frame


def _with_a_matrix(frame: RawFrame) -> RawFrame:
    """Drop an RGB tag from YUV planes, which TorchCodec would read as BT.709 at some widths.

    The ffmpeg command reads them as untagged. A frame's tag is fixed, so this makes a new frame.
    """
    if frame.color_space != "gbr" or not frame.pixel_format.startswith("yuv"):
        return frame
    planes = [plane.numpy() for plane in frame.planes]
    return _raw_frame(planes, frame.pixel_format, frame.color_range, None)


def converted(picture: PyavPicture) -> Pixels:
    """One of PyAV's planar pictures in RGB, by TorchCodec's converter."""
    _, matrix, levels, _ = picture.colors
    frame, tags = picture.frame, (_RANGES.get(levels), _SPACES.get(matrix))
    return _Picture(_raw_frame(planes_of(frame), frame.format.name, *tags)).to_rgb()


def _raw_frame(
    planes: list[Any], pixel_format: str, color_range: str | None, color_space: str | None
) -> RawFrame:
    parameters = VideoCodecParameters(
        "rawvideo",
        time_base=Fraction(1),
        width=planes[0].shape[1],
        height=planes[0].shape[0],
        pixel_format=pixel_format,
        color_range=color_range if color_range in _RANGES.values() else None,
        color_space=color_space,
    )
    packet = Packet.from_bytes(b"".join(plane.tobytes() for plane in planes), pts=0)
    return VideoPacketDecoder(parameters, "cpu").decode(packet)[0]


class _Decoder:
    def __init__(self, parameters: VideoCodecParameters) -> None:
        self._decoder = VideoPacketDecoder(parameters, "cpu")

    def decode(self, data: bytes, number: int, side_data: SideData, is_key: bool) -> list[Picture]:
        extra = {_SIDE_DATA[name]: value for name, value in side_data.items()} or None
        packet = Packet.from_bytes(data, pts=number, flags=int(is_key), side_data=extra)
        try:
            with _torchcodec_compat.capture_log() as log:
                frames = self._decoder.decode(packet)
        except RuntimeError as error:
            raise DecodeError(str(error)) from None
        return raise_if_damaged([_Picture(frame) for frame in frames], (text for _, _, text in log))

    def finish(self) -> list[Picture]:
        frames = self._decoder.drain()
        self._decoder.reset()
        return [_Picture(frame) for frame in frames]


def parameters_of(stream: Stream) -> VideoCodecParameters:
    codec = stream.codec
    return VideoCodecParameters(
        codec.name,
        time_base=Fraction(1),
        extradata=codec.extradata or None,
        codec_tag=codec.tag or None,
        bits_per_coded_sample=codec.bits_per_coded_sample or None,
        width=codec.width or None,
        height=codec.height or None,
        pixel_format=codec.pixel_format,
        color_range=_RANGES.get(codec.color_range),
        color_space=_SPACES.get(codec.color_space),
        video_delay=codec.reorder_depth,
    )


def open_decoder(stream: Stream) -> _Decoder:
    codec = stream.codec
    try:
        return _Decoder(parameters_of(stream))
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise VideoError(
            "unsupported_codec", f"TorchCodec's FFmpeg can't open this {codec.name} stream: {cause}"
        ) from None


def _abandon_converters() -> None:
    """A converter may have FFmpeg threads. In a forked child, using or freeing it would hang."""
    global _thread
    for converter in _at_fork:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(converter))
    _thread = threading.local()


os.register_at_fork(
    before=lambda: _at_fork.extend(_converters),
    after_in_parent=_at_fork.clear,
    after_in_child=_abandon_converters,
)
