"""The stage that assembles `Scenes`: it finds cuts and makes each scene's samples, in one pass."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from raydecode.errors import VideoError
from raydecode.reader import budget
from raydecode.reader.samples import (
    Batch,
    Failure,
    Outcome,
    RowEnd,
    Samples,
    Selection,
    too_short,
)
from raydecode.reader.stages.clips import GrowingClip, clip_of, encodes_at_once
from raydecode.reader.stages.encode import frame_rate, pixel_aspect
from raydecode.reader.stages.framing import Framing
from raydecode.reader.stages.select import open_spans
from raydecode.reader.stages.stage import Events, VideoReading, led_by
from raydecode.sampling import Scenes
from raydecode.video.cuts.finder import LOOKAHEAD, CutFinder, Mark
from raydecode.video.cuts.thumbnail import Thumbnail
from raydecode.video.decode.source import Decoded, Framed
from raydecode.video.index.model import Ints
from raydecode.video.index.timeline import Timeline
from raydecode.video.mp4_clip import Playback
from raydecode.video.picture import Picture, raw_picture
from raydecode.video.pixels.frame import Frame

_CANDIDATES = 16
"""A scene's length is unknown until it ends, so this many pictures from all over it are kept."""
_SLACK_SECONDS = 1e-6


def assemble_scenes(events: Events, reading: VideoReading) -> Events:
    """Follows the selection with the outcomes of its open rows. Fetching starts at once."""
    (selection,), sampler = events, reading.options.sample
    assert isinstance(selection, Selection)
    assert isinstance(sampler, Scenes)
    spans = open_spans(selection, reading)
    decoded = reading.video.decode(frames_in(spans.values(), reading.video.timeline))
    return led_by(selection, _events(reading, sampler, spans, decoded))


def frames_in(spans: Iterable[Timeline], whole: Timeline) -> Ints:
    """The indices of the video's frames that lie in any of the spans."""
    is_wanted = np.zeros(whole.num_frames, bool)
    for span in spans:
        is_wanted[span.first_frame : span.first_frame + span.num_frames] = True
    return np.flatnonzero(is_wanted)


def _events(
    reading: VideoReading, sampler: Scenes, spans: dict[int, Timeline], decoded: Iterator[Decoded]
) -> Iterator[Outcome | RowEnd]:
    """Each row's outcomes in order, and then its end.

    A row whose scene would take the open ones past the budget is *put off*: its cuts are still
    found, and its scenes are decoded again afterwards, one at a time.
    """
    waiting = deque(sorted(spans.items(), key=lambda item: item[1].first_frame))
    rows: list[_Row] = []
    put_off: list[_Scene | RowEnd] = []
    for frame, picture in decoded:
        while waiting and waiting[0][1].first_frame <= frame:
            rows.append(_Row(reading, sampler, *waiting.popleft()))
        began, thumbnail, held = time.perf_counter(), None, 0
        if sampler.threshold and not isinstance(picture, VideoError):
            thumbnail = Thumbnail(picture)
            reading.reserved_bytes = min(LOOKAHEAD * thumbnail.nbytes, budget.SCENE_BYTES)
        reading.stats.convert_seconds += time.perf_counter() - began
        for row in rows:
            for ended in row.add(frame, picture, thumbnail):
                if row.is_put_off:
                    put_off.append(ended)
                else:
                    yield from _events_of(ended)
            if scene := row.scene:
                yield from scene.failure_so_far()
                # A clip would take as much room later, so one may pass the budget on its own.
                is_alone = not (held or sampler.frames or reading.options.views > 1)
                if held + scene.nbytes > budget.SCENE_BYTES and not is_alone:
                    row.is_put_off = True
                    scene.let_go()
                held += scene.nbytes
        rows = [row for row in rows if frame + 1 < row.stop]
    for ended in put_off:
        yield from _events_of(ended)


def _events_of(ended: _Scene | RowEnd) -> Iterable[Outcome | RowEnd]:
    return [ended] if isinstance(ended, RowEnd) else ended.outcomes()


