"""Splits a large video's samples into shares, at keyframes."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydecode import formats, index_store, watchdog
from raydecode.errors import VideoError
from raydecode.manifest.rows import ROW_ID, with_samples
from raydecode.pipeline.guard import Handler, Isolated
from raydecode.pipeline.units import WorkUnit
from raydecode.reader.opener import Opener
from raydecode.reader.requests import requests_of
from raydecode.reader.samples import Samples
from raydecode.reader.select import select
from raydecode.reader.spec import JobSpec
from raydecode.stats import Stats, take_counts
from raydecode.video.backends import BackendName
from raydecode.video.index import Ints, VideoIndex

if TYPE_CHECKING:
    from raydecode.pipeline.pool import Pool


SHARE_SECONDS = 1.0
"""About how long a share should take, by the rough costs below."""
_SECONDS_PER_PICTURE = 2e-4
_SECONDS_PER_PIXEL = 1.5e-9


@dataclass(frozen=True)
class Split:
    entry: bytes
    shares: list[pa.Table]
    stats: Stats
    """What indexing the video took."""


class Splitter:
    """Indexes a unit's one video, and yields its `Split`."""

    def __init__(self, spec: JobSpec, backend: BackendName, most_shares: int) -> None:
        self._most_shares = most_shares
        self._spec = spec
        self._opener = Opener(spec.options.model_copy(update={"device": "cpu"}), backend)

    def __call__(self, unit: WorkUnit) -> Iterator[Split]:
        rows, epoch, track = unit.table, unit.epoch, self._spec.tracks[0]
        (requests,) = requests_of(rows, track)
        pin = self._spec.content_versions.get(requests.video.uri)
        video = self._opener.take(requests.video, requests.size, pin)
        try:
            found = index_store.entry_of(requests.video, video)
            entry = index_store.pack(found | {"file_version": video.source.content_version})
            loss = video.index.survey.loss
            samples = select(self._spec, track, requests, video.timeline, loss, epoch).samples
        finally:
            video.close()
        cuts = cuts_for(video.index, samples.frames, self._most_shares)
        shares = shares_of(rows, samples, cuts, self._spec.wants_frames)
        yield Split(entry, shares, take_counts(self._opener.stats))


def cuts_for(index: VideoIndex, frames: Ints, most: int) -> Ints:
    """The keyframes at which later shares start."""
    wanted, keys = np.unique(frames), np.union1d(0, index.keyframes)
    if not len(wanted):
        return wanted
    own_key = keys[np.searchsorted(keys, wanted, side="right") - 1]
    packets = np.minimum(np.diff(wanted, prepend=-1), wanted - own_key + 1)
    height, width = index.survey.picture_size
    seconds = np.cumsum(packets + 1) * (_SECONDS_PER_PICTURE + _SECONDS_PER_PIXEL * height * width)
    count = min(math.ceil(seconds[-1] / SHARE_SECONDS), most)
    cuts = np.unique(own_key[np.searchsorted(seconds, seconds[-1] * np.arange(1, count) / count)])
    later: Ints = cuts[cuts > own_key[0]]
    return later


def shares_of(rows: pa.Table, samples: Samples, cuts: Ints, one_each: bool) -> list[pa.Table]:
    """Row tables that between them ask for each sample once, and for each row's failures."""
    samples = samples[np.lexsort((samples.index, samples.row))]
    share = np.searchsorted(cuts, samples.frames.min(axis=1), side="right")
    # A row's samples stay in order, so that each share has one range of them.
    step = len(cuts) + 1
    place = np.maximum.accumulate(samples.row * step + share)
    firsts = np.flatnonzero(np.diff(place, prepend=-1))
    row, share, start = samples.row[firsts], place[firsts] % step, samples.index[firsts]
    is_first, is_last = np.diff(row, prepend=-1) != 0, np.diff(row, append=-1) != 0
    stop = np.roll(start, -1)
    start[is_first] = 0

    barren = np.setdiff1d(np.arange(len(rows)), row)
    row = np.concatenate([row, barren])
    share, start, stop = (np.pad(each, (0, len(barren))) for each in (share, start, stop))
    is_first, is_last = (
        np.pad(each, (0, len(barren)), constant_values=True) for each in (is_first, is_last)
    )
    table = rows.take(row)
    if not one_each:
        table = with_samples(
            table, pa.array(start, mask=is_first & is_last), pa.array(stop, mask=is_last)
        )
    return [table.take(np.flatnonzero(share == number)) for number in np.unique(share)]


_MOST_SHARES = 256
_SHARES_IN_ALL = 4096


def split_videos(
    spec: JobSpec,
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
    make = partial(Splitter, spec, backend, most)
    units = [
        WorkUnit(f"split-{rows[ROW_ID][0].as_py()}", 1, epoch, formats.to_stream(rows))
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

    def __call__(self, unit: WorkUnit, careful: bool) -> Split | None:
        with self._core:
            if careful:
                return _in_child(self._make, self._timeout, [unit])[0]
            try:
                return _unless_bad(watchdog.watched(self._split(unit), self._timeout))
            except MemoryError:
                os._exit(1)  # The careful way will blame the video, if it is to blame.


def _in_child(
    make: Callable[[], Handler], hang_timeout: float, units: Sequence[WorkUnit]
) -> list[Split | None]:
    with Isolated(make, hang_timeout) as guarded:
        return [_unless_bad(guarded(unit)) for unit in units]


def _unless_bad(attempt: Iterable[Split]) -> Split | None:
    with suppress(VideoError):
        (split,) = attempt
        return split
    return None
