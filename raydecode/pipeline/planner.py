"""Cuts a bucket's rows into units of about equal cost.

Units depend on the manifest, the options and the videos, and never on the cluster.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode import formats
from raydecode.manifest import rows as names
from raydecode.output.layout import unit_name
from raydecode.pipeline.buckets import Bucket
from raydecode.pipeline.split_stage import split_videos
from raydecode.pipeline.splitting import Split
from raydecode.pipeline.units import Unit
from raydecode.reader import chance
from raydecode.reader.recipe import Recipe
from raydecode.reader.requests import by_video, videos_at
from raydecode.stats import Stats, add_counts
from raydecode.storage import content_versions_of, sizes_of
from raydecode.video.backends import BackendName
from raydecode.video.index import Floats, Ints

if TYPE_CHECKING:
    from raydecode.pipeline.pool import Pool

UNIT_BYTES = 128 << 20
_MIXED_VIDEOS = 16
"""A shuffled unit draws on about this many videos."""
_VIDEOS_AT_ONCE = 4096
_FEW_FRAMES = 64
"""A video that gives no more than this is never worth splitting."""
_LEAST_ROWS_IN_A_RUN = 1024


@dataclass(frozen=True)
class Planner:
    recipe: Recipe
    backend: Callable[[], BackendName]
    """Called only if a large video has to be indexed."""
    hang_timeout: float
    unit_bytes: int = UNIT_BYTES
    """The pixels that a unit should give at most."""
    shuffle: bool = False
    drops_columns: bool = False
    pool: Pool[Any] | None = None
    """Idle actors that can index the large videos. Only the driver can use them."""

    def units(self, bucket: Bucket, epoch: int = 0, stats: Stats | None = None) -> Iterator[Unit]:
        """``stats`` counts the work of indexing large videos."""
        rows = bucket.read().combine_chunks()
        if self.drops_columns:
            rows = self.recipe.carried(rows)
        if not len(rows):
            return
        videos = self._videos(rows, epoch)
        numbers = itertools.count()
        for first in range(0, len(videos), _VIDEOS_AT_ONCE):
            some = videos[first : first + _VIDEOS_AT_ONCE]
            scale = bucket.count * len(videos) / len(some)
            for table, count, entry in self._cut(rows, some, scale, epoch, stats or Stats()):
                name = unit_name(bucket.number, next(numbers))
                yield Unit(name, count, epoch, formats.to_stream(table), entry)

    def _videos(self, rows: pa.Table, epoch: int) -> list[Ints]:
        """Each video's rows: in the order of their frames, or all at random."""
        order, bounds = by_video(rows)
        video = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        seed, row_ids = self.recipe.options.seed, rows[names.ROW_ID].to_numpy()
        if self.shuffle:
            place = chance.draws(chance.ROW_ORDER, seed, epoch, row_ids)
        else:
            place = _place_in_video(rows)
        videos = np.split(order[np.lexsort((place[order], video))], bounds[1:-1])
        if self.shuffle:
            draws = chance.draws(chance.VIDEO_ORDER, seed, epoch, row_ids[order[bounds[:-1]]])
            return [videos[at] for at in np.argsort(draws)]
        return videos

    def _cut(
        self, rows: pa.Table, videos: Sequence[Ints], scale: float, epoch: int, stats: Stats
    ) -> Iterator[tuple[pa.Table, int, bytes | None]]:
        """``scale`` is about how many times larger the whole job is than these videos."""
        sizes, is_large = self._sizes(rows, videos, scale)
        large = np.flatnonzero(is_large).tolist()
        splits: Iterator[Split | None] = iter(())
        if large:
            tables = [rows.take(videos[at]) for at in large]
            splits = split_videos(
                self.recipe, self.backend(), self.hang_timeout, tables, epoch, self.pool
            )
        shares: list[tuple[pa.Table, int, bytes | None]] = []
        for at, split in zip(large, splits, strict=True):
            if split is None:
                shares.append((rows.take(videos[at]), 1, None))
            else:
                add_counts(stats, split.stats)
                shares += [(t, int(not n), split.entry) for n, t in enumerate(split.shares)]
        whole = [video for video, is_split in zip(videos, is_large, strict=True) if not is_split]
        pins = self._pins(rows, whole)
        tapers = scale == 1 and not self.shuffle
        packed = (
            (_pinned(rows.take(positions), pins), count, None)
            for positions, count in self._pack(whole, sizes[~is_large], scale * len(videos), tapers)
        )
        if not (self.shuffle and shares):
            # Large videos go first, so that the job doesn't end on one.
            yield from itertools.chain(shares, packed)
            return
        units = [*shares, *packed]
        draws = chance.draws(chance.UNIT_ORDER, self.recipe.options.seed, epoch, range(len(units)))
        yield from (units[at] for at in np.argsort(draws))

    def _sizes(
        self, rows: pa.Table, videos: Sequence[Ints], scale: float
    ) -> tuple[Floats, np.ndarray]:
        """The videos' bytes, NaN where unknown, and which are large enough to split."""
        recipe = self.recipe
        frames_per_row = (recipe.samples_per_row or math.inf) * recipe.tracks[0].frames
        is_dense = np.array([len(video) * frames_per_row > _FEW_FRAMES for video in videos])
        if recipe.has_cameras or (self.shuffle and recipe.wants_frames):
            is_dense[:] = False
        found = list(videos_at(rows, np.array([video[0] for video in videos])))
        sizes = np.array([size for _, size, _ in found], np.float64)
        unknown = np.flatnonzero(is_dense & np.isnan(sizes) & [not bad for *_, bad in found])
        asked = [found[at][0] for at in unknown]
        totals = sizes_of((video.uri for video in asked), recipe.options.storage_options)
        sizes[unknown] = [totals.get(video.uri, math.nan) - video.offset for video in asked]
        total = np.nansum(sizes) * scale
        large = max(2 << 20, min(total / 16, max(128 << 20, total / 512)))
        return sizes, is_dense & (sizes > large)

    def _pins(self, rows: pa.Table, videos: Sequence[Ints]) -> dict[str, str]:
        """Those of the files with so many rows that several units will read them."""
        if self.recipe.has_cameras or self.shuffle:
            return {}
        most = self._run_rows
        firsts = np.array([video[0] for video in videos if len(video) > most], np.int64)
        uris = (video.uri for video, _, problem in videos_at(rows, firsts) if not problem)
        return content_versions_of(uris, self.recipe.options.storage_options)

    @property
    def _full_rows(self) -> int:
        return max(1, self.unit_bytes // self.recipe.row_bytes)

    @property
    def _run_rows(self) -> int:
        """The most rows of one video that an unshuffled unit takes."""
        # Cutting a video's rows wastes part of a GOP. But cameras are joined in memory.
        return max(self._full_rows, 1 if self.recipe.has_cameras else _LEAST_ROWS_IN_A_RUN)

    def _pack(
        self, videos: Sequence[Ints], sizes: Floats, job_videos: float, tapers: bool
    ) -> Iterator[tuple[Ints, int]]:
        """Each unit's rows, and how many videos begin in it."""
        if not videos:
            return
        # Enough videos to hide a store's latency and fill a part, and enough units to share out.
        per_unit = min(max(min(math.sqrt(job_videos) / 1.5, 16), job_videos / 1024, 1), 256)
        full_rows, run_rows = self._full_rows, self._run_rows
        if self.shuffle:
            per_unit = max(per_unit, min(_MIXED_VIDEOS, job_videos))
            run_rows = max(1, full_rows // int(min(_MIXED_VIDEOS, job_videos)))
        known = sizes[sizes > 0]
        bulk = np.nan_to_num(sizes / known.mean(), nan=1) if len(known) else np.ones(len(sizes))

        runs = []
        for number, video in enumerate(videos):
            pieces = math.ceil(len(video) / run_rows)
            for at, run in enumerate(np.array_split(video, pieces) if pieces > 1 else [video]):
                cost = max((1 + bulk[number] / pieces) / 2 / per_unit, len(run) / full_rows)
                # Shuffled, every video's runs are spread evenly over the epoch.
                when = (at + (number + 0.5) / len(videos)) / pieces if self.shuffle else 0
                runs.append((when, run, min(cost, 1 / 8) if self.shuffle else cost, not at))
        runs.sort(key=lambda run: run[0])

        held: list[Ints] = []
        fullness, count = 0.0, 0
        left = sum(cost for _, _, cost, _ in runs) if tapers else math.inf
        for _, run, cost, is_first in runs:
            # The last units shrink, so that the actors end together.
            if held and fullness + cost / 2 > min(1, max(left / 4, 1 / 8)):
                yield np.concatenate(held), count
                held, fullness, count, left = [], 0.0, 0, left - fullness
            held.append(run)
            fullness, count = fullness + cost, count + is_first
        yield np.concatenate(held), count


def _pinned(rows: pa.Table, pins: dict[str, str]) -> pa.Table:
    if not pins:
        return rows
    found = [pins.get(uri) for uri in rows[names.URI].to_pylist()]
    return names.with_content_versions(rows, pa.array(found, pa.string()))


def _place_in_video(rows: pa.Table) -> Floats:
    """A number that sorts one video's rows by the frames that they want."""
    place = np.zeros(len(rows))
    for name in (names.START, names.TIMESTAMP, names.FRAME_INDEX):
        column = rows[name]
        if column.null_count < len(column):
            values = column if name == names.START else pc.list_element(column, 0)
            place = np.where(column.is_valid(), values.to_numpy(), place)
    return place
