"""Reads a work unit: opens each of its videos once, and sends it through the row of stages."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from raydecode.errors import VideoError
from raydecode.manifest.table_videos import TableReader
from raydecode.options.models import ExtractOptions, FrameOptions
from raydecode.reader.cameras import aligned, steps
from raydecode.reader.columns.base import PixelColumn
from raydecode.reader.opener import Opener
from raydecode.reader.requests import Requests, WorkUnit, requests_of
from raydecode.reader.samples import (
    Batch,
    CameraRequests,
    Outcome,
    Selection,
    only_wanted,
    outcomes_of,
)
from raydecode.reader.spec import JobSpec
from raydecode.reader.stages.row import stages_for, through
from raydecode.reader.stages.select import only_select
from raydecode.reader.stages.stage import Events, Reading
from raydecode.reader.stages.transform import Transform
from raydecode.reader.versions import version_of
from raydecode.stats import Stats
from raydecode.stores import index_store
from raydecode.video.decode.backends import BackendName
from raydecode.video.decode.source import FrameSource, Renumbered

# Once for a replaced file, and twice for an index that decoding proves wrong.
_RESTARTS = 3
_PREFETCH_BYTES = 32 << 20
"""About the most that a prefetched video holds while it waits for its turn."""

Decode = Callable[[Sequence[Requests], WorkUnit, PixelColumn], Iterator[Events]]
"""`Engine.decode` for one `JobSpec`, perhaps behind a crash guard."""
_Started = tuple[FrameSource, Events]
"""A video that is open, with its samples chosen and its packets being fetched, and its events."""


class Engine:
    """Keeps a process's open videos, and runs the stages on each while it prefetches the next.

    Threads may share one. A forked child must make its own.
    """

    def __init__(self, options: FrameOptions, backend: BackendName) -> None:
        self.opener = Opener(options, backend)
        self.stats = self.opener.stats
        self._ahead = min(options.max_open_videos - 1, options.max_cache_bytes // _PREFETCH_BYTES)
        self._threads = ThreadPoolExecutor(max(self._ahead, 1), "raydecode-open")
        self._sampling = threading.Lock()
        self._options = options
        self._built: Transform | None = None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.opener.close()

    def read(
        self, spec: JobSpec, unit: WorkUnit, videos: Sequence[Requests] | None = None
    ) -> Iterator[Outcome]:
        """Gives the outcome of each of a unit's samples, by `read_unit`, with no crash guard."""
        transform = self._transform() if spec.options.transform else None
        return read_unit(partial(self.decode, spec), transform, spec, unit, self.stats, videos)

    def decode(
        self, spec: JobSpec, videos: Sequence[Requests], unit: WorkUnit, column: PixelColumn
    ) -> Iterator[Events]:
        """Runs the `Stages.of_video` on each video, and gives an iterator of events for each.

        A video's events are its `Selection` and then its outcomes, unless a `VideoError` ends them.
        Remote videos start being fetched now, not at the first `next`.
        """
        transforms = spec.options.transform and not spec.options.samples_per_transform
        transform = self._transform() if transforms else None
        reading = Reading(spec, unit, column, self.stats, transform, self._sampling)
        tables = TableReader(spec.table_videos) if spec.table_videos else None
        start = partial(self._start, reading, tables)
        if spec.storage.witnesses:
            self.opener.storage.hosts.add(spec.storage.witnesses)

        def run() -> Iterator[Events | None]:
            waiting = deque(videos)
            prefetched: deque[Future[_Started] | None] = deque()

            def prefetch() -> None:
                while len(prefetched) < min(self._ahead, len(waiting)):
                    requests = waiting[len(prefetched)]
                    remote = not requests.problem and self.opener.is_remote(requests.video)
                    prefetched.append(self._threads.submit(start, requests) if remote else None)

            try:
                prefetch()
                yield None
                while waiting:
                    requests = waiting.popleft()
                    future = prefetched.popleft() if prefetched else None
                    prefetch()
                    yield self._events(requests, partial(start, requests), future)
            finally:
                if tables:
                    tables.close()
                for future in filter(None, prefetched):
                    future.cancel()
                    future.add_done_callback(_discard)

        running = run()
        next(running)
        return filter(None, running)

    def _events(
        self, requests: Requests, start: Callable[[], _Started], prefetched: Future[_Started] | None
    ) -> Events:
        """Yields one video's events. Until the first, a changed file or index starts it over."""
        if requests.problem:
            raise VideoError("invalid_row", requests.problem)
        attempt = partial(self._wait, prefetched) if prefetched else start
        for restarts in range(_RESTARTS, -1, -1):
            has_begun = False
            try:
                for event in self._lent(requests, *attempt()):
                    has_begun = True
                    yield event
                return
            except VideoError as error:
                is_retryable = isinstance(error, Renumbered) or error.kind == "changed"
                if has_begun or not restarts or not is_retryable:
                    raise
            attempt = start

    def _wait(self, future: Future[_Started]) -> _Started:
        began = time.perf_counter()
        try:
            return future.result()
        finally:
            self.stats.storage_seconds += time.perf_counter() - began

    def _start(self, reading: Reading, tables: TableReader | None, requests: Requests) -> _Started:
        """Opens a video and chains its stages, which chooses its samples and starts fetching."""
        spec, unit, key = reading.spec, reading.unit, requests.video
        version = spec.content_versions.get(key.uri, requests.content_version)
        entry = index_store.unpack(
            unit.entries.get(index_store.key_of(key)) if unit.entries else unit.entry
        )
        video = self.opener.take(key, requests.size, version, required=entry, tables=tables)
        only_chooses = isinstance(requests, CameraRequests) and requests.given is None
        stages = [only_select] if only_chooses else stages_for(spec, reading.column.camera).of_video
        try:
            return video, through(stages, iter(()), reading.of(requests, video))
        except BaseException:
            video.close()
            raise

    def _lent(self, requests: Requests, video: FrameSource, events: Events) -> Events:
        """Passes a video's events on, and then puts it back in the cache, or closes it."""
        try:
            for event in events:
                if isinstance(event, Selection) and isinstance(self._options, ExtractOptions):
                    event = replace(event, version=version_of(requests.video, video.source).text())
                yield event
        except (Renumbered, GeneratorExit):
            self.opener.put(requests.video, video)
            raise
        except BaseException:
            video.close()
            raise
        self.opener.put(requests.video, video)

    def _transform(self) -> Transform:
        with self._sampling:
            self._built = self._built or Transform(self._options)
            return self._built


