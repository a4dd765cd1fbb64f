"""`Schedule`: which samples make each batch of each rank, as a pure function. It does no I/O.

Samples of one shape make a *group*. In an epoch each group's samples are laid in a line of *slots*,
and a step takes the next ``world_size * batch_size`` slots of one group. The lines don't depend on
those two numbers, so a *position*, the slots taken of each, can be resumed with any others.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydecode.reader import rng
from raydecode.video.index.model import Floats, Ints

_ROUNDS = 6


class Picks(NamedTuple):
    """Some samples. Each array has an entry for each."""

    row: Ints
    sample_index: Ints
    repeat: Ints
    """How often it is drawn before this in the epoch, which only weights cause."""
    is_filler: NDArray[np.bool_]


class Step(NamedTuple):
    group: int
    start: int
    """Its first slot."""


class Group:
    """The rows whose samples have one shape. ``slots`` is how many an epoch takes of them."""

    def __init__(self, rows: Ints, counts: Ints, weights: Floats | None) -> None:
        """``weights`` say how often, on average, each sample of a row is drawn in an epoch."""
        self._rows = rows
        self._each = int(counts[0]) if (counts == counts[0]).all() else 0
        self._ends = None if self._each else np.cumsum(counts, dtype=np.int64)
        self._edges = None if weights is None else np.cumsum(weights * counts)
        self._draws = int(counts.sum()) if self._edges is None else round(self._edges[-1], 3)
        self.slots = max(1, math.ceil(self._draws))

    def is_drawn(self, places: Ints, offset: float) -> NDArray[np.bool_]:
        """Weights may ask for 2.3 draws. That takes three slots, of which the last often idles."""
        return places + offset < self._draws

    def at(self, places: Ints, offset: float) -> tuple[Ints, Ints, Ints]:
        """The row, the sample's index and its repeat at each place in the unshuffled line.

        With weights, the samples lie end to end, each as long as its weight, and the places are
        evenly spaced marks on that, from an ``offset`` between 0 and 1. So a sample comes as often
        as its weight says, rounded up or down.
        """
        if self._edges is not None:
            spacing = self._edges[-1] / (self._draws or 1)
            marks = (places + offset) * spacing % self._edges[-1]
            at = np.searchsorted(self._edges, marks, "right").clip(0, len(self._rows) - 1)
            low, count = np.where(at, self._edges[at - 1], 0), self._counts(at)
            weight = (self._edges[at] - low) / count
            index = np.minimum((marks - low) // weight, count - 1).astype(np.int64)
            first = np.ceil((low + index * weight) / spacing - offset).astype(np.int64)
            return self._rows[at], index, np.maximum(places - first, 0)
        if self._ends is None:
            at, index = np.divmod(places, self._each)
        else:
            at = np.searchsorted(self._ends, places, "right")
            index = places - self._ends[at] + self._counts(at)
        return self._rows[at], index, np.zeros(len(places), np.int64)

    def _counts(self, at: Ints) -> Ints:
        if self._ends is None:
            return np.full(len(at), self._each)
        return self._ends[at] - np.where(at, self._ends[at - 1], 0)


@dataclass(frozen=True)
class Schedule:
    """Orders the groups' samples. A ``width`` is the slots of a step: a batch for each rank."""

    groups: Sequence[Group]
    seed: int
    shuffle: bool
    drop_last: bool

    def count(self, width: int, position: Sequence[int] | None = None) -> int:
        """The steps of an epoch, or those that are left after a position."""
        taken = position or [0] * len(self.groups)
        return sum(len(self._starts(at, first, width)) for at, first in enumerate(taken))

    def steps(self, epoch: int, width: int, position: Sequence[int]) -> Iterator[Step]:
        """The steps that are left. Each group's are spread over the whole epoch."""

        def timed(at: int) -> Iterator[tuple[float, Step]]:
            for start in self._starts(at, position[at], width):
                is_drawn = self.shuffle and len(self.groups) > 1
                jitter = (
                    rng.draws(rng.STEP_ORDER, self.seed, epoch, at, start)[0] if is_drawn else 0
                )
                slots = self.groups[at].slots
                yield (start + jitter * min(width, slots - start)) / slots, Step(at, start)

        return (step for _, step in heapq.merge(*map(timed, range(len(self.groups)))))

    def picks(self, epoch: int, number: int, slots: Ints) -> Picks:
        """The samples in these slots of a group. Past its last, it starts over with fillers."""
        group = self.groups[number]
        places, key = slots % group.slots, (self.seed, epoch, number)
        if self.shuffle:
            places = permuted(places, group.slots, rng.draws(rng.SLOT_ORDER, *key, range(_ROUNDS)))
        offset = float(rng.draws(rng.WEIGHT_OFFSET, *key)[0])
        is_filler = (slots >= group.slots) | ~group.is_drawn(places, offset)
        return Picks(*group.at(places, offset), is_filler)

    def spare(self, epoch: int, row: int, attempt: int) -> Picks:
        """A sample from any group, to stand in for those from ``row`` on."""
        first, second = rng.draws(rng.STAND_IN, self.seed, epoch, row, attempt, range(2))
        ends = np.cumsum([group.slots for group in self.groups])
        number = int(np.searchsorted(ends, first * ends[-1], "right"))
        slot = math.floor(second * self.groups[number].slots)
        return self.picks(epoch, number, np.array([slot]))._replace(is_filler=np.ones(1, bool))

    def _starts(self, number: int, first: int, width: int) -> range:
        return range(first, self.groups[number].slots - self.drop_last * (width - 1), width)


def permuted(places: Ints, count: int, draws: Floats) -> Ints:
    """Where a random permutation of ``range(count)`` takes these, without making the rest of it.

    It is a Feistel network with a round for each draw, over the next power of four. What lands past
    the end goes through again.
    """
    half = np.uint64(max(((count - 1).bit_length() + 1) // 2, 2))
    mask, keys = (np.uint64(1) << half) - np.uint64(1), (draws * (1 << 53)).astype(np.uint64)
    result, is_left = places.astype(np.uint64), np.ones(len(places), bool)
    while is_left.any():
        high, low = result[is_left] >> half, result[is_left] & mask
        for key in keys:
            high, low = low, high ^ (rng.mixed(low ^ key) & mask)
        result[is_left] = high << half | low
        is_left = result >= count
    return result.astype(np.int64)
