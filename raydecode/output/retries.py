"""Retries a run's failed samples, so that all of a video's samples come from one version of it.

A video that lies in one work unit is extracted whole again if a retry changes its outcome, which
usually means that the file was replaced. One that is spread over several units has its content
version in the plan. The driver compares that with the file, and has all of those units redo it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import VideoError
from raydecode.manifest import rows as names
from raydecode.manifest.fingerprint import Identity
from raydecode.output import layout
from raydecode.output.commit import add_failure, errors_of
from raydecode.output.plan import saved_units, with_secrets
from raydecode.output.receipts import Receipt
from raydecode.output.record import Replacement, RunRecord
from raydecode.reader.requests import WorkUnit, requests_of, rows_by_video
from raydecode.reader.samples import Batch, Failure, Outcome, row_failed
from raydecode.reader.spec import JobSpec
from raydecode.storage import VideoRef
from raydecode.storage.folder import Folder
from raydecode.storage.source import same_version
from raydecode.stores import index_store

REMOVAL = names.PREFIX + "removal"
"""Only in work units that an append has revised: how each row stands with the manifest."""
LISTED, UNLISTED, GONE = 0, 1, 2
"""A row that is gone is never read again, as another video may lie in its place."""


def removal_in(rows: pa.Table) -> np.ndarray:
    has_marks = REMOVAL in rows.schema.names
    return rows[REMOVAL].to_numpy() if has_marks else np.zeros(len(rows), np.int8)


def find_replaced(
    folder: Folder,
    record: RunRecord,
    done: Mapping[str, Receipt],
    spec: JobSpec,
    identity: Identity,
) -> list[Replacement]:
    """For each unit of each spread video that has failed and is now another file."""
    found: list[Replacement] = []
    failed_units = {unit for unit, receipt in done.items() if receipt.errors}
    if spec.has_cameras and failed_units:
        return _replaced_cameras(folder, record, done, spec, identity)
    for bucket in sorted(set(map(layout.bucket_of, failed_units))):
        places: list[tuple[VideoRef, str, int]] = []
        suspects: dict[VideoRef, str] = {}
        for unit in with_secrets(
            partial(saved_units, folder, record.plan_tag(bucket), bucket), identity
        ):
            rows = _with_versions(unit, record.replaced)
            rows = rows.filter(removal_in(rows) != GONE)
            rows = rows.filter(names.content_versions_in(rows).is_valid())
            failed: set[int] = set()
            if len(rows) and unit.name in failed_units:
                failed.update(errors_of(folder, done[unit.name])[names.ROW_ID].to_pylist())
            row_ids, versions = rows[names.ROW_ID].to_numpy(), names.content_versions_in(rows)
            for video, positions in rows_by_video(rows):
                places.append((video, unit.name, int(row_ids[positions[0]])))
                if not failed.isdisjoint(row_ids[positions].tolist()):
                    suspects[video] = versions[positions[0]].as_py()
        uris = (video.uri for video in suspects)
        now = spec.storage.content_versions_of(uris)
        changed = {v for v, old in suspects.items() if not same_version(now.get(v.uri, old), old)}
        for video, name, row_id in places:
            if video in changed:
                attempt = done[name].attempt + 1 if name in done else 0
                found.append(
                    Replacement(unit=name, row_id=row_id, version=now[video.uri], attempt=attempt)
                )
    return found


def _replaced_cameras(
    folder: Folder,
    record: RunRecord,
    done: Mapping[str, Receipt],
    spec: JobSpec,
    identity: Identity,
) -> list[Replacement]:
    """A step's cameras come from several files. If any is another, they are all read anew."""
    found: list[Replacement] = []
    now: dict[str, str] = {}
    redone = {(each["unit"], each["row_id"]) for each in record.replaced}
    for bucket in range((record.plan or {})["buckets"]):
        for unit in with_secrets(
            partial(saved_units, folder, record.plan_tag(bucket), bucket), identity
        ):
            rows, attempt = unit.rows, done[unit.name].attempt + 1 if unit.name in done else 0
            changed, is_there = np.zeros(len(rows), bool), removal_in(rows) != GONE
            for camera in range(len(spec.pixel_columns)):
                uris = rows[names.of_camera(names.URI, camera)].to_pylist()
                now |= spec.storage.content_versions_of(set(uris) - now.keys())
                pairs = zip(uris, names.content_versions_in(rows, camera).to_pylist(), strict=True)
                changed |= [
                    bool(old) and not same_version(now.get(uri, old), old) for uri, old in pairs
                ]
            for _, positions in rows_by_video(rows):
                row_id = rows[names.ROW_ID][positions[0]].as_py()
                if (changed & is_there)[positions].any() and (unit.name, row_id) not in redone:
                    found.append(
                        Replacement(unit=unit.name, row_id=row_id, version="", attempt=attempt)
                    )
    return found


