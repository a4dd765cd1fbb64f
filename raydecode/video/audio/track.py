"""`AudioTrack`: the sound of any span of a video, on the clock of its frames."""

import math
from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import chain, dropwhile
from typing import Any

import av
import numpy as np
from av.stream import Discard, Disposition
from numpy.typing import NDArray

from raydecode import watchdog
from raydecode.errors import VideoError
from raydecode.storage.source import ByteSource
from raydecode.video.audio.timing import Stamped, stretches
from raydecode.video.container import demux
from raydecode.video.index.model import FRAME_FILES, LOG, NO_TIME, VideoIndex

Sound = NDArray[np.float32]
"""``[channels, samples]``."""

_PREROLL_SECONDS = 0.2
"""AAC and Opus need 80 ms to settle, and MP3 may keep a frame's bits in earlier frames."""
_JUMP_SECONDS = 1
_PIECES_A_SECOND = 10
_JUNK_BYTES = 8
"""A refused packet of up to this size held no sound. Recorders store a codec's settings so."""
_RAGGED_END_SECONDS = 0.1
"""A recording may begin or end in the middle of a packet."""
_CHUNKED = "avi", "mpeg", "mpegts", "ogg"
"""These stamp chunks, not frames. FFmpeg may misplace the frames of the chunk that it seeks to."""


