"""Finds where shots begin in a stream of pictures: after cuts, fades and dissolves.

A frame follows a cut if it differs from the one before far more than its neighbours differ from
theirs. A pan doesn't count, because the difference is taken after the best shift. Nor does a
flash: it leaves the picture's structure, or the picture soon returns.
"""

from collections import deque
from collections.abc import Iterator
from enum import IntEnum
from typing import Generic, TypeVar

from raydecode.video.cuts import transitions
from raydecode.video.cuts.thumbnail import Thumbnail
from raydecode.video.cuts.transitions import LONGEST_FLASH

T = TypeVar("T")

LOOKAHEAD = 48
"""The frames that a decision waits for. A longer transition leaves its start in the shot before."""
_LEAST_LOOKAHEAD = 8
_HELD_BYTES = 256 << 20
"""Fewer frames are waited for if their pictures would take more than this."""

_LEAST_CHANGE = 4.0
"""In levels of 255. In dim pictures it is `_LEAST_SHARE` of their contrast, down to `_NOISE`."""
_LEAST_SHARE = 0.15
_NOISE = 0.7
_LEAST_AREA_IF_DIM = 0.25
"""A line that appears on a dark screen is as small a change, but not as wide."""
_ALIKE = 0.5
"""Pictures are alike if they differ by less than this share of their contrast."""
_OVER_NEIGHBOURS = 2.0
_OVER_NEIGHBOURS_IF_ALIKE = 3.0
_OVER_NEIGHBOURS_UNSHIFTED = 1.2
_COUNTS_TWICE = 0.6
"""The share of a change from which a close neighbour's counts for two."""
_NEAR = 5
_NEAR_IF_HELD = 8
_NEAR_IF_HELD_AND_ALIKE = 36
_RETURNS = 0.5
_SAME_STRUCTURE = 0.85


class Mark(IntEnum):
    """How a frame stands to the one before it."""

    SAME_SHOT = 0
    NEW_SHOT = 1
    """It is the first frame after a cut or a transition."""
    TRANSITION = 2
    """It is part of a fade or a dissolve, and so of no shot."""


