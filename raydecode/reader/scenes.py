"""The `Scenes` sampler: finds cuts and makes each scene's samples, in one pass over a video."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydecode.errors import VideoError
from raydecode.options.models import FrameOptions
from raydecode.reader.assembly import check_row_bytes, count_losses, mixed_sizes
from raydecode.reader.converters import for_clip
from raydecode.reader.framing import Framing
from raydecode.reader.measures import Tally
from raydecode.reader.opener import Video
from raydecode.reader.samples import (
    Batch,
    Failure,
    Outcome,
    Requests,
    RowEnd,
    Samples,
    Selection,
    row_failed,
)
from raydecode.reader.select import span_of
from raydecode.sampling import Scenes
from raydecode.stats import Stats
from raydecode.video import limits
from raydecode.video.backends import Picture
from raydecode.video.convert import Converter
from raydecode.video.cuts import CutFinder, Thumbnail
from raydecode.video.index import Ints
from raydecode.video.mp4_clip import ClipEncoder
from raydecode.video.open_video import Decoded
from raydecode.video.timeline import Timeline

_CANDIDATES = 16
"""A scene's length is unknown until it ends, so this many pictures from all over it are kept."""
_SLACK_SECONDS = 1e-6


def select_spans(requests: Requests, video: Video) -> tuple[Selection, dict[int, Timeline], Ints]:
    """The rows' spans by their position in ``requests``, and all the frames in those."""
    spans, failures = {}, []
    is_wanted = np.zeros(video.index.num_frames, bool)
    for at in range(len(requests.row)):
        try:
            span = spans[at] = span_of(requests, at, video.timeline)
            is_wanted[span.first_frame : span.first_frame + span.num_frames] = True
        except VideoError as error:
            failures.append(row_failed(requests, at, error.of(requests.video)))
    selection = Selection(Samples.join([], 1), failures, requests.row[list(spans)].tolist())
    return selection, spans, np.flatnonzero(is_wanted)


@dataclass
class SceneReader:
    options: FrameOptions
    converter: Converter
    requests: Requests
    video: Video
    epoch: int
    measures: frozenset[str]
    stats: Stats

    def __post_init__(self) -> None:
        assert isinstance(self.options.sample, Scenes)
        self.sampler = self.options.sample
        if self.sampler.stack:
            self.converter = for_clip(self.converter, self.sampler.frames or 1)
        # A transform needs the frames themselves.
        self.encodes = (
            getattr(self.options, "encoding", None) == "mp4" and not self.options.transform
        )
        self._is_counted = False

    def events(
        self, spans: dict[int, Timeline], decoded: Iterator[Decoded]
    ) -> Iterator[Outcome | RowEnd]:
        waiting = deque(sorted(spans.items(), key=lambda item: item[1].first_frame))
        rows: list[_Row] = []
        for frame, picture in decoded:
            while waiting and waiting[0][1].first_frame <= frame:
                rows.append(_Row(self, *waiting.popleft()))
            began, thumbnail = time.perf_counter(), None
            if self.sampler.threshold and not isinstance(picture, VideoError):
                thumbnail = Thumbnail(picture)
            events = [event for row in rows for event in row.add(frame, picture, thumbnail)]
            rows = [row for row in rows if frame + 1 < row.stop]
            self.stats.convert_seconds += time.perf_counter() - began
            yield from events

    def image(self, picture: Picture, framing: Framing, at: int, count: int) -> Any:
        """``count`` is how many such images a row must hold."""
        stream = self.video.index.survey.stream
        if not self._is_counted:
            self._is_counted = True
            count_losses(picture, stream, self.converter, self.stats)
        shape = self.converter.output_shape(picture.shape, stream)
        check_row_bytes(count, self.options.crop or shape, self.converter)
        image = self.converter.convert(picture, stream)
        framing.check(image)
        return framing.flipped(at, framing.cropped(at, image, shape))


class _Row:
    """Cuts one row's span into scenes. Lost frames make a scene of their own, which fails."""

    def __init__(self, reader: SceneReader, at: int, span: Timeline) -> None:
        self._reader, self._span = reader, span
        self._row = int(reader.requests.row[at])
        self.stop = span.first_frame + span.num_frames
        self._finder = CutFinder[Decoded](reader.sampler.threshold or 1)
        self._scene: _Scene | None = None
        self._count = 0

    def add(
        self, frame: int, picture: Picture | VideoError, thumbnail: Thumbnail | None
    ) -> Iterator[Outcome | RowEnd]:
        finder = self._finder
        if thumbnail:
            decided = list(finder.add((frame, picture), thumbnail))
        else:
            decided = [*finder.finish(), ((frame, picture), False)]
        if is_last := frame + 1 == self.stop:
            decided += finder.finish()
        for (number, each), is_cut in decided:
            if self._scene and self._ends_before(self._scene, number, each, is_cut):
                yield self._scene.finish(number, self._time(number))
                self._scene = None
            if self._scene is None:
                self._scene = _Scene(self._reader, self._row, self._count, number, each)
                self._count += 1
            self._scene.add(number, each)
        if is_last and self._scene:
            yield self._scene.finish(self.stop, self._time(self.stop))
            yield RowEnd(self._row)

    def _ends_before(
        self, scene: _Scene, frame: int, picture: Picture | VideoError, is_cut: bool
    ) -> bool:
        sampler, start, end = self._reader.sampler, self._time(scene.first), self._time(self.stop)
        if scene.is_lost or isinstance(picture, VideoError):
            return scene.is_lost != isinstance(picture, VideoError)
        now, following = self._time(frame), self._time(frame + 1)
        least = sampler.min_seconds - _SLACK_SECONDS
        if is_cut and min(now - start, end - now) >= least:
            return True
        most = (sampler.max_seconds or np.inf) + _SLACK_SECONDS
        # It is divided early if the last part would otherwise be too short.
        return end - start > most and (following - start > most or end - following < least)

    def _time(self, frame: int) -> float:
        whole = self._reader.video.timeline
        return float(whole.times[frame]) if frame < whole.num_frames else whole.end


