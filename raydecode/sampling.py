"""Samplers: pure functions from a video's timeline to frame indices.

A sampler that gives clips has a ``clip_length`` and returns ``[clips, clip_length]``. An index
outside the timeline then stands for padding.
"""

import math
import numbers
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import ArrayLike

from raydecode.errors import OptionError, VideoError
from raydecode.video import limits
from raydecode.video.index import Ints
from raydecode.video.timeline import Timeline

Sampler = Callable[[Timeline, np.random.Generator], ArrayLike]

_LEAST_RATE, _MOST_RATE = 1e-300, 1e300
"""Beyond these, the times of frames overflow."""


@dataclass(frozen=True)
class Every:
    """Every ``n``-th frame, from the first."""

    n: int = 1

    def __post_init__(self) -> None:
        _set_counts(self, "n")

    def __call__(self, timeline: Timeline, rng: np.random.Generator) -> Ints:
        return np.arange(0, timeline.num_frames, self.n)


@dataclass(frozen=True)
class Keyframes:
    """The keyframes, which are the cheapest frames to decode."""

    def __call__(self, timeline: Timeline, rng: np.random.Generator) -> Ints:
        if not len(timeline.keyframes):
            span = f"{timeline.start:g} s to {timeline.end:g} s"
            raise VideoError("out_of_range", f"no keyframe lies from {span}")
        return timeline.keyframes


@dataclass(frozen=True)
class Fps:
    """The frame on screen at ``start + k / rate``. A rate above the video's repeats frames."""

    rate: float

    def __post_init__(self) -> None:
        _set_rate(self, "rate")

    def __call__(self, timeline: Timeline, rng: np.random.Generator) -> Ints:
        count = (timeline.end - timeline.start) * self.rate
        limits.check_count(count, "frames")
        times = timeline.start + np.arange(math.ceil(count)) / self.rate
        times = times[: max(1, int(timeline.covers(times).sum()))]
        # A span that starts between two frames doesn't hold the one on screen at its start.
        return np.maximum(timeline.frames_at(times), 0)


@dataclass(frozen=True)
class Uniform:
    """The middles of ``n`` equal parts: index ``floor((k + 0.5) * frames / n)``.

    With ``stack=True`` they come as one clip.
    """

    n: int
    _: KW_ONLY
    stack: bool = False

    def __post_init__(self) -> None:
        _set_counts(self, "n")
        _set_switch(self, "stack")

    @property
    def clip_length(self) -> int | None:
        return self.n if self.stack else None

    def __call__(self, timeline: Timeline, rng: np.random.Generator) -> Ints:
        frames = _middles(timeline.num_frames, self.n)
        return frames[None] if self.stack else frames


@dataclass(frozen=True)
class Clips:
    """``count`` clips of ``length`` frames, ``stride`` frames or ``1 / fps`` seconds apart.

    >>> Clips(16, stride=4, count=2, random=True)

    Clips are evenly spread, or with ``random=True`` start anywhere that leaves them whole.
    ``count=None`` gives them back to back, the last one padded.
    """

    length: int
    stride: int = 1
    count: int | None = 1
    random: bool = False
    _: KW_ONLY
    fps: float | None = None

    def __post_init__(self) -> None:
        _set_counts(self, "length", "stride", *(() if self.count is None else ("count",)))
        _set_switch(self, "random")
        if self.fps is not None:
            _set_rate(self, "fps")
            if self.stride != 1:
                raise OptionError("Clips takes a stride or fps, not both")
        if self.random and self.count is None:
            raise OptionError("random Clips need a count")

    @property
    def clip_length(self) -> int:
        return self.length

    def __call__(self, timeline: Timeline, rng: np.random.Generator) -> Ints:
        steps = np.arange(self.length)
        if self.fps is None:
            possible_starts = timeline.num_frames - (self.length - 1) * self.stride
            starts = self._starts(possible_starts, rng)
            if starts is None:
                starts = np.arange(0, timeline.num_frames, self.length * self.stride)
            return starts[:, None] + steps * self.stride
        possible_starts = int(timeline.covers(timeline.times + (self.length - 1) / self.fps).sum())
        starts = self._starts(possible_starts, rng)
        if starts is None:
            first, seconds = timeline.times[0], self.length / self.fps
            limits.check_count((timeline.end - first) * self.fps, "frames")
            begins = np.arange(first, timeline.end, seconds)
            begins = begins[: max(1, int(timeline.covers(begins).sum()))]
        else:
            begins = timeline.times[starts]
        times = begins[:, None] + steps / self.fps
        return np.where(timeline.covers(times), timeline.frames_at(times), timeline.num_frames)

    def _starts(self, possible_starts: int, rng: np.random.Generator) -> Ints | None:
        if self.count is None:
            return None
        limits.check_count(self.count * self.length, "frames")
        if self.random:
            # NumPy keeps `random` the same from version to version, but not `integers`.
            return np.sort((rng.random(self.count) * max(possible_starts, 1)).astype(np.int64))
        return _middles(max(possible_starts, 1), self.count)


