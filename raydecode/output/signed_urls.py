"""Keeps secrets out of a stored plan, and puts the manifest's own back in.

So a resumed job reads with the signatures that it was given, not those of the run that planned it.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pyarrow as pa

from raydecode.manifest import Manifest, Shard
from raydecode.manifest.fingerprint import Fingerprint, Identity
from raydecode.manifest.rows import REQUEST_SCHEMA, ROW_ID, URI, user_columns
from raydecode.manifest.secrets import (
    at_any_depth,
    changed_columns,
    columns_without_secrets,
    replaced_urls,
    stored_rows,
    with_columns,
)
from raydecode.reader.requests import WorkUnit
from raydecode.storage import released_urls, versioned
from raydecode.storage.secrets import without_secrets

Units = Callable[[], Iterator[WorkUnit]]

_REDACTED = b"raydecode.redacted"
"""In the metadata of a stored unit's rows: the columns to take from the manifest."""
_RELEASED_DIGEST = re.compile(r"\?[0-9a-f]{16}$")


def redacted(unit: WorkUnit) -> WorkUnit:
    """The unit as it may be stored."""
    rows = versioned.compacted(unit.rows)
    if not (columns := columns_without_secrets(rows)):
        return unit
    metadata = {**(rows.schema.metadata or {}), _REDACTED: json.dumps(list(columns))}
    return replace(unit, rows=with_columns(rows, columns).replace_schema_metadata(metadata))


def as_stored_today(manifest: Manifest) -> Callable[[WorkUnit], pa.Table]:
    """Gives a stored unit's rows as `redacted` would store them now, whichever version did.

    Version 0.1 stored a digest in place of a query, so the manifest must tell what that stood for.
    The digest covers a token. If that has changed, a URL is known only if its query is all secret.
    """

    @cache
    def known() -> dict[str, str]:
        found: dict[str, str] = {}

        def note(url: str) -> str:
            stored = found[released_urls.in_plan(url)] = without_secrets(url)
            if "?" in url and "?" not in stored:
                found[stored] = stored
            return url

        for table in (table for shard in manifest.shards for table in shard.read()):
            changed_columns(table, partial(at_any_depth, partial(replaced_urls, note)))
        return found

    def restated(url: str) -> str:
        if (bare := _RELEASED_DIGEST.sub("", url)) == url:
            return url
        return known().get(url) or known().get(bare, url)

    def rows_of(unit: WorkUnit) -> pa.Table:
        clean = partial(at_any_depth, partial(replaced_urls, restated))
        return stored_rows(with_columns(unit.rows, changed_columns(unit.rows, clean)))

    return rows_of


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
    return _rows_of(identity.shards, np.unique(np.concatenate(row_ids)), sorted(names))


def _rows_of(shards: Sequence[Shard], row_ids: np.ndarray, names: Sequence[str]) -> pa.Table:
    """Some columns of the rows with these IDs, which are sorted."""
    chosen = [shard for shard in shards if shard.may_have(row_ids)] or shards[:1]
    tables = (table.select(names) for shard in chosen for table in shard.read())
    rows = pa.concat_tables(table.filter(np.isin(table[ROW_ID], row_ids)) for table in tables)
    return rows.sort_by(ROW_ID).combine_chunks()


def has_rows_of(manifest: Manifest, plan: Iterable[Iterator[WorkUnit]]) -> bool:
    """Whether an older plan differs from the manifest in nothing but secrets."""
    names = [*manifest.schema.names, ROW_ID, *REQUEST_SCHEMA.names]
    for bucket in plan:
        tables = []
        for rows in (unit.rows for unit in bucket):
            is_newer = _REDACTED in (rows.schema.metadata or {})
            if is_newer or user_columns(rows.schema) != manifest.schema.names:
                return False
            tables.append(rows.select(names))
        if tables:
            planned = pa.concat_tables(tables)
            row_ids, firsts = np.unique(planned[ROW_ID].to_numpy(), return_index=True)
            if _digest(planned.take(firsts)) != _digest(_rows_of(manifest.shards, row_ids, names)):
                return False
    return True


def _digest(rows: pa.Table) -> str:
    digest = Fingerprint(rows.schema, {})
    digest.add_rows(stored_rows(rows))
    return digest.hexdigest()
