"""The stage that adds each sample's sound."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial
from typing import Any

from raydecode.errors import VideoError
from raydecode.reader import budget
from raydecode.reader.samples import Batch, Outcome, sample_failed
from raydecode.reader.stages.stage import Events, VideoReading, map_batches
from raydecode.video import mp4_clip
from raydecode.video.audio.track import AudioTrack


def add_sound(events: Events, reading: VideoReading) -> Events:
    """Adds ``audio`` and ``has_audio`` to each batch's values. A sample that can't have it fails.

    The sound is float32 ``[channels, samples]``, or AAC where only an MP4 will hold it.
    """
    options, video = reading.options, reading.video
    with ExitStack() as stack:

        @cache
        def track() -> AudioTrack:
            own = AudioTrack(video.source, video.index, options.audio or 0, options.audio_channels)
            return stack.enter_context(closing(own))

        yield from map_batches(partial(_with_sounds, reading, track), events)


def _with_sounds(
    reading: VideoReading, track: Callable[[], AudioTrack], batch: Batch
) -> Iterator[Outcome]:
    """The batch with its sound, in several pieces if that makes it large."""
    ready: list[Batch] = []
    nbytes = 0
    for at in range(len(batch.samples)):
        began = time.perf_counter()
        try:
            ready.append(_with_sound(reading, track(), batch[at : at + 1]))
            nbytes, failure = nbytes + ready[-1].nbytes, None
        except VideoError as error:
            failure = sample_failed(batch.samples, at, error.of(reading.name))
        reading.stats.decode_seconds += time.perf_counter() - began
        if ready and (failure or nbytes >= budget.BATCH_BYTES or at + 1 == len(batch.samples)):
            yield Batch.join(ready)
            ready, nbytes = [], 0
        if failure:
            yield failure


def _with_sound(reading: VideoReading, track: AudioTrack, one: Batch) -> Batch:
    options, (start, end) = reading.options, one.samples.span[0].tolist()
    sound: Any = b""
    if options.transform or not options.keeps_sound_in_clips:
        budget.check_sound(options, end - start, one.nbytes)
        sound = track.read(start, end)
    elif track.exists:
        expected = mp4_clip.AAC_BYTES * options.audio_channels * (end - start)
        budget.check_mp4(options, one.nbytes + expected)
        sound = mp4_clip.aac(track.pieces(start, end), options.audio or 0, options.audio_channels)
    values = {**one.values, "audio": [sound], "has_audio": [track.exists]}
    return replace(one, values=values, nbytes=one.nbytes + memoryview(sound).nbytes)
