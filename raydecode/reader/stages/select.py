"""The first stage: works out which frames of a video its rows ask for, from its index alone."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from raydecode.errors import ErrorKind, OptionError, VideoError, call_user_code
from raydecode.options.models import FrameOptions
from raydecode.reader import rng
from raydecode.reader.census import check_facts
from raydecode.reader.columns.base import PixelColumn
from raydecode.reader.requests import Requests
from raydecode.reader.samples import (
    Batch,
    CameraRequests,
    Failure,
    Pairs,
    Samples,
    Selection,
    row_failed,
    sample_failed,
    too_short,
)
from raydecode.reader.stages.stage import Events, VideoReading
from raydecode.sampling import Every, Scenes, Window, spans_of
from raydecode.video import limits
from raydecode.video.index.model import Floats, Ints, Loss
from raydecode.video.index.timeline import SLACK_SECONDS, Timeline, between

CHOSEN = "chosen"
_ROUNDING_SECONDS = 1e-6
_BURST = 12


def select(events: Events, reading: VideoReading) -> Events:
    """Runs the sampler, and gives the video's `Selection`. Being first, it gets no events."""
    return iter([*events, selection_of(reading)])


def only_select(events: Events, reading: VideoReading) -> Events:
    """All the stages of a first camera that only chooses. Its batch is dropped as `CHOSEN`."""
    yield (selection := selection_of(reading))
    if count := len(selection.samples):
        origins = {"origin": [reading.video.index.origin] * count}
        yield Batch(selection.samples, (), 0, origins, dropped=CHOSEN)


def selection_of(reading: VideoReading) -> Selection:
    """Chooses the video's samples, and sorts them by their last frames.

    `Scenes` chooses only while decoding, so its selection has no samples, only ``open_rows``.
    """
    options, requests, video = reading.options, reading.requests, reading.video
    if (checked := reading.spec.checked_columns) and not reading.column.camera:
        check_facts(reading.unit.rows.select(checked).take(requests.row), video, options)
    selector = _Selector(options, reading.column, requests, video.timeline, video.index.survey.loss)
    if isinstance(options.sample, Scenes):
        return Selection(Samples.join([], 1), selector.failures, selector.rows_with_frames())
    if isinstance(requests, CameraRequests) and requests.given is not None:
        samples = selector.nearest(requests, video.index.origin)
    else:
        with reading.sampling:
            is_named = reading.spec.wants_frames
            parts = selector.named() if is_named else selector.sampled(reading.unit.epoch)
        samples = Samples.join(parts, reading.column.frames)
        if requests.is_partial and not options.compares_samples:
            samples = samples[requests.wants(samples.row, samples.index)]
    order = np.argsort(samples.frames.max(axis=1), kind="stable")
    return Selection(samples[order], selector.failures, left_out=selector.left_out)


def open_spans(selection: Selection, reading: VideoReading) -> dict[int, Timeline]:
    """The span of each row that the selection leaves open, by the row's position in its unit."""
    requests, whole = reading.requests, reading.video.timeline
    places = np.searchsorted(requests.row, selection.open_rows).tolist()
    return {int(requests.row[at]): _span_of(requests, at, whole) for at in places}


def _span_of(requests: Requests, at: int, whole: Timeline) -> Timeline:
    start, end = float(requests.start[at]), float(requests.end[at])
    return between(whole, None if math.isnan(start) else start, None if math.isnan(end) else end)


def _period(whole: Timeline) -> float:
    """A camera's usual frame period. Where it is logged in bursts, single steps don't show it."""
    spans = whole.times[_BURST:] - whole.times[:-_BURST]
    return max(
        whole.frame_seconds, float(np.median(spans)) / _BURST if len(spans) > 2 * _BURST else 0
    )


