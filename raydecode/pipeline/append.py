"""``append``: finds the rows of a manifest that a run's plan lacks, and plans those too.

Rows are matched by what they ask for, not by their position. So a row keeps its ``row_id``, and new
ones are numbered on from the highest. Their buckets follow the plan's, and count once the record
says so: an append that is killed before that has changed nothing.
"""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import RunError
from raydecode.manifest import Manifest, Shard
from raydecode.manifest import rows as names
from raydecode.manifest.schema import conform, is_text
from raydecode.output import layout
from raydecode.output.record import RunRecord
from raydecode.pipeline.signed_urls import is_redacted, redacted
from raydecode.pipeline.units import saved_units
from raydecode.reader.spec import WorkUnit
from raydecode.storage.folder import Folder
from raydecode.video.index import Ints

_REQUEST = (
    names.URI,
    names.OFFSET,
    names.LENGTH,
    names.FRAME_INDEX,
    names.TIMESTAMP,
    names.START,
    names.END,
)
_LEFT_OUT = -1
_log = logging.getLogger("raydecode")


@dataclass(frozen=True)
class Comparison:
    """A manifest against a run's plan. Both manifests have the run's row IDs and column types."""

    whole: Manifest
    added: Manifest
    removed: int
    changed: int


class _Keys(NamedTuple):
    row_id: Ints
    request: np.ndarray
    """A digest of the video and the frames that each row asks for."""
    row: np.ndarray
    """Likewise of its other columns too, and its file's size."""
    moved: np.ndarray
    """Of the request and the size, with only the file's name for its path."""


def compare(folder: Folder, record: RunRecord, manifest: Manifest) -> Comparison:
    def planned() -> Iterator[pa.Table]:
        for bucket in range((record.plan or {})["buckets"]):
            for unit in saved_units(folder, record.run, bucket):
                yield unit.rows if is_redacted(unit) else redacted(unit).rows

    stored = next(planned()).schema
    schema = pa.schema(stored.field(name) for name in names.user_columns(stored))
    if differing := set(schema.names) ^ set(manifest.schema.names):
        raise RunError(
            f"append needs the columns that {folder} has, but only one of it and the manifest has "
            f"{min(differing)!r}"
        )
    old = _keys(planned(), schema)
    firsts = np.unique(old.row_id, return_index=True)[1]  # A long video's rows are in many units.
    old = _Keys(*(each[firsts] for each in old))
    tables = (_as_planned(table, schema) for shard in manifest.shards for table in shard.read())
    new = _keys((redacted(WorkUnit(table)).rows for table in tables), schema)

    places = _matches(new.row, old.row)
    left, unmatched = np.setdiff1d(np.arange(len(firsts)), places), np.flatnonzero(places < 0)
    others = _matches(new.request[unmatched], old.request[left])
    places[unmatched[others >= 0]] = left[others[others >= 0]]
    is_new, row_ids = places < 0, old.row_id[places]
    if is_new.all() and (_matches(old.moved, new.moved) >= 0).mean() >= 0.5:
        raise RunError(
            f"the videos of {folder} seem to have moved, so append would do them all again; give "
            "the paths that they had, or start over with --overwrite"
        )
    row_ids[is_new] = old.row_id[-1] + 1 + np.arange(is_new.sum())
    return Comparison(
        _renumbered(manifest, schema, row_ids),
        _renumbered(manifest, schema, np.where(is_new, row_ids, _LEFT_OUT)),
        removed=len(firsts) - int((~is_new).sum()),
        changed=int((others >= 0).sum()),
    )


def check_tables(folder: Folder, record: RunRecord, manifest: Manifest) -> dict[str, str]:
    """A video in a table is known only by its place there. Gives all the tables' versions."""
    before: dict[str, str] = record.manifest.get("tables", {})
    now = manifest.table_videos.versions if manifest.table_videos else {}
    for uri, version in now.items():
        if before.get(uri, version) != version:
            raise RunError(
                f"{uri} has changed since {folder} took videos from it, so append can't tell which "
                "are new; put new videos in new files"
            )
    return before | now


def discard_unfinished(folder: Folder, record: RunRecord) -> None:
    """The plan files of an append that was killed. They may be of yet another manifest."""
    known = {layout.plan_name(record.run, n) for n in range((record.plan or {})["buckets"])}
    files = filter(layout.PLAN_FILE.fullmatch, folder.sizes(layout.PLAN))
    folder.delete(name for name in files if name not in known)


