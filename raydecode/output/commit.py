"""Writes a work unit's parts and errors, and commits them with a receipt."""

from __future__ import annotations

import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode import formats
from raydecode.errors import OptionError
from raydecode.manifest import rows as names
from raydecode.output import layout
from raydecode.output.encodings import Encoder
from raydecode.output.parquet import PartWriter
from raydecode.output.receipts import Receipt
from raydecode.reader.columns import to_table
from raydecode.reader.samples import Batch, Failure, Outcome
from raydecode.reader.spec import JobSpec
from raydecode.stats import Stats
from raydecode.storage.folder import Folder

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


GROUP_BYTES = 8 << 20
PART_BYTES = 256 << 20
_NULLS_IN_A_GROUP = 256


@dataclass(frozen=True)
class Destination:
    folder: Folder
    run: str
    encoder: Encoder


class UnitWriter:
    """Call `add` for each outcome, then `finish`, and `close` in any case.

    ``earlier`` is the receipt that this attempt follows; before the first, its attempt is -1.
    """

    def __init__(
        self, to: Destination, spec: JobSpec, rows: pa.Table, earlier: Receipt, stats: Stats
    ) -> None:
        self._to = to
        self._spec = spec
        self._rows = rows
        self._earlier = earlier
        self._stats = stats
        self._attempt = earlier.attempt + 1
        self._good, self._nulls = _Series(), _Series()
        self._failures: list[Failure] = []
        self._errors: Counter[str] = Counter()
        self._samples = 0
        self._pixel_types = earlier.pixel_types

    def add(self, outcome: Outcome) -> None:
        if isinstance(outcome, Batch):
            self._samples += len(outcome.samples)
            self._hold(self._good, outcome, outcome.nbytes / GROUP_BYTES)
            return
        add_failure(self._failures, outcome)
        self._errors[outcome.error.kind] += outcome.count
        if self._spec.options.on_error == "keep":
            self._hold(self._nulls, outcome, outcome.count / _NULLS_IN_A_GROUP)

    def flush(self) -> None:
        """Encode what is held. What is left for `finish` is then mostly waiting."""
        for series in (self._good, self._nulls):
            self._write_group(series)

    def finish(self) -> Receipt:
        """Publish every file. The unit is done once the receipt is committed."""
        self.flush()
        for series in (self._good, self._nulls):
            self._publish(series)
        earlier = self._earlier
        frames = sum(track.frames for track in self._spec.tracks)
        return Receipt(
            unit=earlier.unit,
            attempt=self._attempt,
            videos=earlier.videos,
            samples=earlier.samples + self._samples,
            frames=earlier.frames + self._samples * frames,
            parts=earlier.parts | self._good.parts,
            null_parts=self._nulls.parts,
            error_file=self._write_errors() if self._failures else None,
            errors=dict(self._errors),
            first_error=str(self._failures[0].error) if self._failures else None,
            pixel_types=self._pixel_types,
        )

    def close(self) -> None:
        for series in (self._good, self._nulls):
            if series.writer:
                series.writer.close()

    def _hold(self, series: _Series, outcome: Outcome, share: float) -> None:
        series.held.append(outcome)
        series.fullness += share
        if series.fullness >= 1:
            self._write_group(series)
            if series.writer and series.writer.nbytes >= PART_BYTES:
                began = time.perf_counter()
                self._publish(series)
                self._stats.write_seconds += time.perf_counter() - began

    def _write_group(self, series: _Series) -> None:
        if not series.held:
            return
        began = time.perf_counter()
        table = to_table(self._spec, self._rows, series.held, pixel_columns=self._to.encoder)
        series.held, series.fullness = [], 0
        names = [track.name for track in self._spec.tracks]
        if self._to.encoder.encoding == "tensor":
            types = ", ".join(_tensor_type(table[name].type) for name in names)
            self._pixel_types = same_types(self._pixel_types, types)
        series.writer = series.writer or PartWriter(self._to.folder, table.schema, names)
        series.writer.write(table)
        self._stats.write_seconds += time.perf_counter() - began

    def _publish(self, series: _Series) -> None:
        if writer := series.writer:
            content = f"{series is self._nulls} {writer.content}"
            name = layout.part_name(self._to.run, self._earlier.unit, self._attempt, content)
            series.parts[name] = writer.publish(name)
            writer.close()
            series.writer = None

    def _write_errors(self) -> str:
        data = formats.to_parquet(error_table(self._rows, self._failures), layout.FORMAT)
        content = hashlib.sha256(data).hexdigest()
        name = layout.error_file_name(self._to.run, self._earlier.unit, self._attempt, content)
        self._to.folder.write(name, data)
        return name


def _tensor_type(kind: pa.DataType) -> str:
    """Receipts store this, so it doesn't go by Arrow's spelling."""
    is_tensor = isinstance(kind, pa.FixedShapeTensorType)
    values, shape = (kind.value_type, kind.shape) if is_tensor else (kind, [])
    if not pa.types.is_primitive(values):
        return "ragged"
    return f"{np.dtype(values.to_pandas_dtype())}{shape}"


def same_types(known: str | None, found: str | None) -> str | None:
    if known and found and known != found:
        raise OptionError(
            f"encoding tensor needs the transform's results to have one shape and type, but it "
            f"gave {known} and {found}; mend it, and start over with --overwrite"
        )
    return known or found


class _Series:
    """Parts that are written one after the other."""

    def __init__(self) -> None:
        self.held: list[Outcome] = []
        self.fullness = 0.0
        self.writer: PartWriter | None = None
        self.parts: dict[str, int] = {}
