"""Reads a `Loader`'s batches, in parts: the workers' side, and joining the parts into tensors."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydecode.errors import OptionError, VideoError
from raydecode.manifest.rows import PREFIX, ROW_ID, with_samples
from raydecode.reader.requests import Form, WorkUnit
from raydecode.reader.samples import Failure
from raydecode.reader.spec import JobSpec
from raydecode.reader.table import to_table
from raydecode.runtime.guard import Protection
from raydecode.runtime.worker import DecodeWorker, Exchange
from raydecode.stats import Stats, take_counts
from raydecode.storage import versioned
from raydecode.training.schedule import Picks
from raydecode.video.index.model import Ints

IS_FILLER = "is_filler"
_REPEAT = PREFIX + "repeat"
_REPEAT_SHIFT = 40
"""A sample that is drawn again takes its random choices from an epoch this many bits higher."""


class Part(NamedTuple):
    """What a worker made of some of a batch's samples."""

    table: pa.Table | None
    """A row for each that was delivered."""
    places: Ints
    """For each sample, its row in that, or -1."""
    errors: list[VideoError]
    stats: Stats


def unit_of(
    rows: pa.Table, picks: Picks, epoch: int, form: Form, stands_in: bool = False
) -> WorkUnit:
    """A unit in which each row asks for one sample."""
    rows = with_samples(rows, pa.array(picks.sample_index), pa.array(picks.sample_index + 1))
    rows = versioned.compacted(rows.append_column(_REPEAT, pa.array(picks.repeat)))
    return WorkUnit(rows, epoch, "of a batch", form=form, stands_in=stands_in)


class PartWorker(DecodeWorker):
    """Yields a unit's `Part`. With an ``exchange``, it shares its sources' versions."""

    def __init__(self, spec: JobSpec, exchange: Exchange | None) -> None:
        super().__init__(spec)
        self._exchange = exchange

    def __call__(self, unit: WorkUnit, protection: Protection) -> Iterator[Part]:
        repeats, spec = unit.rows[_REPEAT].to_numpy(), self.spec.for_unit(unit)
        places, tables, errors = np.full(len(repeats), -1), list[pa.Table](), []
        length = unit.form and unit.form.length
        with self.sharing_versions(unit, self._exchange) if self._exchange else nullcontext():
            for repeat in np.unique(repeats).tolist():
                chosen = np.flatnonzero(repeats == repeat)
                epoch = (unit.epoch + (repeat << _REPEAT_SHIFT)) % (1 << 64)
                some, batches = replace(unit, rows=unit.rows.take(chosen), epoch=epoch), []
                for outcome in self.read(some, protection):
                    if isinstance(outcome, Failure):
                        errors.append(outcome.error)
                    elif not outcome.dropped and length not in (None, outcome.samples.length[0]):
                        errors.append(_not_as_listed(outcome.video))
                    elif outcome.dropped == "too_short":
                        row_id = some.rows[ROW_ID][outcome.samples.row[0]].as_py()
                        errors.append(_not_as_listed(f"the manifest's row {row_id + 1}"))
                    elif not outcome.dropped:
                        batches.append(outcome)
                if batches:
                    done = chosen[np.sort(np.concatenate([each.samples.row for each in batches]))]
                    places[done] = sum(len(each) for each in tables) + np.arange(len(done))
                    tables.append(to_table(spec, some, batches))
        table = pa.concat_tables(tables) if tables else None
        yield Part(table, places, errors, take_counts(self.stats))


def _not_as_listed(video: str) -> VideoError:
    return VideoError("changed", "it hasn't the length that its catalog gives", video)


def joined(parts: Sequence[Part], is_filler: NDArray[np.bool_], pins: bool) -> dict[str, Any]:
    """A batch as `collate` gives it. A sample that failed is a copy of one that didn't."""
    from raydecode.training.torch_dataset import values_of

    pieces, places, count = [], [], 0
    for part in parts:
        places.append(np.where(part.places < 0, -1, count + part.places))
        if part.table is not None:
            pieces.append(part.table)
            count += len(part.table)
    order = np.concatenate(places)
    has_failed = order < 0
    order[has_failed] = np.arange(has_failed.sum()) % count
    order = order[: len(is_filler)]
    if IS_FILLER in pieces[0].schema.names:
        raise OptionError(f"the transform's results have {IS_FILLER}, which a Loader adds")
    batch = {}
    for name in pieces[0].schema.names:
        chunks = (chunk for piece in pieces for chunk in piece[name].chunks)
        batch[name] = _taken([values_of(pa.chunked_array([each])) for each in chunks], order, pins)
    flags = values_of(pa.chunked_array([is_filler | has_failed[: len(is_filler)]]))
    return batch | {IS_FILLER: _taken([flags], np.arange(len(flags)), pins)}


def _taken(chunks: list[Any], order: Ints, pins: bool) -> Any:
    """Some rows of a column's chunks: as a new tensor if they make one, and else as a list."""
    import torch

    first, is_in_order = chunks[0], np.array_equal(order, np.arange(sum(map(len, chunks))))
    if not all(torch.is_tensor(each) and each.shape[1:] == first.shape[1:] for each in chunks):
        rows = [row for chunk in chunks for row in (chunk.tolist() if _is_flat(chunk) else chunk)]
        return [rows[at] for at in order]
    shape, arrays = (len(order), *first.shape[1:]), [chunk.numpy() for chunk in chunks]
    dtype = np.result_type(*arrays)  # A transform may give integers in one part, and floats next.
    if pins:
        kind = torch.from_numpy(np.empty(0, dtype)).dtype
        result = torch.empty(shape, dtype=kind, pin_memory=True)
    else:  # Arrow's pool keeps freed memory, which spares the page faults of a fresh tensor.
        memory = pa.allocate_buffer(math.prod(shape) * dtype.itemsize)
        result = torch.from_numpy(np.ndarray(shape, dtype, memory))
    if is_in_order:
        np.concatenate(arrays, out=result.numpy())
    else:
        rows = [row for array in arrays for row in array]
        np.stack([rows[at] for at in order], out=result.numpy())
    return result


def _is_flat(chunk: Any) -> bool:
    return getattr(chunk, "ndim", 0) == 1
