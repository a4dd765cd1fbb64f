"""`Engine`: decodes each video of a work unit once, in frame order, and prefetches the next."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from raydecode.errors import VideoError
from raydecode.manifest import row_sizes
from raydecode.manifest.rows import user_columns
from raydecode.manifest.table_videos import TableReader
from raydecode.options.models import ExtractOptions, FrameOptions
from raydecode.reader import budget
from raydecode.reader.cameras import joined
from raydecode.reader.columns.base import PixelColumn
from raydecode.reader.converters import fitted, for_clip
from raydecode.reader.opener import Opener
from raydecode.reader.samples import (
    Batch,
    Event,
    Outcome,
    Requests,
    RowEnd,
    Samples,
    Selection,
    only_wanted,
    outcomes_of,
    requests_of,
)
from raydecode.reader.spec import JobSpec, WorkUnit
from raydecode.reader.stages.assemble import Assembler
from raydecode.reader.stages.audio import Sound
from raydecode.reader.stages.clips import ClipMaker, exported, is_mp4
from raydecode.reader.stages.measure import Meter
from raydecode.reader.stages.scenes import scene_events, select_spans
from raydecode.reader.stages.select import select
from raydecode.reader.stages.transform import Transform, batch_size_of, on_host, regrouped
from raydecode.reader.versions import version_of
from raydecode.sampling import Scenes
from raydecode.stats import Stats
from raydecode.stores import index_store
from raydecode.video.decode.backends import BackendName
from raydecode.video.decode.open_video import Renumbered
from raydecode.video.index.model import Ints
from raydecode.video.pixels.convert import Converter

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
    """Of each row's columns, if a transform takes each video's batches as they come."""
    tables: TableReader | None


class _Started(NamedTuple):
    """A video that is open, with its samples chosen and its packets being fetched."""

    maker: ClipMaker
    selection: Selection
    events: Iterator[Outcome | RowEnd]
    meter: Meter


class Engine:
    """Threads may share one. A forked child must make its own."""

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
        transform = self._transform() if batch_size_of(spec.options) else None
        return read_unit(partial(self.decode, spec), transform, spec, unit, self.stats, videos)

    def decode(
        self, spec: JobSpec, videos: Sequence[Requests], unit: WorkUnit, column: PixelColumn
    ) -> Iterator[Iterator[Event]]:
        """For each video: its selection, then its outcomes, unless a `VideoError` ends them.

        Remote videos start being fetched now, not at the first `next`.
        """
        transforms = spec.options.transform and not batch_size_of(spec.options)
        given = unit.rows.select(user_columns(unit.rows.schema)) if transforms else None
        tables = TableReader(spec.table_videos) if spec.table_videos else None
        work = _Pass(
            spec, unit, column, None if given is None else row_sizes.row_bytes(given), tables
        )
        if spec.storage.witnesses:
            self.opener.storage.hosts.add(spec.storage.witnesses)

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
                if tables:
                    tables.close()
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
        spec, unit, column, _, tables = work
        options, key = spec.options, requests.video
        version = spec.content_versions.get(key.uri, requests.content_version)
        entry = index_store.unpack(
            unit.entries.get(index_store.key_of(key)) if unit.entries else unit.entry
        )
        video = self.opener.take(key, requests.size, version, required=entry, tables=tables)
        try:
            meter, sampler = Meter(options, bool(column.clip_length)), options.sample
            converter = fitted(column.converter, options, video)
            maker = ClipMaker(
                options, column, converter, requests, video, unit.epoch, meter.names, self.stats
            )
            if isinstance(sampler, Scenes):
                chosen, spans, frames = select_spans(requests, video)
                video.use(None)
                if sampler.stack:
                    maker = replace(maker, converter=for_clip(converter, sampler.frames or 1))
                events = scene_events(maker, sampler, spans, video.decode(frames))
                return _Started(maker, chosen, events, meter)
            with self._sampling:  # A user's sampler need not be thread-safe.
                chosen = select(spec, column, requests, video, unit.epoch)

            def assembled(converter: Converter, samples: Samples) -> Iterator[Outcome]:
                if (own := replace(maker, converter=converter)).must_stream(samples):
                    return own.streamed(samples)
                assembler = Assembler(
                    options, column, converter, requests, samples, unit.epoch, self.stats
                )
                assembler.framing.prepare(video)
                return assembler.outcomes(video, video.decode(samples.frames))

            first, *others = groups = _by_converter(converter, chosen.samples)
            chosen = replace(chosen, samples=Samples.join([samples for _, samples in groups], 1))
            later = itertools.chain.from_iterable(itertools.starmap(assembled, others))
            return _Started(maker, chosen, itertools.chain(assembled(*first), later), meter)
        except BaseException:
            video.close()
            raise

    def _assemble(self, work: _Pass, requests: Requests, started: _Started) -> Generator[Event]:
        maker, selection, events, meter = started
        video = maker.video
        try:
            with closing(Sound(work.spec.options, video, requests.video, self.stats)) as sound:
                # Yield nothing until an outcome is ready, so that the video can still start over.
                event = next(events, None)
                if isinstance(work.spec.options, ExtractOptions):
                    version = version_of(requests.video, video.source)
                    selection = replace(selection, version=version.text())
                yield selection
                while event is not None:
                    if isinstance(event, Batch) and not event.dropped:
                        measured = meter(maker.with_playback(event))
                        for outcome in itertools.chain.from_iterable(map(sound, measured)):
                            yield from self._finished(work, requests, outcome)
                    else:
                        yield event
                    event = next(events, None)
        except (Renumbered, GeneratorExit):
            self.opener.put(requests.video, video)
            raise
        except BaseException:
            video.close()
            raise
        self.opener.put(requests.video, video)

    def _finished(self, work: _Pass, requests: Requests, outcome: Outcome) -> Iterator[Outcome]:
        spec, unit, column, row_bytes, _ = work
        if not isinstance(outcome, Batch):
            yield outcome
        elif row_bytes is not None and not outcome.dropped:
            for batch in budget.pieces(outcome, row_bytes):
                yield from self._transform()(spec, unit, column, batch, requests.video, self.stats)
        elif spec.leave_on_device:
            yield outcome
        else:
            yield replace(outcome, pixels=(on_host(outcome.pixels[0]),))

    def _transform(self) -> Transform:
        with self._sampling:
            self._built = self._built or Transform(self._options)
            return self._built


def _by_converter(converter: Converter, samples: Samples) -> list[tuple[Converter, Samples]]:
    """Under a budget for a clip's pixels, clips of other lengths may have frames of other sizes."""
    lengths: dict[Converter, list[int]] = {}
    for length in np.unique(samples.length).tolist():
        lengths.setdefault(for_clip(converter, length), []).append(length)
    if len(lengths) < 2:
        return [(next(iter(lengths), converter), samples)]
    return [(each, samples[np.isin(samples.length, some)]) for each, some in lengths.items()]


