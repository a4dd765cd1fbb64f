"""Samplers: pure functions from a video's timeline to frame indices.

A sampler that gives clips has a ``clip_length`` and returns ``[clips, clip_length]``. An index
outside the timeline then stands for padding. If ``clip_length`` is `VARIABLE`, each clip has a
length of its own.
"""

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Literal, cast, get_args

import numpy as np
from numpy.typing import ArrayLike

from raydecode.errors import OptionError, VideoError
from raydecode.video import limits
from raydecode.video.index.model import Floats, Ints
from raydecode.video.index.timeline import Timeline
from raydecode.video.limits import is_whole

ALIGNMENT = 4
"""A proxy's reference frames lie this far apart. Aligned clips depend on it, so it can't change."""

Sampler = Callable[[Timeline, np.random.Generator], ArrayLike]

Rule = Literal["round", "floor", "middle"]

VARIABLE = "variable"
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
    """The frame on screen at ``start + k / rate``. A rate above the video's repeats frames.

    >>> Fps(2, stack=True, max_frames=32)

    With ``stack=True`` they come as one clip, whose length depends on the video. With a bound or
    ``multiple_of``, the rate only decides how many frames there are, as in Qwen-VL: they are
    spread as by `Linspace`. A short video gives no more than it has, unless that is under
    ``min_frames``: then its frames repeat. With ``repeat=False`` it gives fewer instead.
    """

    rate: float
    _: KW_ONLY
    stack: bool = False
    min_frames: int | None = None
    max_frames: int | None = None
    multiple_of: int = 1
    repeat: bool = True

    def __post_init__(self) -> None:
        _set_rate(self, "rate")
        _set_switch(self, "stack")
        _set_switch(self, "repeat")
        bounds = (name for name in ("min_frames", "max_frames") if getattr(self, name) is not None)
        _set_counts(self, "multiple_of", *bounds)
        if self.max_frames and self._fewest > self.max_frames:
            raise OptionError(
                f"Fps's max_frames is {self.max_frames}, but min_frames and multiple_of ask for "
                f"at least {self._fewest}"
            )

    @property
    def clip_length(self) -> str | None:
        return VARIABLE if self.stack else None

    @property
    def is_bounded(self) -> bool:
        return bool(self.min_frames or self.max_frames or self.multiple_of > 1)

    @property
    def _fewest(self) -> int:
        return math.ceil((self.min_frames or 1) / self.multiple_of) * self.multiple_of

    def __call__(self, timeline: Timeline, rng: np.random.Generator) -> Ints:
        count = (timeline.end - timeline.start) * self.rate
        if self.is_bounded:
            total, step = timeline.num_frames, self.multiple_of
            # 20.0 must not become 19 for a rounding error in the duration.
            count = min(count + 1e-6, self.max_frames or total, total)
            fewest = self._fewest if self.repeat else min(self._fewest, total // step * step)
            frames = _rounded_linspace(total, max(int(count // step) * step, fewest, step))
        else:
            limits.check_count(count, "frames")
            times = timeline.start + np.arange(math.ceil(count)) / self.rate
            times = times[: max(1, int(timeline.covers(times).sum()))]
            # A span that starts between two frames doesn't hold the one on screen at its start.
            frames = np.maximum(timeline.frames_at(times), 0)
        return frames[None] if self.stack else frames


@dataclass(frozen=True)
class Uniform:
    """The middles of ``n`` equal parts: index ``floor((k + 0.5) * frames / n)``.

    With ``random=True``, any frame of each part, as in TSN. With ``stack=True`` they come as one
    clip.
    """

    n: int
    _: KW_ONLY
    stack: bool = False
    random: bool = False

    def __post_init__(self) -> None:
        _set_counts(self, "n")
        _set_switch(self, "stack")
        _set_switch(self, "random")

    @property
    def clip_length(self) -> int | None:
        return self.n if self.stack else None

    def __call__(self, timeline: Timeline, rng: np.random.Generator) -> Ints:
        frames = _middles(timeline.num_frames, self.n)
        if self.random:
            bounds = np.arange(self.n + 1) * timeline.num_frames // self.n
            frames = bounds[:-1] + (rng.random(self.n) * np.diff(bounds)).astype(np.int64)
        return frames[None] if self.stack else frames


@dataclass(frozen=True)
class Linspace:
    """``n`` frames, evenly spread from the first to the last, as video LLMs take them.

    ``rule`` turns ``linspace(0, frames - 1, n)`` into indices: ``"round"`` as Qwen-VL does, or
    ``"floor"`` as LLaVA-Video does. ``"middle"`` is InternVL's: the middles of ``n`` equal parts
    of that range. With ``stack=True`` they come as one clip.
    """

    n: int
    _: KW_ONLY
    stack: bool = False
    rule: Rule = "round"

    def __post_init__(self) -> None:
        _set_counts(self, "n")
        _set_switch(self, "stack")
        if self.rule not in get_args(Rule):
            raise OptionError(f"Linspace's rule must be round, floor or middle, not {self.rule!r}")

    @property
    def clip_length(self) -> int | None:
        return self.n if self.stack else None

    def __call__(self, timeline: Timeline, rng: np.random.Generator) -> Ints:
        last = timeline.num_frames - 1
        if self.rule == "round":
            frames = _rounded_linspace(timeline.num_frames, self.n)
        elif self.rule == "floor":
            frames = np.linspace(0, last, self.n, dtype=np.int64)
        else:
            part = last / self.n
            frames = (part / 2 + np.round(part * np.arange(self.n))).astype(np.int64)
        return frames[None] if self.stack else frames


@dataclass(frozen=True)
class Clips:
    """``count`` clips of ``length`` frames, ``stride`` frames or ``1 / fps`` seconds apart.

    >>> Clips(16, stride=4, count=2, random=True)

    Clips are evenly spread, or with ``random=True`` start anywhere that leaves them whole.
    ``count=None`` gives them back to back, the last one padded. ``align=True`` starts them only at
    every fourth frame of the video, where a proxy is cheapest to decode.

    Of a list of lengths, the longest that fits the span is taken, or else the shortest.
    ``pad=False`` leaves out a clip that doesn't fit.
    """

    length: int | Sequence[int]
    stride: int = 1
    count: int | None = 1
    random: bool = False
    _: KW_ONLY
    fps: float | None = None
    align: bool = False
    pad: bool = True

    def __post_init__(self) -> None:
        is_list = isinstance(self.length, list | tuple | range | np.ndarray) and len(self.length)
        if is_list:
            lengths = sorted({Clips(each).lengths[0] for each in cast(Sequence[int], self.length)})
            object.__setattr__(self, "length", tuple(lengths) if lengths[1:] else lengths[0])
        else:
            _set_counts(self, "length")
        _set_counts(self, "stride", *(() if self.count is None else ("count",)))
        _set_switch(self, "pad")
        _set_switch(self, "random")
        _set_switch(self, "align")
        if self.fps is not None:
            _set_rate(self, "fps")
            if self.stride != 1:
                raise OptionError("Clips takes a stride or fps, not both")
        if self.random and self.count is None:
            raise OptionError("random Clips need a count")
        if self.align and self.count is None:
            raise OptionError("aligned Clips need a count")

    @property
    def lengths(self) -> tuple[int, ...]:
        """In rising order."""
        return (self.length,) if isinstance(self.length, int) else tuple(self.length)

    @property
    def clip_length(self) -> int | str:
        return self.length if isinstance(self.length, int) else VARIABLE

    def __call__(self, timeline: Timeline, rng: np.random.Generator) -> Ints:
        for length in reversed(self.lengths):
            if (possible_starts := self._possible_starts(timeline, length)) > 0:
                break
        starts = self._starts(possible_starts, length, timeline.first_frame, rng)
        clips = self._from(starts, timeline, length)
        return clips if self.pad else clips[clips[:, -1] < timeline.num_frames]

    def _possible_starts(self, timeline: Timeline, length: int) -> int:
        """How many of the span's first frames can start a whole clip."""
        if self.fps is None:
            return timeline.num_frames - (length - 1) * self.stride
        return int(timeline.covers(_not_before(timeline) + (length - 1) / self.fps).sum())

    def _from(self, starts: Ints | None, timeline: Timeline, length: int) -> Ints:
        """The clips that begin at these frames, or else those that lie back to back."""
        steps = np.arange(length)
        if self.fps is None:
            if starts is None:
                starts = np.arange(0, timeline.num_frames, length * self.stride)
            return starts[:, None] + steps * self.stride
        if starts is None:
            first, seconds = _not_before(timeline)[0], length / self.fps
            limits.check_count((timeline.end - first) * self.fps, "frames")
            begins = np.arange(first, timeline.end, seconds)
            begins = begins[: max(1, int(timeline.covers(begins).sum()))]
        else:
            begins = _not_before(timeline)[starts]
        times = begins[:, None] + steps / self.fps
        return np.where(timeline.covers(times), timeline.frames_at(times), timeline.num_frames)

    def _starts(
        self, possible: int, length: int, first_frame: int, rng: np.random.Generator
    ) -> Ints | None:
        """The clips' first frames, among the span's first so many. None if there is no count."""
        if self.count is None:
            return None
        limits.check_count(self.count * length, "frames")
        aligned = range(-first_frame % ALIGNMENT, possible if self.align else 0, ALIGNMENT)
        starts = aligned or range(max(possible, 1))
        # NumPy keeps `random` the same from version to version, but not `integers`.
        if self.random:
            places = np.sort((rng.random(self.count) * len(starts)).astype(np.int64))
        else:
            places = _middles(len(starts), self.count)
        return starts.start + starts.step * places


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


@dataclass(frozen=True)
class Scenes:
    """Finds the cuts while it decodes, and gives ``frames`` frames of each scene, or all as a clip.

    >>> Scenes(frames=1, max_seconds=10)

    A fade or a dissolve ends a scene too, and its frames are in none. A scene under ``min_seconds``
    is left out, and counted as ``too_short``. A scene is divided at ``max_seconds``. A higher
    ``threshold`` finds fewer cuts, and None finds none and leaves nothing out. With ``stack=True``
    a scene's ``frames`` come as one clip.
    """

    frames: int | None = None
    _: KW_ONLY
    stack: bool = False
    min_seconds: float = 0.4
    max_seconds: float | None = None
    threshold: float | None = 1.0

    def __post_init__(self) -> None:
        _set_switch(self, "stack")
        if self.frames is not None:
            _set_counts(self, "frames")
            if self.frames > _MOST_SCENE_FRAMES:
                raise OptionError(f"Scenes gives up to {_MOST_SCENE_FRAMES} frames each, or all")
        for name in ("max_seconds", "threshold"):
            if getattr(self, name) is not None:
                _set_rate(self, name)
        if self.min_seconds != 0:
            _set_rate(self, "min_seconds")
        if self.max_seconds and self.max_seconds < 2 * self.min_seconds:
            raise OptionError(
                "Scenes' max_seconds must be at least twice min_seconds, or a long scene can't "
                "be divided within both"
            )

    @property
    def clip_length(self) -> int | str | None:
        return VARIABLE if self.frames is None else self.frames if self.stack else None

    def __call__(self, timeline: Timeline, rng: np.random.Generator) -> Ints:
        """A timeline shows no cuts. `raydecode.reader.stages.scenes` does the work."""
        raise OptionError("Scenes needs the video's pictures, so give it as sample")


_MOST_SCENE_FRAMES = 64
BUILT_IN = (Every, Keyframes, Fps, Uniform, Linspace, Clips, Window, Scenes)


def has_variable_length(sampler: Sampler | None) -> bool:
    return str(getattr(sampler, "clip_length", None)) == VARIABLE


def clip_length_of(sampler: Sampler | None) -> int | None:
    """None if it gives no clips. Clips of variable length count as the shortest: 1."""
    length = 1 if has_variable_length(sampler) else getattr(sampler, "clip_length", None)
    return None if length is None else int(length)


def samples_per_row(sampler: Sampler | None) -> int | None:
    """How many samples a row gives, unless it is too short. None if that depends on its video."""
    if isinstance(sampler, Uniform | Linspace):
        return 1 if sampler.stack else sampler.n
    if isinstance(sampler, Clips):
        return sampler.count
    is_one = isinstance(sampler, Window) or (isinstance(sampler, Fps) and sampler.stack)
    return 1 if is_one else None


def leaves_out_short(sampler: Sampler | None) -> bool:
    return isinstance(sampler, Clips) and not sampler.pad


def rate_of(sampler: Sampler | None) -> float | None:
    """The frames a second of a sampler that goes by the clock."""
    if isinstance(sampler, Fps):
        return None if sampler.is_bounded else sampler.rate
    return sampler.fps if isinstance(sampler, Clips) else None


def spans_of(sampler: Sampler | None, timeline: Timeline, frames: Ints) -> Floats:
    """The start and end of the time that each sample stands for.

    ``frames`` are ``[samples, length]``, with padding as indices outside the timeline.
    """
    (count, length), first = frames.shape, frames.min(axis=1)
    starts, rate = timeline.shown_at(first), rate_of(sampler)
    if isinstance(sampler, Fps | Uniform | Linspace) and (sampler.stack or not rate):
        seconds = (timeline.end - timeline.start) / count
        starts = timeline.start + seconds * np.arange(count)
    elif rate:
        seconds = length / rate
        # Many samples may begin during one still, so its time says nothing of theirs.
        if isinstance(sampler, Fps) and not timeline.is_steady:
            starts = timeline.start + seconds * np.arange(count)
        elif isinstance(sampler, Clips) and not timeline.is_steady:
            times = _not_before(timeline)
            starts = times[first] if sampler.count else times[0] + seconds * np.arange(count)
    else:
        return np.column_stack([starts, starts + _seconds_of(sampler, timeline, frames)])
    return np.column_stack([starts, starts + seconds])


def _seconds_of(sampler: Sampler | None, timeline: Timeline, frames: Ints) -> Floats:
    """How long samples last whose frames were counted off: up to the frame that would follow."""
    first, extent, length = frames.min(axis=1), np.ptp(frames, axis=1), frames.shape[1]
    step: float | Floats = 1
    if isinstance(sampler, Clips | Every):
        step = sampler.stride if isinstance(sampler, Clips) else sampler.n
    elif length > 1 and not isinstance(sampler, Window):
        step = np.maximum(extent / (length - 1), 1)
    # Rounded, so that videos of one rate agree though their timestamps are coarse.
    usual: Floats = (extent + step) * (1 / (round(timeline.fps, 2) or timeline.fps))
    if timeline.is_steady:
        return usual
    following = first + np.round(extent + step).astype(np.int64)
    true = timeline.shown_at(following) - timeline.shown_at(first)
    return np.where(abs(true - usual) < min(timeline.frame_seconds, 0.02), usual, true)


def _not_before(timeline: Timeline) -> Floats:
    """The frames' times, with the span's start for a frame that was on screen by then."""
    if timeline.covers(timeline.times[0]):
        return timeline.times
    return np.append(timeline.start, timeline.times[1:])


def _rounded_linspace(total: int, count: int) -> Ints:
    """As `torch.linspace(0, total - 1, count).round()`, whose float32 decides some near ties."""
    step, steps = float(np.float32(total - 1) / np.float32(max(count - 1, 1))), np.arange(count)
    is_early = steps < max(count // 2, 1)
    places = np.where(is_early, step * steps, total - 1 - step * steps[::-1]).astype(np.float32)
    return np.minimum(places.round().astype(np.int64), total - 1)


def _middles(total: int, parts: int) -> Ints:
    return (2 * np.arange(parts) + 1) * total // (2 * parts)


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
