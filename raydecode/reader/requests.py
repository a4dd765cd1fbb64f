"""A row table, grouped by video and read as NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raydecode.manifest import rows as names
from raydecode.reader.spec import Track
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
    """The pin that the file must have."""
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


def requests_of(rows: pa.Table, track: Track) -> list[Requests]:
    camera = track.camera or 0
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
    pins = names.content_versions_in(rows).take(order).to_pylist() if track.camera is None else []
    return [
        Requests(
            *video,
            next(filter(None, pins[first:stop]), None),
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
