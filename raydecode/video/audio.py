"""`AudioTrack`: the sound of any span of a video, on the clock of its frames."""

import math
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.stream import Discard, Disposition
from numpy.typing import NDArray

from raydecode import watchdog
from raydecode.errors import VideoError
from raydecode.storage.source import ByteSource
from raydecode.video import demux
from raydecode.video.index import NO_TIME, VideoIndex

_PREROLL_SECONDS = 0.2
"""AAC and Opus need 80 ms to settle, and MP3 may keep a frame's bits in earlier frames."""
_TAIL_SECONDS = 0.02
"""For the resampler's filter."""
_JUMP_SECONDS = 1
_JITTER_SECONDS = 0.003
"""Timestamps that are closer than this to where the samples so far end mark no gap."""


class AudioTrack:
    """A file's main audio stream. Every read seeks, so none depends on an earlier one."""

    def __init__(self, source: ByteSource, index: VideoIndex, rate: int, channels: int) -> None:
        self._file, self._index = demux.SourceFile(source), index
        self._rate, self._channels = rate, channels
        self._stream: Any = None
        self._container: Any = None
        if index.survey.stream.container != "webp":
            self._open()

    @property
    def exists(self) -> bool:
        return self._stream is not None

    def close(self) -> None:
        if self._container:
            self._container.close()

    def read(self, start: float, end: float) -> NDArray[np.float32]:
        """``[channels, samples]``, with silence wherever the file has no sound."""
        sound = np.zeros((self._channels, max(round((end - start) * self._rate), 1)), np.float32)
        if not self.exists:
            return sound
        start, end = start + self._origin, end + self._origin
        try:
            for time, samples in self._resampled(self._frames(start, end)):
                at = round((time - start) * self._rate)
                low, high = max(at, 0), min(at + samples.shape[1], sound.shape[1])
                if low < high:
                    sound[:, low:high] = samples[:, low - at : high - at]
        except av.FFmpegError as error:
            self._file.check()
            span = f"{start - self._origin:g} s to {end - self._origin:g} s"
            raise VideoError(
                "damaged", f"the sound from {span} is damaged: {error.strerror}"
            ) from None
        self._file.check()
        return sound

    def _open(self) -> None:
        self.close()
        index, stream = self._index, self._index.survey.stream
        self._container, self._video = demux.open_container(self._file, stream.number)
        tracks = self._container.streams.audio
        self._stream = max(
            tracks, key=lambda s: bool(s.disposition & Disposition.default), default=None
        )
        if self._stream is not None and self._stream.codec_context is None:
            raise VideoError("unsupported_codec", "FFmpeg has no decoder for the sound's codec")
        for other in self._container.streams:
            other.discard = Discard.default if other is self._stream else Discard.all
        first = int(index.packets.pts[max(index.frame_packet[0], 0)])
        self._origin = float(
            (self._video.start_time or 0 if first == NO_TIME else first) * stream.time_base
        )
        self._is_at_start = True
        stamps = index.packets.pts[index.frame_packet[index.frame_packet >= 0]]
        goes_back = np.diff(stamps[stamps != NO_TIME]) * float(stream.time_base) < -_JUMP_SECONDS
        if self.exists and goes_back.any():
            self.close()
            raise VideoError(
                "unsupported_codec",
                "its timestamps start again, as in joined files, so its sound can't be aligned; "
                "ffmpeg -i IN -c copy OUT.mp4 repairs that",
            )

    def _packets_from(self, time: float) -> Iterator[Any]:
        """They begin at that time or earlier, or else at the file's start."""
        margin = 0.0
        while time - margin > self._origin:
            # Matroska and FLV list only the video's keyframes.
            by_video = self._index.survey.stream.container in ("matroska", "flv")
            guide: Any = self._video if by_video else self._stream
            self._is_at_start = False
            try:
                self._container.seek(math.floor((time - margin) / guide.time_base), stream=guide)
            except av.FFmpegError:
                break
            packets: Iterator[Any] = demux.all_packets(self._container, self._stream)
            first = next(packets, None)
            if first is not None and first.pts is not None and first.pts * first.time_base <= time:
                yield first
                yield from packets
                return
            margin = 4 * margin or 0.5
        if not self._is_at_start:
            self._open()  # A seek would lose the encoder's delay, which the first packet carries.
        self._is_at_start = False
        yield from demux.all_packets(self._container, self._stream)

    def _frames(self, start: float, end: float) -> Iterator[tuple[float, av.AudioFrame]]:
        clock = self._origin
        for packet in self._packets_from(start - _PREROLL_SECONDS):
            watchdog.beat()
            if packet.pts is not None:
                clock = float(packet.pts * packet.time_base)
                if clock > end + _TAIL_SECONDS:
                    return
                if (
                    packet.duration
                    and clock + packet.duration * packet.time_base < start - _PREROLL_SECONDS
                ):
                    continue
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                if clock > start:
                    raise
                continue  # A seek may land in the middle of a packet.
            for frame in frames:
                clock = clock if frame.pts is None else float(frame.pts * self._stream.time_base)
                yield clock, frame
                clock += frame.samples / frame.sample_rate

    def _resampled(
        self, frames: Iterator[tuple[float, av.AudioFrame]]
    ) -> Iterator[tuple[float, Any]]:
        """Each stretch with no gap and no change of format gets a resampler of its own."""
        resampler: Any = None
        kind, expected, clock = None, 0.0, 0.0
        layout = "mono" if self._channels == 1 else "stereo"

        def drained(frame: av.AudioFrame | None) -> Iterator[tuple[float, Any]]:
            nonlocal clock
            for each in resampler.resample(frame) if resampler else ():
                yield clock, each.to_ndarray()
                clock += each.samples / self._rate

        for time, frame in frames:
            own = frame.format.name, frame.layout.name, frame.sample_rate
            if own != kind or abs(time - expected) > _JITTER_SECONDS:
                yield from drained(None)
                resampler = av.AudioResampler(
                    "fltp", layout, self._rate, options={"rematrix_maxval": "1"}
                )
                kind, expected, clock = own, time, time
            expected += frame.samples / frame.sample_rate
            frame.pts = None
            yield from drained(frame)
        yield from drained(None)
