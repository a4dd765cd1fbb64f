"""Gathers outcomes into groups of a bounded size, and lays each group out as an Arrow table."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.errors import VideoError
from raydecode.manifest.row_sizes import row_bytes
from raydecode.reader import budget, heap
from raydecode.reader.columns.base import OutputRows, fill
from raydecode.reader.requests import WorkUnit
from raydecode.reader.samples import Batch, Failure, Outcome, Samples
from raydecode.reader.spec import JobSpec
from raydecode.video.index.model import Ints


class OutcomeBuffer:
    """Gathers a unit's outcomes into groups whose tables take about ``limit`` bytes."""

    def __init__(self, spec: JobSpec, unit: WorkUnit, limit: int) -> None:
        self._limit = limit
        self._row_bytes = row_bytes(unit.rows.select(spec.columns[0].names))
        self._row_bytes += budget.OBJECT_BYTES * spec.frames_per_sample
        self._usual_null_bytes = sum(column.null_bytes for column in spec.pixel_columns)
        self._outcomes: list[Outcome] = []
        self._nbytes = self._nulls = 0
        self._null_bytes = self._usual_null_bytes

    def add(self, outcome: Outcome) -> Iterator[list[Outcome]]:
        """Yields each group that fills up."""
        if isinstance(outcome, Failure):
            for failure in _ranges(outcome, self._row_bytes[outcome.row] + self._null_bytes):
                self._nulls += failure.count
                yield from self._append(failure, failure.count * self._row_bytes[failure.row])
            return
        for batch in () if outcome.dropped else budget.pieces(outcome, self._row_bytes):
            # Where the options leave the shape open, nulls take that of the samples beside them.
            sample_bytes = batch.nbytes // len(batch.samples)
            if self._is_full(sample_bytes):
                yield self.take()
            if sample_bytes > 2 * budget.BATCH_BYTES:
                heap.release()  # What the last such sample left would add to this one's copies.
            self._null_bytes = max(self._null_bytes, sample_bytes)
            yield from self._append(batch, batch.nbytes + self._row_bytes[batch.samples.row].sum())

    def take(self) -> list[Outcome]:
        """Removes what is buffered, however little."""
        outcomes, self._outcomes = self._outcomes, []
        self._nbytes = self._nulls = 0
        self._null_bytes = self._usual_null_bytes
        return outcomes

    def _append(self, outcome: Outcome, nbytes: int) -> Iterator[list[Outcome]]:
        self._outcomes.append(outcome)
        self._nbytes += int(nbytes)
        if self._is_full(self._null_bytes):
            yield self.take()

    def _is_full(self, null_bytes: int) -> bool:
        return self._nbytes + self._nulls * null_bytes >= self._limit


def _ranges(failure: Failure, sample_bytes: int) -> Iterator[Failure]:
    """A failure of many samples as several, each of about a batch's bytes."""
    step = math.ceil(budget.BATCH_BYTES / sample_bytes)
    if failure.stop is None or failure.count <= step:
        yield failure
        return
    for start in range(failure.start or 0, failure.stop, step):
        yield replace(failure, start=start, stop=min(start + step, failure.stop))


def in_row_order(samples: Samples) -> Ints:
    return np.lexsort((samples.index, samples.row))


def to_table(
    spec: JobSpec,
    unit: WorkUnit,
    outcomes: Sequence[Outcome],
    order: Callable[[Samples], Ints] = in_row_order,
) -> pa.Table:
    """Lays outcomes out as the output's columns. A failure becomes rows with null pixels."""
    length, names = spec.pixel_columns[0].frames, [column.name for column in spec.pixel_columns]
    parts: list[Samples] = []
    errors: list[VideoError | None] = []
    batches: list[tuple[int, Batch]] = []
    for outcome in outcomes:
        if not isinstance(outcome, Batch):
            parts.append(outcome.as_samples(length))
            errors += [outcome.error] * outcome.count
        elif not outcome.dropped:
            batches.append((len(errors), outcome))
            parts.append(outcome.samples)
            errors += [None] * len(outcome.samples)
    samples = Samples.join(parts, length)
    chosen = order(samples)
    places = chosen.tolist()

    def gathered(named: Callable[[Batch], Mapping[str, Sequence[Any]]]) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = defaultdict(lambda: [None] * len(errors))
        for start, batch in batches:
            for name, items in named(batch).items():
                found[name][start : start + len(items)] = items
        return {name: [items[at] for at in places] for name, items in found.items()}

    pixels = gathered(lambda batch: dict(zip(names, batch.pixels, strict=False)))
    rows = OutputRows(
        unit,
        samples[chosen],
        pixels if batches else {name: [None] * len(errors) for name in names},
        [errors[at] for at in places],
        gathered(lambda batch: batch.values),
        gathered(lambda batch: batch.results),
    )
    return fill(spec.columns, rows)
