"""`Engine`: decodes each video of a work unit once, in frame order, and prefetches the next."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from raydecode import index_store, row_sizes
from raydecode.errors import VideoError
from raydecode.manifest.rows import user_columns
from raydecode.options.models import FrameOptions
from raydecode.reader import budget
from raydecode.reader.assembly import Assembler
from raydecode.reader.cameras import joined
from raydecode.reader.columns import ManifestColumns, OutputRows, PixelColumn, fill
from raydecode.reader.opener import Opener, Video
from raydecode.reader.samples import (
    Batch,
    Event,
    Outcome,
    Requests,
    Selection,
    outcomes_of,
    requests_of,
)
from raydecode.reader.select import select
from raydecode.reader.spec import JobSpec, WorkUnit
from raydecode.reader.transform import as_torch, on_host, transformed
from raydecode.stats import Stats
from raydecode.video.backends import BackendName
from raydecode.video.index import Ints
from raydecode.video.open_video import Decoded, Renumbered

# Once for a replaced file, and twice for an index that decoding proves wrong.
_RESTARTS = 3
_PREFETCH_BYTES = 32 << 20
"""About the most that a prefetched video holds while it waits for its turn."""

Decode = Callable[[Sequence[Requests], WorkUnit, PixelColumn], Iterator[Iterator[Event]]]
"""`Engine.decode` for one `JobSpec`, perhaps behind a crash guard."""


class _Pass(NamedTuple):
    """One pass over a unit's videos. Rows that have several cameras take a pass for each."""

    spec: JobSpec
    unit: WorkUnit
    column: PixelColumn
    row_bytes: Ints | None
    """Of each row's columns, if a transform is given them."""


class _Started(NamedTuple):
    """A video that is open, with its samples chosen and its packets being fetched."""

    video: Video
    selection: Selection
    decoded: Iterator[Decoded]


