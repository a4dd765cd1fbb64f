"""Samples (output rows) and their outcomes: a batch of pixels, or a failure."""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydecode.errors import VideoError
from raydecode.reader.requests import OPEN_END, Requests
from raydecode.video.index import Floats, Ints


@dataclass(frozen=True)
class Samples:
    """Output rows without their pixels. ``frames``, ``times`` and ``is_pad`` are ``[N, T]``."""

    row: Ints
    """The position of each sample's manifest row in its table."""
    index: Ints
    frames: Ints
    times: Floats
    is_pad: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, which: slice | NDArray[Any]) -> Samples:
        return Samples(*(getattr(self, name)[which] for name in _FIELDS))

    @staticmethod
    def join(parts: Sequence[Samples], length: int) -> Samples:
        if len(parts) == 1:
            return parts[0]
        parts = parts or [Samples.unknown([], [], length)]
        return Samples(*(np.concatenate([getattr(p, name) for p in parts]) for name in _FIELDS))

    @staticmethod
    def unknown(rows: Sequence[int], indices: Sequence[int], length: int) -> Samples:
        """Samples for which no frames were chosen. Their times are NaN."""
        shape = len(rows), length
        return Samples(
            np.array(rows, np.int64),
            np.array(indices, np.int64),
            np.zeros(shape, np.int64),
            np.full(shape, np.nan),
            np.zeros(shape, bool),
        )


_FIELDS = tuple(field.name for field in fields(Samples))


@dataclass(frozen=True)
class Batch:
    """Samples with their pixels: for each track, an array or a list of frames for each sample.

    The arrays may be views and may be shared. They are copied into the output's buffer.
    """

    samples: Samples
    pixels: tuple[Sequence[Any], ...]
    nbytes: int


@dataclass(frozen=True)
class Failure:
    """Some samples of one row that can't be delivered. None is an open end."""

    row: int
    start: int | None
    stop: int | None
    error: VideoError
    sample: Samples | None = None
    """The one sample, if its frames had been chosen."""

    @property
    def count(self) -> int:
        """How many samples failed; 1 where their number is unknown."""
        return 1 if self.stop is None else self.stop - (self.start or 0)


@dataclass(frozen=True)
class Selection:
    """A video's samples in the order that they are completed, and what failed beforehand."""

    samples: Samples
    failures: list[Failure]


Outcome = Batch | Failure
Event = Selection | Outcome


def sample_failed(samples: Samples, at: int, error: VideoError) -> Failure:
    index = int(samples.index[at])
    return Failure(int(samples.row[at]), index, index + 1, error, samples[at : at + 1])


def row_failed(requests: Requests, at: int, error: VideoError) -> Failure:
    start, stop = int(requests.sample_start[at]), int(requests.sample_stop[at])
    return Failure(
        int(requests.row[at]),
        None if start == OPEN_END else start,
        None if stop == OPEN_END else stop,
        error,
    )


def settled(events: Iterator[Event], requests: Requests) -> Iterator[Outcome]:
    """An outcome for all that was asked of a video, even if reading it ends in an error."""
    selection, done = None, 0
    try:
        for event in events:
            if isinstance(event, Selection):
                selection = event
                yield from event.failures
            else:
                done += len(event.samples) if isinstance(event, Batch) else 1
                yield event
    except VideoError as raised:
        error = raised.of(requests.video) if requests.video.uri else raised
        if selection is None:
            yield from (row_failed(requests, at, error) for at in range(len(requests.row)))
        else:
            samples = selection.samples
            yield from (sample_failed(samples, at, error) for at in range(done, len(samples)))


_log = logging.getLogger("raydecode")


def by_policy(outcomes: Iterator[Outcome], on_error: str) -> Iterator[Outcome]:
    """Raise at a failure, leave it out with a warning for each video and kind, or keep it."""
    told = None
    try:
        for outcome in outcomes:
            if not isinstance(outcome, Failure) or on_error == "keep":
                yield outcome
            elif on_error == "raise":
                raise outcome.error
            elif told != (told := (outcome.error.video, outcome.error.kind)):
                _log.warning("Skipping (%s): %s", outcome.error.kind, outcome.error)
    finally:
        # An error's traceback would keep the reading alive, and its video open.
        if isinstance(outcomes, Generator):
            outcomes.close()
