"""Adds each sample's sound to a video's batches."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raydecode.errors import VideoError
from raydecode.options.models import FrameOptions
from raydecode.reader import budget
from raydecode.reader.opener import Video
from raydecode.reader.samples import Batch, Outcome, sample_failed
from raydecode.stats import Stats
from raydecode.storage import VideoId
from raydecode.video import limits
from raydecode.video.audio import AudioTrack


class Sound:
    def __init__(self, options: FrameOptions, video: Video, name: VideoId, stats: Stats) -> None:
        self._rate, self._channels = options.audio or 0, options.audio_channels
        self._video, self._name, self._stats = video, name, stats
        self._track: AudioTrack | None = None

    def close(self) -> None:
        if self._track:
            self._track.close()

    def __call__(self, batch: Batch) -> Iterator[Outcome]:
        """A sample whose sound can't be read fails."""
        if not self._rate or batch.dropped:
            yield batch
            return
        sizes = (np.diff(batch.samples.span)[:, 0] * 4 * self._rate * self._channels).astype(
            np.int64
        )
        for part in budget.slices(sizes + batch.nbytes // len(sizes), budget.BATCH_BYTES):
            ready: list[Batch] = []
            for at in range(part.start, part.stop):
                try:
                    ready.append(self._with_sound(batch[at : at + 1], int(sizes[at])))
                except VideoError as error:
                    yield from [Batch.join(ready)] if ready else ()
                    yield sample_failed(batch.samples, at, error.of(self._name))
                    ready = []
            yield from [Batch.join(ready)] if ready else ()

    def _with_sound(self, one: Batch, nbytes: int) -> Batch:
        if nbytes > limits.MAX_ROW_BYTES:
            raise VideoError(
                "too_large",
                f"its sound is over the limit of {limits.MAX_ROW_BYTES:,} bytes a row; give a "
                "shorter span, or a lower rate",
            )
        began, video = time.perf_counter(), self._video
        self._track = self._track or AudioTrack(
            video.source, video.index, self._rate, self._channels
        )
        sound = self._track.read(*one.samples.span[0].tolist())
        self._stats.decode_seconds += time.perf_counter() - began
        values = {**one.values, "audio": [sound], "has_audio": [self._track.exists]}
        return replace(one, values=values, nbytes=one.nbytes + nbytes)