@dataclass
class Attempt:
    """What a worker does for a unit."""

    to_read: WorkUnit
    to_write: WorkUnit
    """The rows of ``to_read``, and after them those of ``failures``."""
    failures: list[Failure] = field(default_factory=list)
    """Those that have been tried again already."""
    redone: list[int] = field(default_factory=list)
    """The IDs of the rows whose earlier samples must go."""


def first_attempt(unit: WorkUnit, replaced: Sequence[Replacement]) -> Attempt:
    if any(each["unit"] == unit.name for each in replaced):
        unit = replace(unit, rows=_with_versions(unit, replaced), entry=None)
    rows, is_gone = unit.rows, removal_in(unit.rows) == GONE
    if not is_gone.any():
        return Attempt(unit, unit)
    there, gone = rows.filter(~is_gone), rows.filter(is_gone)
    error = VideoError("not_found", "the video was removed before all of it was extracted")
    failures = [
        _moved(row_failed(requests, at, error.of(requests.video)), len(there))
        for requests in requests_of(gone)
        for at in range(len(requests.row))
    ]
    both = pa.concat_tables([there, gone]).combine_chunks()
    return Attempt(replace(unit, rows=there), replace(unit, rows=both), failures)


def with_lost_images(errors: pa.Table, lost: Mapping[int, set[int]]) -> pa.Table:
    """A sample whose image is gone has failed. So its video's others stay if that is gone too."""
    cause = "its image was deleted, and its video has been removed"
    rows = [(row, n, n + 1, "not_found", cause) for row, some in lost.items() for n in some]
    if not rows:
        return errors
    more = pa.table(list(map(list, zip(*rows, strict=True))), schema=errors.schema)
    order = [(names.ROW_ID, "ascending"), ("sample_start", "ascending")]
    return pa.concat_tables([errors, more]).sort_by(order)


