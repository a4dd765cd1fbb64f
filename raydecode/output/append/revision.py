"""``append``: revises a run's plan, so that the folder comes to agree with the videos as they are.

New rows, and those whose video has changed, are planned in new buckets. The units that held a
changed, moved or pruned row get new rows under their old names, and their next attempt brings their
parts into line. All these plan files have a new tag, and count only once the record's revision is
created. So an append that is killed before that, or that loses it to another, has changed nothing.
"""

import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.errors import RunError, StorageError, logger
from raydecode.manifest import Manifest, Shard
from raydecode.manifest import rows as names
from raydecode.manifest.fingerprint import Identity
from raydecode.output import layout, receipts, run
from raydecode.output.append.changes import Present, Verdict, for_each, versions_in
from raydecode.output.append.column_types import in_types, widened
from raydecode.output.append.matching import Fates, Matcher, by_place
from raydecode.output.append.row_keys import Keyer, Rows
from raydecode.output.commit import errors_of
from raydecode.output.migrations import as_stored_today
from raydecode.output.plan import redacted, save_units, saved_units, with_secrets
from raydecode.output.receipts import Receipt
from raydecode.output.record import RunRecord
from raydecode.output.retries import LISTED, REMOVAL, removal_in
from raydecode.reader.requests import WorkUnit, by_video, videos_at
from raydecode.reader.spec import JobSpec
from raydecode.reader.versions import Version
from raydecode.storage import VideoRef
from raydecode.storage.folder import Folder
from raydecode.video.index.model import Ints

PlanRows = Callable[[Manifest, str, int], dict[str, int]]
"""Plans a manifest under a tag, from a bucket's number on. Gives the totals."""

_LEFT_OUT = -1
_SHOWN = 5
_FOUND = {
    "changed": "changed, and will be done again",
    "relabelled": "other values in the manifest, which the samples will get",
    "moved": "moved",
    "removed": "rows that left the manifest or the store. The samples stay; --prune deletes them",
    "pruned": "rows that left the manifest or the store, whose samples will be deleted",
    "unverified": "possibly changed, which nothing recorded can rule out, and will be done again",
}


@dataclass
class Plan:
    """A folder's plan, beside a manifest that has the same columns."""

    folder: Folder
    record: RunRecord
    manifest: Manifest
    spec: JobSpec

    def __post_init__(self) -> None:
        self.buckets = range((self.record.plan or {})["buckets"])
        self._as_stored = as_stored_today(self.manifest)

    def saved(self, bucket: int) -> Iterator[WorkUnit]:
        return saved_units(self.folder, self.record.plan_tag(bucket), bucket)

    def units(self, bucket: int | None = None) -> Iterator[WorkUnit]:
        """With their URLs as they would be stored now."""
        for number in self.buckets if bucket is None else [bucket]:
            yield from (replace(unit, rows=self._as_stored(unit)) for unit in self.saved(number))

    @cached_property
    def schema(self) -> pa.Schema:
        stored = next(unit for number in self.buckets for unit in self.saved(number)).rows.schema
        schema = pa.schema(stored.field(name) for name in names.user_columns(stored))
        if differing := set(schema.names) ^ set(self.manifest.schema.names):
            raise RunError(
                f"append needs the columns that {self.folder} has, but only one of it and the "
                f"manifest has {min(differing)!r}"
            )
        return schema

    def rows(self, done: Mapping[str, Receipt]) -> tuple[Rows, Rows]:
        """The plan's and the manifest's."""
        keyer = Keyer(self.schema, self.manifest, len(self.spec.pixel_columns))
        return keyer.planned(self.folder, self.units(), done), keyer.given()

    def renumbered(self, *, needs_ids: bool) -> Manifest:
        """The manifest of the last append, with the plan's types and perhaps its row IDs."""
        row_ids = np.arange(self.manifest.num_rows)
        if needs_ids:
            old, new = self.rows({})
            partner, row_ids = by_place(old, new), np.full(len(row_ids), _LEFT_OUT)
            row_ids[partner[partner >= 0]] = old.row_id[partner >= 0]
        return _renumbered(self.manifest, self.schema, row_ids)


