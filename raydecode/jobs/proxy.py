"""The `build_proxies` job: the driver's side, and the worker that encodes a unit's videos.

A first round opens every video, and encodes those that are short. A second shares out the segments
of the long ones.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydecode.errors import RunError, VideoError
from raydecode.jobs.index import video_units
from raydecode.options.models import ProxyOptions
from raydecode.output.status import BadVideo, error_row
from raydecode.reader.opener import frame_source
from raydecode.reader.requests import WorkUnit, videos_at
from raydecode.reader.spec import manifest_of, storage_for
from raydecode.runtime.executor import UnitSource, executor_for
from raydecode.runtime.guard import CrashGuard, Protection
from raydecode.stats import ProgressTracker, Report, Stats, Watch, take_counts
from raydecode.storage import ByteSource, Storage, VideoRef, versioned
from raydecode.storage.folder import Folder
from raydecode.storage.urls import Location
from raydecode.stores import index_store
from raydecode.stores.index_store import Entry
from raydecode.stores.proxies import store
from raydecode.stores.proxies.encode import Encoded, encode
from raydecode.stores.proxies.store import NewRecord, ProxyStore, segment_key, stamp_of
from raydecode.video.decode.backends import BackendName
from raydecode.video.decode.source import FrameSource, Renumbered
from raydecode.video.pixels import hdr

UNIT_SEGMENTS = 8
"""A video with more is shared out, so many to a unit."""
_SEGMENTS = "segments"
_NO_FRAMES = Encoded([], 0, None)


class _Task(NamedTuple):
    video: VideoRef
    size: int | None
    problem: str | None
    segments: Sequence[int] | None
    """None in the first round."""


@dataclass
class _Result:
    """What became of a task."""

    video: VideoRef
    frames: int = 0
    frames_lost: int = 0
    error: VideoError | None = None
    segments_left: list[int] = field(default_factory=list)

    def add(self, frames_lost: int, error: VideoError | None) -> None:
        self.frames_lost += frames_lost
        self.error = self.error or (error and error.of(self.video))


def run_proxy_build(
    source: object, place: Location, options: ProxyOptions, watch: Watch = None, quiet: bool = False
) -> Report:
    began, folder = time.perf_counter(), Folder(place, options.storage_options)
    manifest = manifest_of(source, options).select(())
    executor = executor_for(options, manifest, folder.location, quiet=quiet)
    report, bad = Report(str(folder)), dict[VideoRef, _Result]()
    progress, shards = ProgressTracker(report, watch), list[int]()

    def run(sources: Sequence[UnitSource]) -> list[WorkUnit]:
        """Gives the units of the next round."""
        counts, later = [unit.videos for units in sources for unit in units()], list[WorkUnit]()
        report.units += len(counts)
        report.videos += sum(counts)
        progress.start(len(counts), sum(counts), len(bad))
        make = partial(
            _ProxyWorker, folder, options, executor.start(), storage_for(manifest, options)
        )
        try:
            with closing(executor.run_units(make, sources, len(counts))) as outputs:
                for node, (results, stats) in outputs:
                    before = len(bad)
                    for result in results:
                        report.frames += result.frames
                        later += _segment_units(result, len(later))
                        if result.error:
                            empty = replace(result, frames_lost=0)
                            bad.setdefault(result.video, empty).add(result.frames_lost, None)
                    executor.publish(stats)
                    progress.add(node, stats, stats.videos, len(bad) - before)
        finally:
            shards[:] = store.update_directory(folder, options.size, options.stream_index)
        return later

    with folder.claimed():
        store.update_directory(
            folder, options.size, options.stream_index
        )  # An interrupted build's shards count too.
        report.backend = executor.start()
        if later := run(video_units(manifest, executor)):
            run([partial(iter, later)])
        _list_errors(folder, report, list(bad.values()))
    report.parts, report.bytes_written = len(shards), sum(shards)
    report.seconds = time.perf_counter() - began
    if report.videos_failed == report.videos:
        raise RunError(f"no video could be read. The first error: {report.first_error}")
    return report


def _segment_units(result: _Result, number: int) -> Iterator[WorkUnit]:
    video, left = result.video, result.segments_left
    for at in range(0, len(left), UNIT_SEGMENTS):
        row = vars(video) | {_SEGMENTS: left[at : at + UNIT_SEGMENTS]}
        yield WorkUnit(pa.Table.from_pylist([row]), name=f"segments-{number}-{at}")


def _tasks_in(unit: WorkUnit) -> list[_Task]:
    if unit.videos:
        return [_Task(*each, None) for each in videos_at(unit.rows, np.arange(unit.videos))]
    (row,) = unit.rows.to_pylist()
    segments = row.pop(_SEGMENTS)
    return [_Task(VideoRef(**row), None, None, segments)]


def _list_errors(folder: Folder, report: Report, bad: list[_Result]) -> None:
    rows = []
    for each in sorted(bad, key=lambda each: (each.video.uri, each.video.offset)):
        assert each.error
        lost = each.frames_lost
        found = BadVideo(
            each.video, None, each.error.kind, str(each.error), lost > 0, lost, lost > 0
        )
        rows.append(error_row(found, 1))
        report.frames_missing += lost
        report.videos_partial += lost > 0
    folder.write(
        store.ERRORS, versioned.to_parquet(pa.Table.from_pylist(rows), versioned.PROXY_FORMAT)
    )
    report.frames -= report.frames_missing
    report.errors, report.videos_whole = len(rows), report.videos - len(rows)
    report.videos_failed = report.videos_uncounted = len(rows) - report.videos_partial
    report.errors_by_kind = dict(Counter(row["kind"] for row in rows).most_common())
    report.videos_by_error = dict(report.errors_by_kind)
    report.first_error = rows[0]["message"] if rows else None


class _ProxyWorker:
    def __init__(
        self, folder: Folder, options: ProxyOptions, backend: BackendName, storage: Storage
    ) -> None:
        self._folder = folder
        make = partial(_Builder, folder, options, backend, storage)
        self._guard = CrashGuard(make, options.hang_timeout)
        self._core = threading.Lock()

    def __call__(
        self, unit: WorkUnit, protection: Protection
    ) -> Iterator[tuple[list[_Result], Stats]]:
        tasks, results = _tasks_in(unit), []

        def records() -> Iterator[NewRecord]:
            for task, items in zip(tasks, self._guard.run(protection, tasks), strict=True):
                try:
                    for item in items:
                        if isinstance(item, _Result):
                            results.append(item)
                        else:
                            yield item
                except VideoError as error:
                    results.append(_Result(task.video, error=error.of(task.video)))

        with self._core:
            store.write_shards(self._folder, records())
            stats = replace(take_counts(self._guard.stats), videos=unit.videos)
        yield results, stats

    def close(self) -> None:
        self._guard.close()


def _is_washed_out(head: Entry) -> bool:
    """Whether version 0.1, which didn't tone-map, built this proxy of what seems to be HDR."""
    index = None if "tagged_hdr" in head else index_store.index_in(head)
    return index is not None and hdr.seems_hdr(index.survey)