class _Row:
    """Cuts one row's span into scenes. Lost frames make a scene of their own, which fails."""

    def __init__(
        self, reading: VideoReading, sampler: Scenes, position: int, span: Timeline
    ) -> None:
        self.reading, self.sampler, self.span = reading, sampler, span
        self.position = position
        self.stop = span.first_frame + span.num_frames
        self.scene: _Scene | None = None
        # Under a budget for a clip's pixels, its frames' size is known only once it has ended.
        has_budget = getattr(reading.options.size, "max_clip_pixels", None)
        self.is_put_off = bool(has_budget and not sampler.frames)
        self._edges = span.shown_at(np.arange(span.num_frames + 1))
        self._finder = CutFinder[Decoded](sampler.threshold or 1)
        self._count = 0

    def time(self, frame: int) -> float:
        return float(self._edges[frame - self.span.first_frame])

    def add(
        self, frame: int, picture: Picture | VideoError, thumbnail: Thumbnail | None
    ) -> Iterator[_Scene | RowEnd]:
        """Takes the next frame, and gives the scenes that are now known to have ended."""
        began, finder = time.perf_counter(), self._finder
        if thumbnail:
            marked = list(finder.add((frame, picture), thumbnail))
        else:
            marked = [*finder.finish(), ((frame, picture), Mark.SAME_SHOT)]
        if is_last := frame + 1 == self.stop:
            marked += finder.finish()
        self.reading.stats.convert_seconds += time.perf_counter() - began
        for (number, each), mark in marked:
            yield from self._place(number, each, mark)
        if is_last:
            yield from self._end_scene(self.time(self.stop))
            yield RowEnd(self.position)

    def _place(self, frame: int, picture: Picture | VideoError, mark: Mark) -> Iterator[_Scene]:
        """Puts a frame in its scene, and gives any scene that ends before it."""
        now, following = self.time(frame), self.time(frame + 1)
        error = picture if isinstance(picture, VideoError) else None
        # A scene may be divided during a still, which is then in both parts.
        still = self.span.still_seconds
        is_divisible = not error and min(following - now, self.sampler.max_seconds or 0) > still
        if scene := self.scene:
            if scene.lost or error:
                has_ended = not (scene.lost and error)
            else:
                needed = now + 2 * _SLACK_SECONDS if is_divisible else following
                is_full = needed > self._latest_end(scene) + _SLACK_SECONDS
                has_ended = mark is not Mark.SAME_SHOT or is_full
            if has_ended:
                yield from self._end_scene(now)
        while mark is not Mark.TRANSITION:
            if self.scene is None:
                self.scene = _Scene(self, self._count, frame, now, error)
                self._count += 1
            self.scene.add(frame, picture)
            now = self._latest_end(self.scene)
            if not is_divisible or following <= now + _SLACK_SECONDS:
                return
            yield from self._end_scene(now)

    def _latest_end(self, scene: _Scene) -> float:
        """When a scene must end: at ``max_seconds``, or sooner if the rest would be too short."""
        end, latest = self.time(self.stop), scene.start + (self.sampler.max_seconds or math.inf)
        if end <= latest + _SLACK_SECONDS:
            return math.inf
        return min(latest, end - self.sampler.min_seconds)

    def _end_scene(self, time: float) -> Iterator[_Scene]:
        if scene := self.scene:
            self.scene, scene.end = None, time
            yield scene


