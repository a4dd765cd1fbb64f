"""Groups a manifest's rows by video, and cuts them into work units of about equal cost.

Units depend on the manifest, the options and the videos, and never on the cluster.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raydecode.formats import compacted
from raydecode.manifest import LeRobotManifest, Manifest, Shard
from raydecode.manifest import rows as names
from raydecode.output.layout import unit_name
from raydecode.pipeline.executor import Executor
from raydecode.pipeline.split import split_videos
from raydecode.reader import rng
from raydecode.reader.samples import by_video, videos_at
from raydecode.reader.spec import JobSpec, WorkUnit
from raydecode.stats import Stats, add_counts
from raydecode.storage import content_versions_of, sizes_of
from raydecode.video.index import Floats, Ints

BUCKET_ROWS = 250_000
# Regrouping makes an object for each pair of a task and a bucket.
_MOST_BUCKETS = 1024
_MOST_TASKS = 256

UNIT_BYTES = 128 << 20
_MIXED_VIDEOS = 16
"""A shuffled unit draws on about this many videos."""
_VIDEOS_AT_ONCE = 4096
_FEW_FRAMES = 64
"""A video that gives no more than this is never worth splitting."""
_LEAST_ROWS_IN_A_RUN = 1024


@dataclass(frozen=True)
class Bucket:
    """A piece of a manifest that fits in memory and has all the rows of its videos."""

    number: int
    count: int
    """How many buckets the manifest has."""
    shards: Sequence[Shard] = ()
    """The whole manifest, from which the bucket's rows are picked if it has no ``pieces``."""
    pieces: Sequence[Any] = ()
    """References to the bucket's tables in Ray's object store."""

    def read(self) -> pa.Table:
        if self.pieces:
            from raydecode.pipeline.cluster import result_of

            return pa.concat_tables(result_of(list(self.pieces)))
        tables = (table for shard in self.shards for table in shard.read())
        if self.count > 1:
            tables = (t.filter(_bucket_numbers(t, self.count) == self.number) for t in tables)
        return pa.concat_tables(tables)


