"""What flows between the stages: a video's `Selection` of samples, and then their outcomes.

A *sample* is one output row: a frame or a clip. Its *outcome* is its place in a `Batch`, with its
pixels, or a `Failure`.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydecode.errors import VideoError, logger
from raydecode.reader.requests import OPEN_END, Requests
from raydecode.video.index.model import Floats, Ints


@dataclass(frozen=True)
class Samples:
    """Output rows without their pixels. ``frames``, ``times`` and ``is_pad`` are ``[N, T]``."""

    row: Ints
    """The position of each sample's manifest row in its table."""
    index: Ints
    frames: Ints
    times: Floats
    is_pad: NDArray[np.bool_]
    length: Ints
    """Each sample's frames. Where clips differ in length, the shorter repeat their last up to T."""
    span: Floats
    """``[N, 2]``: the start and end of the time that each stands for. NaN if nothing needs it."""

    @staticmethod
    def of(
        row: Ints, index: Ints, frames: Ints, times: Floats, is_pad: NDArray[np.bool_]
    ) -> Samples:
        length, span = np.full(len(row), frames.shape[1]), np.broadcast_to(np.nan, (len(row), 2))
        return Samples(row, index, frames, times, is_pad, length, span)

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, which: slice | NDArray[Any]) -> Samples:
        return Samples(*(getattr(self, name)[which] for name in _FIELDS))

    @staticmethod
    def join(parts: Sequence[Samples], length: int) -> Samples:
        if len(parts) == 1:
            return parts[0]
        longest = max((part.frames.shape[1] for part in parts), default=length)
        parts = [part._padded(longest) for part in parts] or [Samples.unknown([], [], length)]
        return Samples(*(np.concatenate([getattr(p, name) for p in parts]) for name in _FIELDS))

    def in_views(self, views: int) -> Samples:
        """Each sample once for each view. A sample's view is its index modulo ``views``."""
        if views == 1:
            return self
        repeated = self[np.repeat(np.arange(len(self)), views)]
        return replace(repeated, index=repeated.index * views + np.arange(len(repeated)) % views)

    def _padded(self, length: int) -> Samples:
        if (own := self.frames.shape[1]) == length:
            return self
        steps = np.minimum(np.arange(length), own - 1)
        frames, times, is_pad = self.frames[:, steps], self.times[:, steps], self.is_pad[:, steps]
        return replace(self, frames=frames, times=times, is_pad=is_pad)

    @staticmethod
    def unknown(rows: Sequence[int], indices: Sequence[int], length: int) -> Samples:
        """Samples for which no frames were chosen. Their times are NaN."""
        shape = len(rows), length
        return Samples.of(
            np.array(rows, np.int64),
            np.array(indices, np.int64),
            np.zeros(shape, np.int64),
            np.full(shape, np.nan),
            np.zeros(shape, bool),
        )


_FIELDS = tuple(field.name for field in fields(Samples))


class Pairs(NamedTuple):
    """The frames that an extraction took together, of its first camera and of a further one."""

    sample: Ints
    """For each pair, the position of the sample whose row holds it."""
    wanted: Floats
    """The first camera's time, with both cameras' offsets in it."""
    found: Floats


@dataclass(frozen=True, kw_only=True)
class CameraRequests(Requests):
    """What rows with several cameras ask of one: to choose their samples, or to give those."""

    given: Samples | None = None
    """The first camera's, once they are chosen. Their times have both cameras' offsets in them."""
    origins: Ints | None = None
    """For each, the log time of the first camera's first frame, or -1 if that is in no log."""
    earlier: Pairs | None = None
    """If the rows are an extraction's, what that found."""


