"""Groups a bucket's rows by video, and cuts them into work units of about equal cost.

Units depend on the manifest, the options and the videos, and never on the cluster.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest import row_sizes
from raydecode.manifest import rows as names
from raydecode.manifest.table_videos import NEIGHBOURS
from raydecode.output import layout
from raydecode.output.plan import redacted, save_units, saved_video_counts
from raydecode.reader import rng
from raydecode.reader.requests import WorkUnit, by_video, videos_at
from raydecode.reader.spec import JobSpec
from raydecode.runtime.buckets import Bucket, is_in_table, video_hashes
from raydecode.runtime.executor import Executor
from raydecode.runtime.split import Split, split_videos
from raydecode.stats import Stats, add_counts
from raydecode.storage import VideoRef
from raydecode.storage.folder import Folder
from raydecode.storage.urls import may_be_unreachable
from raydecode.video.index.model import Floats, Ints

UNIT_BYTES = 128 << 20
UNIT_ROW_BYTES = 16 << 20
"""About the most that a unit's manifest rows take."""
_MIXED_VIDEOS = 16
"""A shuffled unit mixes about this many videos, or more."""
_FEW_VIDEOS = 1024
"""A shuffled job of no more videos than this splits them, to mix their samples."""
_MANY_UNITS, _MOST_GROWTH = 8192, 8
"""A job that would have more units has larger ones, so that a driver feeds more cores."""
_VIDEOS_AT_ONCE = 4096
_FEW_FRAMES = 64
"""A video that gives no more than this is never worth splitting."""
_LEAST_ROWS_IN_A_RUN = 1024
_REQUESTS = [names.ROW_ID, *names.REQUEST_SCHEMA.names]


@dataclass(frozen=True)
class _Batch:
    """Rows that are planned together."""

    rows: pa.Table
    nbytes: Ints
    """Of each row."""
    is_whole: bool
    """Otherwise its videos may have rows in other batches."""
    versions: dict[str, str] = field(repr=False)
    """By URI, the content versions that its bucket's units must find."""


class _Draft(NamedTuple):
    """A unit before it is given its rows."""

    positions: Ints
    videos: int
    entries: Mapping[bytes, bytes] = {}
    """Of segments: their videos' index entries by key."""
    requests: pa.Table | None = None