def _discard(future: Future[_Started]) -> None:
    if not future.cancelled() and future.exception() is None:
        future.result().maker.video.close()


def read_unit(
    decode: Decode,
    transform: Transform | None,
    spec: JobSpec,
    unit: WorkUnit,
    stats: Stats,
    videos: Sequence[Requests] | None = None,
) -> Iterator[Outcome]:
    """Every sample's outcome, in an order that depends only on the rows and the videos.

    Fetching starts now. ``transform`` is one whose batches span videos. ``videos`` are the unit's
    requests, if the caller has them already.
    """
    options = spec.options

    def of_video(events: Iterator[Event], requests: Requests) -> Iterator[Outcome]:
        outcomes = outcomes_of(events, requests)
        if options.compares_samples or requests.consumed is not None:
            return only_wanted(outcomes, requests, options.on_error)
        return outcomes

    def read(column: PixelColumn, videos: Sequence[Requests]) -> Iterator[Outcome]:
        pairs = zip(decode(videos, unit, column), videos, strict=True)
        outcomes: Iterator[tuple[object, Outcome]] = (
            (pair[1].video, outcome) for pair in pairs for outcome in of_video(*pair)
        )
        if transform:
            outcomes = (
                (where, result)
                for where, each in regrouped(outcomes, batch_size_of(options) or 1)
                for result in (
                    transform(spec, unit, column, each, where, stats)
                    if isinstance(each, Batch) and not each.dropped
                    else [each]
                )
            )
        if not is_mp4(column):
            return (outcome for _, outcome in outcomes)
        return (each for pair in outcomes for each in exported(*pair, options, column, stats))

    columns = spec.pixel_columns
    cameras = [videos or requests_of(unit.rows, column.camera or 0) for column in columns]
    stats.videos += sum(not requests.problem for each in cameras for requests in each)
    outcomes = read(columns[0], cameras[0])
    if spec.has_cameras:
        outcomes = joined(read, columns, cameras, outcomes, len(unit.rows))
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
