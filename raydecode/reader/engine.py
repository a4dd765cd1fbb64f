"""Reads row tables: one sorted decode for each video, with the next ones already fetching."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.errors import VideoError
from raydecode.manifest.rows import user_columns
from raydecode.options import FrameOptions
from raydecode.reader.assembly import Assembler
from raydecode.reader.columns import described
from raydecode.reader.opener import Opener
from raydecode.reader.requests import Requests, requests_of
from raydecode.reader.samples import Batch, Event, Failure, Outcome, Samples, Selection, settled
from raydecode.reader.select import select
from raydecode.reader.spec import JobSpec, Track
from raydecode.reader.transform import as_torch, on_host, transformed
from raydecode.stats import Stats
from raydecode.storage.urls import is_local
from raydecode.video.backends import BackendName
from raydecode.video.open_video import Decoded, OpenVideo, Renumbered

# Once for a replaced file, and twice for an index that proves wrong on a closer look.
_RESTARTS = 3
_AHEAD_BYTES = 32 << 20
"""About the most that a video holds while it waits for its turn."""


@dataclass(frozen=True)
class Work:
    """Rows to read, and how."""

    spec: JobSpec
    rows: pa.Table
    epoch: int = 0
    entry: bytes | None = None
    """The index entry by which the rows' one video was split into units."""
    leave_on_device: bool = False


@dataclass(frozen=True)
class _Started:
    video: OpenVideo
    selection: Selection
    decoded: Iterator[Decoded]


