"""The stages that export clips as MP4 files, each of which lasts as long as its span."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raydecode.errors import VideoError
from raydecode.reader import budget
from raydecode.reader.samples import Batch, Outcome, Samples, sample_failed
from raydecode.reader.stages.stage import Events, Reading, VideoReading, map_batches
from raydecode.sampling import Clips, Fps, Linspace, Scenes, Uniform, Window, rate_of
from raydecode.video import mp4_clip
from raydecode.video.index.model import Floats
from raydecode.video.index.timeline import Timeline
from raydecode.video.mp4_clip import ClipEncoder, Mp4Clip, Playback
from raydecode.video.pixels.geometry import Buckets, resized_shape
from raydecode.video.pixels.images import upright_shape

_SAME_RATIO = 0.02
"""A resize that changes a picture's proportions by less than this share only rounds them."""


def add_playback(events: Events, reading: VideoReading) -> Events:
    """Notes how each clip is to be played, while its video is open. `encode` uses that."""

    def noted(batch: Batch) -> list[Batch]:
        samples = batch.samples
        found = [playback_of(samples[at : at + 1], reading) for at in range(len(samples))]
        return [replace(batch, values={**batch.values, "playback": found})]

    return map_batches(noted, events)


def encode(events: Events, reading: Reading) -> Events:
    """Makes each clip an MP4 file with its sound. A large one was encoded as it was decoded."""

    def each_clip(batch: Batch) -> Iterator[Outcome]:
        for at in range(len(batch.samples)):
            try:
                yield _exported(batch[at : at + 1], reading)
            except VideoError as error:
                yield sample_failed(batch.samples, at, error.of(batch.video))

    return map_batches(lambda batch: each_clip(batch) if batch.pixels else [batch], events)


def _exported(one: Batch, reading: Reading) -> Batch:
    options, values, ((clip,),) = reading.options, dict(one.values), one.pixels
    (playback,) = values.pop("playback")
    if not isinstance(clip, Mp4Clip):
        assert reading.column.encoder
        length = reading.column.encoder.checked(clip, is_clip=True)[0]
        clip = encoded(clip, _retimed(playback, int(one.samples.length[0]), length), reading)
    if options.audio and not reading.column.camera:
        began = time.perf_counter()
        (sound,) = values.pop("audio") if options.keeps_sound_in_clips else values["audio"]
        if values["has_audio"][0]:
            if not isinstance(sound, bytes):
                sound = mp4_clip.aac([sound], options.audio, options.audio_channels)
            clip = mp4_clip.with_sound(clip, sound)
        reading.stats.write_seconds += time.perf_counter() - began
    held = [clip, *values.get("audio", ()), *(items[0] for items in one.results.values())]
    nbytes = sum(getattr(each, "nbytes", 0) for each in held)
    return replace(one, pixels=([clip],), nbytes=nbytes, values=values)


class Mp4Writer:
    """Encodes one clip, a frame at a time. Raises `VideoError` once it outgrows a row's memory."""

    def __init__(self, shape: tuple[int, ...], playback: Playback, reading: Reading) -> None:
        assert reading.column.encoder
        budget.check_encoder(reading.options, shape)
        self._reading, self._own_bytes = reading, mp4_clip.encoder_bytes(shape)
        self._encoder = ClipEncoder(shape, playback, reading.column.encoder.quality)
        self.finish = self._encoder.finish

    @property
    def nbytes(self) -> int:
        return self._own_bytes + self._encoder.nbytes

    def add(self, image: Any, seconds: float) -> None:
        began = time.perf_counter()
        self._encoder.add(image, seconds)
        self._reading.stats.write_seconds += time.perf_counter() - began
        budget.check_mp4(self._reading.options, self._encoder.nbytes)