def counts_of(found: Comparison, folder: Folder) -> dict[str, int]:
    if found.removed or found.changed:
        _log.warning(
            "Of the rows in %s, the manifest lacks %d and has changed %d. Their samples are kept",
            *(folder, found.removed, found.changed),
        )
    return {
        "rows_added": found.added.num_rows,
        "rows_removed": found.removed,
        "rows_changed": found.changed,
    }


def _keys(tables: Iterable[pa.Table], schema: pa.Schema) -> _Keys:
    def digests(table: pa.Table, columns: Iterable[str]) -> np.ndarray:
        rows = zip(*(table[name].to_pylist() for name in columns), strict=True)
        return np.array(
            [hashlib.blake2b(repr(row).encode(), digest_size=16).digest() for row in rows], "S16"
        )

    def without_folders(table: pa.Table) -> pa.Table:
        paths = pc.replace_substring_regex(table[names.URI].cast(pa.large_string()), ".*/", "")
        return table.drop_columns(names.URI).append_column(names.URI, paths)

    found = [
        (
            rows[names.ROW_ID].to_numpy(),
            digests(rows, _REQUEST),
            digests(rows, (*_REQUEST, names.SIZE, *schema.names)),
            digests(without_folders(rows), (*_REQUEST, names.SIZE)),
        )
        for rows in tables
    ]
    return _Keys(*map(np.concatenate, zip(*found, strict=True)))


def _matches(new: np.ndarray, old: np.ndarray) -> Ints:
    """For each new key, the place of an equal old one, or -1. Repeats are paired in order."""
    new_order, old_order = np.argsort(new, kind="stable"), np.argsort(old, kind="stable")
    new, old = new[new_order], old[old_order]
    at = np.searchsorted(old, new) + np.arange(len(new)) - np.searchsorted(new, new)
    has_match = at < np.searchsorted(old, new, side="right")
    places = np.full(len(new), -1)
    places[new_order[has_match]] = old_order[at[has_match]]
    return places


def _as_planned(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """New cells can change the type that a text file's column gets, but all parts need one."""
    for field, column in zip(schema, conform(table, schema, "to append"), strict=True):
        given = table[field.name]
        if given.type == field.type:
            continue
        if (
            is_text(given.type)
            and given.null_count < len(given)
            and not column.cast(given.type).equals(given)
        ):
            raise RunError(
                f"append can't store the new values of {field.name!r}, which was {field.type}"
            )
        table = table.set_column(table.schema.get_field_index(field.name), field, column)
    return table


@dataclass(frozen=True, kw_only=True)
class _RenumberedShard(Shard):
    """``first_row_id`` and ``num_rows`` count the rows that aren't left out."""

    shard: Shard
    row_ids: Ints

    def read(self) -> Iterator[pa.Table]:
        for table in self.shard.read():
            row_ids = self.row_ids[table[names.ROW_ID].to_numpy() - self.shard.first_row_id]
            table = table.set_column(
                table.schema.get_field_index(names.ROW_ID), names.ROW_ID, pa.array(row_ids)
            )
            if len(table := table.filter(row_ids != _LEFT_OUT)):
                yield _as_planned(table, self.layout.schema)

    def may_have(self, row_ids: np.ndarray) -> bool:
        return bool(np.isin(self.row_ids, row_ids).any())


def _renumbered(manifest: Manifest, schema: pa.Schema, row_ids: Ints) -> Manifest:
    shards, count = [], 0
    for shard in manifest.shards:
        own = row_ids[shard.first_row_id : shard.first_row_id + shard.num_rows]
        if kept := int((own != _LEFT_OUT).sum()):
            rows = replace(shard.layout, schema=schema)
            shards.append(
                _RenumberedShard(
                    count, kept, shard.piece, rows, shard.base, shard=shard, row_ids=own
                )
            )
            count += kept

    def share() -> dict[str, int]:
        return {
            name: size * count // manifest.num_rows
            for name, size in manifest.measured_bytes().items()
        }

    return replace(
        manifest, schema=schema, shards=tuple(shards), num_rows=count, measured_bytes=share
    )
