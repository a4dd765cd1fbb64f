"""The `build_index` job: the driver's side, and the worker that indexes a unit's videos."""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pyarrow as pa

from raydecode.errors import RunError, VideoError
from raydecode.manifest import LeRobotManifest, Manifest
from raydecode.manifest import rows as names
from raydecode.options.models import ClusterOptions
from raydecode.output.status import INDEX_ERRORS, BadVideo, error_row
from raydecode.reader.opener import frame_source
from raydecode.reader.requests import WorkUnit, by_video, videos_at
from raydecode.reader.spec import manifest_of, storage_for
from raydecode.runtime.buckets import Bucket, buckets_of
from raydecode.runtime.executor import Executor, UnitSource, executor_for
from raydecode.runtime.guard import CrashGuard, Protection
from raydecode.stats import ProgressTracker, Report, Stats, Watch, add_counts
from raydecode.storage import Storage, VideoRef, versioned
from raydecode.storage.folder import Folder
from raydecode.storage.urls import Location, is_local
from raydecode.stores import index_store
from raydecode.stores.index_store import Entry, StoredIndexes
from raydecode.video.decode.backends import BackendName, build_of

_COLUMNS = (names.URI, names.OFFSET, names.LENGTH, names.SIZE, names.PROBLEM)
_THREADS = 8

_Video = tuple[VideoRef, int | None, str | None]
"""A video, its size if known, and what is wrong with its row."""
_Indexed = tuple[Entry | None, Stats]
"""A video's new entry, or None if the stored one still holds."""


def run_indexing(
    source: object,
    index: Location,
    options: ClusterOptions,
    watch: Watch = None,
    quiet: bool = False,
) -> Report:
    began, folder = time.perf_counter(), Folder(index, options.storage_options)
    manifest = manifest_of(source, options).select(())
    executor = executor_for(options, manifest, folder.location, quiet=quiet)
    report = Report(str(folder))
    bad: list[BadVideo] = []
    with folder.claimed():
        if (stored := folder.read_json(INDEX_ERRORS)) is not None:  # It will be replaced.
            versioned.check_header(stored, versioned.INDEX_FORMAT, f"{folder}/{INDEX_ERRORS}")
        index_store.update_directory(folder)  # An interrupted build's parts count too.
        report.backend = backend = executor.start()
        sources = video_units(manifest, executor)
        counts = [unit.videos for units in sources for unit in units()]
        report.units, report.videos = len(counts), sum(counts)
        progress = ProgressTracker(report, watch)
        progress.start(report.units, report.videos)
        make_worker = partial(
            _IndexWorker, folder, options, backend, storage_for(manifest, options)
        )
        with closing(executor.run_units(make_worker, sources, len(counts))) as results:
            for node, (errors, stats) in results:
                bad += errors
                executor.publish(stats)
                progress.add(node, stats, stats.videos, len(errors))
        index_store.update_directory(folder)
        bad.sort(key=lambda each: (each.video.uri, each.video.offset))
        rows = [error_row(each, 1) for each in bad]
        folder.write_json(
            INDEX_ERRORS, {**versioned.header(versioned.INDEX_FORMAT), "videos": rows}
        )
        sizes = [size for name, size in folder.sizes().items() if index_store.LAYOUT.is_part(name)]
    report.parts, report.bytes_written = len(sizes), sum(sizes)
    report.errors, report.first_error = len(bad), bad[0].message if bad else None
    report.errors_by_kind = dict(Counter(each.kind for each in bad).most_common())
    report.videos_whole, report.videos_failed = report.videos - report.errors, report.errors
    report.videos_by_error = dict(report.errors_by_kind)
    report.frames, report.seconds = report.stats.frames, time.perf_counter() - began
    if report.errors == report.videos:
        raise RunError(f"no video could be indexed. The first error: {report.first_error}")
    return report