def revise(
    plan: Plan, described: dict[str, Any], plan_rows: PlanRows, *, prune: bool
) -> tuple[RunRecord, dict[str, list[str]]]:
    """Gives the record that follows, and the videos by what became of them.

    ``described`` is the record's entry for the manifest.
    """
    folder, record, manifest = plan.folder, plan.record, plan.manifest
    if tables := _table_versions(folder, record, manifest):
        described = described | {"tables": tables}
    _check_frames(plan)
    old, new = plan.rows(run.intact(folder, receipts.latest(folder, record.run)))
    with closing(Present(plan.spec.storage, plan.spec.table_videos)) as present:
        fates = Matcher(old, new, plan.spec, present, prune).fates()
    revision = _Revision(plan, old, fates)
    revised = replace(record, manifest=described, appended=fates.counts)
    if revision.changes_the_plan:
        revised = revision.saved(revised, plan_rows)
    else:
        run.update(folder, revised)
    for kind, videos in fates.names.items():
        logger.warning("%s %s: %s", _have(videos), _FOUND[kind], _some(videos))
    return revised, fates.names


def refuse_changed_videos(plan: Plan, identity: Identity) -> None:
    """Without append, raises if a video that is all done is now another.

    One that has failed or is unfinished is left to the run, which holds it to one version.
    """
    folder, changed = plan.folder, list[str]()
    done = run.intact(folder, receipts.latest(folder, plan.record.run))
    has_versions = {layout.bucket_of(unit) for unit, each in done.items() if each.versions}
    with closing(Present(plan.spec.storage, plan.spec.table_videos)) as present:
        for bucket in sorted(has_versions):
            read: set[tuple[VideoRef, str]] = set()
            unsettled: set[VideoRef] = set()
            for unit in with_secrets(partial(plan.saved, bucket), identity):
                rows, receipt = (
                    unit.rows.filter(removal_in(unit.rows) == LISTED),
                    done.get(unit.name),
                )
                failed = errors_of(folder, receipt) if receipt else rows
                failed_ids, row_ids = set(failed[names.ROW_ID].to_pylist()), rows[names.ROW_ID]
                for camera in range(len(plan.spec.pixel_columns)):
                    versions = versions_in(receipt, camera)
                    for video, positions in _by_video(rows, camera):
                        own = row_ids.take(positions).to_pylist()
                        unsettled.update([] if failed_ids.isdisjoint(own) else [video])
                        read.update((video, versions[n]) for n in own if n in versions)
            cases = [(Version.parse(text), v, v) for v, text in read if v not in unsettled]
            try:
                found = for_each(lambda c: present.compare(*c), cases, (c[1].uri for c in cases))
            except StorageError as error:
                logger.warning("Can't check whether the videos have changed: %s", error)
                return
            pairs = zip(cases, found, strict=True)
            changed += (str(case[1]) for case, verdict in pairs if verdict == Verdict.CHANGED)
    if changed := sorted(set(changed)):
        raise RunError(
            f"{_have(changed)} changed since {folder} was extracted: {_some(changed)}. Add "
            "--append to do those again, or --overwrite to start over"
        )


def _by_video(rows: pa.Table, camera: int) -> Iterator[tuple[VideoRef, Ints]]:
    order, bounds = by_video(rows, camera)
    videos = (video for video, *_ in videos_at(rows, order[bounds[:-1]], camera))
    return zip(videos, np.split(order, bounds[1:-1]), strict=False)


def _have(videos: list[str]) -> str:
    return "1 video has" if len(videos) == 1 else f"{len(videos):,} videos have"


def _some(videos: list[str]) -> str:
    more = f" and {len(videos) - _SHOWN:,} more" if len(videos) > _SHOWN else ""
    return ", ".join(videos[:_SHOWN]) + more