def buckets_of(manifest: Manifest, executor: Executor) -> list[Bucket]:
    """On Ray, tasks regroup a large manifest now. Without Ray, each bucket reads it again."""
    rows = BUCKET_ROWS
    if isinstance(manifest, LeRobotManifest):
        rows = min(rows, manifest.rows_in_memory)
    count = min(math.ceil(manifest.num_rows / rows), _MOST_BUCKETS)
    if count == 1 or not executor.uses_ray:
        return [Bucket(number, count, manifest.shards) for number in range(count)]
    from raydecode.pipeline.cluster import result_of, start_tasks

    rows_per_task = max(rows, math.ceil(manifest.num_rows / _MOST_TASKS))
    groups: dict[int, list[Shard]] = {}
    for shard in manifest.shards:
        groups.setdefault(shard.first_row_id // rows_per_task, []).append(shard)
    pieces = []
    for done, *tables in start_tasks(_scatter, ((g, count) for g in groups.values()), count + 1):
        result_of(done)
        pieces.append(tables)
    return [
        Bucket(number, count, (), each) for number, each in enumerate(zip(*pieces, strict=True))
    ]


def video_hashes(rows: pa.Table, camera: int = 0) -> NDArray[np.uint64]:
    """For each row, a number that stands for its video in every process."""
    uris = pc.dictionary_encode(rows[names.of_camera(names.URI, camera)].combine_chunks(), "encode")
    paths = uris.dictionary.cast(pa.binary()).to_pylist()
    digests = b"".join(hashlib.blake2b(path or b"", digest_size=8).digest() for path in paths)
    hashes = np.frombuffer(digests, "<u8")[uris.indices.to_numpy()]
    return rng.mixed(hashes ^ rows[names.OFFSET].to_numpy().astype(np.uint64))


def _bucket_numbers(rows: pa.Table, count: int) -> NDArray[np.int16]:
    return (video_hashes(rows) % np.uint64(count)).astype(np.int16)


def _scatter(shards: Sequence[Shard], count: int) -> list[pa.Table | None]:
    """None, which the driver can fetch to learn of an error, and then each bucket's rows."""
    rows = Bucket(0, 1, shards).read().combine_chunks()
    bucket = _bucket_numbers(rows, count)
    order = np.argsort(bucket, kind="stable")
    bounds = np.searchsorted(bucket[order], np.arange(1, count))
    return [None, *(compacted(rows.take(positions)) for positions in np.split(order, bounds))]


@dataclass(frozen=True)
class Planner:
    spec: JobSpec
    executor: Executor
    unit_bytes: int = UNIT_BYTES
    """The pixels that a unit should give at most."""
    streams: bool = False
    """The units feed a dataset: every epoch is planned anew, and none is stored."""

    @property
    def shuffle(self) -> bool:
        return bool(getattr(self.spec.options, "shuffle", False))

    def units(
        self, bucket: Bucket, epoch: int = 0, stats: Stats | None = None
    ) -> Iterator[WorkUnit]:
        """``stats`` counts the work of indexing large videos."""
        rows = bucket.read().combine_chunks()
        if self.streams:
            rows = self.spec.without_unused_columns(rows)
        if not len(rows):
            return
        videos = self._videos(rows, epoch)
        numbers = itertools.count()
        for first in range(0, len(videos), _VIDEOS_AT_ONCE):
            some = videos[first : first + _VIDEOS_AT_ONCE]
            scale = bucket.count * len(videos) / len(some)
            for table, count, entry in self._cut(rows, some, scale, epoch, stats or Stats()):
                yield WorkUnit(table, epoch, unit_name(bucket.number, next(numbers)), count, entry)

    def _videos(self, rows: pa.Table, epoch: int) -> list[Ints]:
        """Each video's rows: in the order of their frames, or all at random."""
        order, bounds = by_video(rows)
        video = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        seed, row_ids = self.spec.options.seed, rows[names.ROW_ID].to_numpy()
        if self.shuffle:
            place = rng.draws(rng.ROW_ORDER, seed, epoch, row_ids)
        else:
            place = _place_in_video(rows)
        videos = np.split(order[np.lexsort((place[order], video))], bounds[1:-1])
        if self.shuffle:
            draws = rng.draws(rng.VIDEO_ORDER, seed, epoch, row_ids[order[bounds[:-1]]])
            return [videos[at] for at in np.argsort(draws)]
        return videos

    def _cut(
        self, rows: pa.Table, videos: Sequence[Ints], scale: float, epoch: int, stats: Stats
    ) -> Iterator[tuple[pa.Table, int, bytes | None]]:
        """``scale`` is about how many times larger the whole job is than these videos."""
        sizes, is_large = self._sizes(rows, videos, scale)
        large = np.flatnonzero(is_large).tolist()
        tables = [rows.take(videos[at]) for at in large]
        splits = split_videos(self.spec, self.executor, tables, epoch, cached=self.streams)
        segments: list[tuple[pa.Table, int, bytes | None]] = []
        for table, split in zip(tables, splits, strict=True):
            if split is None:
                segments.append((table, 1, None))
            else:
                add_counts(stats, split.stats)
                segments += [(t, int(not n), split.entry) for n, t in enumerate(split.segments)]
        whole = [video for video, is_split in zip(videos, is_large, strict=True) if not is_split]
        versions = self._content_versions(rows, whole)
        tapers = scale == 1 and not self.shuffle
        packed = (
            (_with_versions(rows.take(positions), versions), count, None)
            for positions, count in self._pack(whole, sizes[~is_large], scale * len(videos), tapers)
        )
        if not (self.shuffle and segments):
            # Large videos go first, so that the job doesn't end on one.
            yield from itertools.chain(segments, packed)
            return
        units = [*segments, *packed]
        draws = rng.draws(rng.UNIT_ORDER, self.spec.options.seed, epoch, range(len(units)))
        yield from (units[at] for at in np.argsort(draws))

    def _sizes(
        self, rows: pa.Table, videos: Sequence[Ints], scale: float
    ) -> tuple[Floats, np.ndarray]:
        """The videos' bytes, NaN where unknown, and which are large enough to split."""
        spec = self.spec
        frames_per_row = (spec.samples_per_row or math.inf) * spec.pixel_columns[0].frames
        is_dense = np.array([len(video) * frames_per_row > _FEW_FRAMES for video in videos])
        if spec.has_cameras or (self.shuffle and spec.wants_frames):
            is_dense[:] = False
        found = list(videos_at(rows, np.array([video[0] for video in videos])))
        sizes = np.array([size for _, size, _ in found], np.float64)
        unknown = np.flatnonzero(is_dense & np.isnan(sizes) & [not bad for *_, bad in found])
        asked = [found[at][0] for at in unknown]
        totals = sizes_of((video.uri for video in asked), spec.options.storage_options)
        sizes[unknown] = [totals.get(video.uri, math.nan) - video.offset for video in asked]
        total = np.nansum(sizes) * scale
        large = max(2 << 20, min(total / 16, max(128 << 20, total / 512)))
        return sizes, is_dense & (sizes > large)

    def _content_versions(self, rows: pa.Table, videos: Sequence[Ints]) -> dict[str, str]:
        """Those of the files that several units will read, which must all see one version."""
        if self.spec.has_cameras or self.shuffle:
            return {}
        most = self._run_rows
        firsts = np.array([video[0] for video in videos if len(video) > most], np.int64)
        uris = (video.uri for video, _, problem in videos_at(rows, firsts) if not problem)
        return content_versions_of(uris, self.spec.options.storage_options)

    @property
    def _full_rows(self) -> int:
        return max(1, self.unit_bytes // self.spec.row_bytes)

    @property
    def _run_rows(self) -> int:
        """The most rows of one video that an unshuffled unit takes."""
        # Cutting a video's rows wastes part of a GOP. But cameras are joined in memory.
        return max(self._full_rows, 1 if self.spec.has_cameras else _LEAST_ROWS_IN_A_RUN)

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
        relative_size = (
            np.nan_to_num(sizes / known.mean(), nan=1) if len(known) else np.ones(len(sizes))
        )

        runs = []
        for number, video in enumerate(videos):
            pieces = math.ceil(len(video) / run_rows)
            for at, run in enumerate(np.array_split(video, pieces) if pieces > 1 else [video]):
                cost = max(
                    (1 + relative_size[number] / pieces) / 2 / per_unit, len(run) / full_rows
                )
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


def _with_versions(rows: pa.Table, versions: dict[str, str]) -> pa.Table:
    if not versions:
        return rows
    found = [versions.get(uri) for uri in rows[names.URI].to_pylist()]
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