def encoded(images: Sequence[Any], playback: Playback, reading: Reading) -> Mp4Clip:
    writer, times = Mp4Writer(images[0].shape, playback, reading), playback.times_of(len(images))
    for image, seconds in zip(images, times, strict=False):
        writer.add(image, seconds)
    return writer.finish(times[-1])


def playback_of(one: Samples, reading: VideoReading) -> Playback:
    """How one sample's frames fill its span: at a constant rate wherever that is true to it."""
    sampler, timeline, length = reading.options.sample, reading.video.timeline, int(one.length[0])
    (start, end), aspect = one.span[0].tolist(), pixel_aspect(reading)
    if rate := rate_of(sampler):
        return Playback(rate, None, aspect)
    if reading.column.camera and not reading.column.is_step:  # It keeps the first camera's pace.
        return Playback(length / max(end - start, 1e-6), None, aspect)
    is_spread = isinstance(sampler, Fps | Uniform | Linspace) or (
        isinstance(sampler, Scenes) and sampler.frames
    )
    if timeline.is_steady and not is_spread and (step := _step(one, reading)):
        return Playback(frame_rate(timeline) / step, None, aspect)
    times = one.times[0, :length]
    if (timeline.is_steady and is_spread) or (np.diff(times) < 0).any():
        return Playback(length / max(end - start, 1e-6), None, aspect)
    return Playback(None, _true_times(times - start, one.is_pad[0, :length], end - start), aspect)


def frame_rate(timeline: Timeline) -> float:
    """The video's frames a second: a whole or an NTSC rate, if coarse timestamps only blur one."""
    rate = timeline.fps
    near = min(round(rate), round(rate * 1.001) / 1.001, key=lambda each: abs(each - rate))
    return near if abs(near / rate - 1) * timeline.end < 0.002 else rate


def pixel_aspect(reading: VideoReading) -> float:
    """A finished pixel's width over its height. A size of other proportions makes it square."""
    options, video = reading.options, reading.video
    if options.square_pixels or options.random_resized_crop:
        return 1.0
    if isinstance(options.size, tuple | Buckets) and not options.fitting:
        height, width = shape = upright_shape(video.index.survey.picture_size, video.stream)
        size = resized_shape(shape, options.size)
        if options.box_column or abs(size[1] * height / (size[0] * width) - 1) > _SAME_RATIO:
            return 1.0
    return 1 / video.pixel_aspect if video.stream.quarter_turns % 2 else video.pixel_aspect


def _step(one: Samples, reading: VideoReading) -> int | None:
    """How many frames lie from each of a clip's to the next, if that is one number."""
    sampler, offsets = reading.options.sample, one.frames[0, : one.length[0]]
    windows = getattr(reading.options, "delta_timestamps", None) or {}
    if isinstance(sampler, Clips):
        return sampler.stride
    if isinstance(sampler, Window):
        offsets = np.array(sampler.offsets)
    elif deltas := windows.get(reading.column.name):
        offsets = np.round(np.array(deltas) * frame_rate(reading.video.timeline)).astype(np.int64)
    steps = set(np.diff(offsets).tolist()) or {1}
    return step if len(steps) == 1 and (step := steps.pop()) > 0 else None


def _true_times(times: Floats, is_pad: Any, seconds: float) -> Floats:
    """When each frame appears, and when the clip ends. Repeats and padding share out the gaps."""
    own = np.flatnonzero(~is_pad)
    own = own[np.diff(times[own], prepend=-np.inf) > 0]
    own = own[(own > 0) & (times[own] > 0) & (times[own] < seconds)]
    places = np.arange(len(times) + 1)
    return np.asarray(np.interp(places, [0, *own, len(times)], [0, *times[own], seconds]))


def _retimed(playback: Playback, before: int, after: int) -> Playback:
    """The playback of a clip that a transform gave more or fewer frames. It lasts as long."""
    if before == after:
        return playback
    seconds = before / (playback.rate or 1) if playback.times is None else playback.times[-1]
    return Playback(after / seconds, None, playback.pixel_aspect)