class Lpcm:
    """Repacks the PCM of MPEG-PS and DVDs, whose packets may begin in the middle of a sample.

    It counts the bytes before each of the stream's packets, which alone show where samples lie.
    """

    def __init__(self, packets: Iterator[Any]) -> None:
        listed = ((each.pos, each.size - _HEADER_BYTES, each.pts or 0) for each in packets)
        self._places, sizes, stamps = np.fromiter(listed, np.dtype((np.int64, 3))).T
        self._before = np.cumsum(sizes) - sizes
        self._first_stamp = int(stamps[:1].sum())

    def whole_samples(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Cuts a run of packets between samples, and stamps them to match."""
        left = b""
        for packet in packets:
            data = bytes(packet)
            if len(data) <= _HEADER_BYTES:
                continue
            bits, channels = 16 + 4 * (data[1] >> 6), 1 + (data[1] & 7)
            block = channels * bits // 2  # Samples of over 16 bits are packed in fours.
            before = int(self._before[self._places.searchsorted(packet.pos)]) - len(left)
            body = (left + data[_HEADER_BYTES:])[-before % block :]
            size = len(body) - len(body) % block
            whole, left = av.Packet(data[:_HEADER_BYTES] + body[:size]), body[size:]
            whole.stream, whole.time_base, whole.pts = packet.stream, packet.time_base, packet.pts
            seconds = 4 * -(-before // block) / _RATES[data[1] >> 4 & 3]
            counted = self._first_stamp + round(seconds / packet.time_base)
            if packet.pts and abs(counted - packet.pts) * packet.time_base < _MOST_ROUNDING_SECONDS:
                whole.pts = counted
            yield whole


class AudioTrack:
    """A file's main audio stream. Every read seeks, so none depends on an earlier one."""

    def __init__(self, source: ByteSource, index: VideoIndex, rate: int, channels: int) -> None:
        self._file, self._index = demux.SourceFile(source), index
        self._rate, self._channels = rate, channels
        self._stream: Any = None
        self._container: Any = None
        if index.survey.stream.container not in ("webp", FRAME_FILES, LOG):
            self._open()

    @property
    def exists(self) -> bool:
        return self._stream is not None

    def close(self) -> None:
        if self._container:
            self._container.close()

    def read(self, start: float, end: float) -> Sound:
        """The sound of a span, with silence wherever the file has none."""
        sound, done = np.empty((self._channels, self._count(start, end)), np.float32), 0
        for piece in self.pieces(start, end):
            sound[:, done : done + piece.shape[1]] = piece
            done += piece.shape[1]
        return sound

    def pieces(self, start: float, end: float) -> Iterator[Sound]:
        """What `read` gives, a tenth of a second at a time."""
        count, done = self._count(start, end), 0
        try:
            for at, samples in self._placed(start, end) if self.exists else ():
                yield from self._silence(min(at, count) - done)
                done = max(done, min(at, count))
                if done < count and (piece := samples[:, done - at : count - at]).size:
                    yield piece
                    done += piece.shape[1]
                if done == count:
                    break
        except av.FFmpegError as error:
            self._file.check()
            raise VideoError(
                "damaged", f"the sound from {start:g} s to {end:g} s is damaged: {error.strerror}"
            ) from None
        self._file.check()
        yield from self._silence(count - done)

    def _count(self, start: float, end: float) -> int:
        return max(round((end - start) * self._rate), 1)

    def _silence(self, count: int) -> Iterator[Sound]:
        most = self._rate // _PIECES_A_SECOND
        for done in range(0, count, most):
            yield np.zeros((self._channels, min(count - done, most)), np.float32)

    def _open(self) -> None:
        self.close()
        index, stream = self._index, self._index.survey.stream
        self._container, self._video = demux.open_container(
            self._file, stream.number, find_all=stream.container in ("flv", "live_flv")
        )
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

    def _placed(self, start: float, end: float) -> Iterator[tuple[int, Sound]]:
        """Sound from before ``start`` onwards, each piece with its distance from it in samples."""
        start, end = start + self._origin, end + self._origin
        lpcm = self._lpcm if self._stream.codec_context.name == "pcm_dvd" else None
        packets = self._packets_from(start - _PREROLL_SECONDS)
        frames = self._decoded(lpcm.whole_samples(packets) if lpcm else packets, start, end)
        for time, stretch in stretches(frames, lambda: self._first_frame):
            at = round((time - start) * self._rate)
            for samples in _resampled(stretch, self._rate, self._channels):
                yield at, samples
                at += samples.shape[1]

    @cached_property
    def _lpcm(self) -> Lpcm:
        return Lpcm(self._packets_from(-math.inf))

    @cached_property
    def _first_frame(self) -> Stamped:
        """It is read from a second container, as this one is in the middle of a read."""
        with closing(AudioTrack(self._file.source, self._index, self._rate, 1)) as track:
            # No damage lies in this span, so none is raised.
            frames = track._decoded(track._packets_from(-math.inf), math.inf, math.inf)
            first = next(frames, None)
            track._file.check()
        assert first
        return first

    def _packets_from(self, time: float) -> Iterator[Any]:
        """They begin shortly before that time, or else at the file's start."""
        packets = self._seek(time)
        if packets is None:
            if not self._is_at_start:
                self._open()  # A seek would lose the encoder's delay, which the first packet has.
            packets = self._packets()
        return dropwhile(lambda packet: _ends_before(packet, time), packets)

    def _packets(self) -> Iterator[Any]:
        self._is_at_start = was_empty = False
        for packet in demux.all_packets(self._container, self._stream):
            watchdog.beat()
            if was_empty and packet.size and self._index.survey.stream.container == "ogg":
                raise VideoError(
                    "damaged", "its sound has empty packets, which make Ogg's timestamps wrong"
                )
            if not (was_empty := not packet.size):
                yield packet

    def _seek(self, time: float) -> Iterator[Any] | None:
        container = self._index.survey.stream.container
        # Matroska and FLV list only the video's keyframes.
        guide: Any = self._video if container in ("matroska", "flv") else self._stream
        margin = _PREROLL_SECONDS * (container in _CHUNKED)
        while time - margin > self._origin:
            self._is_at_start = False
            try:
                self._container.seek(math.floor((time - margin) / guide.time_base), stream=guide)
            except av.FFmpegError:
                break
            packets = self._packets()
            first = next(packets, None)
            if first is not None and container in _CHUNKED:
                landed = None, first.pos
                first = next((p for p in packets if p.pos not in landed and p.pts), None)
            if first is not None and first.pts is not None and first.pts * first.time_base <= time:
                return chain([first], packets)
            margin = 4 * margin or 0.5
        return None

    def _decoded(self, packets: Iterator[Any], start: float, end: float) -> Iterator[Stamped]:
        """Decodes to the stream's end. Raises if refused packets leave a hole in the span."""
        context, tick = self._stream.codec_context, float(self._stream.time_base)
        clock = self._origin
        played: float | None = None
        refused: tuple[float, av.FFmpegError] | None = None

        def check_hole(until: float, allowed: float) -> None:
            if refused and until > max(start, allowed + (refused[0] if played is None else played)):
                raise refused[1]

        for packet in chain(packets, [None]):
            clock = clock if packet is None or packet.pts is None else packet.pts * tick
            try:
                frames = context.decode(packet)
            except av.FFmpegError as error:
                if packet is not None and packet.size > _JUNK_BYTES:
                    refused = refused or (clock, error)
                    if refused[0] >= end:
                        return
                    if clock - refused[0] > _RAGGED_END_SECONDS:
                        check_hole(clock, 0)
                continue
            for frame in frames:
                stamped = Stamped(clock if frame.pts is None else frame.pts * tick, frame)
                allowed = _RAGGED_END_SECONDS if played is None else stamped.seconds / 2
                check_hole(stamped.time, allowed)
                refused = None
                clock = played = stamped.time + stamped.seconds
                yield stamped


def _ends_before(packet: Any, time: float) -> bool:
    is_timed = packet.pts is not None and packet.duration
    return bool(is_timed and (packet.pts + packet.duration) * packet.time_base < time)


def _resampled(
    stretch: Iterator[tuple[float, av.AudioFrame]], rate: int, channels: int
) -> Iterator[Sound]:
    """Mixes and resamples unbroken sound, which is slowed or hurried to meet each frame's delay."""
    resampler: Any = None
    count = 0
    for delay, decoded in stretch:
        frame = decoded if _has_speakers(decoded.layout.name) else _averaged(decoded)
        # With no frame size, PyAV ignores the options if the formats already match.
        resampler = resampler or av.AudioResampler(
            "fltp",
            "mono" if channels == 1 else "stereo",
            rate,
            rate // _PIECES_A_SECOND,
            {
                "rematrix_maxval": "1",
                "async": str(frame.sample_rate // 10),
                "min_hard_comp": "0.25",
            },
        )
        frame.time_base = Fraction(1, frame.sample_rate)
        frame.pts = count + round(delay * frame.sample_rate)
        count += frame.samples
        yield from (each.to_ndarray() for each in resampler.resample(frame))
    yield from (each.to_ndarray() for each in resampler.resample(None))


@lru_cache(64)
def _has_speakers(layout: str) -> bool:
    """Whether FFmpeg knows or can guess where the channels stand, which it needs to mix them."""
    try:
        frame = av.AudioFrame("s16", layout, 1)
        frame.sample_rate = 48_000
        av.AudioResampler("fltp", "stereo").resample(frame)
    except (av.FFmpegError, ValueError):
        return False
    return True


def _averaged(frame: av.AudioFrame) -> av.AudioFrame:
    """All of its channels, mixed equally."""
    samples: Any = frame.to_ndarray()
    by_channel = samples if frame.format.is_planar else samples.reshape(frame.samples, -1).T
    mono = by_channel.mean(axis=0, keepdims=True).astype(samples.dtype)
    mixed = av.AudioFrame.from_ndarray(mono, frame.format.name, "mono")
    mixed.sample_rate = frame.sample_rate
    return mixed


_HEADER_BYTES = 3
_RATES = 48_000, 96_000, 44_100, 32_000
_MOST_ROUNDING_SECONDS = 0.04
"""A timestamp is that of the first frame to begin in its packet, so it may be a frame late."""
