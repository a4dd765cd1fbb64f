"""Runs the splitting of large videos on Ray, guarded against crashes and hangs."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from raydecode import formats, watchdog
from raydecode.errors import VideoError
from raydecode.manifest.rows import ROW_ID
from raydecode.pipeline.isolation import Handler, Isolated
from raydecode.pipeline.splitting import Split, Splitter
from raydecode.pipeline.units import Unit
from raydecode.reader.recipe import Recipe
from raydecode.video.backends import BackendName

if TYPE_CHECKING:
    from raydecode.pipeline.pool import Pool

_MOST_SHARES = 256
_SHARES_IN_ALL = 4096


def split_videos(
    recipe: Recipe,
    backend: BackendName,
    hang_timeout: float,
    videos: Sequence[pa.Table],
    epoch: int,
    pool: Pool[Any] | None,
) -> Iterator[Split | None]:
    """On the pool's actors, or else in tasks, which first take seconds to start.

    None for a video that can't be indexed: the actor that gets it will say why.
    """
    from raydecode.pipeline import cluster

    most = min(_MOST_SHARES, max(2, _SHARES_IN_ALL // len(videos)))
    make = partial(Splitter, recipe, backend, most)
    units = [
        Unit(f"split-{rows[ROW_ID][0].as_py()}", 1, epoch, formats.to_stream(rows))
        for rows in videos
    ]
    if pool:
        ended = pool.run(partial(_InActor, make, hang_timeout), iter(units), len(units))
        splits = {unit.name: split for unit, _, split in ended}
        return (splits[unit.name] for unit in units)
    # A task starts a process, so it takes several videos if there are more of them than CPUs.
    tasks = max(1, int(cluster.capacity().total("CPU")))
    step = min(math.ceil(len(units) / tasks), 8)
    calls = ((make, hang_timeout, units[at : at + step]) for at in range(0, len(units), step))
    return (split for some in cluster.run_tasks(_in_child, calls) for split in some)


class _InActor:
    def __init__(self, make: Callable[[], Handler], hang_timeout: float) -> None:
        self._make = make
        self._timeout = hang_timeout
        self._split = make()
        self._core = threading.Lock()

    def __call__(self, unit: Unit, careful: bool) -> Split | None:
        with self._core:
            if careful:
                return _in_child(self._make, self._timeout, [unit])[0]
            try:
                return _unless_bad(watchdog.watched(self._split(unit), self._timeout))
            except MemoryError:
                os._exit(1)  # The careful way will blame the video, if it is to blame.


def _in_child(
    make: Callable[[], Handler], hang_timeout: float, units: Sequence[Unit]
) -> list[Split | None]:
    with Isolated(make, hang_timeout) as guarded:
        return [_unless_bad(guarded(unit)) for unit in units]


def _unless_bad(attempt: Iterable[Split]) -> Split | None:
    with suppress(VideoError):
        (split,) = attempt
        return split
    return None
