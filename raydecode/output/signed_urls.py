"""Keeps secrets out of a stored plan, and puts the manifest's own back in.

So a resumed job reads with the signatures that it was given, not those of the run that planned it.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from raydecode.manifest import Shard
from raydecode.manifest.fingerprint import Identity
from raydecode.manifest.rows import ROW_ID, URI
from raydecode.manifest.secrets import (
    columns_without_secrets,
    with_columns,
)
from raydecode.reader.requests import WorkUnit
from raydecode.storage import versioned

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
