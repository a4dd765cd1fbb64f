"""Encodes frames and sound as a playable MP4, and reads one back."""

import heapq
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from raydecode import watchdog
from raydecode.errors import VideoError
from raydecode.video.index.model import Floats
from raydecode.video.picture import rgb_of

AAC_BYTES = 9000
"""About those of a second of one channel."""
_TICKS = 90_000
"""A second's, in a clip of variable rate."""
_LONGEST_FRAME_SECONDS = 6 * 3600
"""MP4 counts a frame's ticks in 31 bits."""
_LONGEST_SIDE = 16_384
_BT709 = 1
_QUALITIES, _CRFS = (1, 95, 100), (51, 18, 10)
_LARGE_PIXELS = 4_000_000
"""Above this, x264 holds no frames to look ahead or to reorder."""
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


@dataclass(frozen=True)
class Playback:
    """How a player is to show a clip."""

    rate: float | None
    """Frames a second, if that is constant."""
    times: Floats | None = None
    """Otherwise when each frame appears, from 0, and then when the clip ends."""
    pixel_aspect: float = 1.0

    def times_of(self, count: int) -> list[float]:
        """The ``seconds`` for a `ClipEncoder`: those of so many frames, and of the end."""
        return [0.0] * (count + 1) if self.times is None else list(self.times.tolist())


def encoder_bytes(shape: Sequence[int]) -> int:
    """About the memory that a `ClipEncoder` takes for frames of this shape."""
    pixels = shape[0] * shape[1]
    return (2 << 20) + pixels * (32 if pixels > _LARGE_PIXELS else 80)


class ClipEncoder:
    """Encodes H.264 in 4:2:0, which every player takes. So an odd side gains a repeated line.

    The ``seconds`` of `add` and `finish` count from the first frame, and are unused at a constant
    rate.
    """

    def __init__(self, shape: tuple[int, ...], playback: Playback, quality: int) -> None:
        if max(shape[:2]) > _LONGEST_SIDE:
            cause = f"an MP4's side is at most {_LONGEST_SIDE:,}; give a smaller size"
            raise VideoError("too_large", cause)
        self._file, self._shape = io.BytesIO(), shape
        self._container = av.open(self._file, "w", "mp4", options={"movie_timescale": str(_TICKS)})
        self._rate = None
        if playback.rate:
            _check_duration(1 / playback.rate)
            self._rate = Fraction(min(playback.rate, _TICKS)).limit_denominator(
                _LONGEST_FRAME_SECONDS
            )
        x264 = {"preset": "veryfast", "crf": f"{np.interp(quality, _QUALITIES, _CRFS):g}"}
        # Otherwise its AVX-512 look-ahead reads stale memory, and the same frames give other files.
        x264["x264-params"] = "cpu-independent=1"
        if shape[0] * shape[1] > _LARGE_PIXELS:
            x264 |= {"rc-lookahead": "0", "bf": "0"}
        if not self._rate:
            x264["bf"] = "0"  # MP4 gives durations in decoding order, so reordering would mix them.
        self._stream = stream = self._container.add_stream("libx264", self._rate or 30, x264)
        stream.height, stream.width = (side + side % 2 for side in shape[:2])
        context = stream.codec_context
        context.thread_count = 1
        self._tick = 1 / self._rate if self._rate else Fraction(1, _TICKS)
        stream.time_base = context.time_base = self._tick
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        context.color_range = ColorRange.MPEG
        context.sample_aspect_ratio = Fraction(playback.pixel_aspect).limit_denominator(1000)
        self._reformatter = VideoReformatter()
        self._count, self._pts = 0, -1
        self._durations: dict[int, int] = {}
        self._packets: list[av.Packet[Any]] = []

    @property
    def nbytes(self) -> int:
        """Of the file so far."""
        return self._file.tell()

    def add(self, image: Any, seconds: float) -> None:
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
        self._advance(seconds)
        frame.pts, frame.time_base = self._pts, self._tick
        self._count += 1
        self._mux(frame)

    def finish(self, seconds: float) -> Mp4Clip:
        self._advance(seconds)
        self._mux(None)
        self._container.close()
        return Mp4Clip(self._file.getvalue(), (self._count, *self._shape))

    def _advance(self, seconds: float) -> None:
        """Ends the frame on screen."""
        ticks = 1 if self._rate else max(round(seconds * _TICKS) - self._pts, 1)
        _check_duration(float(ticks * self._tick))
        self._durations[self._pts] = ticks
        self._pts += ticks

    def _mux(self, frame: av.VideoFrame | None) -> None:
        """A packet waits until the next frame tells how long it lasts."""
        self._packets += self._stream.encode(frame)
        while self._packets and (pts := self._packets[0].pts) in self._durations:
            packet = self._packets.pop(0)
            packet.duration = self._durations.pop(pts)
            self._container.mux(packet)


