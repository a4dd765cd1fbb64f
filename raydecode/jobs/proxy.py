"""The `build_proxies` job, which encodes a proxy of each video that is new or has changed.

A first round opens every video, and encodes those that are short. A second shares out the segments
of the long ones.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

import pyarrow as pa

from raydecode.errors import RunError, VideoError
from raydecode.jobs.per_video import SEGMENTS, Result, Task, VideoJob, VideoWorker
from raydecode.options.models import ProxyOptions
from raydecode.reader.opener import frame_source
from raydecode.reader.requests import WorkUnit
from raydecode.reader.spec import storage_for
from raydecode.stats import Stats
from raydecode.storage import ByteSource, Storage, versioned
from raydecode.storage.folder import Folder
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
_NO_FRAMES = Encoded([], 0, None)


class ProxyJob(VideoJob):
    def work(self) -> None:
        folder, report, options = self.folder, self.report, self.executor.options
        assert isinstance(options, ProxyOptions)
        update = partial(store.update_directory, folder, options.size, options.stream_index)
        update()  # An interrupted build's shards count too.
        report.backend = backend = self.executor.start()
        make = partial(_Builder, folder, options, backend, storage_for(self.manifest, options))
        worker = partial(
            VideoWorker, make, partial(store.write_shards, folder), options.hang_timeout
        )
        results: list[Result] = []
        sources = self.video_units()
        while sources:
            try:
                results += (latest := self.run_videos(worker, sources))
            finally:
                shards = update()
            later = [unit for n, each in enumerate(latest) for unit in _segment_units(each, n)]
            sources = [partial(iter, later)] if later else []
        errors = pa.Table.from_pylist(self.error_rows(results))
        folder.write(store.ERRORS, versioned.to_parquet(errors, versioned.PROXY_FORMAT))
        report.parts, report.bytes_written = len(shards), sum(shards)
        if report.videos_failed == report.videos:
            raise RunError(f"no video could be read. The first error: {report.first_error}")


def _segment_units(result: Result, number: int) -> Iterator[WorkUnit]:
    video, left = result.video, result.segments_left
    for at in range(0, len(left), UNIT_SEGMENTS):
        row = vars(video) | {SEGMENTS: left[at : at + UNIT_SEGMENTS]}
        yield WorkUnit(pa.Table.from_pylist([row]), name=f"segments-{number}-{at}")


def _is_washed_out(head: Entry) -> bool:
    """Whether version 0.1, which didn't tone-map, built this proxy of what seems to be HDR."""
    index = None if "tagged_hdr" in head else index_store.index_in(head)
    return index is not None and hdr.seems_hdr(index.survey)


class _Builder:
    """Yields the records of each task's proxy that the folder lacks."""

    def __init__(
        self, folder: Folder, options: ProxyOptions, backend: BackendName, storage: Storage
    ) -> None:
        self.stats = Stats()
        self._storage, self._options = storage, options
        self._store = ProxyStore(folder.location, options.storage_options)
        self._backend = backend

    def __call__(self, tasks: Sequence[Task]) -> Iterator[Iterator[NewRecord | Result]]:
        return map(self._build, tasks)

    def close(self) -> None:
        self._store.threads.shutdown(wait=False)

    def _build(self, task: Task) -> Iterator[NewRecord | Result]:
        if task.problem:
            raise VideoError("invalid_row", task.problem)
        head, result = self._stored_head(task), Result(task.video)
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
                    yield from self._whole(video, result := Result(task.video))
        yield result

    def _open(self, task: Task, head_bytes: int | None = None) -> ByteSource:
        return self._storage.open(task.video, self.stats, task.size, head_bytes)

    def _stored_head(self, task: Task) -> Entry | None:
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
        """Whether other units take its segments. Not if each might decode from the start."""
        return self._count_segments(head) > UNIT_SEGMENTS and head["distrust"] is None

    def _missing_segments(self, head: Entry, result: Result) -> list[int]:
        """The segments that the folder lacks. The errors of the others are added to ``result``."""
        count, stamp, missing = self._count_segments(head), stamp_of(head), []
        for number in range(count):
            key = segment_key(head, number) if count > 1 else head["key"]
            if (lost := self._store.frames_lost(key, stamp)) is None:
                missing.append(number)
            elif lost and (record := self._store.fetch(key, Stats(), whole=False)):
                record.data.close()
                result.add(lost, record.first_error)
        return missing

    def _whole(self, video: FrameSource, result: Result) -> Iterator[NewRecord]:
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
        self, video: FrameSource, head: Entry, numbers: Sequence[int], result: Result
    ) -> Iterator[NewRecord]:
        """These segments' records. From where the head's index proves wrong, they are empty."""
        holds = video.index.num_frames == head["num_frames"]
        for number in numbers:
            try:
                encoded = self._encoded(video, number, result) if holds else _NO_FRAMES
            except Renumbered:
                encoded, holds = _NO_FRAMES, False
            yield NewRecord(head, number, encoded)

    def _encoded(self, video: FrameSource, number: int, result: Result) -> Encoded:
        step = self._store.segment_frames
        frames = range(video.index.num_frames)[number * step : (number + 1) * step]
        encoded = encode(video, frames, self._store.size, self.stats)
        result.add(encoded.frames_lost, encoded.first_error)
        kept = sum(piece.index.num_frames for piece in encoded.pieces)
        self.stats.frames += kept
        self.stats.proxy_misses += kept + encoded.frames_lost < len(frames)
        return encoded
