"""`WorkUnit`, some rows of a manifest, and `Requests`, what those rows ask of each video."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raydecode.manifest import rows as names
from raydecode.manifest.row_sizes import row_bytes
from raydecode.storage.source import VideoRef
from raydecode.video.index.model import Floats, Ints


class Form(NamedTuple):
    """The shape that all of a batch's samples are given. None leaves it to the options."""

    length: int | None = None
    size: tuple[int, int] | None = None
    """A frame's, before any crop."""


@dataclass(frozen=True)
class WorkUnit:
    """Manifest rows that one worker reads in one go, and that are retried together."""

    rows: pa.Table
    """A row table: see `raydecode.manifest.rows`."""
    epoch: int = 0
    name: str = ""
    videos: int = 0
    """A video that is spread over several units counts in the first."""
    entry: bytes | None = None
    """For a segment of a large video: the index entry by which the video was split."""
    attempt: int = 0
    """Above 0, only the samples that failed in the attempt before are wanted."""
    entries: Mapping[bytes, bytes] = field(default_factory=dict)
    """In place of ``entry``, by video key, where a shuffled unit has segments of several."""
    form: Form | None = None
    """In a `Loader`, that of the batch that the rows are for."""
    stands_in: bool = False
    """Its samples only fill a batch, so they are padded to the form's length if need be."""

    @cached_property
    def user_bytes(self) -> Ints:
        """For each row, the bytes of the manifest's own columns."""
        return row_bytes(self.rows.select(names.user_columns(self.rows.schema)))


OPEN_END = -1
"""In place of the first or the last sample that a row asks for: there is no such bound."""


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

    @cached_property
    def is_partial(self) -> bool:
        """Whether some row asks for only some of its samples."""
        has_range = (self.sample_start > 0) | (self.sample_stop != OPEN_END)
        return self.consumed is not None or bool(has_range.any())

    def wants(self, rows: Ints, indices: Ints) -> NDArray[np.bool_]:
        """Which samples are asked for, given each one's row and its index in that row."""
        at = np.searchsorted(self.row, rows)
        start, stop = self.sample_start[at], self.sample_stop[at]
        wanted: NDArray[np.bool_] = (indices >= start) & ((indices < stop) | (stop == OPEN_END))
        if self.consumed is not None:
            for place in np.unique(at):
                if self.consumed[place] is not None:
                    wanted[at == place] &= ~np.isin(indices[at == place], self.consumed[place])
        return wanted


def by_video(rows: pa.Table, camera: int = 0) -> tuple[Ints, Ints]:
    """An order of the rows that brings each video's together, and the bounds of those groups.

    Videos are sorted by URI and offset. Rows with a problem are grouped apart.
    """
    uri, problem = (_ranks(rows[names.of_camera(n, camera)]) for n in (names.URI, names.PROBLEM))
    length, offset = (names.camera_column(rows, n, camera) for n in (names.LENGTH, names.OFFSET))
    keys = [problem, _filled(length, -1), _filled(offset, 0), uri]
    order = np.lexsort(keys)
    changes = np.logical_or.reduce([np.diff(key[order]) != 0 for key in keys])
    bounds = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(order)]])
    return order, bounds if len(order) else bounds[:1]


def videos_at(
    rows: pa.Table, positions: Ints, camera: int = 0
) -> Iterator[tuple[VideoRef, int | None, str | None]]:
    """The video of each of these rows, its size, and the row's problem."""
    wanted = names.URI, names.OFFSET, names.LENGTH, names.SIZE, names.PROBLEM
    chosen = pa.table([names.camera_column(rows, name, camera) for name in wanted], wanted)
    for path, offset, length, size, cause in zip(
        *chosen.take(positions).to_pydict().values(), strict=True
    ):
        yield VideoRef(path or "", offset, length), size, cause


def rows_by_video(rows: pa.Table, camera: int = 0) -> Iterator[tuple[VideoRef, Ints]]:
    """Each video, and the positions of its rows in rising order."""
    order, bounds = by_video(rows, camera)
    videos = (video for video, _, _ in videos_at(rows, order[bounds[:-1]], camera))
    return zip(videos, np.split(order, bounds[1:-1]), strict=False)


def requests_of(rows: pa.Table, camera: int = 0) -> list[Requests]:
    """Groups a row table by video, and gives what the rows ask of each."""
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
    return _filled(rows[name], null) if name in rows.schema.names else np.full(len(rows), null)


def _filled(column: pa.ChunkedArray, null: float) -> NDArray[Any]:
    if column.null_count == len(column):
        return np.full(len(column), null)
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
