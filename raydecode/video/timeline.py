"""The frames of a video, or of a span of it, as samplers see them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raydecode.errors import VideoError
from raydecode.video.index import Floats, Ints

SLACK_SECONDS = 0.001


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

    @cached_property
    def _slack(self) -> float:
        # High-speed video has frames closer together than the usual slack.
        return min(SLACK_SECONDS, 0.5 / self.fps)


def between(whole: Timeline, start: float | None, end: float | None) -> Timeline:
    """The frames of a whole video's timeline in ``[start, end)``."""
    if start is None and end is None:
        return whole
    begin = 0.0 if start is None else max(start, 0.0)
    finish = whole.end if end is None else min(end, whole.end)
    first, stop = np.searchsorted(whole.times, np.array([begin, finish]) - whole._slack).tolist()
    if finish == whole.end:
        stop = whole.num_frames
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
    )
