"""A job's counters, as Ray metrics named ``raydecode_*``."""

from __future__ import annotations

import functools
from dataclasses import asdict
from typing import Any

from raydecode.stats import Stats


def publish(stats: Stats) -> None:
    for name, value in asdict(stats).items():
        if value > 0:
            _counter(name).inc(value)


@functools.cache
def _counter(name: str) -> Any:
    from ray.util.metrics import Counter

    return Counter(f"raydecode_{name}", f"raydecode's {name.replace('_', ' ')}")
