"""Stores work units: as Arrow rows for Ray Data, and as an extraction's plan in ``_plan/``.

A stored plan has no secrets. A resumed job puts those of its own manifest back in, so it reads with
the signatures that it was given, and not with those of the run that planned it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raydecode.manifest import Shard
from raydecode.manifest.fingerprint import Identity
from raydecode.manifest.rows import ROW_ID, URI
from raydecode.manifest.secrets import (
    columns_without_secrets,
    with_columns,
)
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


Units = Callable[[], Iterator[WorkUnit]]

_REDACTED = b"raydecode.redacted"
"""In the metadata of a stored unit's rows: the columns to take from the manifest."""


def redacted(unit: WorkUnit) -> WorkUnit:
    """The unit as it may be stored."""
    rows = versioned.compacted(unit.rows)
    if not (columns := columns_without_secrets(rows)):
        return unit
    metadata = {**(rows.schema.metadata or {}), _REDACTED: json.dumps(list(columns))}
    return replace(unit, rows=with_columns(rows, columns).replace_schema_metadata(metadata))


def with_secrets(units: Units, identity: Identity) -> Iterator[WorkUnit]:
    """Stored units, with their URLs as the manifest has them."""
    current = None
    for unit in units():
        if not (identity.shards and (names := _secret_columns(unit.rows, identity))):
            yield unit
            continue
        if current is None:
            current = _current_rows(units, identity)
        row_ids, known = unit.rows[ROW_ID].to_numpy(), current[ROW_ID].to_numpy()
        places = np.searchsorted(known, row_ids)
        if (is_gone := np.append(known, -1)[places] != row_ids).any():  # Since an append.
            stored = unit.rows.select(list(names | {ROW_ID})).replace_schema_metadata()
            both = pa.concat_tables(
                [current.select(stored.schema.names), stored], promote_options="permissive"
            )
            found = both.take(np.where(is_gone, len(current) + np.arange(len(row_ids)), places))
        else:
            found = current.take(places)
        columns = {name: found[name].combine_chunks() for name in names}
        metadata = {k: v for k, v in (unit.rows.schema.metadata or {}).items() if k != _REDACTED}
        rows = with_columns(unit.rows, columns).replace_schema_metadata(metadata or None)
        yield replace(unit, rows=rows)


def _secret_columns(rows: pa.Table, identity: Identity) -> set[str]:
    """Those that had secrets when they were planned, or have them in the manifest."""
    planned = json.loads((rows.schema.metadata or {}).get(_REDACTED, "[]"))
    # Each further camera's column has the first's name, and a number.
    signed = identity.signed_columns
    given = (n for n in rows.schema.names if n in signed or (URI in signed and n.startswith(URI)))
    return {*planned, *given}


def _current_rows(units: Units, identity: Identity) -> pa.Table:
    names, row_ids = {ROW_ID}, []
    for unit in units():
        if columns := _secret_columns(unit.rows, identity):
            names.update(columns)
            row_ids.append(unit.rows[ROW_ID].to_numpy())
    return rows_with_ids(identity.shards, np.unique(np.concatenate(row_ids)), sorted(names))


def rows_with_ids(shards: Sequence[Shard], row_ids: np.ndarray, names: Sequence[str]) -> pa.Table:
    """Some columns of the rows with these IDs, which are sorted."""
    chosen = [shard for shard in shards if shard.may_have(row_ids)] or shards[:1]
    tables = (table.select(names) for shard in chosen for table in shard.read())
    rows = pa.concat_tables(table.filter(np.isin(table[ROW_ID], row_ids)) for table in tables)
    return rows.sort_by(ROW_ID).combine_chunks()
