"""Writes a work unit's parts and errors, and commits them with a receipt."""

import hashlib
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest import rows as names
from raydecode.manifest.rows import ROW_ID
from raydecode.manifest.secrets import stored_rows
from raydecode.output import layout, ledger, receipts, run
from raydecode.output.parts import PartSeries, destination_of, same_types
from raydecode.output.read import Part
from raydecode.output.receipts import Receipt
from raydecode.reader import budget
from raydecode.reader.columns.base import FramePosition
from raydecode.reader.requests import WorkUnit
from raydecode.reader.samples import Batch, Failure, Outcome
from raydecode.reader.spec import JobSpec
from raydecode.stats import Stats
from raydecode.storage import versioned
from raydecode.storage.folder import Folder

ERROR_FILE_COLUMNS = ("sample_start", "sample_stop", "error_kind", "error_message")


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


def errors_of(folder: Folder, receipt: Receipt) -> pa.Table:
    """A unit's errors, without the manifest's columns."""
    if not (name := receipt.error_file):
        return error_table(names.no_rows(pa.schema([])), [])
    columns = [names.ROW_ID, *ERROR_FILE_COLUMNS]
    return versioned.from_parquet(folder.read(name), f"{folder}/{name}", columns)


@dataclass
class UnitWriter:
    """Writes one attempt at a unit: its parts, its error file, and last its receipt.

    Call `add` for each outcome, then `commit`, and `close` in any case. ``earlier`` is the receipt
    of the attempt before. For the first, it is an empty one whose attempt is -1.
    """

    folder: Folder
    run: str
    spec: JobSpec
    unit: WorkUnit
    earlier: Receipt
    stats: Stats
    revision: int = 0

    def __post_init__(self) -> None:
        self.unit = replace(self.unit, rows=stored_rows(self.unit.rows))
        shared = self.folder, self.run, self.spec, self.unit, self.stats, self.earlier.pixel_types
        series = partial(PartSeries, *shared, revision=self.revision)
        self._good, self._nulls, self._kept = series(), series(holds_nulls=True), series()
        self._earlier_parts = dict(self.earlier.parts)
        self._failures: list[Failure] = []
        self._errors: Counter[str] = Counter()
        self._samples = self._frames = self._longest = 0
        self._dropped = defaultdict(
            Counter[str], {k: Counter(v) for k, v in self.earlier.dropped.items()}
        )

    def add(self, outcome: Outcome) -> None:
        """Counts an outcome, and sends it to a part or to the error file, unless it is dropped."""
        if isinstance(outcome, Batch) and outcome.dropped:
            row_ids = self.unit.rows[names.ROW_ID].take(outcome.samples.row).to_pylist()
            self._dropped[outcome.dropped].update(map(str, row_ids))
            return
        if isinstance(outcome, Batch):
            self._samples += len(outcome.samples)
            self._frames += self.spec.frames_in(outcome.samples)
            self._longest = int(outcome.samples.length.max(initial=self._longest))
            self._good.add(outcome)
            return
        add_failure(self._failures, outcome)
        self._errors[outcome.error.kind] += outcome.count
        if self.spec.options.on_error == "keep":
            self._nulls.add(outcome)

    def drop_earlier(
        self,
        row_ids: Sequence[int],
        rows: pa.Table | None = None,
        lost: Mapping[int, set[int]] = {},
    ) -> None:
        """Takes these rows' samples out of the earlier attempts' parts, by writing those anew.

        ``rows`` are the unit's, if an append has changed them. Only their samples then stay, and
        with their columns. ``lost`` has, by ``row_id``, further samples to take out.
        """
        dropped, writer = pa.array(row_ids, pa.int64()), layout.writer_for(dict(self.spec.options))
        keys = [names.ROW_ID, "sample_index"]
        columns = [names.ROW_ID] if rows is None else copied_columns(self.spec)

        def revised(table: pa.Table) -> pa.Table:
            table = table.filter(pc.invert(pc.is_in(table[names.ROW_ID], dropped)))
            if lost:
                samples = zip(*table.select(keys).to_pydict().values(), strict=True)
                table = table.filter(
                    pa.array([n not in lost.get(row, ()) for row, n in samples], pa.bool_())
                )
            return table if rows is None else relabelled(table, rows.select(columns))

        for counts in self._dropped.values():
            for row_id in row_ids:
                del counts[str(row_id)]
            if rows is not None:
                for key in counts.keys() - map(str, rows[names.ROW_ID].to_pylist()):
                    del counts[key]
        destination = replace(destination_of(self.folder, self.spec), with_media=False)
        for name in self.earlier.parts if row_ids or lost or rows is not None else ():
            part = Part(name, destination, writer)
            if all(revised(each).equals(each) for each in part.stored([*columns, "sample_index"])):
                continue
            del self._earlier_parts[name]
            for table in part.stored():
                kept = revised(table)
                self._samples -= len(table) - len(kept)
                self._frames -= self._frames_in(table) - self._frames_in(kept)
                if len(kept):
                    self._kept.write(kept)
            self._kept.publish()

    def flush(self) -> None:
        """Encodes what is buffered, which leaves `commit` little to do but wait for storage."""
        for series in (self._good, self._nulls):
            series.flush()

    def commit(self, versions: Sequence[dict[str, str]] = ()) -> Receipt:
        """Publishes every file and then the receipt, which it gives.

        If another writer committed this attempt first, it gives that one's receipt.
        """
        self.flush()
        run.confirm(self.folder, self.run, self.revision)
        for series in (self._good, self._nulls):
            series.publish()
        earlier = self.earlier
        longest = earlier.longest_clip if earlier.parts else 0
        error_crc = self._write_errors() if self._failures else {}
        kept_crcs = {name: crc for name, crc in earlier.crcs.items() if name in self._earlier_parts}
        receipt = Receipt(
            unit=earlier.unit,
            attempt=self.unit.attempt,
            videos=self.unit.videos,
            samples=earlier.samples + self._samples,
            frames=earlier.frames + self._frames,
            parts=self._earlier_parts | self._kept.published | self._good.published,
            null_parts=self._nulls.published,
            error_file=next(iter(error_crc), None),
            crcs=kept_crcs | self._kept.crcs | self._good.crcs | self._nulls.crcs | error_crc,
            errors=dict(self._errors),
            first_error=str(self._failures[0].error) if self._failures else None,
            pixel_types=same_types(self._good.pixel_types, self._nulls.pixel_types),
            media={n: size for n, size in earlier.media.items() if n in self._earlier_parts}
            | self._kept.media
            | self._good.media,
            dropped={reason: dict(counts) for reason, counts in self._dropped.items() if counts},
            versions=list(versions),
            revision=self.revision,
            longest_clip=None if longest is None else max(longest, self._longest),
        )
        receipt = receipts.commit(self.folder, self.run, receipt)
        ledger.delete_committed(self.folder, earlier.files - receipt.files, earlier.crcs)
        return receipt

    def close(self) -> None:
        for series in (self._good, self._nulls, self._kept):
            series.discard()

    def _frames_in(self, table: pa.Table) -> int:
        if self.spec.pixel_columns[0].is_variable:
            return len(pc.list_flatten(table["clip_frame_index"]))
        return len(table) * self.spec.frames_per_sample

    def _write_errors(self) -> dict[str, int]:
        """Writes the error file. Gives its CRC-32, by its name."""
        unit = self.unit
        data = versioned.to_parquet(error_table(unit.rows, self._failures), versioned.RUN_FORMAT)
        content = hashlib.sha256(data).hexdigest()
        name = layout.error_file_name(self.run, unit.name, unit.attempt, content)
        crcs = {name: zlib.crc32(data)}
        ledger.announce(self.folder, unit.name, unit.attempt, {name: len(data)}, crcs)
        self.folder.write(name, data)
        return crcs


def copied_columns(spec: JobSpec) -> list[str]:
    """The output's columns that are copies of the manifest's, and ``row_id``."""
    is_replaced = any(isinstance(c, FramePosition) and c.replaces_index for c in spec.columns)
    return [name for name in spec.columns[0].names if not (is_replaced and name == "frame_index")]


def relabelled(samples: pa.Table, rows: pa.Table) -> pa.Table:
    """The samples whose ``row_id`` is among ``rows``, with those rows' columns."""
    places = pc.index_in(samples[ROW_ID], rows[ROW_ID].combine_chunks())
    samples = samples.filter(places.is_valid())
    columns = budget.taken(rows, places.drop_null().to_numpy()) if len(samples) else ()
    for field, column in zip(rows.schema, columns, strict=False):
        at = samples.schema.get_field_index(field.name)
        field = pa.field(field.name, column.type, metadata=field.metadata)
        samples = samples.set_column(at, field, column)
    return samples
