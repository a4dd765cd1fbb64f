"""TorchCodec's packet decoder on an NVIDIA GPU."""

import ctypes
import threading
import zlib
from typing import Any

import torch
from torchcodec.decoders import (  # type: ignore[attr-defined]
    ColorConverter,
    Packet,
    RawFrame,
    VideoDecoder,
    VideoPacketDecoder,
)

from raydecode.errors import BackendError, VideoError
from raydecode.video import synthetic
from raydecode.video.backends import DecodeError, Picture, torchcodec_decoder
from raydecode.video.index import SideData, Stream

DEVICE = "cuda"
_DRIVER_FIX = (
    "in a container, NVIDIA_DRIVER_CAPABILITIES must include video, as in compute,utility,video"
)

_thread = threading.local()


def self_test() -> None:
    """Raise `BackendError` unless NVDEC really decodes. TorchCodec would quietly use the CPU."""
    if not torch.cuda.is_available():
        raise BackendError("device cuda needs a GPU, but torch sees none; check `nvidia-smi`")
    try:
        ctypes.CDLL("libnvcuvid.so.1")
    except OSError:
        raise BackendError(f"NVDEC's library libnvcuvid.so.1 is missing; {_DRIVER_FIX}") from None
    if pixel_format_if_supported(synthetic.encoded("libx264", 4, (256, 256))) is None:
        raise BackendError(
            f"TorchCodec would decode even plain H.264 on the CPU here; {_DRIVER_FIX}, and "
            "TorchCodec must be a CUDA build"
        )


def ffmpeg_version() -> str:
    return f"{torchcodec_decoder.ffmpeg_version()}, CUDA {torch.version.cuda}"


def pixel_format_if_supported(video: Any, stream_number: int | None = None) -> str | None:
    """Only `VideoDecoder` tells whether this GPU takes a stream. It decodes nothing here."""
    try:
        decoder = VideoDecoder(
            video, stream_index=stream_number, device=DEVICE, seek_mode="approximate"
        )
        status = decoder.cpu_fallback
    except (RuntimeError, ValueError) as error:
        _check_device(error)
        return None
    return None if status else decoder.metadata.pixel_format


class _Picture:
    __slots__ = ("_frame", "packet")

    def __init__(self, frame: RawFrame) -> None:
        self._frame = frame
        self.packet = frame.pts

    @property
    def shape(self) -> tuple[int, int]:
        return self._frame.height, self._frame.width

    def checksum(self) -> int:
        return zlib.crc32(self.to_rgb().contiguous().cpu().numpy().data)

    def to_rgb(self) -> Any:
        """A new tensor on the GPU."""
        if not hasattr(_thread, "converter"):
            _thread.converter = ColorConverter(DEVICE)
        return _thread.converter.convert(self._frame).data.permute(1, 2, 0)


class _Decoder:
    def __init__(self, decoder: VideoPacketDecoder) -> None:
        self._decoder = decoder

    def decode(self, data: bytes, number: int, side_data: SideData, is_key: bool) -> list[Picture]:
        # Side data never changes on the seeking path, the only one that comes here.
        try:
            frames = self._decoder.decode(Packet.from_bytes(data, pts=number, flags=int(is_key)))
        except RuntimeError as error:
            _check_device(error)
            raise DecodeError(str(error)) from None
        return _synchronized(frames)

    def finish(self) -> list[Picture]:
        pictures = _synchronized(self._decoder.drain())
        self._decoder.reset()
        return pictures


def _synchronized(frames: list[RawFrame]) -> list[Picture]:
    """Each frame has memory of its own, but the copy into it is only queued.

    Waiting for it keeps the next packet from overwriting the decoder's surface first.
    """
    if frames and frames[0].storage_cuda is not None:
        torch.cuda.current_stream().synchronize()
    return [_Picture(frame) for frame in frames]


def open_decoder(stream: Stream) -> _Decoder:
    try:
        return _Decoder(VideoPacketDecoder(torchcodec_decoder.parameters_of(stream), DEVICE))
    except (RuntimeError, ValueError) as error:
        _check_device(error)
        cause = str(error).strip().partition("\n")[0]
        raise VideoError("unsupported_codec", f"NVDEC can't open this stream: {cause}") from None


def _check_device(error: Exception) -> None:
    """A GPU that is full or has failed is no video's fault."""
    cause = str(error).strip().partition("\n")[0]
    if any(sign in cause.lower() for sign in ("out of memory", "out_of_memory", "cuda error")):
        raise BackendError(f"the GPU failed: {cause}; try a larger gpus_per_actor") from None
