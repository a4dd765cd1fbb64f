"""Encodes frames as a playable MP4, and reads one back."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from raydecode import watchdog
from raydecode.video.backends.pyav_decoder import rgb_of

_TICK = Fraction(1, 90_000)
_BT709 = 1
_X264 = {"preset": "veryfast", "crf": "18"}
_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
_FLAGS = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP


@dataclass(frozen=True)
class Mp4Clip:
    """Stands in for a clip's frames."""

    data: bytes
    shape: tuple[int, ...]
    dtype = np.dtype(np.uint8)

    @property
    def nbytes(self) -> int:
        return len(self.data)


class ClipEncoder:
    """H.264 in 4:2:0, which every player takes. So an odd side gains one repeated line."""

    def __init__(self, shape: tuple[int, ...], frame_seconds: float) -> None:
        self._file, self._shape = io.BytesIO(), shape
        self._container = av.open(self._file, "w", format="mp4")
        self._step = max(round(frame_seconds / _TICK), 1)
        rate = (1 / (self._step * _TICK)).limit_denominator(1001)
        self._stream = stream = self._container.add_stream("libx264", rate, _X264)
        stream.height, stream.width = (side + side % 2 for side in shape[:2])
        context = stream.codec_context
        context.thread_count, stream.time_base = 1, _TICK
        context.time_base = _TICK
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        context.color_range = ColorRange.MPEG
        self._reformatter = VideoReformatter()
        self._count, self._pts = 0, -self._step

    @property
    def nbytes(self) -> int:
        return self._file.tell()

    def add(self, image: Any, seconds: float) -> None:
        """``seconds`` count from the first frame. A frame that repeats is shown after its twin."""
        watchdog.beat()
        padding = (0, self._shape[0] % 2), (0, self._shape[1] % 2), (0, 0)
        image = np.pad(image, padding, "edge") if padding[0][1] or padding[1][1] else image
        frame = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(np.ascontiguousarray(image)),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            interpolation=_FLAGS,
            threads=1,
        )
        pts = round(seconds / _TICK)
        frame.pts = self._pts = pts if pts > self._pts else self._pts + self._step
        frame.time_base = _TICK
        self._count += 1
        self._mux(frame)

    def finish(self) -> Mp4Clip:
        self._mux(None)
        self._container.close()
        return Mp4Clip(self._file.getvalue(), (self._count, *self._shape))

    def _mux(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._step
            self._container.mux(packet)


def encoded(frames: Sequence[Any], times: Any) -> Mp4Clip:
    steps, last = np.diff(times), int(np.argmax(times))
    if last and not steps.all():  # Frames repeat at a rate above the video's, and share its time.
        times = np.arange(len(times)) * (times[last] - times[0]) / last
        steps = np.diff(times)
    encoder = ClipEncoder(
        frames[0].shape, float(np.median(steps[steps > 0])) if steps.max(initial=0) > 0 else 1 / 25
    )
    for frame, time in zip(frames, times, strict=True):
        encoder.add(frame, float(time - times[0]))
    return encoder.finish()


def with_sound(data: bytes, sound: Any, rate: int) -> bytes:
    """The clip, with float32 ``[channels, samples]`` as AAC."""
    file, layout = io.BytesIO(), "mono" if len(sound) == 1 else "stereo"
    with av.open(io.BytesIO(data), "r") as silent, av.open(file, "w", format="mp4") as container:
        video = container.add_stream_from_template(silent.streams.video[0])
        audio = container.add_stream("aac", rate if rate in _AAC_RATES else 48_000, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound), "fltp", layout)
        frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), 0
        packets: list[Any] = [*audio.encode(frame), *audio.encode(None)]
        for packet in silent.demux():
            if packet.size:
                packet.stream = video
                packets.append(packet)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def decoded(data: bytes, height: int, width: int) -> list[Any]:
    with av.open(io.BytesIO(data), "r", format="mp4") as container:
        return [rgb_of(frame)[:height, :width] for frame in container.decode(video=0)]
