"""Joins the frames of a row's cameras, which are read one camera after the other.

A LeRobot row is one sample, and names each camera's times. In any other row the first camera
chooses the samples, and each of the others gives the frames that are nearest to those in time.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest.rows import CLOCK, SOURCE_TIME, of_camera
from raydecode.reader import budget, heap
from raydecode.reader.columns.base import PixelColumn, position_columns
from raydecode.reader.requests import Requests
from raydecode.reader.samples import (
    Batch,
    CameraRequests,
    Failure,
    Outcome,
    Pairs,
    Samples,
    sample_failed,
)
from raydecode.reader.spec import JobSpec
from raydecode.reader.stages.select import CHOSEN
from raydecode.video.index.model import Floats, Ints

Read = Callable[[PixelColumn, Sequence[Requests]], Iterator[Outcome]]
Ask = Callable[[int, Ints], Iterator[Outcome]]
"""Starts reading a camera's frames of the samples at some positions."""
_Held = dict[int, tuple[Batch, int]]
"""By a sample's position, the batch that has one camera's frames of it, and its place in that."""


def steps(
    read: Read, columns: Sequence[PixelColumn], cameras: Sequence[Sequence[Requests]], count: int
) -> Iterator[Outcome]:
    """The outcomes of ``count`` LeRobot rows. Fetching starts now."""

    def ask(camera: int, rows: Ints) -> Iterator[Outcome]:
        return read(columns[camera], _only(cameras[camera], rows))

    samples = Samples.unknown(range(count), [0] * count, columns[0].frames)
    return _joined(ask, columns, samples, read(columns[0], cameras[0]))


