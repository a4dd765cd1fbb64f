"""Counters of the work that a reader has done."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace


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