@dataclass
class _Selector:
    """Turns one video's requests into samples. ``at`` is a row's position in the requests."""

    options: FrameOptions
    column: PixelColumn
    requests: Requests
    whole: Timeline
    loss: Loss | None
    failures: list[Failure] = field(default_factory=list)
    left_out: list[Batch] = field(default_factory=list)

    @property
    def _needs_spans(self) -> bool:
        return bool(self.options.audio) or self.column.is_mp4

    def rows_with_frames(self) -> list[int]:
        """The rows whose spans hold any frame. The others fail."""
        rows = []
        for at, row in enumerate(self.requests.row.tolist()):
            try:
                _span_of(self.requests, at, self.whole)
                rows.append(row)
            except VideoError as error:
                self._fail(at, error)
        return rows

    def named(self) -> list[Samples]:
        """The samples of rows that name their frames, all at once: there may be millions."""
        requests, whole = self.requests, self.whole
        frames = requests.frame_index.copy()
        timed = ~np.isnan(requests.timestamp[:, 0])
        if timed.any():
            frames[timed] = self._frames_at(requests.timestamp[timed])
        outside = (frames < 0) | (frames >= whole.num_frames)
        good = np.asarray(~outside.any(axis=1))
        for at in np.flatnonzero(~good).tolist():
            step = int(outside[at].argmax())
            if timed[at]:
                self._fail(at, self._no_such_time(float(requests.timestamp[at, step])))
            else:
                self._fail(at, self._no_such_frame(int(frames[at, step]), whole))

        low, high = np.zeros(len(frames), np.int64), np.full(len(frames), whole.num_frames - 1)
        if isinstance(window := self.options.sample, Window):
            bounded = ~(np.isnan(requests.start) & np.isnan(requests.end))
            for at in np.flatnonzero(good & bounded).tolist():
                try:
                    low[at], high[at] = self._bounds_around(at, int(frames[at, 0]))
                except VideoError as error:
                    good[at] = False
                    self._fail(at, error)
            frames = frames + np.array(window.offsets)
        inside = np.clip(frames, low[:, None], high[:, None])
        index = np.zeros(len(frames), np.int64)
        samples = Samples.of(requests.row, index, inside, whole.times[inside], inside != frames)
        if self._needs_spans:
            span = spans_of(self.options.sample, whole, frames)
            given = np.column_stack([requests.start, requests.end])
            has_own = np.isfinite(given).all(axis=1) & (inside.shape[1] == 1)
            samples = replace(samples, span=np.where(has_own[:, None], given, span))
        return [samples[good].in_views(self.options.views)]

    def nearest(self, requests: CameraRequests, origin: int) -> Samples:
        """The given samples, with this camera's frames. Those that it has none near fail."""
        given, whole, skew = requests.given, self.whole, self.options.max_skew
        assert given is not None
        assert requests.origins is not None
        are_logged = np.minimum(requests.origins, origin) >= 0
        shift = np.where(are_logged, requests.origins - origin, 0)[:, None] / 1e9
        wanted, most = given.times + shift, _period(whole) if skew is None else skew
        frames = self._nearest(wanted)
        if not self.column.camera:  # Its index may have been corrected since it chose them.
            frames, most = np.minimum(given.frames, whole.num_frames - 1), 0
        off = abs(whole.times[frames] - wanted)
        errors = self._misaligned(requests.earlier, shift[:, 0]) if requests.earlier else {}
        for at in np.flatnonzero((off > most + _ROUNDING_SECONDS).any(axis=1)).tolist():
            step = off[at].argmax()
            cause = (
                f"the frame of {self.column.name} that is nearest to its {wanted[at, step]:.3f} s "
                f"is {off[at, step]:.3f} s away, and max_skew is {most:.3g}"
            )
            kind: ErrorKind = "out_of_range" if self.column.camera else "changed"
            errors.setdefault(at, VideoError(kind, cause))
        for at in sorted(errors):
            self.failures.append(sample_failed(given, at, errors[at].of(requests.video)))
        found = replace(given, frames=frames, times=whole.times[frames], span=given.span + shift)
        return found[np.delete(np.arange(len(found)), list(errors))]

    def _misaligned(self, earlier: Pairs, shift: Floats) -> dict[int, VideoError]:
        """By position, the samples whose rows this camera would now give other frames than it did.

        Times are compared, so the rows' frames may have been edited or sampled anew.
        """
        wanted, name = earlier.wanted + shift[earlier.sample], self.column.name
        now = self.whole.times[self._nearest(wanted)]
        differs = abs(abs(now - wanted) - abs(earlier.found - wanted)) > 2 * SLACK_SECONDS
        return {
            int(earlier.sample[at]): VideoError(
                "invalid_row",
                f"the extraction has the frame of {name} at {earlier.found[at]:.3f} s, but the "
                f"nearest is now at {now[at]:.3f} s; keep the cameras' _offset columns, or drop "
                f"{name}_frame_time (or source_{name}_frame_time) to align them anew",
            )
            for at in np.flatnonzero(differs).tolist()
        }

    def sampled(self, epoch: int) -> list[Samples]:
        """The samples that the sampler chooses from each row's span."""
        requests, options = self.requests, self.options
        sampler = options.sample or Every()
        parts = []
        for at, row_id in enumerate(requests.row_id.tolist()):
            try:
                span = _span_of(requests, at, self.whole)
                generator = rng.generator(options.seed, epoch, row_id)
                chosen = call_user_code("sampler", requests.video, sampler, span, generator)
                parts.append(self._samples(at, span, self._checked(chosen)))
            except VideoError as error:
                self._fail(at, error)
        return parts

    def _samples(self, at: int, span: Timeline, frames: Ints) -> Samples:
        """One row's samples, from the ``frames`` that its sampler chose within ``span``."""
        requests = self.requests
        if self.options.tolerance:
            frames = _snapped(frames, span, self.options.tolerance)
        inside = np.clip(frames, 0, span.num_frames - 1)
        samples = Samples.of(
            np.full(len(frames), requests.row[at]),
            np.arange(len(frames)),
            inside + span.first_frame,
            span.times[inside],
            inside != frames,
        )
        if self._needs_spans and len(samples):
            samples = replace(samples, span=spans_of(self.options.sample or Every(), span, frames))
        if not len(samples):
            self.left_out.append(too_short(int(requests.row[at]), 0))
        samples = samples.in_views(self.options.views)
        if self.column.clip_length or not samples.is_pad.any():
            return samples
        # Only a clip has padding. A lone frame outside the span is a mistake.
        for bad in np.flatnonzero(samples.is_pad[:, 0]).tolist():
            error = self._no_such_frame(
                int(frames[samples.index[bad] // self.options.views, 0]), span
            )
            failure = sample_failed(samples, bad, error.of(requests.video))
            self.failures.append(replace(failure, sample=None))
        return samples[~samples.is_pad[:, 0]]

    def _checked(self, chosen: object) -> Ints:
        """A sampler's answer as ``[samples, frames]``. Raises `OptionError` if it can't be that."""
        length = self.column.clip_length
        try:
            if self.column.is_variable:
                length = np.atleast_1d(chosen).shape[-1] or 1  # type: ignore[call-overload]
            frames = np.atleast_1d(np.asarray(chosen))
        except ValueError:
            raise OptionError("the sampler returned clips of different lengths") from None
        if frames.size and frames.dtype.kind not in "iu":
            raise OptionError(f"the sampler must return whole frame indices, not {chosen!r:.80}")
        if frames.size and length is None and frames.ndim > 1:
            raise OptionError(
                f"the sampler returned shape {frames.shape}; to give clips, it needs the attribute "
                f"clip_length = {frames.shape[-1]}"
            )
        if frames.size and length and (frames.ndim > 2 or frames.shape[-1] != length):
            raise OptionError(
                f"the sampler returned shape {frames.shape}, but its clip_length is {length}"
            )
        limits.check_count(frames.size, "frames")
        return frames.astype(np.int64).reshape(-1, length or 1)

    def _frames_at(self, times: np.ndarray) -> Ints:
        """The frame at each time, or -1 for a time outside the video."""
        whole = self.whole
        if not self.column.is_step:
            return np.where(whole.covers(times), whole.frames_at(times), -1)
        frames = self._nearest(times)
        return np.where(abs(whole.times[frames] - times) <= 0.5 / whole.fps, frames, -1)

    def _nearest(self, times: np.ndarray) -> Ints:
        """Of two that are as near, the earlier."""
        return np.searchsorted((self.whole.times[1:] + self.whole.times[:-1]) / 2, times)

    def _bounds_around(self, at: int, frame: int) -> tuple[int, int]:
        span = _span_of(self.requests, at, self.whole)
        low, high = span.first_frame, span.first_frame + span.num_frames - 1
        if not low <= frame <= high:
            raise VideoError(
                "out_of_range", f"frame {frame} lies outside the row's span, frames {low} to {high}"
            )
        return low, high

    def _no_such_frame(self, frame: int, span: Timeline) -> VideoError:
        holder = "video" if span is self.whole else "span"
        cause = f"frame {frame} was asked for, but the {holder} has {span.num_frames}"
        return self._beyond(cause, span is self.whole and frame > 0)

    def _no_such_time(self, time: float) -> VideoError:
        cause = f"{time:g} s was asked for, but the video lasts {self.whole.end:g} s"
        if 0 < time < self.whole.end and self.column.is_step:
            cause = f"no frame lies within half a frame of {time:g} s"
        return self._beyond(cause, time > 0)

    def _beyond(self, cause: str, is_late: bool) -> VideoError:
        if self.loss and is_late:
            return VideoError(self.loss.kind, f"{cause}, and {self.loss.cause}")
        return VideoError("out_of_range", cause)

    def _fail(self, at: int, error: VideoError) -> None:
        self.failures.append(row_failed(self.requests, at, error.of(self.requests.video)))


def _snapped(frames: Ints, span: Timeline, tolerance: float) -> Ints:
    """Moves frames to keyframes within the tolerance. Each keyframe takes only the nearest."""
    keys, flat = span.keyframes, frames.ravel().copy()
    known = np.flatnonzero((flat >= 0) & (flat < span.num_frames))
    if not len(keys):
        return frames
    times, key_times = span.times[flat[known]], span.times[keys]
    nearest = np.searchsorted((key_times[1:] + key_times[:-1]) / 2, times)
    distance = abs(key_times[nearest] - times)
    by_distance = np.argsort(distance, kind="stable")
    winners = by_distance[np.unique(nearest[by_distance], return_index=True)[1]]
    winners = winners[distance[winners] <= tolerance]
    flat[known[winners]] = keys[nearest[winners]]
    return flat.reshape(frames.shape)
