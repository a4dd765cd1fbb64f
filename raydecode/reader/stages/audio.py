"""Adds each sample's sound to a video's batches."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raydecode.errors import VideoError
from raydecode.options.models import ExtractOptions, FrameOptions
from raydecode.reader import budget
from raydecode.reader.opener import Video
from raydecode.reader.samples import Batch, Outcome, sample_failed
from raydecode.stats import Stats
from raydecode.storage import VideoRef
from raydecode.video import mp4_clip
from raydecode.video.audio.track import AudioTrack


class Sound:
    """Gives float32 ``[channels, samples]``, or AAC where only an MP4 will hold the sound."""

    def __init__(self, options: FrameOptions, video: Video, name: VideoRef, stats: Stats) -> None:
        self._rate, self._channels = options.audio or 0, options.audio_channels
        self._options, self._video, self._name, self._stats = options, video, name, stats
        self._track: AudioTrack | None = None
        self._encodes = (
            isinstance(options, ExtractOptions)
            and options.encoding == "mp4"
            and not (options.raw_audio or options.transform)
        )

    def close(self) -> None:
        if self._track:
            self._track.close()

    def __call__(self, batch: Batch) -> Iterator[Outcome]:
        """A sample whose sound can't be read fails."""
        if not self._rate or batch.dropped:
            yield batch
            return
        ready: list[Batch] = []
        nbytes = 0
        for at in range(len(batch.samples)):
            try:
                ready.append(self._with_sound(batch[at : at + 1]))
                nbytes, failure = nbytes + ready[-1].nbytes, None
            except VideoError as error:
                failure = sample_failed(batch.samples, at, error.of(self._name))
            if ready and (failure or nbytes >= budget.BATCH_BYTES or at + 1 == len(batch.samples)):
                yield Batch.join(ready)
                ready, nbytes = [], 0
            if failure:
                yield failure

    def _with_sound(self, one: Batch) -> Batch:
        began, video, (start, end) = time.perf_counter(), self._video, one.samples.span[0].tolist()
        track = self._track = self._track or AudioTrack(
            video.source, video.index, self._rate, self._channels
        )
        sound: Any = b""
        if not self._encodes:
            budget.check_sound(self._options, end - start, one.nbytes)
            sound = track.read(start, end)
        elif track.exists:
            expected = mp4_clip.AAC_BYTES * self._channels * (end - start)
            budget.check_mp4(self._options, one.nbytes + expected)
            sound = mp4_clip.aac(track.pieces(start, end), self._rate, self._channels)
        self._stats.decode_seconds += time.perf_counter() - began
        values = {**one.values, "audio": [sound], "has_audio": [track.exists]}
        return replace(one, values=values, nbytes=one.nbytes + memoryview(sound).nbytes)
