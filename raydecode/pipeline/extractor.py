"""The part of `extract` that runs in an actor: decode a unit, write it and commit it."""

from __future__ import annotations

import threading
import time
from contextlib import closing
from dataclasses import dataclass, replace

from raydecode import formats
from raydecode.output import receipts, run
from raydecode.output.failures import rows_to_retry
from raydecode.output.receipts import Receipt
from raydecode.output.unit_writer import Destination, UnitWriter
from raydecode.pipeline.units import Unit
from raydecode.pipeline.worker import Decoding, Worker
from raydecode.reader.samples import Failure
from raydecode.stats import Stats, take_counts


@dataclass(frozen=True)
class Retry(Unit):
    """A finished unit whose failed samples are to be tried again."""

    earlier: Receipt | None = None


class Extractor:
    def __init__(self, decoding: Decoding, to: Destination) -> None:
        self._recipe = decoding.recipe
        self._to = to
        self._worker = Worker(decoding)
        self._core = threading.Lock()

    def __call__(self, unit: Unit, careful: bool) -> tuple[Receipt, Stats]:
        folder, stats = self._to.folder, self._worker.stats
        earlier = Receipt(unit.name, attempt=-1, videos=unit.videos)
        if isinstance(unit, Retry) and unit.earlier and (name := unit.earlier.error_file):
            earlier = unit.earlier
            errors = formats.from_parquet(folder.read(name), f"{folder}/{name}")
            rows = formats.to_stream(rows_to_retry(unit.table, errors))
            unit = replace(
                unit, rows=rows, entry=unit.entry if "changed" in earlier.errors else None
            )

        work, outcomes = self._worker.read(unit, careful=careful)
        with closing(UnitWriter(self._to, self._recipe, work.rows, earlier, stats)) as writer:
            # Only waiting for storage overlaps with the actor's other unit.
            with self._core:
                for outcome in outcomes:
                    if isinstance(outcome, Failure) and self._recipe.options.on_error == "raise":
                        raise outcome.error
                    writer.add(outcome)
                writer.flush()
            began = time.perf_counter()
            run.confirm(folder, self._to.run)
            receipt = receipts.commit(folder, self._to.run, writer.finish())
        folder.delete(earlier.files - receipt.files)
        if not self._core.locked():
            stats.write_seconds += time.perf_counter() - began
        return receipt, take_counts(stats)
