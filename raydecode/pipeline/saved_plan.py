"""An extraction's units, saved in ``_plan/`` before any is decoded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import pyarrow.compute as pc

from raydecode import formats
from raydecode.output import layout
from raydecode.pipeline import units
from raydecode.pipeline.buckets import Bucket
from raydecode.pipeline.planner import Planner
from raydecode.pipeline.units import Unit
from raydecode.storage.folder import Folder

_SAME_ENTRY = b""
"""Stands for the entry of the unit before: a video's shares follow one another."""


def save_plan(folder: Folder, run: str, planner: Planner, buckets: list[Bucket]) -> dict[str, int]:
    """Plan the buckets that have no plan yet. Gives the totals for the run's record."""
    if len(buckets) == 1:
        counts = [_save_bucket(folder, run, planner, buckets[0])]
    else:
        from raydecode.pipeline.cluster import run_tasks

        backend = planner.backend()
        planner = replace(planner, backend=lambda: backend)
        counts = list(run_tasks(_save_bucket, ((folder, run, planner, each) for each in buckets)))
    count, videos = map(sum, zip(*counts, strict=True))
    return {"buckets": len(buckets), "units": count, "videos": videos}


def saved_units(folder: Folder, run: str, buckets: int) -> Iterator[Unit]:
    """One bucket is held at a time."""
    for number in range(buckets):
        name = layout.plan_name(run, number)
        entry = None
        for unit in units.from_table(formats.from_parquet(folder.read(name), f"{folder}/{name}")):
            entry = entry if unit.entry == _SAME_ENTRY else unit.entry
            yield replace(unit, entry=entry)


def _save_bucket(folder: Folder, run: str, planner: Planner, bucket: Bucket) -> tuple[int, int]:
    name = layout.plan_name(run, bucket.number)
    if (data := folder.read(name)) is None:
        data = formats.to_parquet(
            units.to_table(_entries_once(planner.units(bucket))), layout.FORMAT
        )
        if not folder.write(name, data, only_if_new=True):
            data = folder.read(name)
    videos = formats.from_parquet(data, f"{folder}/{name}", ["videos"])["videos"]
    return len(videos), pc.sum(videos).as_py() or 0


def _entries_once(planned: Iterator[Unit]) -> Iterator[Unit]:
    last = None
    for unit in planned:
        yield replace(unit, entry=_SAME_ENTRY) if last and unit.entry is last else unit
        last = unit.entry