@dataclass(frozen=True, init=False)
class Window:
    """One clip of the frames at these offsets from the one that the row names.

    >>> Window([-2, -1, 0])
    """

    offsets: tuple[int, ...]

    def __init__(self, offsets: Iterable[int]) -> None:
        given = tuple(offsets) if isinstance(offsets, Iterable) else ()
        if not given or not all(is_whole(x) and abs(int(x)) <= limits.MAX_PACKETS for x in given):
            raise OptionError(
                f"Window needs a list of whole numbers of frames, up to {limits.MAX_PACKETS:,} "
                f"either way, not {offsets!r:.80}"
            )
        object.__setattr__(self, "offsets", tuple(map(int, given)))

    @property
    def clip_length(self) -> int:
        return len(self.offsets)

    def __call__(self, timeline: Timeline, rng: np.random.Generator) -> Ints:
        """A timeline alone names no frame. The reader adds the offsets to each row's."""
        raise OptionError("Window needs a frame_index or timestamp to surround")


BUILT_IN = (Every, Keyframes, Fps, Uniform, Clips, Window)


def clip_length_of(sampler: Sampler | None) -> int | None:
    length = getattr(sampler, "clip_length", None)
    return None if length is None else int(length)


def samples_per_row(sampler: Sampler | None) -> int | None:
    """How many samples a row gives, or None if that depends on its video."""
    if isinstance(sampler, Uniform):
        return 1 if sampler.stack else sampler.n
    if isinstance(sampler, Clips):
        return sampler.count
    return 1 if isinstance(sampler, Window) else None


def _middles(total: int, parts: int) -> Ints:
    return (2 * np.arange(parts) + 1) * total // (2 * parts)


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _set_counts(sampler: object, *names: str) -> None:
    for name in names:
        value = getattr(sampler, name)
        if not is_whole(value) or not 1 <= value <= limits.MAX_PACKETS:
            raise OptionError(
                f"{type(sampler).__name__}'s {name} must be a whole number from 1 to "
                f"{limits.MAX_PACKETS:,}, not {value!r}"
            )
        object.__setattr__(sampler, name, int(value))


def _set_switch(sampler: object, name: str) -> None:
    value = getattr(sampler, name)
    if value not in (False, True):
        raise OptionError(f"{type(sampler).__name__}'s {name} must be true or false, not {value!r}")
    object.__setattr__(sampler, name, bool(value))


def _set_rate(sampler: object, name: str) -> None:
    value = getattr(sampler, name)
    with suppress(OverflowError):
        if isinstance(value, numbers.Real) and _LEAST_RATE <= float(value) <= _MOST_RATE:
            object.__setattr__(sampler, name, float(value))
            return
    raise OptionError(
        f"{type(sampler).__name__}'s {name} must be above 0, from {_LEAST_RATE:g} to "
        f"{_MOST_RATE:g}, not {value!r:.80}"
    )