def _table_versions(folder: Folder, record: RunRecord, manifest: Manifest) -> dict[str, str]:
    """A video in a table is known only by its place there, so no table may have changed."""
    before: dict[str, str] = record.manifest.get("tables", {})
    now = manifest.table_videos.versions if manifest.table_videos else {}
    for uri, version in now.items():
        if before.get(uri, version) != version:
            raise RunError(
                f"{uri} has changed since {folder} took videos from it, so append can't tell which "
                "are new; put new videos in new files"
            )
    return before | now


def _check_frames(plan: Plan) -> None:
    """Rows that name their frames must all name as many, as the parts have one schema."""
    if plan.spec.has_cameras or not plan.spec.wants_frames:
        return
    now, name = plan.manifest.clip_length or 1, plan.spec.pixel_columns[0].name
    asked = (u.rows[n] for u in plan.units() for n in (names.FRAME_INDEX, names.TIMESTAMP))
    before = next((len(column.drop_null()[0]) for column in asked if len(column.drop_null())), now)
    if (before, plan.record.pixel_columns[0]) != (now, name):
        raise RunError(
            f"append needs rows like those of {plan.folder}, each of which names a "
            f"{plan.record.pixel_columns[0]} of length {before}, but the manifest's name a {name} "
            f"of length {now}"
        )