class _Scene:
    def __init__(
        self, reader: SceneReader, row: int, number: int, first: int, picture: Picture | VideoError
    ) -> None:
        sampler = reader.sampler
        self._reader, self._number, self.first = reader, number, first
        self.is_lost = isinstance(picture, VideoError)
        self._error = picture if isinstance(picture, VideoError) else None
        count = 1 if sampler.clip_length else sampler.frames or 1
        self._samples = Samples.unknown(
            [row] * count, range(number * count, (number + 1) * count), 1
        )
        self._framing = Framing(
            reader.options, reader.converter, reader.requests, self._samples, reader.epoch
        )
        self._candidates: list[Picture] = []
        self._stride = 1
        self._images: list[Any] = []
        self._shape: tuple[int, ...] | None = None
        self._encoder: ClipEncoder | None = None
        self._tally = Tally(reader.measures)

    def add(self, frame: int, picture: Picture | VideoError) -> None:
        if self._error or isinstance(picture, VideoError):
            return
        if (wanted := self._reader.sampler.frames) is None:
            try:
                self._add_to_clip(frame, picture)
            except VideoError as error:
                self._error, self._images, self._encoder = error.with_traceback(None), [], None
        elif (frame - self.first) % self._stride == 0:
            self._candidates.append(picture)
            if len(self._candidates) > max(_CANDIDATES, 2 * wanted):
                self._candidates, self._stride = self._candidates[::2], 2 * self._stride

    def finish(self, stop: int, end: float) -> Outcome:
        try:
            if self._error:
                raise self._error
            return self._batch(stop, end)
        except VideoError as error:
            index, video = self._samples.index, self._reader.requests.video
            return Failure(
                int(self._samples.row[0]), int(index[0]), int(index[-1]) + 1, error.of(video)
            )

    def _add_to_clip(self, frame: int, picture: Picture) -> None:
        reader = self._reader
        image = reader.image(picture, self._framing, 0, len(self._images) + 1)
        if (self._shape or image.shape) != image.shape:
            raise mixed_sizes(f"frames {self.first} to {frame}", {self._shape or (), image.shape})
        self._shape = image.shape
        if not reader.encodes:
            self._images.append(image)
            return
        timeline = reader.video.timeline
        self._encoder = self._encoder or ClipEncoder(image.shape, 1 / timeline.fps)
        self._encoder.add(image, float(timeline.times[frame] - timeline.times[self.first]))
        if reader.measures:
            self._tally.add(image)
        if self._encoder.nbytes > limits.MAX_ROW_BYTES:
            cause = f"a clip is over the limit of {limits.MAX_ROW_BYTES:,} bytes a row"
            raise VideoError("too_large", f"{cause}; give Scenes max_seconds")

    def _batch(self, stop: int, end: float) -> Batch:
        reader, count, times = self._reader, len(self._samples), self._reader.video.timeline.times
        values: dict[str, list[Any]] = {}
        frames: Ints = np.arange(self.first, stop)
        images = self._images
        if wanted := reader.sampler.frames:
            middles = (2 * np.arange(wanted) + 1) * len(frames) // (2 * wanted)
            chosen = np.minimum(
                (middles + self._stride // 2) // self._stride, len(self._candidates) - 1
            )
            frames = self.first + chosen * self._stride
            images = [
                reader.image(self._candidates[each], self._framing, at % count, wanted // count)
                for at, each in enumerate(chosen)
            ]
            if len(sizes := {image.shape for image in images}) > 1:
                raise mixed_sizes(f"frames {self.first} to {stop - 1}", sizes)
        pixels: list[Any] = [images] if reader.sampler.clip_length else images
        if self._encoder:
            pixels = images = [self._encoder.finish()]
            values |= {"tally": [self._tally]} if reader.measures else {}
        frames, start = frames.reshape(count, -1), float(times[self.first])
        own = self._samples
        samples = Samples.of(
            own.row, own.index, frames, times[frames], np.zeros(frames.shape, bool)
        )
        bounds = np.linspace(start, end, count + 1)
        samples = replace(samples, span=np.column_stack([bounds[:-1], bounds[1:]]))
        about = {"scene_index": self._number, "scene_start": start, "scene_end": end}
        values |= {name: [value] * count for name, value in about.items()}
        return Batch(samples, (pixels,), sum(image.nbytes for image in images), values)
