"""Data classes for requests, samples and failures, and the ``on_error`` policy."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raydecode.errors import VideoError
from raydecode.manifest import rows as names
from raydecode.storage.source import VideoRef
from raydecode.video.index.model import Floats, Ints

OPEN_END = -1


@dataclass(frozen=True)
class Requests:
    """What some rows ask of one video. Each array has an entry for each of those rows."""

    video: VideoRef
    size: int | None
    """The video's bytes, if known."""
    problem: str | None
    """Why these rows ask for nothing that can be delivered."""
    content_version: str | None
    """The version that the file must have, if the job has already read from it."""
    row: Ints
    """The rows' positions in their table."""
    row_id: Ints
    start: Floats
    end: Floats
    frame_index: Ints
    """``[rows, frames]``. It holds for the rows whose timestamps are NaN."""
    timestamp: Floats
    sample_start: Ints
    sample_stop: Ints
    """Both are `OPEN_END` where a row wants all of its samples."""
    consumed: NDArray[np.object_] | None = None
    """In a resumed dataset: for each row, the indices of the samples to leave out, or None."""

    def wants(self, samples: Samples) -> NDArray[np.bool_]:
        """Which of these samples are asked for."""
        at = np.searchsorted(self.row, samples.row)
        start, stop = self.sample_start[at], self.sample_stop[at]
        wanted: NDArray[np.bool_] = (samples.index >= start) & (
            (samples.index < stop) | (stop == OPEN_END)
        )
        for place in np.unique(at) if self.consumed is not None else ():
            if self.consumed is not None and self.consumed[place] is not None:
                wanted[at == place] &= ~np.isin(samples.index[at == place], self.consumed[place])
        return wanted


def by_video(rows: pa.Table, camera: int = 0) -> tuple[Ints, Ints]:
    """An order of the rows that brings each video's together, and the bounds of those groups.

    Videos are sorted by URI and offset. Rows with a problem are grouped apart.
    """
    uri, problem = (_ranks(rows[names.of_camera(n, camera)]) for n in (names.URI, names.PROBLEM))
    keys = [problem, _numbers(rows, names.LENGTH, -1), _numbers(rows, names.OFFSET, 0), uri]
    order = np.lexsort(keys)
    changes = np.logical_or.reduce([np.diff(key[order]) != 0 for key in keys])
    bounds = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(order)]])
    return order, bounds if len(order) else bounds[:1]


def videos_at(
    rows: pa.Table, positions: Ints, camera: int = 0
) -> Iterator[tuple[VideoRef, int | None, str | None]]:
    """The video of each of these rows, its size, and the row's problem."""
    uri, problem = (names.of_camera(name, camera) for name in (names.URI, names.PROBLEM))
    chosen = rows.select([uri, names.OFFSET, names.LENGTH, names.SIZE, problem]).take(positions)
    for path, offset, length, size, cause in zip(*chosen.to_pydict().values(), strict=True):
        yield VideoRef(path or "", offset, length), size, cause


def rows_by_video(rows: pa.Table) -> Iterator[tuple[VideoRef, Ints]]:
    """Each video, and the positions of its rows in rising order."""
    order, bounds = by_video(rows)
    videos = (video for video, _, _ in videos_at(rows, order[bounds[:-1]]))
    return zip(videos, np.split(order, bounds[1:-1]), strict=False)


def requests_of(rows: pa.Table, camera: int = 0) -> list[Requests]:
    """A row table, grouped by video."""
    order, bounds = by_video(rows, camera)
    frame_index = _lists(rows[names.FRAME_INDEX], 0)
    timestamp = _lists(rows[names.of_camera(names.TIMESTAMP, camera)], np.nan)
    columns = [
        np.arange(len(rows)),
        _numbers(rows, names.ROW_ID, 0),
        _numbers(rows, names.START, np.nan),
        _numbers(rows, names.END, np.nan),
        *np.broadcast_arrays(frame_index, timestamp),
        _numbers(rows, names.SAMPLE_START, OPEN_END),
        _numbers(rows, names.SAMPLE_STOP, OPEN_END),
    ]
    if names.CONSUMED in rows.schema.names:
        columns.append(rows[names.CONSUMED].to_numpy())
    columns = [column[order] for column in columns]
    videos = videos_at(rows, order[bounds[:-1]], camera)
    versions = names.content_versions_in(rows, camera).take(order).to_pylist()
    return [
        Requests(
            *video,
            next(filter(None, versions[first:stop]), None),
            *(column[first:stop] for column in columns),
        )
        for video, first, stop in zip(videos, bounds[:-1], bounds[1:], strict=True)
    ]


def _ranks(column: pa.ChunkedArray) -> NDArray[Any]:
    if column.null_count == len(column):
        return np.zeros(len(column), np.int8)
    coded = pc.dictionary_encode(column.combine_chunks(), null_encoding="encode")
    ranks: NDArray[Any] = pc.rank(coded.dictionary).to_numpy()
    return np.asarray(ranks[coded.indices.to_numpy()])


def _numbers(rows: pa.Table, name: str, null: float) -> NDArray[Any]:
    if name not in rows.schema.names or rows[name].null_count == len(rows):
        return np.full(len(rows), null)
    column = rows[name]
    values: NDArray[Any] = (column.fill_null(null) if column.null_count else column).to_numpy()
    return values


def _lists(column: pa.ChunkedArray, null: float) -> NDArray[Any]:
    """Lists of one length as a matrix."""
    count = len(column) - column.null_count
    if not count:
        return np.full((len(column), 1), null)
    values = pc.list_flatten(column).to_numpy().reshape(count, -1)
    matrix = np.full((len(column), values.shape[1]), null)
    matrix[np.asarray(column.is_valid())] = values
    return matrix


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
        )

    @staticmethod
    def join(parts: Sequence[Batch]) -> Batch:
        """Of one pixel column, before a transform."""
        return Batch(
            Samples.join([part.samples for part in parts], 1),
            ([sample for part in parts for sample in part.pixels[0]],),
            sum(part.nbytes for part in parts),
            {name: [v for part in parts for v in part.values[name]] for name in parts[0].values},
        )

    def by_reason(self, reasons: Sequence[str | None]) -> Iterator[Batch]:
        """Its runs of samples that are kept, or dropped for one reason."""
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
    row: int


Outcome = Batch | Failure
Event = Selection | RowEnd | Outcome


def too_short(row: int, index: int) -> Batch:
    """Counts a row or a shot that its sampler leaves out. It has no pixels."""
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
    """An outcome for all that was asked of a video, even if reading it ends in an error."""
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
    """Leaves out what was made only for later samples to be compared with, or has been consumed."""
    for outcome in outcomes:
        if isinstance(outcome, Batch):
            if (wanted := requests.wants(outcome.samples)).any():
                yield outcome if wanted.all() else outcome[wanted]
            continue
        samples = outcome.as_samples(1)
        is_open = outcome.stop is None and (requests.consumed is None or on_error != "keep")
        if is_open or (wanted := requests.wants(samples)).all():
            yield outcome
        else:
            for index in samples.index[wanted].tolist():
                yield replace(outcome, start=index, stop=index + 1)


_log = logging.getLogger("raydecode")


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
                _log.warning("Skipping (%s): %s", outcome.error.kind, outcome.error)
    finally:
        # An error's traceback would keep the reading alive, and its video open.
        if isinstance(outcomes, Generator):
            outcomes.close()
