"""What an actor does with a unit: read it at full speed, or carefully after a death."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa

from raydecode import watchdog
from raydecode.options import FrameOptions
from raydecode.pipeline import memory
from raydecode.pipeline.guard import Isolated
from raydecode.pipeline.units import WorkUnit
from raydecode.reader.engine import Engine, Work, read_tracks
from raydecode.reader.opener import choose_backend
from raydecode.reader.requests import Requests
from raydecode.reader.samples import Event, Outcome, settled
from raydecode.reader.spec import JobSpec, Track
from raydecode.stats import Stats, add_counts, take_counts
from raydecode.storage import retry
from raydecode.video.backends import BackendName, limit_threads


def prepare_process(options: FrameOptions, threads: int = 1) -> BackendName:
    """Load what decoding needs, before any clock runs. Gives the back end that works here."""
    memory.keep_freed_memory()
    os.environ["OMP_NUM_THREADS"] = str(threads)
    with memory.frozen_gc():
        backend = choose_backend(options)
        if options.size or options.transform or backend != "pyav":
            import torch

            torch.set_num_threads(threads)
        limit_threads(backend, threads)
        pa.array([0])  # Arrow's first array imports pandas, if that is installed.
    return backend


@dataclass(frozen=True)
class Decoding:
    """All that a worker needs to know. The back end is the job's, not the worker's choice."""

    spec: JobSpec
    backend: BackendName
    hang_timeout: float
    threads: int = 1
    environment: dict[str, str] = field(default_factory=retry.for_workers)

    def start_engine(self) -> Engine:
        os.environ.update(self.environment)
        options = self.spec.options.model_copy(update={"backend": self.backend})
        return Engine(options, prepare_process(options, self.threads))


class Worker:
    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        self._engine = decoding.start_engine()
        self._isolated: Isolated | None = None
        self.stats = self._engine.stats

    def read(self, unit: WorkUnit, *, careful: bool) -> tuple[Work, Iterator[Outcome]]:
        """Both ways give the same outcomes, up to a video that crashes or hangs.

        Such a video ends this process, unless ``careful``: it is then that video's failure.
        """
        work = Work(self._decoding.spec, unit.table, unit.epoch, unit.entry)
        if careful:
            return work, read_tracks(partial(self._read_carefully, unit), work, self.stats)
        outcomes = read_tracks(self._engine.outcomes, work, self.stats)
        return work, watchdog.watched(self._at_full_speed(outcomes), self._decoding.hang_timeout)

    def _at_full_speed(self, outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
        if self._isolated:
            self._isolated.close()
        try:
            yield from outcomes
        except MemoryError:
            os._exit(1)  # The careful way will find out which video it was.

    def _read_carefully(
        self, unit: WorkUnit, work: Work, track: Track, videos: Sequence[Requests]
    ) -> Iterator[Outcome]:
        decoding = self._decoding
        self._isolated = self._isolated or Isolated(
            partial(_InChild, decoding), decoding.hang_timeout
        )
        for requests in videos:
            yield from settled(self._events(self._isolated(unit, track, requests)), requests)

    def _events(self, items: Iterator[Event | Stats]) -> Iterator[Event]:
        for item in items:
            if isinstance(item, Stats):
                add_counts(self.stats, item)
            else:
                yield item


class _InChild:
    def __init__(self, decoding: Decoding) -> None:
        self._spec = decoding.spec
        self._engine = decoding.start_engine()

    def __call__(self, unit: WorkUnit, track: Track, requests: Requests) -> Iterator[Event | Stats]:
        work = Work(self._spec, unit.table, unit.epoch, unit.entry)
        yield from self._engine.events(work, track, requests)
        yield take_counts(self._engine.stats)
