"""TorchCodec's packet decoder on an NVIDIA GPU. `GpuVideo` decides when it can be trusted."""

import ctypes
import heapq
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torchcodec.decoders import (  # type: ignore[attr-defined]
    ColorConverter,
    Packet,
    RawFrame,
    VideoDecoder,
    VideoPacketDecoder,
)

from raydecode.errors import BackendError
from raydecode.video import synthetic
from raydecode.video.bitstream.picture_format import PictureFormat
from raydecode.video.decode.backends import torchcodec_decoder
from raydecode.video.index.model import OPEN, START, Ints, Packets, SideData, Survey
from raydecode.video.picture import Picture

CODECS = ("h264", "hevc", "av1", "vp9", "vp8", "mpeg4")
"""Those that TorchCodec hands to NVDEC."""

_BT601 = ("smpte170m", "bt470bg", "unknown", "unspecified")
_DRIVER_FIX = (
    "in a container, NVIDIA_DRIVER_CAPABILITIES must include video, as in compute,utility,video"
)


class NeedsCpu(Exception):
    """NVDEC can't be trusted with a video. The message says why."""


class GpuFailure(NeedsCpu):
    """A call failed, as it does on a full GPU. That says nothing of the video, and may pass."""


@contextmanager
def _gpu_call() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        # 2 is CUDA_ERROR_OUT_OF_MEMORY.
        is_full = cause.endswith("NVDEC decoder: 2") or "out of memory" in cause
        raise GpuFailure(f"{'the GPU is full' if is_full else 'NVDEC failed'}: {cause}") from None


def self_test(device: str) -> None:
    """Raise `BackendError` unless NVDEC really decodes. TorchCodec would quietly use the CPU."""
    if not torch.cuda.is_available():
        raise BackendError(f"device {device} needs a GPU, but torch sees none; check `nvidia-smi`")
    if int(device.partition(":")[2] or 0) >= (count := torch.cuda.device_count()):
        raise BackendError(f"there is no device {device}; the last is cuda:{count - 1}")
    try:
        ctypes.CDLL("libnvcuvid.so.1")
    except OSError:
        raise BackendError(f"NVDEC's library libnvcuvid.so.1 is missing; {_DRIVER_FIX}") from None
    try:
        found = pixel_format_if_supported(synthetic.encoded("libx264", 4, (256, 256)), device)
    except GpuFailure as failure:
        raise BackendError(
            f"{failure}. Check `nvidia-smi`, and that TorchCodec is a CUDA build"
        ) from None
    if found is None:
        raise BackendError(
            f"TorchCodec would decode even plain H.264 on the CPU here; {_DRIVER_FIX}, and "
            "TorchCodec must be a CUDA build"
        )


def pixel_format_if_supported(video: Any, device: str, stream: int | None = None) -> str | None:
    """Only `VideoDecoder` tells whether this GPU takes a stream. It decodes nothing here."""
    with _gpu_call():
        decoder = VideoDecoder(video, stream_index=stream, device=device, seek_mode="approximate")
        return None if decoder.cpu_fallback else decoder.metadata.pixel_format


class _Picture:
    __slots__ = ("_converter", "_frame", "packet")

    def __init__(self, frame: RawFrame, packet: int, converter: ColorConverter) -> None:
        self._frame = frame
        self._converter = converter
        self.packet = packet

    @property
    def shape(self) -> tuple[int, int]:
        return self._frame.height, self._frame.width

    def checksum(self) -> int:
        return zlib.crc32(self.to_rgb().contiguous().cpu().numpy().data)

    def to_rgb(self) -> Any:
        """A new tensor on the GPU."""
        try:
            with _gpu_call():
                return self._converter.convert(self._frame).data.permute(1, 2, 0)
        except GpuFailure as failure:
            # The CPU's picture would have to go to the same GPU.
            raise BackendError(f"{failure}. Use fewer actors on it, or device cpu") from None


class NvdecDecoder:
    """A `Decoder` for the seeking path. It raises `NeedsCpu`, and never blames the video.

    NVIDIA's parser hands out the timestamps that it was given in rising order, whichever packet
    each came with. So a packet is stamped with its rank in presentation order. If the parser drops
    a picture, all later ones get the wrong rank, which shows only in the count: trust no
    picture until `finish` has returned.

    Nothing waits for the GPU. TorchCodec queues the copy of each picture out of the decoder's
    surface ahead of the next use of that surface.
    """

    def __init__(self, survey: Survey, pixel_format: str, device: str) -> None:
        self._parameters = torchcodec_decoder.parameters_of(survey.stream)
        # Without these, TorchCodec would quietly fall back to the CPU.
        height, width = survey.picture_size
        parameters = replace(
            self._parameters, pixel_format=pixel_format, height=height, width=width
        )
        with _gpu_call():
            self._decoder = VideoPacketDecoder(parameters, device)
            self._converter = ColorConverter(device)
        self.format = PictureFormat(survey.stream.codec)
        self._ranks = _presentation_ranks(survey.packets)
        self._due: list[tuple[int, int]] = []
        """A heap of the rank and number of each packet whose picture is still to come."""
        self._keyframe = b""
        self._colors: tuple[str, str] | None = None

    def decode(self, data: bytes, number: int, side_data: SideData, is_key: bool) -> list[Picture]:
        # TorchCodec would keep the first format's surfaces, and read past their end.
        if not self.format.is_kept_by(data):
            raise NeedsCpu("its size or format may change in mid-stream")
        self._keyframe = self._keyframe or data
        rank = int(self._ranks[number])
        heapq.heappush(self._due, (rank, number))
        # Side data never changes on the seeking path.
        with _gpu_call():
            frames = self._decoder.decode(Packet.from_bytes(data, pts=rank, flags=int(is_key)))
        return list(map(self._picture, frames))

    def finish(self) -> list[Picture]:
        with _gpu_call():
            frames = self._decoder.drain()
            self._decoder.reset()
        pictures = list(map(self._picture, frames))
        if self._due:
            raise NeedsCpu("NVDEC gave fewer pictures than packets")
        return pictures

    def color_problem(self) -> str | None:
        """How the colour tags so far differ from the CPU's, which dark pixels would not show.

        TorchCodec ignores the container's tags on NVDEC, and takes a rare matrix for BT.601.
        """
        try:
            cpu = VideoPacketDecoder(self._parameters, "cpu")
            frames = cpu.decode(Packet.from_bytes(self._keyframe, flags=1)) + cpu.drain()
        except RuntimeError:
            frames = []
        if not frames:
            raise NeedsCpu("the CPU can't decode its keyframe")
        if self._colors and self._colors != (right := _colors_of(frames[0])):
            return f"its colours are {', '.join(right)}, not NVDEC's {', '.join(self._colors)}"
        return None

    def _picture(self, frame: RawFrame) -> Picture:
        if not self._due or frame.pts != self._due[0][0]:
            raise NeedsCpu("NVDEC gave pictures out of order")
        self._colors = self._colors or _colors_of(frame)
        return _Picture(frame, heapq.heappop(self._due)[1], self._converter)


def _colors_of(frame: RawFrame) -> tuple[str, str]:
    matrix = "bt601" if frame.color_space in _BT601 else frame.color_space
    return matrix, "full range" if frame.color_range == "pc" else "limited range"


def _presentation_ranks(packets: Packets) -> Ints:
    """Hidden packets count too. An edit list may turn timestamps back, at a closed keyframe."""
    closed_gop = np.cumsum(packets.flags & (START | OPEN) == START)
    return np.argsort(np.lexsort((packets.pts, closed_gop)))
