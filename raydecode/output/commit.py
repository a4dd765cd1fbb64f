"""Writes a work unit's parts and errors, and commits them with a receipt."""

from __future__ import annotations

import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode import formats
from raydecode.errors import OptionError
from raydecode.manifest import rows as names
from raydecode.output import layout, receipts, run
from raydecode.output.receipts import Receipt
from raydecode.reader.columns import to_table
from raydecode.reader.samples import Batch, Failure, Outcome
from raydecode.reader.spec import JobSpec, WorkUnit
from raydecode.stats import Stats
from raydecode.storage.folder import Folder

GROUP_BYTES = 8 << 20
PART_BYTES = 256 << 20
_NULLS_IN_A_GROUP = 256

ERROR_FILE_COLUMNS = ("sample_start", "sample_stop", "error_kind", "error_message")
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
    shown = [name for name in names.user_columns(rows.schema) if name not in ERROR_FILE_COLUMNS]
    positions = np.array([failure.row for failure in failures], np.int64)
    table = rows.select([*shown, names.ROW_ID]).take(positions)
    columns = (
        pa.array([failure.start for failure in failures], pa.int64()),
        pa.array([failure.stop for failure in failures], pa.int64()),
        pa.array([failure.error.kind for failure in failures], pa.string()),
        pa.array([str(failure.error) for failure in failures], pa.string()),
    )
    for name, column in zip(ERROR_FILE_COLUMNS, columns, strict=True):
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


@dataclass
class UnitWriter:
    """Call `add` for each outcome, then `commit`, and `close` in any case.

    ``earlier`` is the receipt that this attempt follows. Before the first, its attempt is -1.
    """

    folder: Folder
    run: str
    spec: JobSpec
    unit: WorkUnit
    earlier: Receipt
    stats: Stats

    def __post_init__(self) -> None:
        self._good, self._nulls = _PartSeries(), _PartSeries()
        self._failures: list[Failure] = []
        self._errors: Counter[str] = Counter()
        self._samples = 0
        self._pixel_types = self.earlier.pixel_types

    def add(self, outcome: Outcome) -> None:
        if isinstance(outcome, Batch):
            self._samples += len(outcome.samples)
            self._buffer(self._good, outcome, outcome.nbytes / GROUP_BYTES)
            return
        add_failure(self._failures, outcome)
        self._errors[outcome.error.kind] += outcome.count
        if self.spec.options.on_error == "keep":
            self._buffer(self._nulls, outcome, outcome.count / _NULLS_IN_A_GROUP)

    def flush(self) -> None:
        """Encodes what is buffered, which leaves `commit` little to do but wait for storage."""
        for series in (self._good, self._nulls):
            self._write_group(series)

    def commit(self) -> Receipt:
        """Publishes every file and then the receipt. Gives another writer's if that came first."""
        self.flush()
        run.confirm(self.folder, self.run)
        for series in (self._good, self._nulls):
            self._publish(series)
        earlier = self.earlier
        receipt = Receipt(
            unit=earlier.unit,
            attempt=self.unit.attempt,
            videos=earlier.videos,
            samples=earlier.samples + self._samples,
            frames=earlier.frames + self._samples * self.spec.frames_per_sample,
            parts=earlier.parts | self._good.published,
            null_parts=self._nulls.published,
            error_file=self._write_errors() if self._failures else None,
            errors=dict(self._errors),
            first_error=str(self._failures[0].error) if self._failures else None,
            pixel_types=self._pixel_types,
        )
        receipt = receipts.commit(self.folder, self.run, receipt)
        self.folder.delete(earlier.files - receipt.files)
        return receipt

    def close(self) -> None:
        for series in (self._good, self._nulls):
            if series.part:
                series.part.discard()

    def _buffer(self, series: _PartSeries, outcome: Outcome, fraction: float) -> None:
        series.buffered.append(outcome)
        series.fullness += fraction
        if series.fullness >= 1:
            self._write_group(series)
            if series.part and series.part.nbytes >= PART_BYTES:
                began = time.perf_counter()
                self._publish(series)
                self.stats.write_seconds += time.perf_counter() - began

    def _write_group(self, series: _PartSeries) -> None:
        if not series.buffered:
            return
        began, columns = time.perf_counter(), self.spec.pixel_columns
        table = to_table(self.spec, self.unit, series.buffered)
        series.buffered, series.fullness = [], 0
        if columns[0].encoder and columns[0].encoder.encoding == "tensor":
            types = ", ".join(_tensor_type(table[column.name].type) for column in columns)
            self._pixel_types = same_types(self._pixel_types, types)
        series.part = series.part or _OpenPart(self.folder, self.spec, table.schema)
        series.part.write(table)
        self.stats.write_seconds += time.perf_counter() - began

    def _publish(self, series: _PartSeries) -> None:
        if part := series.part:
            unit, content = self.unit, f"{series is self._nulls} {part.content.hexdigest()}"
            name = layout.part_name(self.run, unit.name, unit.attempt, content, part.suffix)
            series.published[name] = part.publish(name)
            series.part = None

    def _write_errors(self) -> str:
        unit = self.unit
        data = formats.to_parquet(error_table(unit.rows, self._failures), formats.RUN_FORMAT)
        content = hashlib.sha256(data).hexdigest()
        name = layout.error_file_name(self.run, unit.name, unit.attempt, content)
        self.folder.write(name, data)
        return name


class _OpenPart:
    """A part that is being written. Nobody sees it until it is published."""

    def __init__(self, folder: Folder, spec: JobSpec, schema: pa.Schema) -> None:
        kind = layout.writer_for(dict(spec.options))
        self.suffix = kind.suffix
        self.content = hashlib.sha256()
        """A digest of which samples it holds."""
        self._folder = folder
        self._drafting, self._writing = ExitStack(), ExitStack()
        self._draft = self._drafting.enter_context(folder.draft())
        with folder.writing():
            writer = kind(self._draft.sink, schema, [column.name for column in spec.pixel_columns])
        self._writer = self._writing.enter_context(closing(writer))

    @property
    def nbytes(self) -> int:
        return int(self._draft.sink.tell())

    def write(self, table: pa.Table) -> None:
        for name in (names.ROW_ID, "sample_index"):
            self.content.update(table[name].to_numpy().tobytes())
        with self._folder.writing():
            self._writer.write(table)

    def publish(self, name: str) -> int:
        """Gives the part's size."""
        with self._drafting:
            with self._folder.writing():
                self._writing.close()
            size = self.nbytes
            self._draft.publish(name)
        return size

    def discard(self) -> None:
        with self._drafting, suppress(OSError):
            self._writing.close()


@dataclass
class _PartSeries:
    """Parts that are written one after the other."""

    buffered: list[Outcome] = field(default_factory=list)
    fullness: float = 0.0
    part: _OpenPart | None = None
    published: dict[str, int] = field(default_factory=dict)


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
