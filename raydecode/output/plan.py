"""Stores work units: as Arrow rows for Ray Data, and as an extraction's plan in ``_plan/``."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from raydecode.output import layout
from raydecode.reader.requests import WorkUnit
from raydecode.storage import versioned
from raydecode.storage.folder import Folder

_PLAN_SCHEMA = pa.schema(
    [
        ("name", pa.string()),
        ("videos", pa.int64()),
        ("epoch", pa.int64()),
        ("rows", pa.large_binary()),
        ("entry", pa.large_binary()),
    ]
)
_BLOCK_SCHEMA = _PLAN_SCHEMA.append(pa.field("attempt", pa.int64())).append(
    pa.field("entries", pa.map_(pa.binary(), pa.large_binary()))
)
_GROUP_BYTES = 1 << 20
_BUCKETS = b"raydecode.buckets"
"""In a plan file's footer. A plan without it was cut into buckets by its rows alone."""
_SAME_ENTRY = b""
"""Stands for the entry of the unit before: a video's segments follow one another."""


def to_block(unit: WorkUnit) -> pa.Table:
    return pa.Table.from_pylist([_to_row(unit)], _BLOCK_SCHEMA)


def from_block(table: pa.Table) -> Iterator[WorkUnit]:
    for row in table.to_pylist():
        yield WorkUnit(
            **row
            | {"rows": versioned.from_stream(row["rows"]), "entries": dict(row.get("entries", ()))}
        )


def save_units(folder: Folder, name: str, units: Iterable[WorkUnit], buckets: int) -> None:
    """Writes a bucket's plan file, unless another writer came first."""
    with folder.draft() as draft:
        _write(draft.sink, units, buckets)
        draft.publish(name, only_if_new=True)


def saved_bucket_count(folder: Folder, run: str, by_rows: int) -> int | None:
    """How many buckets a half-written plan has, or None if none of it is written."""
    for name in folder.sizes(layout.PLAN):
        if (match := layout.PLAN_FILE.fullmatch(name)) and match["run"] == run:
            with _opened(folder, name) as file:
                count = versioned.key_values(file, f"{folder}/{name}").get(_BUCKETS)
            return int(count) if count else by_rows
    return None


def saved_video_counts(folder: Folder, name: str) -> list[int]:
    """How many videos begin in each unit of a plan file."""
    with _opened(folder, name) as file:
        groups = versioned.row_groups(file, f"{folder}/{name}", ["videos"])
        return [count for table in groups for count in table["videos"].to_pylist()]


def saved_units(folder: Folder, run: str, bucket: int) -> Iterator[WorkUnit]:
    name, entry = layout.plan_name(run, bucket), None
    with _opened(folder, name) as file:
        for table in versioned.row_groups(file, f"{folder}/{name}", _PLAN_SCHEMA.names):
            for unit in from_block(table):
                entry = entry if unit.entry == _SAME_ENTRY else unit.entry
                yield replace(unit, entry=entry)


@contextmanager
def _opened(folder: Folder, name: str) -> Iterator[IO[bytes]]:
    try:
        with folder.open(name) as file:
            yield file
    except FileNotFoundError:
        raise versioned.Damaged(f"{folder}/{name} is missing") from None


def _to_row(unit: WorkUnit) -> dict[str, Any]:
    return vars(unit) | {
        "rows": versioned.to_stream(unit.rows),
        "entries": list(unit.entries.items()),
    }


def _write(sink: pa.NativeFile, units: Iterable[WorkUnit], buckets: int) -> None:
    schema = versioned.stamped(_PLAN_SCHEMA, versioned.RUN_FORMAT)
    settings = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    rows: list[dict[str, Any]] = []
    nbytes, last = 0, None
    with pq.ParquetWriter(sink, schema, **settings) as writer:
        for unit in units:
            entry = _SAME_ENTRY if last and unit.entry is last else unit.entry
            rows.append(_to_row(unit) | {"entry": entry})
            last = unit.entry
            nbytes += len(rows[-1]["rows"]) + len(entry or b"")
            if nbytes >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(rows, _PLAN_SCHEMA))
                rows, nbytes = [], 0
        writer.write_table(pa.Table.from_pylist(rows, _PLAN_SCHEMA))
        writer.add_key_value_metadata({_BUCKETS: str(buckets)})
