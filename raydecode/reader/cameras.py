"""Joins the frames of a row's cameras, which are read one camera after the other."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raydecode.reader import budget
from raydecode.reader.columns.base import PixelColumn
from raydecode.reader.requests import Requests
from raydecode.reader.samples import Batch, Failure, Outcome, Samples
from raydecode.video.index.model import Ints

Read = Callable[[PixelColumn, Sequence[Requests]], Iterator[Outcome]]


def joined(
    read: Read,
    columns: Sequence[PixelColumn],
    cameras: Sequence[Sequence[Requests]],
    started: Iterator[Outcome] | None,
    count: int,
) -> Iterator[Outcome]:
    """The outcomes of ``count`` rows. A row fails if any of its cameras does.

    Each camera has a share of the budget. The rows that don't fit in it are left for a later
    round, which then asks for no more rows than did. ``started`` is the first camera's reading of
    all the rows.
    """
    frames = sum(column.frames for column in columns)
    is_left, most = np.ones(count, bool), count
    while is_left.any():
        rows = np.flatnonzero(is_left)[:most]
        held: list[dict[int, Any]] = []
        for column, videos in zip(columns, cameras, strict=True):
            outcomes, started = started or read(column, _only(videos, rows, count)), None
            share = budget.WAITING_BYTES * column.frames // frames
            pixels, failures = _gathered(outcomes, share)
            if len(pixels) + len(failures) < len(rows):
                most = len(pixels)
            is_left[[failure.row for failure in failures]] = False
            yield from failures
            held.append(pixels)
            rows = np.array(sorted(pixels), np.int64)
            del pixels
        is_left[rows] = False
        if len(rows):
            # In pieces, as the consumer holds the last that it got during the next round.
            no_columns = np.zeros(count, np.int64)
            yield from budget.pieces(_batch(held, rows.tolist(), columns[0].frames), no_columns)


def _only(videos: Sequence[Requests], rows: Ints, count: int) -> list[Requests]:
    """What these of the unit's ``count`` rows ask for."""
    is_wanted = np.zeros(count, bool)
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


def _gathered(outcomes: Iterator[Outcome], room: int) -> tuple[dict[int, Any], list[Failure]]:
    """One camera's pixels by row, as far as they fit, and its failures until then."""
    pixels: dict[int, Any] = {}
    failures = []
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            failures.append(Failure(outcome.row, None, None, outcome.error))
            continue
        for row, sample in zip(outcome.samples.row.tolist(), outcome.pixels[0], strict=True):
            room -= outcome.nbytes // len(outcome.samples) + budget.OBJECT_BYTES
            if room < 0 and pixels:
                if isinstance(outcomes, Generator):
                    outcomes.close()
                return pixels, failures
            pixels[row] = sample
    return pixels, failures


def _batch(held: Sequence[dict[int, Any]], rows: list[int], length: int) -> Batch:
    pixels = tuple([camera[row] for row in rows] for camera in held)
    samples = (sample for camera in pixels for sample in camera)
    nbytes = sum(len(s) * s[0].nbytes if isinstance(s, list) else s.nbytes for s in samples)
    return Batch(Samples.unknown(rows, [0] * len(rows), length), pixels, nbytes)
