"""Splits a large video's samples into segments at keyframes, so that several actors share it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from raydecode.errors import VideoError
from raydecode.manifest.rows import with_samples
from raydecode.reader.opener import Opener
from raydecode.reader.requests import WorkUnit, requests_of, videos_at
from raydecode.reader.samples import Samples
from raydecode.reader.spec import JobSpec
from raydecode.reader.stages.select import selection_of
from raydecode.reader.stages.stage import Reading
from raydecode.runtime.executor import Executor
from raydecode.runtime.guard import CrashGuard, Protection
from raydecode.stats import Stats, take_counts
from raydecode.storage import versioned
from raydecode.stores import index_store
from raydecode.video.index.model import LOG, Ints, VideoIndex
from raydecode.video.index.plan import decoding_seconds

SEGMENT_SECONDS = 1.0
"""About how long a segment should take, by `decoding_seconds`."""
_MOST_SEGMENTS = 256
_SEGMENTS_IN_ALL = 4096
_SMALL_SEGMENTS = 16
"""How many times as many a video may have, if they are to be mixed."""
_VIDEOS_PER_TASK = 8
_USUAL_GOP = 30
"""Assumed for a log whose keyframes aren't known. A wrong cut only decodes some frames twice."""

_LargeVideo = tuple[pa.Table, bytes | None]
"""Its rows, and its index entry from an earlier epoch."""


@dataclass(frozen=True)
class Split:
    key: bytes
    segments: list[pa.Table]
    entry: bytes
    """The video's index entry, with the content version that every segment must find."""
    file_version: str
    """What an index entry normally has in that place."""
    stats: Stats
    """What indexing the video took."""


