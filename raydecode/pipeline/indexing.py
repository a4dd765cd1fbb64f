"""`build_index`: stores videos' indexes, on Ray."""

from __future__ import annotations

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode import formats
from raydecode.errors import RunError
from raydecode.indexes.writing import update_directory
from raydecode.manifest import LeRobotManifest
from raydecode.manifest import rows as names
from raydecode.options import FrameOptions, IndexOptions, takes, validated
from raydecode.pipeline import jobs
from raydecode.pipeline.buckets import Bucket, buckets_of
from raydecode.pipeline.report import Progress, Report, Tally
from raydecode.pipeline.units import Unit
from raydecode.reader.requests import by_video
from raydecode.reader.sources import manifest_of
from raydecode.storage.folder import Folder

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
    cameras = len(manifest.cameras) if isinstance(manifest, LeRobotManifest) else 1
    report = Report(str(folder))
    kinds: Counter[str] = Counter()
    with folder.claimed():
        update_directory(folder)  # An interrupted build's parts count too.
        from raydecode.pipeline.indexer import Indexer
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


def _units(buckets: Sequence[Bucket], cameras: int) -> Iterator[Unit]:
    for bucket in buckets:
        rows = bucket.read()
        videos = pa.concat_tables(_distinct_videos(rows, camera) for camera in range(cameras))
        step = min(max(1, math.isqrt(len(videos) * len(buckets))), 256)
        for first in range(0, len(videos), step):
            some = videos.take(np.arange(first, min(first + step, len(videos))))
            yield Unit(f"{bucket.number}-{first}", len(some), 0, formats.to_stream(some))


def _distinct_videos(rows: pa.Table, camera: int) -> pa.Table:
    own = (names.URI, names.PROBLEM)
    columns = [rows[names.of_camera(name, camera) if name in own else name] for name in _COLUMNS]
    table = pa.table(columns, _COLUMNS)
    order, bounds = by_video(table)
    return table.take(order[bounds[:-1]])