class CutFinder(Generic[T]):
    """Gives each item back, up to `LOOKAHEAD` frames late, with its `Mark`."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._waiting: deque[T] = deque()
        self._start_over()

    def _start_over(self) -> None:
        self._frames: list[Thumbnail] = []
        self._changes: list[float] = []
        """Each frame's difference from the one before, with no shift."""
        self._forgotten = 0
        """The number of ``_frames[0]`` in the stream. Transitions are kept by those numbers."""
        self._fading: set[int] = set()
        self._dissolves: list[tuple[float, range]] = []
        self._last = Mark.SAME_SHOT

    def add(self, item: T, thumbnail: Thumbnail) -> Iterator[tuple[T, Mark]]:
        frames = self._frames
        self._changes.append(thumbnail.change_from(frames[-1]) if frames else 0)
        frames.append(thumbnail)
        self._waiting.append(item)
        if len(frames) > transitions.LONGEST + 1:
            del frames[0], self._changes[0]
            self._forgotten += 1
        for fit, found in transitions.dissolves(frames, self._threshold):
            self._note_dissolve(fit, self._numbered(found))
        if (at := len(frames) - LONGEST_FLASH - 2) > 0:
            self._note_fade(at, -1)
        most = min(max(_HELD_BYTES // thumbnail.nbytes, _LEAST_LOOKAHEAD), LOOKAHEAD)
        while len(self._waiting) > most:
            yield self._next()

    def finish(self) -> Iterator[tuple[T, Mark]]:
        for at in range(len(self._frames))[-LONGEST_FLASH - 1 :]:
            self._note_fade(at, -1)
        while self._waiting:
            yield self._next()
        self._start_over()

    @property
    def _at(self) -> int:
        """Where the oldest waiting frame is in ``_frames``."""
        return len(self._frames) - len(self._waiting)

    def _numbered(self, found: range) -> range:
        return range(found.start + self._forgotten, found.stop + self._forgotten)

    def _note_fade(self, at: int, direction: int) -> None:
        found = transitions.fade(self._frames, at, direction)
        self._fading.update(self._numbered(range(max(found.start, self._at), found.stop)))

    def _note_dissolve(self, fit: float, found: range) -> None:
        """One dissolve is found many times over, and the best fit stands."""
        if self._dissolves and found.start < (last := self._dissolves[-1])[1].stop:
            if fit <= last[0]:
                return
            if self._dissolves.pop()[1].start < self._forgotten + self._at:
                found = range(last[1].start, found.stop)
        self._dissolves = [*self._dissolves[-LOOKAHEAD:], (fit, found)]

    def _next(self) -> tuple[T, Mark]:
        at = self._at
        if self._is_transition(at):
            self._last = Mark.TRANSITION
        else:
            self._last = Mark(self._last is Mark.TRANSITION or self._is_cut(at))
        return self._waiting.popleft(), self._last

    def _is_transition(self, at: int) -> bool:
        frames, number = self._frames, self._forgotten + at
        self._note_fade(at, 1)
        is_fading = number in self._fading
        self._fading.discard(number)
        if is_fading or any(number in found for _, found in self._dissolves):
            return True
        return self._last is Mark.TRANSITION and transitions.is_blank(frames[at])

    def _around(self, at: int, reach: int) -> list[int]:
        places = range(max(at - reach, 1), min(at + reach + 1, len(self._frames)))
        return [n for n in places if n != at]

    def _is_cut(self, at: int) -> bool:
        before, after, changes = self._frames[at - 1], self._frames[at], self._changes
        contrast = max(before.contrast, after.contrast)
        least = self._threshold * min(max(_LEAST_SHARE * contrast, _NOISE), _LEAST_CHANGE)
        if changes[at] < least:
            return False
        # Finding shifts is slow, so it is done only for a frame that stands out without them.
        rival = changes[at] / _OVER_NEIGHBOURS_UNSHIFTED
        if sum(changes[n] > rival for n in self._around(at, _NEAR)) > 2:
            return False
        if (change := after.distance(before)) < least:
            return False
        if change < _LEAST_CHANGE and after.changed_share(before) < _LEAST_AREA_IF_DIM:
            return False
        is_alike = change < _ALIKE * contrast
        return not (self._is_usual(at, change, least, is_alike) or self._is_flash(at, change))

    def _is_usual(self, at: int, change: float, least: float, is_alike: bool) -> bool:
        """Whether three neighbours change nearly as much. A flash makes only two.

        Where pictures are held for several frames, the neighbours are lone changes further off.
        """
        frames, changes, count = self._frames, self._changes, 0
        over = _OVER_NEIGHBOURS_IF_ALIKE if is_alike else _OVER_NEIGHBOURS
        most = (change - least) / (over * self._threshold)
        others = self._around(at, _NEAR_IF_HELD_AND_ALIKE if is_alike else _NEAR_IF_HELD)
        for n in others:
            away = abs(n - at)
            is_lone = changes[n] > 3 * max([changes[n - 1], *changes[n + 1 : n + 2]])
            if changes[n] <= most or (away > _NEAR and not is_lone):
                continue
            own = frames[n].distance(frames[n - 1])
            is_another_cut = away > _NEAR_IF_HELD and own > frames[n].contrast
            if own <= most or is_another_cut:
                continue
            is_strong = away < _NEAR and own > _COUNTS_TWICE * change
            count += 2 if is_strong and not self._is_flash(n, own) else 1
            if count >= min(3, len(others)):
                return True
        return False

    def _is_flash(self, at: int, change: float) -> bool:
        frames = self._frames
        before, after = frames[at - 1], frames[at]
        light = abs(after.brightness - before.brightness)
        is_relit = light > min(before.contrast, after.contrast) / 4
        if is_relit and after.likeness(before) > _SAME_STRUCTURE:
            return True
        pairs = [(before, later) for later in frames[at + 1 : at + LONGEST_FLASH + 1]]
        pairs += [(earlier, after) for earlier in frames[max(at - LONGEST_FLASH - 1, 0) : at - 1]]
        # The pair that is most alike, on either side of the frame.
        one, other = min(
            pairs, key=lambda pair: pair[0].change_from(pair[1]), default=(before, after)
        )
        return one.distance(other) < _RETURNS * change
