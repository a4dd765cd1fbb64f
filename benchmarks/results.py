"""Measured figures, and the ratios between them. Of every figure but dB and F1, less is better."""

import itertools
import statistics
from dataclasses import dataclass

Figures = dict[str, float]
"""What one run measured, such as ``{"seconds": 2.5, "MB read": 14}``."""

Runs = list[float]
"""One figure of one contender, once for each repeat."""


@dataclass(frozen=True)
class Ratio:
    """A contender's figure over ours: of the medians, and the lowest and highest of a repeat."""

    median: float
    low: float
    high: float

    @classmethod
    def between(cls, theirs: Runs, ours: Runs) -> "Ratio":
        # A contender that ran only once is set against each of our runs.
        ratios = [their / our for their, our in zip(itertools.cycle(theirs), ours)]
        return cls(statistics.median(theirs) / statistics.median(ours), min(ratios), max(ratios))


@dataclass(frozen=True)
class Result:
    """``runs[contender][figure]``. The first contender is ours."""

    case: str
    title: str
    job: str
    runs: dict[str, dict[str, Runs]]

    @property
    def ours(self) -> str:
        return next(iter(self.runs))

    def ratio(self, contender: str, figure: str) -> Ratio | None:
        ours, theirs = self.runs[self.ours].get(figure), self.runs[contender][figure]
        is_score = "dB" in figure or figure == "F1"
        if contender == self.ours or is_score or not ours or min(*ours, *theirs) <= 0:
            return None
        return Ratio.between(theirs, ours)