class _Builder:
    def __init__(
        self, folder: Folder, options: ProxyOptions, backend: BackendName, storage: Storage
    ) -> None:
        self.stats = Stats()
        self._storage, self._options = storage, options
        self._store = ProxyStore(folder.location, options.storage_options)
        self._backend = backend

    def __call__(self, tasks: Sequence[_Task]) -> Iterator[Iterator[NewRecord | _Result]]:
        return map(self._build, tasks)

    def close(self) -> None:
        self._store.threads.shutdown(wait=False)

    def _build(self, task: _Task) -> Iterator[NewRecord | _Result]:
        if task.problem:
            raise VideoError("invalid_row", task.problem)
        head, result = self._stored_head(task), _Result(task.video)
        todo = task.segments
        if head and todo is None:
            result.frames, todo = head["num_frames"], self._missing_segments(head, result)
            self.stats.proxy_hits += not todo
            if not todo or self._is_shared_out(head):
                yield replace(result, segments_left=todo)
                return
        elif todo and not head:
            raise VideoError("changed", "the file was replaced while its proxy was being built")
        known = head and index_store.index_in(head)
        with closing(
            frame_source(
                task.video,
                self._open(task),
                self._options,
                self._backend,
                self.stats,
                known or None,
            )
        ) as video:
            if head and todo:
                yield from self._segments(video, head, todo, result)
            else:
                try:
                    yield from self._whole(video, result)
                except Renumbered:  # The video now has an index that was counted.
                    yield from self._whole(video, result := _Result(task.video))
        yield result

    def _open(self, task: _Task, head_bytes: int | None = None) -> ByteSource:
        return self._storage.open(task.video, self.stats, task.size, head_bytes)

    def _stored_head(self, task: _Task) -> Entry | None:
        """The stored index, if it still describes the file, and its proxy is of use."""
        if not (record := self._store.head_of(task.video, Stats(), whole=False)):
            return None
        record.data.close()
        with closing(self._open(task, head_bytes=1)) as source:
            if record.source and index_store.describes(record.source, source):
                return None if _is_washed_out(record.source) else record.source
        self.stats.stale_indexes += 1
        return None

    def _count_segments(self, head: Entry) -> int:
        count: int = math.ceil(head["num_frames"] / self._store.segment_frames)
        return count

    def _is_shared_out(self, head: Entry) -> bool:
        """On the sequential path, each unit might have to decode from the start."""
        return self._count_segments(head) > UNIT_SEGMENTS and head["distrust"] is None

    def _missing_segments(self, head: Entry, result: _Result) -> list[int]:
        """Adds the errors of the others to ``result``."""
        count, stamp, missing = self._count_segments(head), stamp_of(head), []
        for number in range(count):
            key = segment_key(head, number) if count > 1 else head["key"]
            if (lost := self._store.frames_lost(key, stamp)) is None:
                missing.append(number)
            elif lost and (record := self._store.fetch(key, Stats(), whole=False)):
                record.data.close()
                result.add(lost, record.first_error)
        return missing

    def _whole(self, video: FrameSource, result: _Result) -> Iterator[NewRecord]:
        head, frames = index_store.entry_of(result.video, video), _NO_FRAMES
        result.frames = head["num_frames"]
        if (count := self._count_segments(head)) == 1:
            frames = self._encoded(video, 0, result)
        elif self._is_shared_out(head):
            result.segments_left = list(range(count))
        else:
            for number in range(count):
                encoded = self._encoded(video, number, result)
                yield NewRecord(head, number, encoded)
        yield NewRecord(head, None, frames, video.pixel_aspect)

    def _segments(
        self, video: FrameSource, head: Entry, numbers: Sequence[int], result: _Result
    ) -> Iterator[NewRecord]:
        """If the head's index proves wrong, the frames from there on are left to the source."""
        holds = video.index.num_frames == head["num_frames"]
        for number in numbers:
            try:
                encoded = self._encoded(video, number, result) if holds else _NO_FRAMES
            except Renumbered:
                encoded, holds = _NO_FRAMES, False
            yield NewRecord(head, number, encoded)

    def _encoded(self, video: FrameSource, number: int, result: _Result) -> Encoded:
        step = self._store.segment_frames
        frames = range(video.index.num_frames)[number * step : (number + 1) * step]
        encoded = encode(video, frames, self._store.size, self.stats)
        result.add(encoded.frames_lost, encoded.first_error)
        kept = sum(piece.index.num_frames for piece in encoded.pieces)
        self.stats.frames += kept
        self.stats.proxy_misses += kept + encoded.frames_lost < len(frames)
        return encoded
