"""Stores work units: as Arrow rows for Ray Data, and as an extraction's plan in ``_plan/``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raydecode import formats
from raydecode.output import layout
from raydecode.reader.spec import WorkUnit
from raydecode.stats import Stats, add_counts
from raydecode.storage.folder import Folder

if TYPE_CHECKING:
    from raydecode.pipeline.planner import Bucket, Planner

_PLAN_SCHEMA = pa.schema(
    [
        ("name", pa.string()),
        ("videos", pa.int64()),
        ("epoch", pa.int64()),
        ("rows", pa.large_binary()),
        ("entry", pa.large_binary()),
    ]
)
_BLOCK_SCHEMA = _PLAN_SCHEMA.append(pa.field("attempt", pa.int64()))
_GROUP_BYTES = 1 << 20
_SAME_ENTRY = b""
"""Stands for the entry of the unit before: a video's segments follow one another."""


def to_block(unit: WorkUnit) -> pa.Table:
    return pa.Table.from_pylist([_to_row(unit)], _BLOCK_SCHEMA)


def from_block(table: pa.Table) -> Iterator[WorkUnit]:
    for row in table.to_pylist():
        yield WorkUnit(**row | {"rows": formats.from_stream(row["rows"])})


def save_plan(
    folder: Folder, run: str, planner: Planner, buckets: list[Bucket], stats: Stats
) -> dict[str, int]:
    """Plans the buckets that have no plan yet. Gives the totals for the run's record."""
    if len(buckets) == 1:
        counts = [_save_bucket(folder, run, planner, buckets[0])]
    else:
        calls = ((folder, run, planner, bucket) for bucket in buckets)
        counts = list(planner.executor.run_tasks(_save_bucket, calls))
    unit_counts, video_counts, taken = zip(*counts, strict=True)
    for each in taken:
        add_counts(stats, each)
    return {"buckets": len(buckets), "units": sum(unit_counts), "videos": sum(video_counts)}


def saved_units(folder: Folder, run: str, bucket: int) -> Iterator[WorkUnit]:
    name, entry = layout.plan_name(run, bucket), None
    for table in formats.row_groups(folder.read(name), f"{folder}/{name}", _PLAN_SCHEMA.names):
        for unit in from_block(table):
            entry = entry if unit.entry == _SAME_ENTRY else unit.entry
            yield replace(unit, entry=entry)


def _save_bucket(
    folder: Folder, run: str, planner: Planner, bucket: Bucket
) -> tuple[int, int, Stats]:
    name, stats = layout.plan_name(run, bucket.number), Stats()
    if (data := folder.read(name)) is None:
        data = _to_parquet(planner.units(bucket, stats=stats))
        if not folder.write(name, data, only_if_new=True):
            data = folder.read(name)
    videos = formats.from_parquet(data, f"{folder}/{name}", ["videos"])["videos"]
    return len(videos), pc.sum(videos).as_py() or 0, stats


def _to_row(unit: WorkUnit) -> dict[str, Any]:
    return vars(unit) | {"rows": formats.to_stream(unit.rows)}


def _to_parquet(units: Iterable[WorkUnit]) -> pa.Buffer:
    sink, schema = pa.BufferOutputStream(), formats.stamped(_PLAN_SCHEMA, formats.RUN_FORMAT)
    rows: list[dict[str, Any]] = []
    nbytes, last = 0, None
    with pq.ParquetWriter(sink, schema, compression="zstd", use_dictionary=False) as writer:
        for unit in units:
            entry = _SAME_ENTRY if last and unit.entry is last else unit.entry
            rows.append(_to_row(unit) | {"entry": entry})
            last = unit.entry
            nbytes += len(rows[-1]["rows"]) + len(entry or b"")
            if nbytes >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(rows, _PLAN_SCHEMA))
                rows, nbytes = [], 0
        writer.write_table(pa.Table.from_pylist(rows, _PLAN_SCHEMA))
    return sink.getvalue()
