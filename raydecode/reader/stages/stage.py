"""What a stage is: a function from one iterator of events to another, and what it is given.

A video's *events* are its `Selection`, and then a `Batch` or a `Failure` for every sample.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from raydecode.options.models import FrameOptions
from raydecode.reader.columns.base import PixelColumn
from raydecode.reader.requests import Requests, WorkUnit
from raydecode.reader.samples import Batch, Event, Outcome, Selection
from raydecode.reader.spec import JobSpec
from raydecode.stats import Stats
from raydecode.video.decode.source import FrameSource

Events = Iterator[Event]
Stage = Callable[[Any, Any], Iterator[Any]]
"""Takes the events of the stage before it and a `Reading` or `VideoReading`, and gives events."""


@dataclass
class Reading:
    """What a stage is given beside its events: the job, the unit and the column being read.

    Rows that have several cameras are read once for each.
    """

    spec: JobSpec
    unit: WorkUnit
    column: PixelColumn
    stats: Stats
    transform: Callable[[Batch, Reading], Iterable[Batch]] | None = None
    """The user's transform, ready to be called."""
    sampling: threading.Lock = field(default_factory=threading.Lock)
    """Held while a sampler runs, as a user's need not be thread-safe."""

    @property
    def options(self) -> FrameOptions:
        return self.spec.options

    def of(self, requests: Requests, video: FrameSource) -> VideoReading:
        return VideoReading(**vars(self), requests=requests, video=video)


@dataclass(kw_only=True)
class VideoReading(Reading):
    """A `Reading` for the stages of one video, with that open video and its requests."""

    requests: Requests
    video: FrameSource
    reserved_bytes: int = 0
    """What the pictures that wait for the finder of cuts take. A row has that much less room."""
    has_counted_losses: bool = False

    @cached_property
    def name(self) -> str:
        """The video as an error message names it."""
        return str(self.requests.video)


def map_batches(function: Callable[[Batch], Iterable[Outcome]], events: Events) -> Events:
    """Replaces each batch that isn't dropped with what ``function`` makes of it."""
    for event in events:
        if isinstance(event, Batch) and not event.dropped:
            yield from function(event)
        else:
            yield event


def led_by(selection: Selection, events: Events) -> Events:
    """Yields the selection and then the events, but nothing until the first event is ready.

    So a video whose index proves wrong at its first frames can still start over.
    """
    event = next(events, None)
    yield selection
    while event is not None:
        yield event
        event = next(events, None)