def video_units(manifest: Manifest, executor: Executor) -> list[UnitSource]:
    """Units that have a row for each of the manifest's videos, whatever its rows ask of them."""
    cameras = len(manifest.cameras) if isinstance(manifest, LeRobotManifest) else 1
    return [partial(_units, bucket, cameras) for bucket in buckets_of(manifest, executor)]


def _units(bucket: Bucket, cameras: int) -> Iterator[WorkUnit]:
    found = [[_distinct_videos(rows, n) for n in range(cameras)] for rows, _ in bucket.batches()]
    if not found:
        return
    videos = pa.concat_tables(
        _distinct_videos(pa.concat_tables(tables), 0) for tables in zip(*found, strict=True)
    )
    step = min(max(1, math.isqrt(len(videos) * bucket.count)), 256)
    for first in range(0, len(videos), step):
        some = videos.slice(first, step)
        yield WorkUnit(some, name=f"{bucket.number}-{first}", videos=len(some))


def _distinct_videos(rows: pa.Table, camera: int) -> pa.Table:
    own = (names.URI, names.PROBLEM)
    columns = [rows[names.of_camera(name, camera) if name in own else name] for name in _COLUMNS]
    table = pa.table(columns, _COLUMNS)
    order, bounds = by_video(table)
    return table.take(order[bounds[:-1]])


class _IndexWorker:
    def __init__(
        self, folder: Folder, options: ClusterOptions, backend: BackendName, storage: Storage
    ) -> None:
        self._folder = folder
        make = partial(_Indexer, folder, options, backend, storage)
        self._guard = CrashGuard(make, options.hang_timeout)
        self._core = threading.Lock()

    def __call__(
        self, unit: WorkUnit, protection: Protection
    ) -> Iterator[tuple[list[BadVideo], Stats]]:
        videos = list(videos_at(unit.rows, np.arange(unit.videos)))
        with self._core:
            results = list(self._guard.one_result_each(protection, videos))
        stats, errors, entries = Stats(videos=len(videos)), [], []
        for (video, *_), result in zip(videos, results, strict=True):
            if isinstance(result, VideoError):
                message = str(result.of(video))
                errors.append(BadVideo(video, None, result.kind, message, is_counted=False))
            else:
                add_counts(stats, result[1])
                entries += [result[0]] if result[0] else []
        stats.errors = len(errors)
        index_store.write_parts(self._folder, entries)
        yield errors, stats

    def close(self) -> None:
        self._guard.close()


class _Indexer:
    def __init__(
        self, folder: Folder, options: ClusterOptions, backend: BackendName, storage: Storage
    ) -> None:
        self._storage, self._options = storage, options
        self.stats = Stats()  # Unused: threads share this, so each video brings its own.
        self._stored = StoredIndexes(folder)
        self._backend = backend
        self._build = build_of(backend)
        self._threads = ThreadPoolExecutor(_THREADS, "raydecode-index")

    def __call__(self, videos: Sequence[_Video]) -> Iterator[Iterator[_Indexed]]:
        if all(is_local(video.uri) for video, *_ in videos):
            return (map(self._index, [video]) for video in videos)
        futures = [self._threads.submit(self._index, video) for video in videos]
        return (map(Future.result, [future]) for future in futures)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _index(self, wanted: _Video) -> _Indexed:
        video, size, problem = wanted
        if problem:
            raise VideoError("invalid_row", problem)
        stats, search = Stats(), self._stored.search(video)
        source = self._storage.open(video, stats, size)
        with closing(source):
            entry, known = search.result(), None
            if entry and index_store.describes(entry, source):
                known = index_store.index_in(entry)
            if known and known.counted_by in (None, self._build):
                stats.index_hits, stats.frames = 1, known.num_frames
                return None, stats
            stats.stale_indexes = int(entry is not None)
            with closing(
                frame_source(video, source, self._options, self._backend, stats)
            ) as opened:
                opened.prove_keyframes()
                stats.frames = opened.index.num_frames
                return index_store.entry_of(video, opened), stats
