"""Counters of the work done (`Stats`), a job's result (`Report`) and its progress."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

_STAGES = ("storage", "index", "decode", "convert", "transform", "write")


@dataclass
class Stats:
    """What was read, decoded and delivered, and the seconds that each stage took."""

    videos: int = 0
    samples: int = 0
    frames: int = 0
    errors: int = 0
    packets: int = 0
    bytes_read: int = 0
    requests: int = 0
    cache_hits: int = 0
    index_hits: int = 0
    stale_indexes: int = 0
    cpu_fallbacks: int = 0
    storage_seconds: float = 0.0
    index_seconds: float = 0.0
    decode_seconds: float = 0.0
    convert_seconds: float = 0.0
    transform_seconds: float = 0.0
    write_seconds: float = 0.0
    proxy_hits: int = 0
    proxy_misses: int = 0
    dropped: int = 0
    hdr_videos: int = 0
    deep_videos: int = 0
    """These two count HDR videos, and those of over 10 bits, that became 8-bit RGB."""


_ADVICE = {
    "deep_videos": "Some videos have 12 or 16 bits, and are cut to 8. pixel_format gray16 or rgb48 "
    "(--pixel-format) keeps them all",
}


def advise(stats: Stats, is_first: Callable[[str], bool]) -> None:
    """Warns of videos that need an option, if ``is_first`` says that the job hasn't yet."""
    for name, advice in _ADVICE.items():
        if getattr(stats, name) and is_first(name):
            logging.getLogger("raydecode").warning(advice)


class Once:
    """True the first time that it is called with a name."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, name: str) -> bool:
        is_new = name not in self._seen
        self._seen.add(name)
        return is_new


_NAMES = tuple(field.name for field in fields(Stats))


def add_counts(total: Stats, more: Stats) -> None:
    for name in _NAMES:
        setattr(total, name, getattr(total, name) + getattr(more, name))


def take_counts(stats: Stats) -> Stats:
    """The counts so far. Counting starts again from zero."""
    taken = replace(stats)
    for name in _NAMES:
        setattr(stats, name, getattr(stats, name) - getattr(taken, name))
    return taken


@dataclass
class Report:
    """The result of `extract`, `build_index` or `build_proxies`.

    The counts are of the whole folder, whichever command did the work. ``units_run``,
    ``units_by_node``, ``seconds`` and ``stats`` are of this call alone. ``errors`` counts failed
    samples, and one for all of a row that failed before its samples were chosen.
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
    videos_whole: int = 0
    videos_partial: int = 0
    videos_failed: int = 0
    videos_by_error: dict[str, int] = field(default_factory=dict)
    """The partial and failed videos, by the kind of their first error."""
    frames_missing: int = 0
    videos_uncounted: int = 0
    """Videos that lack frames which ``frames_missing`` leaves out: their length is unknown."""
    dropped: dict[str, int] = field(default_factory=dict)
    """The samples that were left out, by filter or ``"transform"``."""
    rows_added: int = 0
    rows_removed: int = 0
    rows_changed: int = 0
    rows_moved: int = 0
    """These four compare the manifest with the folder, as the last ``append`` found them."""
    changes: dict[str, list[str]] = field(default_factory=dict)
    """The videos that this call's ``append`` found ``changed``, ``relabelled``, ``moved`` or
    ``removed``, those that it ``pruned``, and those that it did again as ``unverified``."""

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

    def after_unit(self, videos: int, errors: int) -> "Progress":
        units, videos = self.units_done + 1, self.videos_done + videos
        return replace(self, units_done=units, videos_done=videos, errors=self.errors + errors)


Watch = Callable[[Progress], None] | None
