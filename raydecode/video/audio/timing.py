"""Places decoded sound in time, from timestamps that may jitter or drift.

Samples follow one another, as in a start-to-end decode. Timestamps say only where a *stretch* of
unbroken sound begins, and how far it has drifted. A frame's *offset* is its timestamp less the
length of all the sound before it: jitter scatters the offsets, and a gap moves them for good.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from statistics import median
from typing import NamedTuple

import av

_WINDOW_SECONDS = 0.5
"""How long offsets must stay moved for that to be a gap, or an overlap."""
_LEAST_GAP_SECONDS = 0.015
"""A little under one packet of Opus or AAC."""
_MOST_JITTER_SECONDS = 0.5
_MOST_DRIFT_SECONDS = 0.05
"""About where people notice. Only the drift beyond it is made up for, by resampling."""
_EXACT_SECONDS = 1e-4


class Stamped(NamedTuple):
    time: float
    frame: av.AudioFrame

    @property
    def seconds(self) -> float:
        return self.frame.samples / self.frame.sample_rate


class _Offset(NamedTuple):
    stretch: int
    offset: float
    usual: float
    """The median offset of the stretch's latest frames."""
    stamped: Stamped


def stretches(
    frames: Iterator[Stamped], first: Callable[[], Stamped]
) -> Iterator[tuple[float, Iterator[tuple[float, av.AudioFrame]]]]:
    """Gives each stretch's start, and its frames with the seconds by which each should be delayed.

    A change of format also ends a stretch. ``first`` gives the first frame of the whole stream.
    """
    for _, stretch in groupby(_offsets(frames), key=lambda each: each.stretch):
        head, seconds = [], 0.0
        while seconds < _WINDOW_SECONDS and (each := next(stretch, None)):
            head.append(each)
            seconds += each.stamped.seconds
        base = median(each.offset for each in head)
        settled = ((0.0, each.stamped.frame) for each in head)
        yield _start(head, first), chain(settled, _delays(stretch, base))


def _delays(stretch: Iterator[_Offset], base: float) -> Iterator[tuple[float, av.AudioFrame]]:
    for each in stretch:
        drift = each.usual - base
        yield math.copysign(max(abs(drift) - _MOST_DRIFT_SECONDS, 0), drift), each.stamped.frame


def _offsets(frames: Iterator[Stamped]) -> Iterator[_Offset]:
    before: deque[float] = deque()
    number, kind = 0, None
    for stamped, ahead in _with_offsets_ahead(frames):
        frame, offset = stamped.frame, ahead[0]
        own = frame.format.name, frame.layout.name, frame.sample_rate
        if own != kind or _has_moved(before, ahead):
            number, kind = number + 1, own
            before = deque(maxlen=math.ceil(_WINDOW_SECONDS / max(stamped.seconds, 0.01)))
        before.append(offset)
        yield _Offset(number, offset, median(before), stamped)


def _with_offsets_ahead(frames: Iterator[Stamped]) -> Iterator[tuple[Stamped, deque[float]]]:
    """Each frame, with its own offset and those of the window after it."""
    waiting: deque[Stamped] = deque()
    offsets: deque[float] = deque()
    read = given = 0.0
    for stamped in chain(frames, [None]):
        if stamped:
            waiting.append(stamped)
            offsets.append(stamped.time - read)
            read += stamped.seconds
        while waiting and (not stamped or read - given > _WINDOW_SECONDS):
            given += waiting[0].seconds
            yield waiting.popleft(), offsets
            offsets.popleft()


def _has_moved(before: deque[float], after: deque[float]) -> bool:
    """Whether all the offsets ahead lie to one side of all those behind, wild ones apart."""
    if abs(after[0] - before[-1]) <= _LEAST_GAP_SECONDS:
        return False
    low = max(min(before), median(before) - _MOST_JITTER_SECONDS)
    high = min(max(before), median(before) + _MOST_JITTER_SECONDS)
    return max(min(after) - high, low - max(after)) > _LEAST_GAP_SECONDS


def _start(head: list[_Offset], first: Callable[[], Stamped]) -> float:
    """Where a stretch begins, by the timestamps of its first frames.

    If they disagree, it begins a whole number of frames into the stream where they allow that.
    Spans that are read apart then join to the sample.
    """
    offsets, own = [each.offset for each in head], head[0].stamped
    spread = max(offsets) - min(offsets)
    if spread < _EXACT_SECONDS or own.time == first().time:
        return own.time
    start = own.time + median(offsets) - offsets[0]
    miss = math.remainder(start - first().time - first().seconds, own.seconds)
    is_regular = all(each.stamped.seconds == own.seconds for each in head[:-1])
    return start - miss if is_regular and abs(miss) <= spread else start
