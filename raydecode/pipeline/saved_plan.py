"""An extraction's units, saved in ``_plan/`` before any is decoded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raydecode import formats
from raydecode.output import layout
from raydecode.pipeline import units
from raydecode.pipeline.buckets import Bucket
from raydecode.pipeline.planner import Planner
from raydecode.pipeline.units import WorkUnit
from raydecode.stats import Stats, add_counts
from raydecode.storage.folder import Folder

_GROUP_BYTES = 1 << 20
_SAME_ENTRY = b""
"""Stands for the entry of the unit before: a video's shares follow one another."""


def save_plan(
    folder: Folder, run: str, planner: Planner, buckets: list[Bucket], stats: Stats
) -> dict[str, int]:
    """Plan the buckets that have no plan yet. Gives the totals for the run's record."""
    if len(buckets) == 1:
        counts = [_save_bucket(folder, run, planner, buckets[0])]
    else:
        from raydecode.pipeline.cluster import run_tasks

        backend = planner.backend()
        planner = replace(planner, backend=lambda: backend, pool=None)
        counts = list(run_tasks(_save_bucket, ((folder, run, planner, each) for each in buckets)))
    unit_counts, video_counts, taken = zip(*counts, strict=True)
    for each in taken:
        add_counts(stats, each)
    return {"buckets": len(buckets), "units": sum(unit_counts), "videos": sum(video_counts)}


def saved_units(folder: Folder, run: str, buckets: int) -> Iterator[WorkUnit]:
    """One bucket is held at a time, compressed."""
    entry = None
    for name in (layout.plan_name(run, number) for number in range(buckets)):
        for table in formats.row_groups(folder.read(name), f"{folder}/{name}"):
            for unit in units.from_table(table):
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


def _to_parquet(planned: Iterator[WorkUnit]) -> pa.Buffer:
    sink, schema = pa.BufferOutputStream(), formats.stamped(units.SCHEMA, layout.FORMAT)
    held: list[WorkUnit] = []
    nbytes, last = 0, None
    with pq.ParquetWriter(sink, schema, compression="zstd", use_dictionary=False) as writer:
        for unit in planned:
            held.append(replace(unit, entry=_SAME_ENTRY) if last and unit.entry is last else unit)
            last = unit.entry
            nbytes += len(unit.rows) + len(held[-1].entry or b"")
            if nbytes >= _GROUP_BYTES:
                writer.write_table(units.to_table(held))
                held, nbytes = [], 0
        writer.write_table(units.to_table(held))
    return sink.getvalue()