def split_videos(
    spec: JobSpec,
    executor: Executor,
    videos: Sequence[pa.Table],
    epoch: int,
    *,
    cached: bool,
    segment_bytes: int | None = None,
) -> list[Split | None]:
    """None for a video that can't be indexed: the worker that gets it whole will say why.

    With ``cached``, the indexes are kept for the next epoch. ``segment_bytes`` asks for segments
    that give about so many bytes of pixels, where keyframes allow.
    """
    if not videos:
        return []
    first = np.zeros(1, np.int64)
    keys = [index_store.key_of(next(videos_at(rows, first))[0]) for rows in videos]
    known = executor.exchange_with_cache(keys, {}) if cached else {}
    given = [
        (versioned.compacted(rows), known.get(k)) for rows, k in zip(videos, keys, strict=True)
    ]
    most = min(_MOST_SEGMENTS, max(2, _SEGMENTS_IN_ALL // len(videos)))
    most *= _SMALL_SEGMENTS if segment_bytes else 1
    # A task starts a process, so it takes several videos if there are more of them than CPUs.
    step = min(math.ceil(len(videos) / executor.cpus()), _VIDEOS_PER_TASK)
    protection = Protection.ISOLATED if executor.is_guarded else Protection.NONE
    make = partial(_Splitter, spec, epoch, most, segment_bytes)
    task = partial(_split_each, make, executor.options.hang_timeout, protection)
    calls = ([given[at : at + step]] for at in range(0, len(given), step))
    splits = [split for some in executor.run_tasks(task, calls) for split in some]
    if cached:
        pairs = zip(keys, splits, strict=True)
        new = {key: _as_stored(each) for key, each in pairs if each and not each.stats.index_hits}
        executor.exchange_with_cache([], new)
    return splits


def _as_stored(split: Split) -> bytes:
    entry = index_store.unpack(split.entry) or {}
    return index_store.pack(entry | {"file_version": split.file_version})


def _split_each(
    make: Callable[[], _Splitter],
    hang_timeout: float,
    protection: Protection,
    videos: Sequence[_LargeVideo],
) -> list[Split | None]:
    with closing(CrashGuard(make, hang_timeout)) as guard:
        results = guard.one_result_each(protection, videos)
        return [None if isinstance(result, VideoError) else result for result in results]


class _Splitter:
    def __init__(
        self, spec: JobSpec, epoch: int, most_segments: int, segment_bytes: int | None
    ) -> None:
        self._segment_bytes = segment_bytes
        self._spec = spec
        self._epoch = epoch
        self._most = most_segments
        self._opener = Opener(
            spec.options.model_copy(update={"device": "cpu"}), spec.backend, spec.storage
        )
        self.stats, self.close = self._opener.stats, self._opener.close

    def __call__(self, videos: Sequence[_LargeVideo]) -> Iterator[Iterator[Split]]:
        return (self._split(*video) for video in videos)

    def _split(self, rows: pa.Table, known: bytes | None) -> Iterator[Split]:
        spec, (requests,) = self._spec, requests_of(rows)
        version, hint = spec.content_versions.get(requests.video.uri), index_store.unpack(known)
        with closing(self._opener.take(requests.video, requests.size, version, hint=hint)) as video:
            entry = index_store.entry_of(requests.video, video)
            packed = index_store.pack(entry | {"file_version": video.source.content_version})
            reading = Reading(spec, WorkUnit(rows, self._epoch), spec.pixel_columns[0], self.stats)
            samples = selection_of(reading.of(requests, video)).samples
        least = int(samples.length.sum()) * spec.frame_bytes // (self._segment_bytes or 1 << 62)
        cuts = cuts_for(video.index, samples.frames, self._most, least)
        segments = segments_of(rows, samples, cuts, spec.wants_frames)
        yield Split(
            index_store.key_of(requests.video),
            segments,
            packed,
            video.source.version,
            take_counts(self.stats),
        )


def cuts_for(index: VideoIndex, frames: Ints, most: int, least: int = 1) -> Ints:
    """The keyframes at which later segments start."""
    wanted, keys = np.unique(frames), np.union1d(0, index.keyframes)
    if not len(wanted):
        return wanted
    if index.survey.stream.container == LOG and not index.survey.inspected:
        keys = np.arange(0, index.num_frames, _USUAL_GOP)
    own_key = keys[np.searchsorted(keys, wanted, side="right") - 1]
    packets = np.minimum(np.diff(wanted, prepend=-1), wanted - own_key + 1)
    seconds = np.cumsum(packets + 1) * decoding_seconds(index.survey.picture_size)
    count = min(max(math.ceil(seconds[-1] / SEGMENT_SECONDS), least), most)
    cuts = np.unique(own_key[np.searchsorted(seconds, seconds[-1] * np.arange(1, count) / count)])
    later: Ints = cuts[cuts > own_key[0]]
    return later


def segments_of(rows: pa.Table, samples: Samples, cuts: Ints, one_each: bool) -> list[pa.Table]:
    """Row tables that between them ask for each sample once, and for each row's failures."""
    samples = samples[np.lexsort((samples.index, samples.row))]
    segment = np.searchsorted(cuts, samples.frames.min(axis=1), side="right")
    # A row's samples stay in order, so that each segment has one range of them.
    step = len(cuts) + 1
    place = np.maximum.accumulate(samples.row * step + segment)
    firsts = np.flatnonzero(np.diff(place, prepend=-1))
    row, segment, start = samples.row[firsts], place[firsts] % step, samples.index[firsts]
    is_first, is_last = np.diff(row, prepend=-1) != 0, np.diff(row, append=-1) != 0
    stop = np.roll(start, -1)
    start[is_first] = 0

    empty_rows = np.setdiff1d(np.arange(len(rows)), row)
    row = np.concatenate([row, empty_rows])
    segment, start, stop = (np.pad(each, (0, len(empty_rows))) for each in (segment, start, stop))
    is_first, is_last = (
        np.pad(each, (0, len(empty_rows)), constant_values=True) for each in (is_first, is_last)
    )
    table = rows.take(row)
    if not one_each:
        table = with_samples(
            table, pa.array(start, mask=is_first & is_last), pa.array(stop, mask=is_last)
        )
    return [table.take(np.flatnonzero(segment == number)) for number in np.unique(segment)]