def _discard(future: Future[_Started]) -> None:
    if not future.cancelled() and future.exception() is None:
        future.result()[0].close()


def read_unit(
    decode: Decode,
    transform: Transform | None,
    spec: JobSpec,
    unit: WorkUnit,
    stats: Stats,
    videos: Sequence[Requests] | None = None,
) -> Iterator[Outcome]:
    """Reads a unit, and gives every sample's outcome. Fetching starts now.

    ``decode`` runs the `Stages.of_video`, and this runs the `Stages.of_unit` on what they give.
    ``videos`` are the unit's requests, if the caller has them already. The outcomes' order depends
    only on the rows and the videos.
    """

    def of_video(events: Events, requests: Requests) -> Iterator[Outcome]:
        outcomes = outcomes_of(events, requests)
        if requests.is_partial:
            return only_wanted(outcomes, requests, spec.options.on_error)
        return outcomes

    def read(column: PixelColumn, videos: Sequence[Requests]) -> Iterator[Outcome]:
        pairs = zip(decode(videos, unit, column), videos, strict=True)
        outcomes = (outcome for pair in pairs for outcome in of_video(*pair))
        reading = Reading(spec, unit, column, stats, transform)
        return through(stages_for(spec).of_unit, outcomes, reading)

    columns = spec.pixel_columns
    if not (videos or len(unit.rows)):
        return iter(())
    cameras = [videos or requests_of(unit.rows, column.camera or 0) for column in columns]
    stats.videos += sum(not requests.problem for each in cameras for requests in each)
    if spec.has_steps:
        outcomes = steps(read, columns, cameras, len(unit.rows))
    elif spec.has_cameras:
        outcomes = aligned(read, spec, cameras, unit.rows)
    else:
        outcomes = read(columns[0], cameras[0])
    return _counted(outcomes, spec, stats)


def _counted(outcomes: Iterator[Outcome], spec: JobSpec, stats: Stats) -> Iterator[Outcome]:
    for outcome in outcomes:
        if not isinstance(outcome, Batch):
            stats.errors += outcome.count
        elif outcome.dropped:
            stats.dropped += len(outcome.samples)
        else:
            stats.samples += len(outcome.samples)
            stats.frames += spec.frames_in(outcome.samples)
        yield outcome