def next_attempt(
    unit: WorkUnit,
    errors: pa.Table,
    replaced: Sequence[Replacement],
    read: Callable[[WorkUnit], Iterator[Outcome]],
) -> Attempt:
    """``errors`` are those of the attempt before."""
    rows = _with_versions(unit, replaced)
    if names.SAMPLE_START not in rows.schema.names:
        rows = names.with_samples(rows, *[pa.nulls(len(rows), pa.int64())] * 2)
    unit = replace(unit, entry=None)  # It may record damage that has since been repaired.
    outdated = [
        each["row_id"]
        for each in replaced
        if each["unit"] == unit.name and each["attempt"] >= unit.attempt
    ]
    to_read, settled = [rows[:0]], [rows[:0]]
    redone: list[int] = []
    failures: list[Failure] = []
    if (is_gone := removal_in(rows) == GONE).any():
        gone, rows = rows.filter(is_gone), rows.filter(~is_gone)
        settled.append(_failed_samples(gone, errors))
        kept = errors.filter(pc.is_in(errors[names.ROW_ID], gone[names.ROW_ID].combine_chunks()))
        for at, each in enumerate(kept.to_pylist()):
            error = VideoError(each["error_kind"], each["error_message"])
            failures.append(Failure(at, each["sample_start"], each["sample_stop"], error))
    for _, positions in rows_by_video(rows):
        whole = rows.take(positions)
        failed = _failed_samples(whole, errors)
        must_redo = bool(np.isin(whole[names.ROW_ID], outdated).any())
        if not must_redo and _could_mix_versions(whole, failed):
            again = _same_failures(read(replace(unit, rows=failed)), failed)
            if again is not None:
                before = sum(map(len, settled))
                failures += [_moved(each, before) for each in again]
                settled.append(failed)
                continue
            must_redo = True
        to_read.append(whole if must_redo else failed)
        redone += whole[names.ROW_ID].to_pylist() if must_redo else []

    def joined(tables: list[pa.Table]) -> WorkUnit:
        in_order = (table.select(rows.schema.names) for table in tables)
        return replace(unit, rows=pa.concat_tables(in_order).combine_chunks())

    count = sum(map(len, to_read))
    failures = [_moved(each, count) for each in failures]
    return Attempt(joined(to_read), joined(to_read + settled), failures, redone)


def _moved(failure: Failure, rows: int) -> Failure:
    sample = failure.sample and replace(failure.sample, row=failure.sample.row + rows)
    return replace(failure, row=failure.row + rows, sample=sample)


def _with_versions(unit: WorkUnit, replaced: Sequence[Replacement]) -> pa.Table:
    """The unit's rows, with the content version that each spread video must now have."""
    rows, entry = unit.rows, index_store.unpack(unit.entry)
    planned = names.content_versions_in(rows).to_pylist()
    versions = np.array([entry["file_version"]] * len(rows) if entry else planned, object)
    if latest := {
        each["row_id"]: each["version"] for each in replaced if each["unit"] == unit.name
    }:
        rows = rows.drop_columns(
            [n for n in rows.schema.names if n.startswith(names.CAMERA_VERSION)]
        )
        row_ids = rows[names.ROW_ID].to_numpy()
        for _, positions in rows_by_video(rows):
            versions[positions] = latest.get(int(row_ids[positions[0]]), versions[positions[0]])
    return names.with_content_versions(rows, pa.array(versions, pa.string()))


def _failed_samples(rows: pa.Table, errors: pa.Table) -> pa.Table:
    """A row table that asks for only those samples of ``rows`` that failed."""
    positions = pc.index_in(errors[names.ROW_ID], rows[names.ROW_ID].combine_chunks())
    errors = errors.filter(positions.is_valid())
    failed = rows.take(positions.drop_null())
    return names.with_samples(failed, errors["sample_start"], errors["sample_stop"])


def _could_mix_versions(whole: pa.Table, failed: pa.Table) -> bool:
    """Whether a video may have given samples, and nothing holds it to the file that gave them."""
    is_held = names.content_versions_in(whole)[0].is_valid
    gave_none = len(failed) == len(whole) == failed[names.SAMPLE_START].null_count
    return bool(len(failed)) and not is_held and not gave_none


def _same_failures(outcomes: Iterator[Outcome], failed: pa.Table) -> list[Failure] | None:
    """The outcomes, if every sample that ``failed`` asks for fails again. It stops at a frame."""
    failures: list[Failure] = []
    for outcome in outcomes:
        if isinstance(outcome, Batch):
            return None
        failures.append(outcome)
    ranges: list[Failure] = []
    for failure in sorted(failures, key=lambda each: (each.row, each.start or 0)):
        add_failure(ranges, failure)
    asked = (failed[name].to_pylist() for name in (names.SAMPLE_START, names.SAMPLE_STOP))
    is_same = [(each.start, each.stop) for each in ranges] == list(zip(*asked, strict=True))
    return failures if is_same else None
