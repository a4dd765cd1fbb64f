"""Reads a row table's tracks: its one column of frames, or a column for each camera."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from raydecode.reader.engine import Work
from raydecode.reader.recipe import Track
from raydecode.reader.requests import Requests, requests_of
from raydecode.reader.samples import Batch, Failure, Outcome, Samples
from raydecode.stats import Stats

ReadTrack = Callable[[Work, Track, Sequence[Requests]], Iterator[Outcome]]


def read_tracks(read: ReadTrack, work: Work, stats: Stats) -> Iterator[Outcome]:
    """The rows' outcomes, counted. The first track starts being fetched now."""
    tracks = work.recipe.tracks
    videos = [requests_of(work.rows, track) for track in tracks]
    stats.videos += sum(not requests.problem for each in videos for requests in each)
    first = read(work, tracks[0], videos[0])

    def all_tracks() -> Iterator[Iterator[Outcome]]:
        yield first
        for track, each in zip(tracks[1:], videos[1:], strict=True):
            yield read(work, track, each)

    outcomes = _joined(work, all_tracks()) if work.recipe.has_cameras else first
    return _counted(outcomes, sum(track.frames for track in tracks), stats)


def _counted(outcomes: Iterator[Outcome], frames: int, stats: Stats) -> Iterator[Outcome]:
    for outcome in outcomes:
        if isinstance(outcome, Batch):
            stats.samples += len(outcome.samples)
            stats.frames += len(outcome.samples) * frames
        else:
            stats.errors += outcome.count
        yield outcome


def _joined(work: Work, tracks: Iterator[Iterator[Outcome]]) -> Iterator[Outcome]:
    """One batch of the steps that every camera delivered."""
    failures: dict[int, Failure] = {}
    columns: list[dict[int, Any]] = []
    nbytes = 0
    for outcomes in tracks:
        columns.append({})
        for outcome in outcomes:
            if isinstance(outcome, Batch):
                rows = outcome.samples.row.tolist()
                columns[-1].update(zip(rows, outcome.pixels[0], strict=True))
                nbytes += outcome.nbytes
            elif outcome.row not in failures:
                failures[outcome.row] = Failure(outcome.row, None, None, outcome.error)
                yield failures[outcome.row]
    if rows := np.setdiff1d(np.arange(len(work.rows)), list(failures)).tolist():
        samples = Samples.unknown(rows, [0] * len(rows), work.recipe.tracks[0].frames)
        yield Batch(samples, tuple([column[row] for row in rows] for column in columns), nbytes)