@dataclass(frozen=True)
class Planner:
    """Cuts buckets into work units: it packs small videos together, and splits large ones."""

    spec: JobSpec
    executor: Executor
    unit_bytes: int = UNIT_BYTES
    """The pixels that a unit should give at most, before any `_growth`."""
    streams: bool = False
    """The units feed a dataset: every epoch is planned anew, and none is stored."""
    is_ordered: bool = False
    """The dataset gives each unit's blocks before the next unit's."""

    @property
    def shuffle(self) -> bool:
        return bool(getattr(self.spec.options, "shuffle", False))

    def units(
        self, bucket: Bucket, epoch: int = 0, stats: Stats | None = None
    ) -> Iterator[WorkUnit]:
        """Yields a bucket's work units. ``stats`` counts the work of indexing large videos."""
        names_left = (layout.unit_name(bucket.number, number) for number in itertools.count())
        stats, versions, seen = stats or Stats(), dict[str, str](), set[VideoRef]()
        for rows, is_whole in bucket.batches():
            if self.streams:
                rows = self.spec.without_unused_columns(rows)
            batch = _Batch(rows, row_sizes.row_bytes(rows), is_whole, versions)
            for positions, count, entries, requests in self._drafts(batch, bucket, epoch, stats):
                table = rows.take(positions)
                if not is_whole:
                    count = _count_new_videos(table, seen)
                if requests is not None:
                    for name in (names.SAMPLE_START, names.SAMPLE_STOP):
                        if name in requests.schema.names:
                            table = table.append_column(name, requests[name])
                if not (entries and is_whole):
                    table = _with_versions(table, versions, self.spec)
                unit = WorkUnit(table, epoch, next(names_left), count)
                if self.shuffle:
                    yield replace(unit, entries=entries)
                else:
                    yield replace(unit, entry=next(iter(entries.values()), None))
            del rows, batch  # Before the next are read.

    def _drafts(self, batch: _Batch, bucket: Bucket, epoch: int, stats: Stats) -> Iterator[_Draft]:
        """Yields the drafts of a batch's units, a few thousand videos at a time."""
        videos = self._videos(batch.rows, epoch)
        for first in range(0, len(videos), _VIDEOS_AT_ONCE):
            some = videos[first : first + _VIDEOS_AT_ONCE]
            yield from self._cut(batch, some, bucket.count * len(videos) / len(some), epoch, stats)

    def _videos(self, rows: pa.Table, epoch: int) -> list[Ints]:
        """The positions of each video's rows: in the order of their frames, or shuffled."""
        order, bounds = by_video(rows)
        video = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        seed, row_ids = self.spec.options.seed, rows[names.ROW_ID].to_numpy()
        if self.shuffle:
            place = rng.draws(rng.ROW_ORDER, seed, epoch, row_ids)
        else:
            place = _place_in_video(rows)
        videos = np.split(order[np.lexsort((place[order], video))], bounds[1:-1])
        if self.shuffle:
            firsts = order[bounds[:-1]]
            draws = rng.draws(rng.VIDEO_ORDER, seed, epoch, row_ids[firsts])
            if self.spec.table_videos:
                runs = rng.draws(rng.VIDEO_ORDER, seed, epoch, video_hashes(rows)[firsts])
                draws = np.where(is_in_table(rows)[firsts], runs, draws)
            return [videos[at] for at in np.argsort(draws, kind="stable")]
        return videos

    def _cut(
        self, batch: _Batch, videos: Sequence[Ints], scale: float, epoch: int, stats: Stats
    ) -> Iterator[_Draft]:
        """Yields drafts of units: segments of the large videos, and packs of the others.

        ``scale`` is about how many times larger the whole job is than these videos.
        """
        # The user's columns stay behind, as a row is repeated in each of its segments.
        rows = batch.rows.select(_REQUESTS)
        sizes, is_large = self._sizes(rows, videos, scale)
        large = list(itertools.compress(videos, is_large))
        tables = [rows.take(video) for video in large]
        # The cache is the cluster's, and goes by a video's name alone.
        cached = self.streams and self.spec.options.stream_index is None
        most_bytes = self.unit_bytes // _MIXED_VIDEOS if self.shuffle else None
        splits = split_videos(
            self.spec, self.executor, tables, epoch, cached=cached, segment_bytes=most_bytes
        )
        segments: list[_Draft] = []
        for video, split in zip(large, splits, strict=True):
            if split:
                add_counts(stats, split.stats)
            segments += _segments(batch, video, split)
        whole = [video for video, is_split in zip(videos, is_large, strict=True) if not is_split]
        self._find_content_versions(batch, whole if batch.is_whole else videos)
        tapers = scale == 1 and batch.is_whole and not self.shuffle
        packs = self._pack(whole, sizes[~is_large], batch.nbytes, scale * len(videos), tapers)
        packed = itertools.starmap(_Draft, packs)
        if not (self.shuffle and segments):
            # Large videos go first, so that the job doesn't end on one.
            yield from itertools.chain(segments, packed)
            return
        units = [*self._mixed(segments, epoch, batch.nbytes), *packed]
        draws = rng.draws(rng.UNIT_ORDER, self.spec.options.seed, epoch, range(len(units)))
        yield from (units[at] for at in np.argsort(draws))

    def _mixed(self, segments: Sequence[_Draft], epoch: int, nbytes: Ints) -> Iterator[_Draft]:
        """Units of several segments each, from anywhere in any of the videos."""
        yield from (each for each in segments if each.requests is None)
        draws = rng.draws(rng.SEGMENT_ORDER, self.spec.options.seed, epoch, range(len(segments)))
        drawn = [segments[at] for at in np.argsort(draws) if segments[at].requests is not None]
        least = UNIT_ROW_BYTES // _MIXED_VIDEOS
        sizes = np.array([max(nbytes[each.positions].sum(), least) for each in drawn], np.int64)
        for run in row_sizes.runs(sizes, UNIT_ROW_BYTES):
            yield _Draft(
                np.concatenate([each.positions for each in drawn[run]]),
                sum(each.videos for each in drawn[run]),
                {key: entry for each in drawn[run] for key, entry in each.entries.items()},
                pa.concat_tables([each.requests for each in drawn[run]]),
            )

    def _sizes(
        self, rows: pa.Table, videos: Sequence[Ints], scale: float
    ) -> tuple[Floats, np.ndarray]:
        """The videos' bytes, NaN where unknown, and which are large enough to split."""
        spec = self.spec
        frames_per_row = (spec.samples_per_row or math.inf) * spec.pixel_columns[0].frames
        is_dense = np.array([len(video) * frames_per_row > _FEW_FRAMES for video in videos])
        if (
            spec.has_cameras
            or (self.shuffle and spec.wants_frames)
            or spec.options.compares_samples
        ):
            is_dense[:] = False
        found = list(videos_at(rows, np.array([video[0] for video in videos])))
        is_dense &= [video.is_in_file for video, *_ in found]
        if self.streams:  # A task that is retried must plan the same units, whichever hosts answer.
            is_dense &= [
                not may_be_unreachable(video.uri, spec.storage.witnesses) for video, *_ in found
            ]
        sizes = np.array([size for _, size, _ in found], np.float64)
        unknown = np.flatnonzero(is_dense & np.isnan(sizes) & [not bad for *_, bad in found])
        asked = [found[at][0] for at in unknown]
        uris = (video.uri for video in asked)
        totals = spec.storage.sizes_of(uris)
        sizes[unknown] = [totals.get(video.uri, math.nan) - video.offset for video in asked]
        total = np.nansum(sizes) * scale
        large = max(2 << 20, min(total / 16, max(128 << 20, total / 512)))
        if self.shuffle and scale * len(videos) <= _FEW_VIDEOS:
            gives_much = [
                not spec.samples_per_row
                or (
                    spec.samples_per_row > 1
                    and len(video) * spec.row_bytes > self.unit_bytes // _MIXED_VIDEOS
                )
                for video in videos
            ]
            return sizes, is_dense & (sizes > np.where(gives_much, 2 << 20, large))
        return sizes, is_dense & (sizes > large)

    def _find_content_versions(self, batch: _Batch, videos: Sequence[Ints]) -> None:
        """Notes the version of each file that several units may read, so that all see the same."""
        if batch.is_whole:
            batch.versions.clear()
        if self.shuffle:
            return
        if self.spec.has_cameras:
            columns = (names.of_camera(names.URI, n) for n in range(len(self.spec.pixel_columns)))
            files = {uri for name in columns for uri in batch.rows[name].unique().to_pylist()}
            batch.versions.update(
                self.spec.storage.content_versions_of(files - batch.versions.keys())
            )
            return
        most = self._run_rows if batch.is_whole else 0
        firsts = [
            video[0]
            for video in videos
            if len(video) > most or batch.nbytes[video].sum() > UNIT_ROW_BYTES
        ]
        found = videos_at(batch.rows, np.array(firsts, np.int64))
        uris = {video.uri for video, _, problem in found if video.is_in_file and not problem}
        uris -= batch.versions.keys()
        batch.versions.update(self.spec.storage.content_versions_of(uris))

    @property
    def _full_rows(self) -> int:
        return max(1, self.unit_bytes // self.spec.row_bytes)

    @property
    def _run_rows(self) -> int:
        """The most rows of one video that an unshuffled unit takes."""
        # Cutting a video's rows wastes part of a GOP. But cameras are joined in memory.
        return max(self._full_rows, 1 if self.spec.has_cameras else _LEAST_ROWS_IN_A_RUN)

    def _growth(self, units: float, has_runs: bool) -> float:
        """How many times the usual work a unit has. It then gives several parts or blocks.

        ``has_runs`` says that some video's rows are cut into several runs.
        """
        if self.is_ordered:  # All but the oldest unit's blocks would wait in the object store.
            return 1
        if self.shuffle and has_runs:  # Those that met in a unit would come out together.
            return 1
        return min(max(units / _MANY_UNITS, 1), _MOST_GROWTH)

    def _pack(
        self, videos: Sequence[Ints], sizes: Floats, nbytes: Ints, job_videos: float, tapers: bool
    ) -> Iterator[tuple[Ints, int]]:
        """Packs videos into units of about equal cost. Yields each unit's rows, and how many
        videos begin in it. With ``tapers``, the last units are smaller."""
        if not videos:
            return
        # Enough videos to hide a store's latency and fill a part, and enough units to share out.
        per_unit = min(max(min(math.sqrt(job_videos) / 1.5, 16), job_videos / 1024, 1), 256)
        if self.spec.table_videos:
            per_unit = max(per_unit, min(NEIGHBOURS, job_videos / 16))
        full_rows, run_rows, run_bytes = self._full_rows, self._run_rows, UNIT_ROW_BYTES
        if self.shuffle:
            per_unit = max(per_unit, min(_MIXED_VIDEOS, job_videos))
            run_rows = max(1, full_rows // _MIXED_VIDEOS)
            run_bytes //= int(min(_MIXED_VIDEOS, job_videos))
        rows_a_video = sum(map(len, videos)) / len(videos)
        units = job_videos * max(1 / per_unit, rows_a_video / full_rows)
        growth = self._growth(units, has_runs=max(map(len, videos)) > run_rows)
        per_unit, full_rows = per_unit * growth, int(full_rows * growth)
        known = sizes[sizes > 0]
        relative_size = (
            np.nan_to_num(sizes / known.mean(), nan=1) if len(known) else np.ones(len(sizes))
        )

        runs = []
        for number, video in enumerate(videos):
            pieces = math.ceil(len(video) / run_rows)
            cut = np.array_split(video, pieces) if pieces > 1 else [video]
            if nbytes[video].sum() > run_bytes:
                cut = [run[part] for run in cut for part in row_sizes.runs(nbytes[run], run_bytes)]
                pieces = len(cut)
            for at, run in enumerate(cut):
                cost = max(
                    (1 + relative_size[number] / pieces) / 2 / per_unit, len(run) / full_rows
                )
                # Shuffled, every video's runs are spread evenly over the epoch.
                when = (at + (number + 0.5) / len(videos)) / pieces if self.shuffle else 0
                cost = min(cost, 1 / 8 / growth) if self.shuffle else cost
                runs.append((when, run, max(cost, nbytes[run].sum() / UNIT_ROW_BYTES), not at))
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


def _segments(batch: _Batch, video: Ints, split: Split | None) -> Iterator[_Draft]:
    """A large video's units. It stays whole if it couldn't be indexed, unless its rows are long."""
    row_ids, count = batch.rows[names.ROW_ID].to_numpy(), 1
    for segment in split.segments if split else [None]:
        positions = video if segment is None else np.searchsorted(row_ids, segment[names.ROW_ID])
        for run in row_sizes.runs(batch.nbytes[positions], UNIT_ROW_BYTES):
            requests = None if segment is None else segment[run]
            yield _Draft(positions[run], count, {split.key: split.entry} if split else {}, requests)
            count = 0


def _count_new_videos(rows: pa.Table, seen: set[VideoRef]) -> int:
    """How many of the rows' videos aren't in ``seen``. They are added to it."""
    before, (order, bounds) = len(seen), by_video(rows)
    seen.update(video for video, *_ in videos_at(rows, order[bounds[:-1]]))
    return len(seen) - before


def _with_versions(rows: pa.Table, versions: dict[str, str], spec: JobSpec) -> pa.Table:
    name = names.CAMERA_VERSION if spec.has_cameras else names.CONTENT_VERSION
    for camera in range(len(spec.pixel_columns)) if versions else ():
        found = [versions.get(uri) for uri in rows[names.of_camera(names.URI, camera)].to_pylist()]
        rows = rows.append_column(names.of_camera(name, camera), pa.array(found, pa.string()))
    return rows


def _place_in_video(rows: pa.Table) -> Floats:
    """A number that sorts one video's rows by the frames that they want."""
    place = np.zeros(len(rows))
    for name in (names.START, names.TIMESTAMP, names.FRAME_INDEX):
        column = rows[name]
        if column.null_count < len(column):
            values = column if name == names.START else pc.list_element(column, 0)
            place = np.where(column.is_valid(), values.to_numpy(), place)
    return place


def save_plan(
    folder: Folder, run: str, planner: Planner, buckets: list[Bucket], stats: Stats
) -> dict[str, int]:
    """Plans the buckets that have no plan yet. Gives the totals for the run's record."""
    if len(buckets) == 1:
        counts = [_save_bucket(folder, run, planner, buckets[0])]
    else:
        calls = ((folder, run, planner, bucket) for bucket in buckets)
        counts = list(planner.executor.run_tasks(_save_bucket, calls))
    unit_counts, video_counts, taken = zip(*counts, strict=True)
    for each in taken:
        add_counts(stats, each)
    return {"buckets": len(buckets), "units": sum(unit_counts), "videos": sum(video_counts)}


def _save_bucket(
    folder: Folder, run: str, planner: Planner, bucket: Bucket
) -> tuple[int, int, Stats]:
    """Plans and stores a bucket, unless that is done. Gives its counts of units and videos."""
    name, stats = layout.plan_name(run, bucket.number), Stats()
    try:
        with folder.open(name):
            pass
    except FileNotFoundError:
        save_units(folder, name, map(redacted, planner.units(bucket, stats=stats)), bucket.count)
    videos = saved_video_counts(folder, name)  # Another writer's, if that came first.
    return len(videos), sum(videos), stats
