"""Measured times, and the ratios between them."""

import statistics
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """A contender's total time over all the footage, once for each repeat."""

    contender: str
    seconds: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def ratio(self, ours: "Timing") -> float:
        """How many times as fast as this contender we are: its median time over ours."""
        return self.median / ours.median

    def ratio_range(self, ours: "Timing") -> tuple[float, float]:
        """The lowest and highest ratio between runs of the same repeat."""
        ratios = [theirs / own for theirs, own in zip(self.seconds, ours.seconds, strict=True)]
        return min(ratios), max(ratios)


@dataclass(frozen=True)
class Result:
    case: str
    title: str
    job: str
    copies: int
    ours: Timing
    others: tuple[Timing, ...]
