"""The `Scenes` sampler: finds cuts and makes each scene's samples, in one pass over a video."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from raydecode.errors import VideoError
from raydecode.reader import budget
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
    too_short,
)
from raydecode.reader.stages.clips import ClipMaker, GrowingClip
from raydecode.reader.stages.select import span_of
from raydecode.sampling import Scenes
from raydecode.video.cuts.finder import LOOKAHEAD, CutFinder, Mark
from raydecode.video.cuts.thumbnail import Thumbnail
from raydecode.video.decode.open_video import Decoded
from raydecode.video.index.model import Ints
from raydecode.video.index.timeline import Timeline
from raydecode.video.mp4_clip import Playback
from raydecode.video.picture import Picture, raw_picture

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


def scene_events(
    maker: ClipMaker, sampler: Scenes, spans: dict[int, Timeline], decoded: Iterator[Decoded]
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
            rows.append(_Row(maker, sampler, *waiting.popleft()))
        began, thumbnail, held = time.perf_counter(), None, 0
        if sampler.threshold and not isinstance(picture, VideoError):
            thumbnail = Thumbnail(picture)
            maker.lookahead_bytes = min(LOOKAHEAD * thumbnail.nbytes, budget.SCENE_BYTES)
        maker.stats.convert_seconds += time.perf_counter() - began
        for row in rows:
            for ended in row.add(frame, picture, thumbnail):
                if row.is_put_off:
                    put_off.append(ended)
                else:
                    yield from _events_of(ended)
            if scene := row.scene:
                yield from scene.failure_so_far()
                # A clip would take as much room later, so one may pass the budget on its own.
                if held + scene.nbytes > budget.SCENE_BYTES and (held or sampler.frames):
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

    def __init__(self, maker: ClipMaker, sampler: Scenes, at: int, span: Timeline) -> None:
        self.maker, self.sampler, self.span = maker, sampler, span
        self.position = int(maker.requests.row[at])
        self.stop = span.first_frame + span.num_frames
        self.scene: _Scene | None = None
        self.is_put_off = False
        self._edges = span.shown_at(np.arange(span.num_frames + 1))
        self._finder = CutFinder[Decoded](sampler.threshold or 1)
        self._count = 0

    def time(self, frame: int) -> float:
        return float(self._edges[frame - self.span.first_frame])

    def add(
        self, frame: int, picture: Picture | VideoError, thumbnail: Thumbnail | None
    ) -> Iterator[_Scene | RowEnd]:
        """The scenes that are now known to have ended."""
        began, finder = time.perf_counter(), self._finder
        if thumbnail:
            marked = list(finder.add((frame, picture), thumbnail))
        else:
            marked = [*finder.finish(), ((frame, picture), Mark.SAME_SHOT)]
        if is_last := frame + 1 == self.stop:
            marked += finder.finish()
        self.maker.stats.convert_seconds += time.perf_counter() - began
        for (number, each), mark in marked:
            yield from self._place(number, each, mark)
        if is_last:
            yield from self._end_scene(self.time(self.stop))
            yield RowEnd(self.position)

    def _place(self, frame: int, picture: Picture | VideoError, mark: Mark) -> Iterator[_Scene]:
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
        """By ``max_seconds``, or earlier if the span's last part would otherwise be too short."""
        end, latest = self.time(self.stop), scene.start + (self.sampler.max_seconds or math.inf)
        if end <= latest + _SLACK_SECONDS:
            return math.inf
        return min(latest, end - self.sampler.min_seconds)

    def _end_scene(self, time: float) -> Iterator[_Scene]:
        if scene := self.scene:
            self.scene, scene.end = None, time
            yield scene


