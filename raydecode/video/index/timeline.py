"""The frames of a video, or of a span of it, as samplers see them."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raydecode.errors import VideoError
from raydecode.video.index.model import Floats, Ints

SLACK_SECONDS = 0.001
_STILL_SECONDS = 0.25
"""A frame that is on screen for longer is a still, whatever the other frames do."""


@dataclass(frozen=True, eq=False)
class Timeline:
    """What a sampler chooses from. Its indices count from the first frame of the span.

    >>> def first_and_last(timeline, rng):
    ...     return [0, timeline.num_frames - 1]

    Attributes:
        times: float64 ``[num_frames]``, seconds from the first frame of the whole video.
        keyframes: int64, the indices of the keyframes.
        start, end: The span in seconds; 0 and the video's duration if the row gives none.
        first_frame: The index in the whole video of the span's first frame.
    """

    times: Floats
    keyframes: Ints
    start: float
    end: float
    first_frame: int = 0
    _whole: "Timeline | None" = field(default=None, repr=False)

    @property
    def num_frames(self) -> int:
        return len(self.times)

    @property
    def fps(self) -> float:
        """The average number of frames a second."""
        if self.num_frames > 1 and self.times[-1] > self.times[0]:
            return (self.num_frames - 1) / float(self.times[-1] - self.times[0])
        return self.num_frames / (self.end - self.start)

    def frames_at(self, seconds: ArrayLike) -> Ints:
        """The index of the frame on screen at each time: -1 before the first frame."""
        late = np.asarray(seconds, np.float64) + self._slack
        return np.asarray(np.searchsorted(self.times, late, side="right") - 1, np.int64)

    def covers(self, seconds: ArrayLike) -> NDArray[np.bool_]:
        """Whether each time lies in the span, with the same tolerance as `frames_at`."""
        late = np.asarray(seconds, np.float64) + self._slack
        # Some muxers give the last frame a length of one tick, which is less than the slack.
        last = float(self.times[-1]) + self._slack
        return (late >= self.start) & ((late < self.end) | (late <= last))

    def shown_at(self, frames: ArrayLike) -> Floats:
        """When each frame comes on screen. Index ``num_frames`` is when the last one leaves it.

        A steady video is cut between its frames, and any other at exactly ``start`` and ``end``.
        Indices outside the span go on at the usual rate.
        """
        whole, count, frames = self._whole or self, self.num_frames, np.asarray(frames)
        first, last, stop = self.start, self.end, self.first_frame + count
        if self.is_steady:
            first, last = self.times[0], whole.times[stop] if stop < whole.num_frames else whole.end
        inside = np.clip(frames, 0, count)
        times = np.where(inside == count, last, self.times[np.minimum(inside, count - 1)])
        times = np.where(inside == 0, first, times)
        return np.asarray(times + (frames - inside) * self.frame_seconds)

    @cached_property
    def frame_seconds(self) -> float:
        """How long a frame of the whole video usually lasts."""
        if self._whole:
            return self._whole.frame_seconds
        steps = np.diff(self.times)
        return float(np.median(steps[steps > 0])) if (steps > 0).any() else 1 / self.fps

    @property
    def still_seconds(self) -> float:
        """A frame that lasts longer than this is a still, as in a screen recording."""
        return min(1.5 * self.frame_seconds, _STILL_SECONDS)

    @property
    def jitter(self) -> float:
        """The most seconds by which a frame of the whole video is off its average rate."""
        whole = self._whole or self
        return float(abs(whole.times - np.arange(whole.num_frames) / whole.fps).max())

    @cached_property
    def is_steady(self) -> bool:
        """Whether the whole video has a constant rate, give or take half a frame, and no still."""
        if self._whole:
            return self._whole.is_steady
        is_on_time = self.jitter < 0.5 / self.fps
        return bool(is_on_time and np.diff(self.times, append=self.end).max() <= self.still_seconds)

    @cached_property
    def _slack(self) -> float:
        return float(slack_at(self.fps))


def slack_at(fps: Floats | float) -> Floats:
    """How early a time may be, and still name a frame. High-speed video needs less than usual."""
    return np.asarray(np.minimum(SLACK_SECONDS, 0.5 / fps))


def between(whole: Timeline, start: float | None, end: float | None) -> Timeline:
    """The frames of a whole video's timeline in ``[start, end)``.

    A span that starts during a still, or lies within one frame, begins with the frame on screen.
    """
    if start is None and end is None:
        return whole
    begin = 0.0 if start is None else max(start, 0.0)
    finish = whole.end if end is None else min(end, whole.end)
    first, stop = np.searchsorted(whole.times, np.array([begin, finish]) - whole._slack).tolist()
    if finish == whole.end:
        stop = whole.num_frames
    is_in_a_still = first >= stop or whole.times[first] - begin > whole.still_seconds
    if first and is_in_a_still and begin + whole._slack < finish:
        first -= 1
    if first >= stop:
        asked = f"{start or 0:g} s to " + ("the end" if end is None else f"{end:g} s")
        raise VideoError(
            "out_of_range", f"no frame lies from {asked}; the video lasts {whole.end:g} s"
        )
    low, high = np.searchsorted(whole.keyframes, [first, stop])
    return replace(
        whole,
        times=whole.times[first:stop],
        keyframes=whole.keyframes[low:high] - first,
        start=begin,
        end=finish,
        first_frame=first,
        _whole=whole,
    )