class _Revision:
    """Turns the fates of a plan's rows into new plan files."""

    def __init__(self, plan: Plan, old: Rows, fates: Fates) -> None:
        self._plan, self._old, self._fates = plan, old, fates
        is_paired = fates.partner >= 0
        self._schema = widened(plan.schema, plan.manifest, self._kept_rows, plan.folder)
        self._is_retyped = self._schema.types != plan.schema.types
        self._leaves = fates.is_redone | fates.is_dropped
        self._is_affected = self._leaves | fates.is_relabelled | self._is_retyped
        self._is_marked = self._is_affected | (fates.removal != old.removal)

        self._row_ids = np.full(plan.manifest.num_rows, _LEFT_OUT)
        self._row_ids[fates.partner[is_paired]] = old.row_id[is_paired]
        self._is_planned = self._row_ids == _LEFT_OUT
        first, count = max(old.row_id[-1] + 1, plan.record.next_row_id), self._is_planned.sum()
        self._row_ids[self._is_planned] = first + np.arange(count)
        self._next_row_id = int(first + count)
        self._is_planned[fates.partner[fates.is_redone]] = True
        self.changes_the_plan = bool(self._is_planned.any() or self._is_marked.any())

    def saved(self, record: RunRecord, plan_rows: PlanRows) -> RunRecord:
        """Writes the plan files, and commits them."""
        plan, folder, tag = self._plan, self._plan.folder, uuid.uuid4().hex[:8]
        record = replace(record, revision=record.revision + 1, next_row_id=self._next_row_id)
        record.plan, record.revised = dict(record.plan or {}), dict(record.revised)
        tagged = [n for n in plan.buckets if self._is_marked.any() and self._has_marked_rows(n)]
        for number in tagged:
            units = self._revised_units(number, record)
            save_units(folder, layout.plan_name(tag, number), units, len(plan.buckets))
        if self._is_planned.any():
            more = plan_rows(self._manifest_of(self._is_planned), tag, len(plan.buckets))
            record.plan = {name: count + more[name] for name, count in record.plan.items()}
        tagged += range(len(plan.buckets), record.plan["buckets"])
        record.plan_tags = record.plan_tags | dict.fromkeys(map(str, tagged), tag)
        record.backend = plan.record.backend
        record.complete &= not (self._is_planned.any() or self._is_affected.any())

        # Whoever wrote another of the files that are there by now can no longer commit it.
        stored = set(filter(layout.PLAN_FILE.fullmatch, folder.sizes(layout.PLAN)))
        run.update(folder, plan.record)
        if not record.save_revision(folder):
            run.confirm(folder, record.run, plan.record.revision)  # It raises.
        run.update(folder, record)
        used = (layout.plan_name(record.plan_tag(n), n) for n in range(record.plan["buckets"]))
        run.delete_bookkeeping(folder, record, sorted(stored.difference(used)))
        return record

    def _places(self, rows: pa.Table) -> Ints:
        row_ids: Ints = rows[names.ROW_ID].to_numpy()
        return np.searchsorted(self._old.row_id, row_ids)

    def _kept_rows(self) -> Iterator[pa.Table]:
        """Those that stay though the manifest lacks them."""
        is_kept = (self._fates.partner < 0) & ~self._fates.is_dropped
        for unit in self._plan.units() if is_kept.any() else ():
            yield unit.rows.filter(is_kept[self._places(unit.rows)])

    def _has_marked_rows(self, bucket: int) -> bool:
        return any(self._is_marked[self._places(u.rows)].any() for u in self._plan.saved(bucket))

    def _manifest_of(self, is_wanted: np.ndarray) -> Manifest:
        row_ids = np.where(is_wanted, self._row_ids, _LEFT_OUT)
        return _renumbered(self._plan.manifest, self._schema, row_ids)

    def _revised_units(self, bucket: int, record: RunRecord) -> Iterator[WorkUnit]:
        """Notes in the record which units have changed, and how many videos are left."""
        plan, fates, seen = self._plan, self._fates, set[tuple[VideoRef, Any]]()
        is_taken = (fates.partner >= 0) & ~self._leaves & (fates.is_relabelled | self._is_retyped)
        places = np.concatenate([self._places(unit.rows) for unit in plan.saved(bucket)])
        is_wanted = np.zeros(plan.manifest.num_rows, bool)
        is_wanted[fates.partner[places[is_taken[places]]]] = True
        tables = [rows for shard in self._manifest_of(is_wanted).shards for rows in shard.read()]
        given = pa.concat_tables(tables) if tables else None

        assert record.plan
        for unit in plan.saved(bucket):
            places, rows = self._places(unit.rows), unit.rows
            if is_affected := self._is_affected[places].any():
                stays = ~self._leaves[places]
                rows, places = rows.filter(stays), places[stays]
                rows = _with_given_rows(rows, is_taken[places], given, self._schema)
            rows = rows.drop_columns([REMOVAL] if REMOVAL in rows.schema.names else [])
            if fates.removal[places].any():
                rows = rows.append_column(REMOVAL, pa.array(fates.removal[places]))
            before, (order, bounds) = len(seen), by_video(rows)
            seen.update((video, bad) for video, _, bad in videos_at(rows, order[bounds[:-1]]))
            count = len(seen) - before if is_affected else unit.videos
            if is_affected:
                record.revised[unit.name] = record.revision
            record.plan["videos"] += count - unit.videos
            revised = replace(
                unit, rows=rows, videos=count, entry=unit.entry if len(rows) else None
            )
            yield redacted(revised) if is_affected else revised


def _with_given_rows(
    rows: pa.Table, is_taken: np.ndarray, given: pa.Table | None, schema: pa.Schema
) -> pa.Table:
    """A unit's rows in the schema's types, some of them as the manifest has ``given`` them."""
    own = in_types(rows.filter(~is_taken), schema)
    if given is None or not is_taken.any():
        return own
    row_ids, given_ids = rows[names.ROW_ID].to_numpy(), given[names.ROW_ID].to_numpy()
    order = np.argsort(given_ids)
    taken = given.take(order[np.searchsorted(given_ids, row_ids[is_taken], sorter=order)])
    places = np.argsort(np.argsort(is_taken, kind="stable"))
    columns = [
        pa.chunked_array([*own[name].chunks, *taken[name].chunks], own[name].type).take(places)
        if name in taken.schema.names
        else rows[name]
        for name in own.schema.names
    ]
    return pa.table(columns, schema=own.schema).combine_chunks()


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
                yield in_types(table, self.layout.schema)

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
