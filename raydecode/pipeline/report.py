"""What a job did."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from raydecode.pipeline import metrics
from raydecode.stats import Stats, add_counts

_STAGES = ("storage", "index", "decode", "convert", "transform", "write")


@dataclass
class Report:
    """The result of `extract` or `build_index`.

    The counts are of the whole folder, whichever command did the work. ``units_run``,
    ``units_by_node``, ``seconds`` and ``stats`` are of this call alone.
    """

    output: str
    backend: str | None = None
    videos: int = 0
    samples: int = 0
    frames: int = 0
    errors: int = 0
    errors_by_kind: dict[str, int] = field(default_factory=dict)
    first_error: str | None = None
    parts: int = 0
    bytes_written: int = 0
    units: int = 0
    units_run: int = 0
    units_by_node: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    stats: Stats = field(default_factory=Stats)

    @property
    def stage_seconds(self) -> dict[str, float]:
        """The actors' time in each stage, added up."""
        return {stage: getattr(self.stats, f"{stage}_seconds") for stage in _STAGES}

    @property
    def bottleneck(self) -> str | None:
        """The stage that took longest, or None if nothing was run."""
        stages = self.stage_seconds
        return max(stages, key=stages.__getitem__) if any(stages.values()) else None

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "bottleneck": self.bottleneck}


@dataclass(frozen=True)
class Progress:
    units_done: int
    units: int
    videos_done: int
    videos: int
    frames: int
    """Of this call alone, so that it gives a rate."""
    errors: int


class Tally:
    """Adds units' results to a report as they come, and tells a watcher."""

    def __init__(self, report: Report, watch: Callable[[Progress], None] | None) -> None:
        self._report = report
        self._watch = watch

    def start(self, units_left: int, videos_left: int, errors: int = 0) -> None:
        self._units_left, self._videos_left, self.errors = units_left, videos_left, errors
        self._tell()

    def add(self, node: str, stats: Stats, videos: int, errors: int) -> None:
        report = self._report
        report.units_run += 1
        report.units_by_node[node] = report.units_by_node.get(node, 0) + 1
        add_counts(report.stats, stats)
        metrics.publish(stats)  # From here, as the actors are ended before they would export.
        self._units_left -= 1
        self._videos_left -= videos
        self.errors += errors
        self._tell()

    def _tell(self) -> None:
        report = self._report
        if self._watch:
            units, videos = report.units - self._units_left, report.videos - self._videos_left
            frames = report.stats.frames
            self._watch(Progress(units, report.units, videos, report.videos, frames, self.errors))
