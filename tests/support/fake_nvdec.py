"""Stands in for TorchCodec on a GPU, with the habits that its source and NVIDIA's parser have."""

import ctypes
import dataclasses
import heapq
import types

import numpy as np
import torch
from torchcodec import decoders

from raydecode.video.decode import gpu_video
from raydecode.video.decode.backends import nvdec_decoder
from raydecode.video.pixels import images

NO_DECODER = "Failed to create NVDEC decoder: 2"
NO_MEMORY = "CUDA out of memory. Tried to allocate 2.00 MiB"
BAD_PACKET = "Failed to send packet to decoder (status -542398533)"
# The weights of red and blue. TorchCodec takes any other matrix for BT.601.
_MATRICES = {"bt709": (0.2126, 0.0722), "bt2020nc": (0.2627, 0.0593), "smpte170m": (0.299, 0.114)}


@dataclasses.dataclass
class FakeGpu:
    """A test sets the faults, and reads what was done."""

    fails: dict = dataclasses.field(default_factory=dict)
    """The error that ``probe``, ``open``, ``decode``, ``drain`` or ``convert`` raises."""
    takes_streams: bool = True
    sorts_timestamps: bool = True
    drops: int | None = None
    """The number of a picture that each decoder leaves out."""
    lags: bool = False
    """Each picture but the first has the pixels of the one before."""
    bias: int = 0
    devices: set = dataclasses.field(default_factory=set)
    packets: int = 0
    converted: int = 0

    def call(self, name):
        if name in self.fails:
            raise RuntimeError(self.fails[name])

    def install(self, monkeypatch):
        def probe(video, *, device, **settings):
            self.call("probe")
            metadata = decoders.VideoDecoder(video, **settings).metadata
            return types.SimpleNamespace(cpu_fallback=not self.takes_streams, metadata=metadata)

        def decoder(parameters, device):
            if device == "cpu":
                return decoders.VideoPacketDecoder(parameters, device)
            self.call("open")
            self.devices.add(device)
            return _Decoder(self, parameters)

        converter = types.SimpleNamespace(convert=self._convert)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        library = types.SimpleNamespace(CDLL=lambda name: ctypes.CDLL(None))
        monkeypatch.setattr(nvdec_decoder, "ctypes", library)
        monkeypatch.setattr(nvdec_decoder, "VideoDecoder", probe)
        monkeypatch.setattr(nvdec_decoder, "VideoPacketDecoder", decoder)
        monkeypatch.setattr(nvdec_decoder, "ColorConverter", lambda device: converter)
        monkeypatch.setattr(images, "on_device", self._on_device)
        for name in ("_verdicts", "_pixel_formats", "_warned"):
            monkeypatch.setattr(gpu_video, name, type(getattr(gpu_video, name))())
        return self

    def _on_device(self, image, device):
        if device == "cpu" or isinstance(image, torch.Tensor):
            return image
        return torch.from_numpy(np.ascontiguousarray(image))

    def _convert(self, frame):
        """In floating point, with the nearest chroma sample."""
        self.call("convert")
        self.converted += 1
        y, *chroma = (plane.float() / 2 ** (frame.raw.bit_depth - 8) for plane in frame.raw.planes)
        u, v = (
            each.repeat_interleave(2, 0).repeat_interleave(2, 1)[: len(y), : len(y[0])] - 128
            for each in chroma
        )
        if frame.color_range != "pc":
            y, u, v = (y - 16) * 255 / 219, u * 255 / 224, v * 255 / 224
        of_red, of_blue = _MATRICES[frame.color_space]
        red, blue = y + 2 * (1 - of_red) * v, y + 2 * (1 - of_blue) * u
        green = (y - of_red * red - of_blue * blue) / (1 - of_red - of_blue)
        pixels = torch.stack([red, green, blue]) + self.bias
        return types.SimpleNamespace(data=pixels.round().clamp(0, 255).byte())


class _Decoder:
    def __init__(self, gpu, parameters):
        self._gpu = gpu
        # NVIDIA's parser sees the bitstream alone.
        untagged = dataclasses.replace(parameters, color_space=None, color_range=None)
        self._decoder = decoders.VideoPacketDecoder(untagged, "cpu")
        self._timestamps = []
        self._count = 0
        self._previous = None

    def decode(self, packet):
        self._gpu.call("decode")
        self._gpu.packets += 1
        heapq.heappush(self._timestamps, packet.pts)
        return list(self._shown(self._decoder.decode(packet)))

    def drain(self):
        self._gpu.call("drain")
        return list(self._shown(self._decoder.drain()))

    def reset(self):
        self._decoder.reset()
        self._timestamps.clear()

    def _shown(self, frames):
        for raw in frames:
            previous, self._previous = self._previous or raw, raw
            # On a GPU this reads past the end of a surface, which ends the process's use of CUDA.
            assert (raw.height, raw.width) == (previous.height, previous.width), "illegal address"
            self._count += 1
            if self._count - 1 != self._gpu.drops:
                yield types.SimpleNamespace(
                    raw=previous if self._gpu.lags else raw,
                    pts=heapq.heappop(self._timestamps) if self._gpu.sorts_timestamps else raw.pts,
                    height=raw.height,
                    width=raw.width,
                    color_space=raw.color_space if raw.color_space in _MATRICES else "smpte170m",
                    color_range="pc" if raw.color_range == "pc" else "tv",
                )
