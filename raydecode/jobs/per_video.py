"""What the index and proxy jobs share: their units of videos, their worker, and their errors."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydecode.errors import VideoError
from raydecode.jobs.run import Done, Job
from raydecode.manifest import rows as names
from raydecode.output.status import BadVideo, error_row
from raydecode.reader.requests import WorkUnit, by_video, videos_at
from raydecode.runtime.buckets import Bucket, buckets_of
from raydecode.runtime.guard import CrashGuard, Handler, Protection
from raydecode.runtime.worker import UnitSource
from raydecode.stats import Progress, take_counts
from raydecode.storage import VideoRef

SEGMENTS = "segments"
"""In a unit's one row: the segments of a long video's proxy that are to be encoded."""
_COLUMNS = (names.URI, names.OFFSET, names.LENGTH, names.SIZE, names.PROBLEM)


class Task(NamedTuple):
    """A video to work on, its size if known, and what is wrong with its row."""

    video: VideoRef
    size: int | None
    problem: str | None
    segments: Sequence[int] | None = None


@dataclass
class Result:
    """What became of a task. A handler yields it last, after what is to be stored."""

    video: VideoRef
    frames: int = 0
    frames_lost: int = 0
    error: VideoError | None = None
    segments_left: list[int] = field(default_factory=list)

    def add(self, frames_lost: int, error: VideoError | None) -> None:
        self.frames_lost += frames_lost
        self.error = self.error or (error and error.of(self.video))


class VideoWorker:
    """Runs a handler on a unit's tasks, behind the crash guard, and writes what it yields."""

    def __init__(
        self, make: Callable[[], Handler], write: Callable[[Iterator[Any]], None], timeout: float
    ) -> None:
        self._guard, self._write, self._core = CrashGuard(make, timeout), write, threading.Lock()
        self.close = self._guard.close

    def __call__(self, unit: WorkUnit, protection: Protection) -> Iterator[Done]:
        tasks, results = _tasks_in(unit), list[Result]()

        def to_store() -> Iterator[Any]:
            for task, items in zip(tasks, self._guard.run(protection, tasks), strict=True):
                try:
                    for item in items:
                        if isinstance(item, Result):
                            results.append(item)
                        else:
                            yield item
                except VideoError as error:
                    results.append(Result(task.video, error=error.of(task.video)))

        with self._core:
            self._write(to_store())
            stats = take_counts(self._guard.stats)
        errors = sum(bool(each.error) for each in results)
        yield Done(results, replace(stats, videos=unit.videos, errors=errors), unit.videos, errors)


class VideoJob(Job):
    """A job over each distinct video of the manifest, whatever its rows ask of them."""

    def video_units(self) -> list[UnitSource]:
        manifest = self.manifest.select(())
        cameras = manifest.num_videos
        return [partial(_units, bucket, cameras) for bucket in buckets_of(manifest, self.executor)]

    def run_videos(
        self, make_worker: Callable[[], VideoWorker], sources: Sequence[UnitSource]
    ) -> list[Result]:
        """Runs the units. Gives the results that have an error, or segments left."""
        report, counts = self.report, [unit.videos for units in sources for unit in units()]
        done = report.units, report.videos
        report.units, report.videos = report.units + len(counts), report.videos + sum(counts)
        start = Progress(done[0], report.units, done[1], report.videos, 0, self.progress.errors)
        notable = []
        for results in self.run_units(make_worker, sources, start):
            report.frames += sum(each.frames for each in results)
            notable += [each for each in results if each.error or each.segments_left]
        return notable

    def error_rows(self, results: Sequence[Result]) -> list[dict[str, Any]]:
        """A row for each video that has an error. The report counts them too."""
        report, bad = self.report, dict[object, BadVideo]()
        for each in sorted(results, key=lambda each: (each.video.uri, each.video.offset)):
            if each.error:
                first = BadVideo(each.video, None, each.error.kind, str(each.error))
                key = each.video, each.error.kind == "invalid_row" and first.message
                found = bad.setdefault(key, first)
                found.samples_missing += each.frames_lost
                found.is_partial = found.is_counted = found.samples_missing > 0
        rows = [error_row(each, 1) for each in bad.values()]
        report.frames_missing = sum(each.samples_missing for each in bad.values())
        report.frames -= report.frames_missing
        report.errors, report.videos_whole = len(rows), report.videos - len(rows)
        report.videos_partial = sum(each.is_partial for each in bad.values())
        report.videos_failed = report.videos_uncounted = len(rows) - report.videos_partial
        report.errors_by_kind = dict(Counter(row["kind"] for row in rows).most_common())
        report.videos_by_error = dict(report.errors_by_kind)
        report.first_error = rows[0]["message"] if rows else None
        return rows


def _tasks_in(unit: WorkUnit) -> list[Task]:
    if unit.videos:
        return [Task(*each) for each in videos_at(unit.rows, np.arange(unit.videos))]
    (row,) = unit.rows.to_pylist()
    segments = row.pop(SEGMENTS)
    return [Task(VideoRef(**row), None, None, segments)]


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
    table = pa.table([names.camera_column(rows, name, camera) for name in _COLUMNS], _COLUMNS)
    order, bounds = by_video(table)
    return table.take(order[bounds[:-1]])