class _Scene:
    """One scene, which takes its pictures as they come, or decodes them again if it let them go."""

    def __init__(
        self, row: _Row, number: int, first: int, start: float, lost: VideoError | None
    ) -> None:
        self._row, self._reading, self._number = row, row.reading, number
        self._first = self._stop = first
        self.start = self.end = start
        self.lost = lost
        self._wanted = row.sampler.frames
        self._views = self._reading.options.views
        count = self._views * (1 if row.sampler.clip_length else self._wanted or 1)
        self._samples = Samples.unknown(
            [row.position] * count, range(number * count, (number + 1) * count), 1
        )
        self._framing = self._framing_for(row.sampler.stack and self._wanted)
        self._holds = not (row.is_put_off or lost)
        is_growing = self._holds and not self._wanted
        self._clips = [*map(self._new_clip, range(self._views))] if is_growing else []
        """Of all its frames, one for each view."""
        self._has_failed = False
        self._candidates: dict[int, Picture] = {}
        self._candidate_bytes, self._shape = 0, (0, 0)
        self._stride = 1

    @property
    def nbytes(self) -> int:
        return (
            sum(clip.nbytes for clip in self._clips) + len(self._candidates) * self._candidate_bytes
        )

    def add(self, frame: int, picture: Picture | VideoError) -> None:
        self._stop = frame + 1
        if self._clips:
            shared = self._as_frame(picture)
            for clip in self._clips:
                clip.add(frame, shared, self._seconds_to(frame))
        elif self._wanted and (frame - self._first) % self._stride == 0:
            if self._holds and not isinstance(picture, VideoError):
                self._candidates[frame] = picture
                if picture.shape != self._shape:
                    self._shape = picture.shape
                    self._candidate_bytes = max(self._candidate_bytes, _bytes_of(picture))
            if (frame - self._first) // self._stride >= max(_CANDIDATES, 2 * self._wanted):
                self._candidates = dict(list(self._candidates.items())[::2])
                self._stride *= 2

    def let_go(self) -> None:
        self._holds, self._clips, self._candidates = False, [], {}

    def failure_so_far(self) -> Iterator[Failure]:
        """The failure of a clip that has grown too large, at once: its end may be an hour away."""
        if error := next((clip.error for clip in self._clips if clip.error), None):
            self._has_failed = True
            self.let_go()
            yield self._failure(self._samples, error)

    def outcomes(self) -> Iterator[Outcome]:
        sampler, samples = self._row.sampler, self._samples
        if self._has_failed:
            return
        if self.lost:
            yield self._failure(samples, self.lost)
        elif sampler.threshold and self.end - self.start < sampler.min_seconds - _SLACK_SECONDS:
            yield too_short(self._row.position, int(samples.index[-1]))
        else:
            about = {"scene_index": self._number, "scene_start": self.start, "scene_end": self.end}
            for made in self._of_frames(self._wanted) if self._wanted else self._whole():
                if isinstance(made, Batch):
                    own = {name: [value] for name, value in about.items()}
                    made = replace(made, values={**made.values, **own})
                else:
                    made = replace(made, sample=None)  # As for any scene that fails.
                yield made

    def _whole(self) -> Iterator[Outcome]:
        """All of the scene's frames as one clip, for each view."""
        samples = self._with_frames(indices := np.arange(self._first, self._stop))
        if not self._holds:
            self._framing = self._framing_for(len(indices))
        for view in range(self._views):
            clip = self._clips.pop(0) if self._holds else self._new_clip(view)
            for index, frame in () if self._holds else self._decoded(indices):
                clip.add(index, frame, self._seconds_to(index))
            yield clip.outcome(samples[view : view + 1], self.end - self.start)

    def _of_frames(self, wanted: int) -> Iterator[Outcome]:
        """The samples of ``wanted`` frames from all over the scene: a clip, or one for each."""
        count, stride = self._stop - self._first, self._stride
        middles = (2 * np.arange(wanted) + 1) * count // (2 * wanted)
        places = np.minimum((middles + stride // 2) // stride, (count - 1) // stride)
        samples = self._with_frames(indices := self._first + places * stride)
        if self._row.sampler.stack:
            for at in range(self._views):
                yield clip_of(self._framing, at, samples[at : at + 1], self._decoded(indices))
        else:
            for index, frame in self._decoded(indices):
                for at in np.flatnonzero(samples.frames[:, 0] == index).tolist():
                    yield self._single(samples[at : at + 1], at, frame)
        self._candidates = {}

    def _single(self, one: Samples, at: int, frame: Frame | VideoError) -> Outcome:
        try:
            if isinstance(frame, VideoError):
                raise frame
            self._framing.convert(frame, 1)
            image = self._framing.cut(at, frame)
        except VideoError as error:
            return self._failure(one, error)
        return Batch(one, ([image],), image.nbytes, video=self._reading.name)

    def _framing_for(self, clip_length: int | None) -> Framing:
        pixels = self._reading.column.pixels
        pixels = pixels.for_clip(clip_length) if clip_length else pixels
        return Framing(self._reading, self._samples, pixels)

    def _decoded(self, indices: Ints) -> Iterator[Framed]:
        """At least these frames: from the pictures that it holds, or else decoded again."""
        pictures = self._candidates.items() if self._holds else self._reading.video.decode(indices)
        return ((index, self._as_frame(picture)) for index, picture in pictures)

    def _as_frame(self, picture: Picture | VideoError) -> Frame | VideoError:
        if isinstance(picture, VideoError):
            return picture
        return Frame(picture, self._framing.pixels, self._reading.video)

    def _new_clip(self, view: int) -> GrowingClip:
        reading, playback = self._reading, None
        if encodes_at_once(reading):
            rate = frame_rate(reading.video.timeline) if self._row.span.is_steady else None
            playback = Playback(rate, None, pixel_aspect(reading))
        return GrowingClip(self._framing, view, playback)

    def _seconds_to(self, frame: int) -> float:
        return max(self._row.time(frame) - self.start, 0)

    def _with_frames(self, indices: Ints) -> Samples:
        """The samples, which share out the frames and the scene's time. A sample's views agree."""
        own, count = self._samples, len(self._samples) // self._views
        frames = indices.reshape(count, -1).repeat(self._views, axis=0)
        times = self._reading.video.timeline.times[frames]
        samples = Samples.of(own.row, own.index, frames, times, np.zeros(frames.shape, bool))
        bounds = np.linspace(self.start, self.end, count + 1)
        spans = np.column_stack([bounds[:-1], bounds[1:]])
        return replace(samples, span=spans.repeat(self._views, axis=0))

    def _failure(self, samples: Samples, error: VideoError) -> Failure:
        start, stop = int(samples.index[0]), int(samples.index[-1]) + 1
        return Failure(self._row.position, start, stop, error.of(self._reading.name))


def _bytes_of(picture: Picture) -> int:
    planes = (raw := raw_picture(picture)) and raw.yuv_planes()
    return sum(plane.nbytes for plane in planes) if planes else 4 * math.prod(picture.shape)