class _Scene:
    """It takes its pictures as they come, or decodes them again if it had to let them go."""

    def __init__(
        self, row: _Row, number: int, first: int, start: float, lost: VideoError | None
    ) -> None:
        self._row, self._maker, self._number = row, row.maker, number
        self._first = self._stop = first
        self.start = self.end = start
        self.lost = lost
        self._wanted = row.sampler.frames
        count = 1 if row.sampler.clip_length else self._wanted or 1
        self._samples = Samples.unknown(
            [row.position] * count, range(number * count, (number + 1) * count), 1
        )
        self._framing = self._maker.framing(self._samples)
        self._holds = not (row.is_put_off or lost)
        self._clip = self._new_clip() if self._holds and not self._wanted else None
        self._has_failed = False
        self._candidates: dict[int, Picture] = {}
        self._candidate_bytes, self._shape = 0, (0, 0)
        self._stride = 1

    @property
    def nbytes(self) -> int:
        return self._clip.nbytes if self._clip else len(self._candidates) * self._candidate_bytes

    def add(self, frame: int, picture: Picture | VideoError) -> None:
        self._stop = frame + 1
        if self._clip:
            self._clip.add(frame, picture, self._seconds_to(frame))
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
        self._holds, self._clip, self._candidates = False, None, {}

    def failure_so_far(self) -> Iterator[Failure]:
        """A clip that has grown too large fails at once: its end may be an hour away."""
        if self._clip and self._clip.error and not self._has_failed:
            self._has_failed = True
            yield self._failure(self._samples, self._clip.error)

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
            for made in self._of_frames(self._wanted) if self._wanted else [self._whole()]:
                if isinstance(made, Batch):
                    own = {name: [value] for name, value in about.items()}
                    made = replace(made, values={**made.values, **own})
                else:
                    made = replace(made, sample=None)  # As for any scene that fails.
                yield made

    def _whole(self) -> Outcome:
        frames, clip = np.arange(self._first, self._stop), self._clip or self._new_clip()
        self._clip = None
        for frame, picture in () if self._holds else self._maker.video.decode(frames):
            clip.add(frame, picture, self._seconds_to(frame))
        return self._maker.outcome(clip, self._with_frames(frames), self.end - self.start)

    def _of_frames(self, wanted: int) -> Iterator[Outcome]:
        """An outcome for each sample, so that frames may differ in size unless they are a clip."""
        count, maker, stride = self._stop - self._first, self._maker, self._stride
        middles = (2 * np.arange(wanted) + 1) * count // (2 * wanted)
        places = np.minimum((middles + stride // 2) // stride, (count - 1) // stride)
        samples = self._with_frames(frames := self._first + places * stride)
        held, self._candidates = self._candidates, {}
        pictures = held.items() if self._holds else maker.video.decode(frames)
        if self._row.sampler.stack:
            yield maker.clip(samples, self._framing, 0, pictures)
            return
        for frame, picture in pictures:
            for at in np.flatnonzero(frames == frame).tolist():
                try:
                    if isinstance(picture, VideoError):
                        raise picture
                    image = maker.image(picture, self._framing, at, 1)
                except VideoError as error:
                    yield self._failure(samples[at : at + 1], error)
                else:
                    yield Batch(samples[at : at + 1], ([image],), image.nbytes)

    def _new_clip(self) -> GrowingClip:
        maker, playback = self._maker, None
        if maker.encodes:
            rate = maker.frame_rate if self._row.span.is_steady else None
            playback = Playback(rate, None, maker.pixel_aspect)
        return GrowingClip(maker, self._framing, 0, playback)

    def _seconds_to(self, frame: int) -> float:
        return max(self._row.time(frame) - self.start, 0)

    def _with_frames(self, frames: Ints) -> Samples:
        """The samples, which share out the frames and the scene's time."""
        own, frames = self._samples, frames.reshape(len(self._samples), -1)
        times = self._maker.video.timeline.times[frames]
        samples = Samples.of(own.row, own.index, frames, times, np.zeros(frames.shape, bool))
        bounds = np.linspace(self.start, self.end, len(own) + 1)
        return replace(samples, span=np.column_stack([bounds[:-1], bounds[1:]]))

    def _failure(self, samples: Samples, error: VideoError) -> Failure:
        start, stop = int(samples.index[0]), int(samples.index[-1]) + 1
        return Failure(self._row.position, start, stop, error.of(self._maker.requests.video))


def _bytes_of(picture: Picture) -> int:
    planes = (raw := raw_picture(picture)) and raw.yuv_planes()
    return sum(plane.nbytes for plane in planes) if planes else 4 * math.prod(picture.shape)
