"""The table of failed samples in ``_errors/``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest import rows as names
from raydecode.reader.samples import Failure

COLUMNS = ("sample_start", "sample_stop", "error_kind", "error_message")
_UNKNOWN_VERSION = "unknown"
"""No file has it."""


def add_failure(failures: list[Failure], failure: Failure) -> None:
    """Append, or extend the last if this is its row's next sample and of the same kind."""
    last = failures[-1] if failures else None
    if (
        last
        and last.stop is not None
        and (last.row, last.stop, last.error.kind)
        == (failure.row, failure.start, failure.error.kind)
    ):
        failures[-1] = replace(last, stop=failure.stop)
    else:
        failures.append(replace(failure, sample=None))


def error_table(rows: pa.Table, failures: Sequence[Failure]) -> pa.Table:
    failures = sorted(failures, key=lambda failure: (failure.row, failure.start or 0))
    shown = [name for name in names.user_columns(rows.schema) if name not in COLUMNS]
    positions = np.array([failure.row for failure in failures], np.int64)
    table = rows.select([*shown, names.ROW_ID]).take(positions)
    columns = (
        pa.array([failure.start for failure in failures], pa.int64()),
        pa.array([failure.stop for failure in failures], pa.int64()),
        pa.array([failure.error.kind for failure in failures], pa.string()),
        pa.array([str(failure.error) for failure in failures], pa.string()),
    )
    for name, column in zip(COLUMNS, columns, strict=True):
        table = table.append_column(name, column)
    return table


def rows_to_retry(rows: pa.Table, errors: pa.Table) -> pa.Table:
    """A row table that asks for only the failed samples, of the files as they are now.

    But a file that failed by being replaced must be the old one again, or a row would mix the two.
    """
    row_ids = rows[names.ROW_ID].to_numpy()
    order = np.argsort(row_ids)
    positions = order[np.searchsorted(row_ids[order], errors[names.ROW_ID].to_numpy())]
    rows = names.with_samples(rows.take(positions), errors["sample_start"], errors["sample_stop"])
    # A range of samples means that the video had begun to give frames.
    unknown = pc.if_else(errors["sample_start"].is_valid(), _UNKNOWN_VERSION, None)
    old = pc.coalesce(names.content_versions_in(rows), unknown)
    return names.with_content_versions(
        rows, pc.if_else(pc.equal(errors["error_kind"], "changed"), old, None)
    )