class Engine:
    """Threads may share one. A forked child must make its own."""

    def __init__(self, options: FrameOptions, backend: BackendName) -> None:
        self.opener = Opener(options, backend)
        self.stats = self.opener.stats
        self._ahead = min(options.max_open_videos - 1, options.max_cache_bytes // _AHEAD_BYTES)
        self._threads = ThreadPoolExecutor(max(self._ahead, 1), "raydecode-open")
        self._sampling = threading.Lock()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.opener.close()

    def outcomes(self, work: Work, track: Track, videos: Sequence[Requests]) -> Iterator[Outcome]:
        """Every sample's outcome, in an order that depends only on the rows and the videos.

        Remote videos start being fetched now, not at the first `next`.
        """

        def run() -> Iterator[Outcome | None]:
            waiting = deque(videos)
            early: deque[Future[_Started] | None] = deque()

            def look_ahead() -> None:
                while len(early) < min(self._ahead, len(waiting)):
                    requests = waiting[len(early)]
                    remote = not (requests.problem or is_local(requests.video.uri))
                    start = partial(self._start, work, track, requests)
                    early.append(self._threads.submit(start) if remote else None)

            try:
                look_ahead()
                yield None
                while waiting:
                    requests = waiting.popleft()
                    future = early.popleft() if early else None
                    look_ahead()
                    yield from settled(self.events(work, track, requests, future), requests)
            finally:
                for future in filter(None, early):
                    future.cancel()
                    future.add_done_callback(_discard)

        running = run()
        next(running)
        return (outcome for outcome in running if outcome is not None)

    def events(
        self, work: Work, track: Track, requests: Requests, early: Future[_Started] | None = None
    ) -> Iterator[Event]:
        """One video's selection and then its outcomes. A `VideoError` ends them early."""
        if requests.problem:
            raise VideoError("invalid_row", requests.problem)
        start: Callable[[], _Started] = partial(self._start, work, track, requests)
        attempt = partial(self._wait, early) if early else start
        for restarts in range(_RESTARTS, -1, -1):
            has_begun = False
            try:
                for event in self._decode(work, track, requests, attempt()):
                    has_begun = True
                    yield event
                return
            except VideoError as error:
                may_pass = isinstance(error, Renumbered) or error.kind == "changed"
                if has_begun or not restarts or not may_pass:
                    raise
            attempt = start

    def _wait(self, future: Future[_Started]) -> _Started:
        began = time.perf_counter()
        try:
            return future.result()
        finally:
            self.stats.storage_seconds += time.perf_counter() - began

    def _start(self, work: Work, track: Track, requests: Requests) -> _Started:
        pin = work.spec.content_versions.get(requests.video.uri, requests.content_version)
        video = self.opener.take(requests.video, requests.size, pin, work.entry)
        try:
            with self._sampling:
                loss = video.index.survey.loss
                chosen = select(work.spec, track, requests, video.timeline, loss, work.epoch)
            return _Started(video, chosen, video.decode(chosen.samples.frames))
        except BaseException:
            video.close()
            raise

    def _decode(
        self, work: Work, track: Track, requests: Requests, started: _Started
    ) -> Generator[Event]:
        video, selection = started.video, started.selection
        assembler = Assembler(work.spec, track, requests, selection.samples, work.epoch, self.stats)
        try:
            outcomes = assembler.outcomes(started.decoded, video.index.survey.stream)
            # Nothing is told until something is ready, so that the video can still start over.
            outcome = next(outcomes, None)
            yield selection
            while outcome is not None:
                yield (
                    self._finished(work, track, outcome) if isinstance(outcome, Batch) else outcome
                )
                outcome = next(outcomes, None)
        except (Renumbered, GeneratorExit):
            self.opener.put(requests.video, video)
            raise
        except BaseException:
            video.close()
            raise
        self.opener.put(requests.video, video)

    def _finished(self, work: Work, track: Track, batch: Batch) -> Batch:
        spec, (pixels,) = work.spec, batch.pixels
        if transform := spec.options.transform:
            began = time.perf_counter()
            names = user_columns(work.rows.schema)
            rows = pa.table(described(spec, work.rows, batch.samples, names, work.epoch))
            if track.camera is not None and "camera" not in names:
                rows = rows.append_column("camera", pa.repeat(track.name, len(rows)))
            pixels = transformed(transform, as_torch(pixels), rows)
            batch = replace(batch, nbytes=sum(sample.nbytes for sample in pixels))
            self.stats.transform_seconds += time.perf_counter() - began
        return replace(batch, pixels=(pixels if work.leave_on_device else on_host(pixels),))


def _discard(future: Future[_Started]) -> None:
    if not future.cancelled() and future.exception() is None:
        future.result().video.close()


ReadTrack = Callable[[Work, Track, Sequence[Requests]], Iterator[Outcome]]


def read_tracks(read: ReadTrack, work: Work, stats: Stats) -> Iterator[Outcome]:
    """The rows' outcomes, counted. The first track starts being fetched now."""
    tracks = work.spec.tracks
    videos = [requests_of(work.rows, track) for track in tracks]
    stats.videos += sum(not requests.problem for each in videos for requests in each)
    first = read(work, tracks[0], videos[0])

    def all_tracks() -> Iterator[Iterator[Outcome]]:
        yield first
        for track, each in zip(tracks[1:], videos[1:], strict=True):
            yield read(work, track, each)

    outcomes = _joined(work, all_tracks()) if work.spec.has_cameras else first
    return _counted(outcomes, sum(track.frames for track in tracks), stats)


def _counted(outcomes: Iterator[Outcome], frames: int, stats: Stats) -> Iterator[Outcome]:
    for outcome in outcomes:
        if isinstance(outcome, Batch):
            stats.samples += len(outcome.samples)
            stats.frames += len(outcome.samples) * frames
        else:
            stats.errors += outcome.count
        yield outcome


def _joined(work: Work, tracks: Iterator[Iterator[Outcome]]) -> Iterator[Outcome]:
    """One batch of the steps that every camera delivered."""
    failures: dict[int, Failure] = {}
    columns: list[dict[int, Any]] = []
    nbytes = 0
    for outcomes in tracks:
        columns.append({})
        for outcome in outcomes:
            if isinstance(outcome, Batch):
                rows = outcome.samples.row.tolist()
                columns[-1].update(zip(rows, outcome.pixels[0], strict=True))
                nbytes += outcome.nbytes
            elif outcome.row not in failures:
                failures[outcome.row] = Failure(outcome.row, None, None, outcome.error)
                yield failures[outcome.row]
    if rows := np.setdiff1d(np.arange(len(work.rows)), list(failures)).tolist():
        samples = Samples.unknown(rows, [0] * len(rows), work.spec.tracks[0].frames)
        yield Batch(samples, tuple([column[row] for row in rows] for column in columns), nbytes)
