"""The part of `read_frames` that runs in a Ray Data actor: units in, blocks of frames out."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import ray

from raydecode.manifest.rows import ROW_ID
from raydecode.pipeline import cluster, metrics, units
from raydecode.pipeline.worker import Decoding, Worker
from raydecode.reader import rng
from raydecode.reader.columns import in_row_order, to_table
from raydecode.reader.engine import Work
from raydecode.reader.samples import Batch, Outcome, Samples, by_policy
from raydecode.stats import take_counts
from raydecode.video.index import Ints

BLOCK_BYTES = 132 << 20
"""A little over Ray's own, so that it passes a full block on without joining it to the next."""
IN_FLIGHT = 2
_CAREFUL_CALLS = 2 * IN_FLIGHT
_NULL_BYTES = 1 << 14


class DecodeFrames:
    """Ray restarts an actor that dies and gives it the same units, which are then read carefully.

    It skips the blocks that it already has, so a unit must yield the same blocks every time.
    """

    def __init__(self, decoding: Decoding, paths: Sequence[str], shuffle: bool) -> None:
        self._decoding = decoding
        self._shuffle = shuffle
        with warnings.catch_warnings(action="ignore"):  # Ray warns about its own call in there.
            has_died = ray.get_runtime_context().was_current_actor_reconstructed
        self._careful_calls = _CAREFUL_CALLS if has_died else 0
        self._worker: Worker | Exception
        try:
            cluster.check_paths(paths)
            self._worker = Worker(decoding)
        except Exception as error:
            # Raised from here, it would reach the user only as an actor's death.
            self._worker = error

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        if isinstance(worker := self._worker, Exception):
            raise worker
        self._careful_calls -= 1
        for unit in units.from_table(block):
            work, outcomes = worker.read(unit, careful=self._careful_calls >= 0)
            held: list[Outcome] = []
            nbytes = 0
            for outcome in by_policy(outcomes, work.spec.options.on_error):
                held.append(outcome)
                nbytes += outcome.nbytes if isinstance(outcome, Batch) else self._null_bytes()
                if nbytes >= BLOCK_BYTES:
                    yield self._block(worker, work, held)
                    nbytes = 0
            if held:
                yield self._block(worker, work, held)
            metrics.publish(take_counts(worker.stats))

    def _null_bytes(self) -> int:
        """A null tensor takes as much room as any other."""
        spec = self._decoding.spec
        return max(spec.row_bytes // (spec.samples_per_row or 256), _NULL_BYTES)

    def _block(self, worker: Worker, work: Work, held: list[Outcome]) -> pa.Table:
        """Empties ``held``, so that the frames are freed before the next are decoded."""
        began = time.perf_counter()
        order = partial(_shuffled, work) if self._shuffle else in_row_order
        table = to_table(work.spec, work.rows, held, work.epoch, order)
        held.clear()
        worker.stats.write_seconds += time.perf_counter() - began
        return table


def _shuffled(work: Work, samples: Samples) -> Ints:
    row_ids = work.rows[ROW_ID].to_numpy()[samples.row]
    seed = work.spec.options.seed
    return np.argsort(rng.draws(rng.SAMPLE_ORDER, seed, work.epoch, row_ids, samples.index))
