"""`build_index`: stores videos' indexes, on Ray."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode import formats, index_store, watchdog
from raydecode.errors import RunError, VideoError
from raydecode.index_store import StoredIndexes, update_directory, write_parts
from raydecode.manifest import rows as names
from raydecode.manifest.lerobot import RobotManifest
from raydecode.options import FrameOptions, IndexOptions, takes, validated
from raydecode.pipeline import jobs
from raydecode.pipeline.buckets import Bucket, buckets_of
from raydecode.pipeline.guard import Handler, Isolated
from raydecode.pipeline.report import Progress, Report, Tally
from raydecode.pipeline.units import WorkUnit
from raydecode.reader.requests import by_video, videos_at
from raydecode.reader.spec import manifest_of
from raydecode.stats import Stats, add_counts
from raydecode.storage import VideoId, open_source
from raydecode.storage.folder import Folder
from raydecode.storage.urls import is_local
from raydecode.video.backends import BackendName, build_of
from raydecode.video.open_video import OpenVideo

_COLUMNS = (names.URI, names.OFFSET, names.LENGTH, names.SIZE, names.PROBLEM)


@takes(IndexOptions)
def build_index(manifest: object, index: str | os.PathLike[str], **options: Any) -> Report:
    """Store the index of each of a manifest's videos in a folder, to be passed as ``index=``.

    >>> build_index("s3://bucket/manifest/", "s3://bucket/index/")

    Videos that are there already and haven't changed are left alone, so the same call resumes or
    extends an index. A video that fails is counted in the report, and left out.
    """
    return run_indexing(manifest, index, validated(IndexOptions, options))


def run_indexing(
    source: object,
    index: str | os.PathLike[str],
    options: IndexOptions,
    watch: Callable[[Progress], None] | None = None,
    *,
    quiet: bool = False,
) -> Report:
    began = time.perf_counter()
    folder = Folder(index, options.storage_options)
    manifest = manifest_of(source, options)
    cameras = len(manifest.cameras) if isinstance(manifest, RobotManifest) else 1
    report = Report(str(folder))
    kinds: Counter[str] = Counter()
    with folder.claimed():
        update_directory(folder)  # An interrupted build's parts count too.
        from raydecode.pipeline.starting import started_pool

        paths = jobs.shared_paths(manifest, folder.location)
        decoder = FrameOptions(backend=options.backend)
        with started_pool(decoder, options, paths, None, quiet) as pool:
            buckets = buckets_of(manifest)
            # The driver holds one bucket at a time, so it goes through them twice.
            counts = [unit.videos for unit in _units(buckets, cameras)]
            report.units, report.videos = len(counts), sum(counts)
            report.backend = backend = pool.backend()
            tally = Tally(report, watch)
            tally.start(report.units, report.videos)
            make = partial(Indexer, folder, options, backend)
            for unit, node, (errors, stats) in pool.run(
                make, _units(buckets, cameras), len(counts)
            ):
                kinds.update(error.kind for error in errors)
                report.first_error = report.first_error or next(map(str, errors), None)
                tally.add(node, stats, unit.videos, len(errors))
        update_directory(folder)
        sizes = [size for name, size in folder.sizes().items() if name.endswith(".parquet")]
    report.parts, report.bytes_written = len(sizes), sum(sizes)
    report.errors, report.errors_by_kind = kinds.total(), dict(kinds.most_common())
    report.frames, report.seconds = report.stats.frames, time.perf_counter() - began
    if report.errors == report.videos:
        raise RunError(f"no video could be indexed. The first error: {report.first_error}")
    return report


def _units(buckets: Sequence[Bucket], cameras: int) -> Iterator[WorkUnit]:
    for bucket in buckets:
        rows = bucket.read()
        videos = pa.concat_tables(_distinct_videos(rows, camera) for camera in range(cameras))
        step = min(max(1, math.isqrt(len(videos) * len(buckets))), 256)
        for first in range(0, len(videos), step):
            some = videos.take(np.arange(first, min(first + step, len(videos))))
            yield WorkUnit(f"{bucket.number}-{first}", len(some), 0, formats.to_stream(some))


def _distinct_videos(rows: pa.Table, camera: int) -> pa.Table:
    own = (names.URI, names.PROBLEM)
    columns = [rows[names.of_camera(name, camera) if name in own else name] for name in _COLUMNS]
    table = pa.table(columns, _COLUMNS)
    order, bounds = by_video(table)
    return table.take(order[bounds[:-1]])


_THREADS = 8

Wanted = tuple[VideoId, int | None, str | None]


class Indexer:
    def __init__(self, folder: Folder, options: IndexOptions, backend: BackendName) -> None:
        self._folder = folder
        self._timeout = options.hang_timeout
        self._make = partial(_OneVideo, folder, options, backend)
        self._in_process = self._make()
        self._core = threading.Lock()

    def __call__(self, unit: WorkUnit, careful: bool) -> tuple[list[VideoError], Stats]:
        videos = list(videos_at(unit.table, np.arange(unit.videos)))
        threads = 1 if all(is_local(video.uri) for video, *_ in videos) else _THREADS
        with self._core:
            if careful:
                with Isolated(self._make, self._timeout) as guarded:
                    results = [_attempt(guarded, video) for video in videos]
            else:
                with watchdog.watching(self._timeout), ThreadPoolExecutor(threads) as pool:
                    results = list(pool.map(partial(_attempt, self._in_process), videos))
        errors = [result for result in results if isinstance(result, VideoError)]
        stats = Stats(videos=len(videos), errors=len(errors))
        found: list[index_store.Entry] = []
        for result in results:
            if not isinstance(result, VideoError):
                add_counts(stats, result[1])
                found += filter(None, [result[0]])
        write_parts(self._folder, found)
        return errors, stats


def _attempt(index: Handler, wanted: Wanted) -> tuple[index_store.Entry | None, Stats] | VideoError:
    video, size, problem = wanted
    try:
        if problem:
            raise VideoError("invalid_row", problem)
        ((entry, stats),) = index(video, size)
    except VideoError as error:
        return error.of(video)
    return entry, stats


class _OneVideo:
    """Gives a video's new entry, or None if the stored one still holds."""

    def __init__(self, folder: Folder, options: IndexOptions, backend: BackendName) -> None:
        self._stored = StoredIndexes(folder)
        self._storage_options = options.storage_options
        self._backend = backend
        self._build = build_of(backend)

    def __call__(
        self, video: VideoId, size: int | None
    ) -> Iterator[tuple[index_store.Entry | None, Stats]]:
        stats, search = Stats(), self._stored.search(video)
        with closing(open_source(video, stats, self._storage_options, size)) as source:
            entry = search.result()
            known = (
                index_store.index_in(entry)
                if entry and index_store.describes(entry, source)
                else None
            )
            if known and known.counted_by in (None, self._build):
                stats.index_hits, stats.frames = 1, known.num_frames
                yield None, stats
                return
            stats.stale_indexes = int(entry is not None)
            with closing(OpenVideo(source, self._backend, stats)) as opened:
                stats.frames = opened.index.num_frames
                yield index_store.entry_of(video, opened), stats
