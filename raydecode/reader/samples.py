"""Data classes for requests, samples and failures, and the ``on_error`` policy."""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raydecode.errors import VideoError
from raydecode.manifest import rows as names
from raydecode.storage.source import VideoId
from raydecode.video.index import Floats, Ints

OPEN_END = -1


@dataclass(frozen=True)
class Requests:
    """What some rows ask of one video. Each array has an entry for each of those rows."""

    video: VideoId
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
) -> Iterator[tuple[VideoId, int | None, str | None]]:
    """The video of each of these rows, its size, and the row's problem."""
    uri, problem = (names.of_camera(name, camera) for name in (names.URI, names.PROBLEM))
    chosen = rows.select([uri, names.OFFSET, names.LENGTH, names.SIZE, problem]).take(positions)
    for path, offset, length, size, cause in zip(*chosen.to_pydict().values(), strict=True):
        yield VideoId(path or "", offset, length), size, cause


def rows_by_video(rows: pa.Table) -> Iterator[tuple[VideoId, Ints]]:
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
    columns = [column[order] for column in columns]
    videos = videos_at(rows, order[bounds[:-1]], camera)
    versions = names.content_versions_in(rows).take(order).to_pylist()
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
    """Samples with their pixels: by pixel column, an array or a list of frames for each sample.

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


def outcomes_of(events: Iterator[Event], requests: Requests) -> Iterator[Outcome]:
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