@dataclass(frozen=True)
class Batch:
    """Samples with their pixels: by pixel column, an array or a list of frames for each sample.

    The arrays may be views and may be shared. They are copied into the output's buffer.
    """

    samples: Samples
    pixels: tuple[Sequence[Any], ...]
    nbytes: int
    values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """By name, what else each sample has: its sound, its measures, its scene."""
    results: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Likewise, a transform's named results. If the frame isn't one, ``pixels`` is empty."""
    dropped: str | None = None
    """Why these samples are left out. Only counters and `preview` look at such a batch."""
    video: str = ""
    """The name of the video that they come from, for error messages."""

    def __getitem__(self, which: slice | NDArray[Any]) -> Batch:
        places = np.arange(len(self.samples))[which].tolist()

        def taken(items: Sequence[Any]) -> Sequence[Any]:
            return items[which] if isinstance(which, slice) else [items[at] for at in places]

        return Batch(
            self.samples[which],
            tuple(map(taken, self.pixels)),
            self.nbytes * len(places) // len(self.samples),
            {name: taken(items) for name, items in self.values.items()},
            {name: taken(items) for name, items in self.results.items()},
            self.dropped,
            self.video,
        )

    @staticmethod
    def join(parts: Sequence[Batch]) -> Batch:
        """One batch of several, which must be of one pixel column and not yet transformed."""
        first, last = parts[0].video, parts[-1].video
        return Batch(
            Samples.join([part.samples for part in parts], 1),
            ([sample for part in parts for sample in part.pixels[0]],),
            sum(part.nbytes for part in parts),
            {name: [v for part in parts for v in part.values[name]] for name in parts[0].values},
            video=first if first == last else f"a batch from {first} to {last}",
        )

    def by_reason(self, reasons: Sequence[str | None]) -> Iterator[Batch]:
        """Cuts it into runs of samples that are kept, or dropped for one reason. None keeps."""
        start = 0
        for reason, run in itertools.groupby(reasons):
            stop = start + len(list(run))
            yield replace(self[start:stop], dropped=reason)
            start = stop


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

    def as_samples(self, length: int) -> Samples:
        if self.sample is not None:
            return self.sample
        indices = range(self.start or 0, (self.start or 0) + self.count)
        return Samples.unknown([self.row] * self.count, indices, length)


@dataclass(frozen=True)
class Selection:
    """A video's samples in the order that they are completed, and what failed beforehand."""

    samples: Samples
    failures: list[Failure]
    open_rows: Sequence[int] = ()
    """The rows whose samples are chosen only while decoding. Each ends with a `RowEnd`."""
    left_out: Sequence[Batch] = ()
    """One for each row of which the sampler took nothing."""
    version: str | None = None
    """In an extraction, the `Version` of the video that gives them."""


@dataclass(frozen=True)
class RowEnd:
    """Says that one of a selection's ``open_rows`` has no more samples."""

    row: int


Outcome = Batch | Failure
Event = Selection | RowEnd | Outcome


def too_short(row: int, index: int) -> Batch:
    """A dropped batch with no pixels, which counts a row or a scene that its sampler leaves out."""
    return Batch(Samples.unknown([row], [index], 1), (), 0, dropped="too_short")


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


def outcomes_of(events: Iterator[Event], requests: Requests) -> Iterator[Outcome]:
    """The outcomes among a video's events. If those end in an error, all that is left fails."""
    selection, done = None, 0
    next_index: dict[int, int | None] = {}
    try:
        for event in events:
            if isinstance(event, Selection):
                selection, next_index = event, dict.fromkeys(event.open_rows)
                yield from event.failures
                yield from event.left_out
            elif isinstance(event, RowEnd):
                del next_index[event.row]
            else:
                done += len(event.samples) if isinstance(event, Batch) else 1
                if next_index and isinstance(event, Batch):
                    next_index[int(event.samples.row[-1])] = int(event.samples.index[-1]) + 1
                elif next_index and isinstance(event, Failure):
                    next_index[event.row] = event.stop
                yield event
    except VideoError as raised:
        error = raised.of(requests.video) if requests.video.uri else raised
        if selection is None:
            yield from (row_failed(requests, at, error) for at in range(len(requests.row)))
        else:
            samples = selection.samples
            yield from (sample_failed(samples, at, error) for at in range(done, len(samples)))
            yield from (Failure(row, start, None, error) for row, start in next_index.items())


def only_wanted(
    outcomes: Iterator[Outcome], requests: Requests, on_error: str
) -> Iterator[Outcome]:
    """Leaves out the outcomes of samples that weren't asked for.

    Those belong to another unit, or have been consumed. They were chosen, and perhaps decoded, only
    because the others' numbers or measures depend on them.
    """
    for outcome in outcomes:
        if isinstance(outcome, Batch):
            if (wanted := requests.wants(outcome.samples.row, outcome.samples.index)).any():
                yield outcome if wanted.all() else outcome[wanted]
            continue
        samples = outcome.as_samples(1)
        is_open = outcome.stop is None and (requests.consumed is None or on_error != "keep")
        if is_open or (wanted := requests.wants(samples.row, samples.index)).all():
            yield outcome
        else:
            for index in samples.index[wanted].tolist():
                yield replace(outcome, start=index, stop=index + 1)


def apply_on_error(outcomes: Iterator[Outcome], on_error: str) -> Iterator[Outcome]:
    """Raise at a failure, leave it out with a warning for each video and kind, or keep it."""
    told = None
    try:
        for outcome in outcomes:
            if not isinstance(outcome, Failure) or on_error == "keep":
                yield outcome
            elif on_error == "raise":
                raise outcome.error
            elif told != (told := (outcome.error.video, outcome.error.kind)):
                logger.warning("Skipping (%s): %s", outcome.error.kind, outcome.error)
    finally:
        # An error's traceback would keep the reading alive, and its video open.
        if isinstance(outcomes, Generator):
            outcomes.close()