def _check_duration(seconds: float) -> None:
    if seconds > _LONGEST_FRAME_SECONDS:
        cause = f"a frame would last {seconds:g} s, and an MP4's last up to 6 hours"
        raise VideoError("too_large", f"{cause}; give a shorter span")


def aac(pieces: Iterable[Any], rate: int, channels: int) -> bytes:
    """An MP4 file of only sound, from consecutive float32 ``[channels, samples]``."""
    file, layout, done = io.BytesIO(), _layout(channels), 0
    stored_rate = rate if rate in _AAC_RATES else 48_000
    with av.open(file, "w", "mp4", options={"movie_timescale": str(stored_rate)}) as container:
        stream = container.add_stream("aac", stored_rate, layout=layout)
        for piece in pieces:
            for start in range(0, piece.shape[1], rate):
                watchdog.beat()
                second = np.ascontiguousarray(piece[:, start : start + rate])
                frame = av.AudioFrame.from_ndarray(second, "fltp", layout)
                frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), done
                container.mux(stream.encode(frame))
                done += frame.samples
        container.mux(stream.encode(None))
    return file.getvalue()


def with_sound(clip: Mp4Clip, sound: bytes) -> Mp4Clip:
    """The clip with a sound track, which is a file from `aac`."""
    file = io.BytesIO()
    with (
        av.open(io.BytesIO(clip.data), "r", "mp4") as pictures,
        av.open(io.BytesIO(sound), "r", "mp4") as track,
        av.open(file, "w", "mp4", options={"movie_timescale": str(_TICKS)}) as container,
    ):

        def copied(source: Any, stream: Any) -> Iterator[Any]:
            for packet in source.demux():
                if packet.size:
                    packet.stream = stream
                    yield packet

        streams = [
            copied(source, container.add_stream_from_template(source.streams[0]))
            for source in (pictures, track)
        ]
        for packet in heapq.merge(*streams, key=lambda packet: packet.dts * packet.time_base):
            container.mux(packet)
    return Mp4Clip(file.getvalue(), clip.shape)


def frame_count(data: bytes) -> int:
    with av.open(io.BytesIO(data), "r", format="mp4") as container:
        return container.streams.video[0].frames


def decoded(data: bytes, height: int, width: int, step: int = 1) -> list[Any]:
    """Every frame, with every ``step``-th of its lines and columns."""
    with av.open(io.BytesIO(data), "r", format="mp4") as container:
        frames = map(rgb_of, container.decode(video=0))
        return [np.ascontiguousarray(frame[:height:step, :width:step]) for frame in frames]


def decoded_sound(data: bytes, rate: int, channels: int) -> Any:
    """float32 ``[channels, samples]``. A clip with no sound gives silence."""
    with av.open(io.BytesIO(data), "r", format="mp4") as container:
        stream: Any = (container.streams.audio or container.streams.video)[0]
        sound = np.zeros((channels, round(stream.duration * stream.time_base * rate)), np.float32)
        if container.streams.audio:
            resampler, done = av.AudioResampler("fltp", _layout(channels), rate), 0
            for frame in itertools.chain(container.decode(audio=0), [None]):
                for each in resampler.resample(frame):
                    piece = each.to_ndarray()[:, : sound.shape[1] - done]
                    sound[:, done : done + piece.shape[1]] = piece
                    done += piece.shape[1]
    return sound


def _layout(channels: int) -> str:
    return "mono" if channels == 1 else "stereo"