class Engine:
    """Threads may share one. A forked child must make its own."""

    def __init__(self, options: FrameOptions, backend: BackendName) -> None:
        self.opener = Opener(options, backend)
        self.stats = self.opener.stats
        self._ahead = min(options.max_open_videos - 1, options.max_cache_bytes // _PREFETCH_BYTES)
        self._threads = ThreadPoolExecutor(max(self._ahead, 1), "raydecode-open")
        self._sampling = threading.Lock()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.opener.close()

    def read(
        self, spec: JobSpec, unit: WorkUnit, videos: Sequence[Requests] | None = None
    ) -> Iterator[Outcome]:
        return read_unit(partial(self.decode, spec), spec, unit, self.stats, videos)

    def decode(
        self, spec: JobSpec, videos: Sequence[Requests], unit: WorkUnit, column: PixelColumn
    ) -> Iterator[Iterator[Event]]:
        """For each video: its selection, then its outcomes, unless a `VideoError` ends them.

        Remote videos start being fetched now, not at the first `next`.
        """
        given = unit.rows.select(user_columns(unit.rows.schema)) if spec.options.transform else None
        work = _Pass(spec, unit, column, None if given is None else row_sizes.row_bytes(given))
        self.opener.hosts.add(spec.witnesses)

        def run() -> Iterator[Iterator[Event] | None]:
            waiting = deque(videos)
            prefetched: deque[Future[_Started] | None] = deque()

            def prefetch() -> None:
                while len(prefetched) < min(self._ahead, len(waiting)):
                    requests = waiting[len(prefetched)]
                    remote = not requests.problem and self.opener.is_remote(requests.video)
                    start = partial(self._start, work, requests)
                    prefetched.append(self._threads.submit(start) if remote else None)

            try:
                prefetch()
                yield None
                while waiting:
                    requests = waiting.popleft()
                    future = prefetched.popleft() if prefetched else None
                    prefetch()
                    yield self._events(work, requests, future)
            finally:
                for future in filter(None, prefetched):
                    future.cancel()
                    future.add_done_callback(_discard)

        running = run()
        next(running)
        return filter(None, running)

    def _events(
        self, work: _Pass, requests: Requests, prefetched: Future[_Started] | None
    ) -> Iterator[Event]:
        if requests.problem:
            raise VideoError("invalid_row", requests.problem)
        start: Callable[[], _Started] = partial(self._start, work, requests)
        attempt = partial(self._wait, prefetched) if prefetched else start
        for restarts in range(_RESTARTS, -1, -1):
            has_begun = False
            try:
                for event in self._assemble(work, requests, attempt()):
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

    def _start(self, work: _Pass, requests: Requests) -> _Started:
        spec, unit, column, _ = work
        version = spec.content_versions.get(requests.video.uri, requests.content_version)
        entry = index_store.unpack(unit.entry)
        video = self.opener.take(requests.video, requests.size, version, required=entry)
        try:
            with self._sampling:  # A user's sampler need not be thread-safe.
                chosen = select(spec, column, requests, video, unit.epoch)
            return _Started(video, chosen, video.decode(chosen.samples.frames))
        except BaseException:
            video.close()
            raise

    def _assemble(self, work: _Pass, requests: Requests, started: _Started) -> Generator[Event]:
        (spec, unit, column, row_bytes), (video, selection, decoded) = work, started
        assembler = Assembler(spec, column, requests, selection.samples, unit.epoch, self.stats)
        try:
            outcomes = assembler.outcomes(video, decoded)
            # Yield nothing until an outcome is ready, so that the video can still start over.
            outcome = next(outcomes, None)
            yield selection
            while outcome is not None:
                if isinstance(outcome, Batch):
                    batches = [outcome] if row_bytes is None else budget.pieces(outcome, row_bytes)
                    yield from (self._transformed(work, requests, batch) for batch in batches)
                else:
                    yield outcome
                outcome = next(outcomes, None)
        except (Renumbered, GeneratorExit):
            self.opener.put(requests.video, video)
            raise
        except BaseException:
            video.close()
            raise
        self.opener.put(requests.video, video)

    def _transformed(self, work: _Pass, requests: Requests, batch: Batch) -> Batch:
        (spec, unit, column, _), (pixels,) = work, batch.pixels
        if transform := spec.options.transform:
            began = time.perf_counter()
            everything = ManifestColumns(tuple(user_columns(unit.rows.schema)))
            columns = [everything, *(each for each in spec.columns if each.given_to_transform)]
            rows = fill(columns, OutputRows(unit, batch.samples))
            if column.camera is not None and "camera" not in everything.names:
                rows = rows.append_column("camera", pa.repeat(column.name, len(rows)))
            pixels = transformed(transform, as_torch(pixels), rows, requests.video)
            batch = replace(batch, nbytes=sum(sample.nbytes for sample in pixels))
            self.stats.transform_seconds += time.perf_counter() - began
        return replace(batch, pixels=(pixels if spec.leave_on_device else on_host(pixels),))


def _discard(future: Future[_Started]) -> None:
    if not future.cancelled() and future.exception() is None:
        future.result().video.close()


def read_unit(
    decode: Decode,
    spec: JobSpec,
    unit: WorkUnit,
    stats: Stats,
    videos: Sequence[Requests] | None = None,
) -> Iterator[Outcome]:
    """Every sample's outcome, in an order that depends only on the rows and the videos.

    Fetching starts now. ``videos`` are the unit's requests, if the caller has them already.
    """

    def read(column: PixelColumn, videos: Sequence[Requests]) -> Iterator[Outcome]:
        pairs = zip(decode(videos, unit, column), videos, strict=True)
        return (outcome for pair in pairs for outcome in outcomes_of(*pair))

    columns = spec.pixel_columns
    cameras = [videos or requests_of(unit.rows, column.camera or 0) for column in columns]
    stats.videos += sum(not requests.problem for each in cameras for requests in each)
    outcomes = read(columns[0], cameras[0])
    if spec.has_cameras:
        outcomes = joined(read, columns, cameras, outcomes, len(unit.rows))
    return _counted(outcomes, spec.frames_per_sample, stats)


def _counted(outcomes: Iterator[Outcome], frames: int, stats: Stats) -> Iterator[Outcome]:
    for outcome in outcomes:
        if isinstance(outcome, Batch):
            stats.samples += len(outcome.samples)
            stats.frames += len(outcome.samples) * frames
        else:
            stats.errors += outcome.count
        yield outcome