def aligned(
    read: Read, spec: JobSpec, cameras: Sequence[Sequence[Requests]], rows: pa.Table
) -> Iterator[Outcome]:
    """The outcomes of rows whose first camera chooses the samples."""
    columns = spec.pixel_columns

    def ask(samples: Samples, origins: Ints, camera: int, positions: Ints) -> Iterator[Outcome]:
        videos = nearest_to(samples[positions], origins[positions], rows, camera, cameras[camera])
        return read(columns[camera], videos)

    # As many videos at a time as stay open between choosing their samples and reading them.
    most = max(spec.options.max_open_videos // len(columns), 1)
    for first in range(0, len(cameras[0]), most):
        chosen = []
        for outcome in read(columns[0], [*map(_of_camera, cameras[0][first : first + most])]):
            if isinstance(outcome, Batch) and outcome.dropped == CHOSEN:
                chosen.append(outcome)
            else:
                yield outcome
        samples = Samples.join([each.samples for each in chosen], columns[0].frames)
        origins = np.array(
            [origin for each in chosen for origin in each.values["origin"]], np.int64
        )
        yield from _joined(partial(ask, samples, origins), columns, samples, None)


def nearest_to(
    samples: Samples, origins: Ints, rows: pa.Table, camera: int, videos: Sequence[Requests]
) -> list[CameraRequests]:
    """Asks a camera's videos for the frames that are nearest to the first camera's samples."""
    first, own = (rows[of_camera(CLOCK, each)].to_numpy() for each in (0, camera))
    shift = (first - own)[samples.row, None]
    samples = replace(samples, times=samples.times + shift, span=samples.span + shift)
    asked = []
    for requests in _only(videos, samples.row):
        is_own = np.isin(samples.row, requests.row)
        given = samples[is_own]
        earlier = _pairs_in(rows, camera, given.row, shift[is_own, 0])
        asked.append(_of_camera(requests, given=given, origins=origins[is_own], earlier=earlier))
    return asked


def _pairs_in(rows: pa.Table, camera: int, positions: Ints, shift: Floats) -> Pairs | None:
    """The times that these rows hold of a further camera and the first, if they hold any."""
    columns = [SOURCE_TIME, of_camera(SOURCE_TIME, camera)]
    if not (camera and {*columns} <= {*rows.schema.names}):
        return None
    first, own = (rows[name].take(positions).combine_chunks() for name in columns)
    are_alike = pc.equal(pc.list_value_length(first), pc.list_value_length(own)).fill_null(False)
    first, own = first.filter(are_alike), own.filter(are_alike)
    sample = np.flatnonzero(are_alike)[pc.list_parent_indices(first).to_numpy()]
    wanted, found = (each.flatten().to_numpy(zero_copy_only=False) for each in (first, own))
    return Pairs(sample, wanted + shift[sample], found)


def _of_camera(requests: Requests, **more: Any) -> CameraRequests:
    return CameraRequests(*(getattr(requests, each.name) for each in fields(Requests)), **more)


def _joined(
    ask: Ask, columns: Sequence[PixelColumn], samples: Samples, started: Iterator[Outcome] | None
) -> Iterator[Outcome]:
    """The samples' outcomes. One fails if any of its cameras does.

    Each camera has a share of the budget. The samples that don't fit in it are left for a later
    round, which then asks for no more than did. ``started`` is the first camera's reading of all.
    """
    frames = sum(column.frames for column in columns)
    is_left, most = np.ones(len(samples), bool), len(samples)
    no_columns = np.zeros(samples.row.max(initial=0) + 1, np.int64)
    while is_left.any():
        positions = np.flatnonzero(is_left)[:most]
        held: list[_Held] = []
        if not is_left.all():
            heap.release()  # The last round's frames have left holes.
        for camera, column in enumerate(columns):
            outcomes, started = started or ask(camera, positions), None
            share = budget.WAITING_BYTES * column.frames // frames
            found, ended = _gathered(outcomes, samples, positions, share, column.is_step)
            if len(found) + len(ended) < len(positions):
                most = len(found)
            is_left[list(ended)] = False
            yield from ended.values()
            held.append(found)
            positions = np.array(sorted(found), np.int64)
            del found
        is_left[positions] = False
        if len(positions):
            # In pieces, as the consumer holds the last that it got during the next round.
            yield from budget.pieces(_batch(held, columns, samples, positions), no_columns)


def _only(videos: Sequence[Requests], rows: Ints) -> list[Requests]:
    """What these of the unit's rows ask for."""
    is_wanted = np.zeros(sum(len(requests.row) for requests in videos), bool)
    is_wanted[rows] = True
    chosen = []
    for requests in videos:
        if (mask := is_wanted[requests.row]).any():
            arrays: dict[str, Any] = {
                name: value[mask]
                for name, value in vars(requests).items()
                if isinstance(value, np.ndarray)
            }
            chosen.append(replace(requests, **arrays))
    return chosen


def _gathered(
    outcomes: Iterator[Outcome], samples: Samples, positions: Ints, room: int, is_step: bool
) -> tuple[_Held, dict[int, Outcome]]:
    """One camera's frames, as far as they fit, and the samples that failed or were dropped."""
    places: dict[int, dict[int, int]] = {}
    for at, row, index in zip(
        positions.tolist(),
        samples.row[positions].tolist(),
        samples.index[positions].tolist(),
        strict=True,
    ):
        places.setdefault(row, {})[index] = at
    found: _Held = {}
    ended: dict[int, Outcome] = {}
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            own, (row, error) = places[outcome.row], (outcome.row, outcome.error)
            for at in own.values() if outcome.sample is None else [own[outcome.start or 0]]:
                ended[at] = (
                    Failure(row, None, None, error)
                    if is_step
                    else sample_failed(samples, at, error)
                )
            continue
        keys = zip(outcome.samples.row.tolist(), outcome.samples.index.tolist(), strict=True)
        for place, (row, index) in enumerate(keys):
            if outcome.dropped:
                ended[places[row][index]] = outcome[place : place + 1]
                continue
            room -= outcome.nbytes // len(outcome.samples) + budget.OBJECT_BYTES
            if room < 0 and found:
                if isinstance(outcomes, Generator):
                    outcomes.close()
                return found, ended
            found[places[row][index]] = outcome, place
    return found, ended


def _batch(
    held: Sequence[_Held], columns: Sequence[PixelColumn], samples: Samples, positions: Ints
) -> Batch:
    """It has the first camera's values, and where the other cameras' frames lie."""
    cameras = [[camera[at] for at in positions.tolist()] for camera in held]
    pixels = tuple([batch.pixels[0][at] for batch, at in camera] for camera in cameras)
    nbytes = sum(batch.nbytes // len(batch.samples) for camera in cameras for batch, _ in camera)
    values = {
        name: [batch.values[name][at] for batch, at in cameras[0]]
        for name in cameras[0][0][0].values
    }
    for column, camera in zip(columns[1:], cameras[1:], strict=True):
        for name, kind in zip(position_columns(column.name), ("frames", "times"), strict=True):
            own = [
                getattr(batch.samples, kind)[at, : batch.samples.length[at]] for batch, at in camera
            ]
            values[name] = own if column.clip_length else [each[0] for each in own]
    return Batch(samples[positions], pixels, nbytes, values)
