"""The `extract` job: the driver's side, and the worker that writes and commits a unit."""

from __future__ import annotations

import itertools
import os
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any

from raydecode.errors import RunError
from raydecode.jobs.run import Done, Job
from raydecode.manifest import Manifest
from raydecode.manifest.opening import WHERE_VIDEOS_ARE
from raydecode.manifest.rows import ROW_ID, no_rows
from raydecode.manifest.secrets import stored_rows
from raydecode.options.models import WHOLE_SPAN, ExtractOptions
from raydecode.output import commit, layout, migrations, receipts, run, run_manifest, status
from raydecode.output.append import revision
from raydecode.output.append.changes import VersionLog
from raydecode.output.commit import UnitWriter
from raydecode.output.invocation import invocation_of
from raydecode.output.parts import same_types
from raydecode.output.plan import saved_bucket_count, saved_units, with_secrets
from raydecode.output.receipts import Receipt
from raydecode.output.record import (
    RunRecord,
    recorded_functions,
    recorded_options,
)
from raydecode.output.retries import (
    GONE,
    find_replaced,
    first_attempt,
    next_attempt,
    removal_in,
    with_lost_images,
)
from raydecode.output.run_manifest import RunManifest
from raydecode.output.writers.parquet import check_columns
from raydecode.reader.columns.base import ManifestColumns
from raydecode.reader.opener import check_folders
from raydecode.reader.requests import WorkUnit
from raydecode.reader.samples import Failure
from raydecode.reader.spec import JobSpec, make_spec
from raydecode.runtime.buckets import Bucket, buckets_by_rows, buckets_of
from raydecode.runtime.guard import Protection
from raydecode.runtime.planner import UNIT_BYTES, Planner, save_plan
from raydecode.runtime.worker import DecodeWorker
from raydecode.stats import Progress, Report, Stats, Watch, take_counts
from raydecode.storage import versioned
from raydecode.storage.folder import Folder
from raydecode.storage.urls import WEB, protocol_of, redact
from raydecode.video.decode import backends

_LostSamples = Mapping[str, Mapping[int, set[int]]]
_COMPRESSION = {"tensor": 1, "raw": 1, "png": 2, "jpeg": 6, "mp4": 24}
"""About how many times smaller each encoding is, so that parts come out alike in size."""


def _in_order(spec: JobSpec, columns: Sequence[str]) -> JobSpec:
    """The spec with the manifest's columns in this order, which the folder's parts have."""
    kept = set(spec.columns[0].names)
    ordered = ManifestColumns(tuple(name for name in columns if name in kept))
    return replace(spec, columns=(ordered, *spec.columns[1:]))


def extraction_spec(options: ExtractOptions, manifest: Manifest) -> JobSpec:
    """An extraction's `JobSpec`. Raises first if its columns, index or proxies can't be used."""
    check_columns(manifest.schema)
    check_folders(options)
    return make_spec(options, manifest, reserved=commit.ERROR_FILE_COLUMNS)


class Extraction(Job):
    """Starts, resumes or appends to the run in a folder, and does what is left of it."""

    record: RunRecord

    def __init__(
        self, source: object, folder: Folder, options: ExtractOptions, watch: Watch, quiet: bool
    ) -> None:
        """Opens the manifest, and works out the spec and the record that this call asks for."""
        is_read = not (options.overwrite or protocol_of(folder.location) in WEB)
        stored = RunRecord.load(folder) if is_read else None
        stored = None if stored and stored.deleting else stored
        kept = stored if stored and run.has_samples(folder, stored) else None
        options = _as_made(options, kept) if kept else options
        super().__init__(source, folder, _with_its_topics(options, kept), watch, quiet)
        if (
            self.manifest.placed
            and isinstance(source, str | os.PathLike)
            and Folder(source, None).location == folder.location
        ):
            raise RunError(f"{folder} is the manifest, so it can't be the output too")
        self.options = options = for_manifest(options, self.manifest)
        self.spec = extraction_spec(options, self.manifest)
        self.given = run_manifest.for_run(self.manifest, self.spec, stored)
        self._requested = _record_of(source, options, self.spec, self.given)
        differs = kept and kept.manifest["fingerprint"] != self.given.identity.fingerprint
        if kept and differs and migrations.has_planned(folder, kept, self.given.manifest):
            self._requested.manifest["fingerprint"] = kept.manifest["fingerprint"]

    def work(self) -> None:
        """Starts or takes up the folder's run, runs the units that are left, and reports."""
        folder, options = self.folder, self.options
        if options.overwrite and layout.RECORD in folder.sizes():
            self.executor.start()  # A job that can't start must not cost the run that it replaces.
        self.record, action = run.start(folder, self._requested, options)
        try:
            if action is run.Action.APPEND:
                self._append(self._requested.manifest)
            elif self.record.plan:
                revision.refuse_changed_videos(self._stored_plan(), self._as_planned.identity)
            record = self.record
            has_retries = options.retry_errors and record.totals and record.totals["errors"]
            if has_retries or run.complete_parts(folder, record) is None:
                self._run()
        except versioned.Damaged:  # A file may be missing because another run has replaced it.
            run.confirm(folder, self.record.run, self.record.revision)
            raise
        self.report = report = status.with_totals(self.report, folder, record)
        report.units = (record.plan or {})["units"]
        if not report.units_run:
            report.rows_added = 0  # The record's count is that of an earlier call.
        _check_errors(report.errors, options, report.first_error, folder)
        if not report.samples:
            raise RunError(f"nothing was extracted: {_why_empty(report, self.manifest)}")

    def _append(self, described: dict[str, Any]) -> None:
        """Fits the stored plan to the manifest, whose entry in the record is ``described``."""

        def plan_rows(manifest: Manifest, tag: str, first: int) -> dict[str, int]:
            self._settle_backend()
            buckets = buckets_of(manifest, self.executor)
            return self._save_plan(tag, [replace(b, number=b.number + first) for b in buckets])

        self.record, self.report.changes = revision.revise(
            self._stored_plan(), described, plan_rows, prune=self.options.prune
        )

    def _stored_plan(self) -> revision.Plan:
        return revision.Plan(self.folder, self.record, self.given.manifest, self.spec)

    @cached_property
    def _as_planned(self) -> RunManifest:
        """The manifest with the plan's row IDs and column types, which an append makes its own."""
        if not self.record.appended:
            return self.given
        identity = self.given.identity
        manifest = self._stored_plan().renumbered(needs_ids=bool(identity.shards))
        identity = replace(identity, shards=identity.shards and manifest.shards)
        return replace(self.given, manifest=manifest, identity=identity)

    def _run(self) -> None:
        """Runs the units that are left, and marks the run complete."""
        folder, record = self.folder, self.record
        self.given = self._as_planned
        self.spec = _in_order(self.spec, self.given.manifest.schema.names)
        if record.complete:
            record.complete = False
            run.update(folder, record)
        done = self._receipts()
        retries = {unit for unit, receipt in done.items() if receipt.errors}
        if self.options.retry_errors:
            record.replaced += find_replaced(folder, record, done, self.spec, self.given.identity)
        else:
            retries = run.half_retried(folder, done)
        lost = run.rows_with_lost_images(folder, record, done)
        retries |= run.outdated(record, done) | lost.keys()
        if retries or not record.plan or len(done) < record.plan["units"]:
            self._run_units(self._plan(), done, retries, lost)

        done = run.intact(folder, receipts.latest(folder, record.run, done.values()))
        run.confirm(folder, record.run, record.revision)
        if run.outdated(record, done):
            raise RunError(f"another run was still writing to {folder}; run this again")
        if not record.plan or len(done) < record.plan["units"]:
            raise RunError(f"files vanished from {folder} during the run; run it again")
        _pixel_types(done)
        record.totals = receipts.totals(done.values())
        record.video_counts = status.count_videos(folder, record, done)
        run.finish(
            folder, record, done, commit.error_table(no_rows(self.given.manifest.schema), [])
        )

    def _receipts(self) -> dict[str, Receipt]:
        """The receipts of the finished units. A unit that has lost a file is no longer finished."""
        folder, name = self.folder, self.record.run
        found = receipts.latest(folder, name)
        done = run.intact(folder, found)
        run.forget(folder, self.record, (found[unit] for unit in found.keys() - done.keys()))
        return done

    def _plan(self) -> dict[str, int]:
        """Settles the back end and the units, and records both before anything is decoded."""
        folder, record = self.folder, self.record
        self._settle_backend()
        if not record.plan:
            count = saved_bucket_count(folder, record.run, buckets_by_rows(self.given.manifest))
            buckets = buckets_of(self.given.manifest, self.executor, count)
            record.plan = self._save_plan(record.run, buckets)
        run.update(folder, record)
        return record.plan

    def _settle_backend(self) -> None:
        """Starts the executor, and fixes the run's back end. Raises if the run had another."""
        record, backend = self.record, self.executor.start()
        run.refuse_changes(self.folder, record, replace(record, backend=backend))
        record.backend, self.spec = backend, self.spec.with_backend(backend)

    def _save_plan(self, tag: str, buckets: list[Bucket]) -> dict[str, int]:
        """Cuts the buckets into units, and stores those in ``_plan/``. Gives the plan's totals."""
        unit_bytes = UNIT_BYTES * _COMPRESSION[self.options.chosen_encoding]
        planner = Planner(self.spec, self.executor, unit_bytes)
        plan = save_plan(self.folder, tag, planner, buckets, self.report.stats)
        self.executor.publish(self.report.stats)
        return plan

    def _run_units(
        self,
        plan: dict[str, int],
        done: dict[str, Receipt],
        retries: set[str],
        lost: _LostSamples,
    ) -> None:
        """Runs the units that aren't ``done``, and the ``retries``. Adds receipts to ``done``."""
        folder, record, options = self.folder, self.record, self.options
        so_far = receipts.totals(receipt for unit, receipt in done.items() if unit not in retries)
        _check_errors(so_far["errors"], options, so_far["first_error"], folder)
        self.report.units, self.report.videos = plan["units"], plan["videos"]
        units_done = len(done) - len(retries)
        start = Progress(
            units_done, plan["units"], so_far["videos"], plan["videos"], 0, so_far["errors"]
        )

        attempts: dict[int, dict[str, int | None]] = defaultdict(dict)
        for unit, receipt in done.items():
            attempts[layout.bucket_of(unit)][unit] = (
                receipt.attempt + 1 if unit in retries else None
            )
        sources = [
            partial(_units_left, folder, record.plan_tag(bucket), bucket, attempts[bucket])
            for bucket in range(plan["buckets"])
        ]
        sources = [partial(with_secrets, source, self.given.identity) for source in sources]
        make_worker = partial(_ExtractWorker, self.spec, folder, record, lost)
        types = _pixel_types(done)
        with closing(self.run_units(make_worker, sources, start)) as results:
            for receipt in results:
                done[receipt.unit] = receipt
                types = same_types(types, receipt.pixel_types)
                _check_errors(self.progress.errors, options, receipt.first_error, folder)


def _as_made(options: ExtractOptions, stored: RunRecord) -> ExtractOptions:
    """The options with which to carry on a run, so that new samples match those that it has.

    A run of version 0.1 keeps that version's defaults. Under fast precision, ``backend`` becomes
    what the run was given, unless this call names TorchCodec.
    """
    if options.is_fast and options.backend != "torchcodec":
        # Fast precision has PyAV's own colours only if that back end was named.
        named = (stored.invocation or {}).get("values", {}).get("backend", "auto")
        if named != options.backend and "auto" in (named, options.backend):
            options = options.model_copy(update={"backend": named})
    return migrations.as_made(options, stored)


def _with_its_topics(options: ExtractOptions, stored: RunRecord | None) -> ExtractOptions:
    """A run keeps the cameras that its first log gave it, whichever log comes first now."""
    if not stored or options.cameras is not None or stored.options.get("cameras"):
        return options
    topics = tuple(name for name in stored.pixel_columns if name.startswith("/"))
    is_lerobot = not topics and stored.pixel_columns not in (["frame"], ["clip"])
    return options if is_lerobot else options.model_copy(update={"cameras": topics})


def _record_of(
    source: object, options: ExtractOptions, spec: JobSpec, given: RunManifest
) -> RunRecord:
    """The record that a new run would have."""
    name = redact(os.fspath(source)) if isinstance(source, str | os.PathLike) else None
    formats = {column.name: column.pixels.pixel_format for column in spec.pixel_columns}
    return RunRecord(
        run=uuid.uuid4().hex[:8],
        options=recorded_options(options),
        functions=recorded_functions(options),
        invocation=invocation_of(source, options),
        manifest={"source": name, **given.described},
        pixel_columns=list(formats),
        pixel_formats={name: each for name, each in formats.items() if each != "rgb24"},
        backend=None if options.decoder == "auto" else backends.choose(options.decoder),
    )


def _why_empty(report: Report, manifest: Manifest) -> str:
    if report.errors:
        is_lost = set(report.errors_by_kind) == {"not_found"} and not manifest.listed
        hint = f". {WHERE_VIDEOS_ARE}" if is_lost else ""
        what = "what wasn't dropped" if report.dropped else "all of it"
        return (
            f"{what} failed, as `raydecode errors` lists, and only --retry-errors tries again. "
            f"The first error: {report.first_error}{hint}"
        )
    counts = ", ".join(f"{count:,} as {reason}" for reason, count in report.dropped.items())
    return f"every sample was dropped, {counts}" if counts else "the sampler chose no frame"


def _units_left(
    folder: Folder, tag: str, bucket: int, attempts: Mapping[str, int | None]
) -> Iterator[WorkUnit]:
    """Reads from the stored plan those of a bucket's units that are still to run.

    ``attempts`` has each finished unit's next attempt, or None if it needs no retry.
    """
    for unit in saved_units(folder, tag, bucket):
        if (attempt := attempts.get(unit.name, 0)) is not None:
            yield replace(unit, attempt=attempt)


def _pixel_types(done: dict[str, Receipt]) -> str | None:
    """The pixel and result types that the receipts share. Raises if they differ."""
    return reduce(same_types, (receipt.pixel_types for receipt in done.values()), None)


def _check_errors(count: int, options: ExtractOptions, example: str | None, folder: Folder) -> None:
    if options.max_errors is not None and count > options.max_errors:
        raise RunError(
            f"max_errors is {options.max_errors}, and {count:,} samples failed, as listed in "
            f"{folder}/{layout.ERRORS}. One error: {example}"
        )


class _ExtractWorker(DecodeWorker):
    """Reads a unit, writes its parts, and commits them with a receipt."""

    def __init__(
        self, spec: JobSpec, folder: Folder, record: RunRecord, lost: _LostSamples
    ) -> None:
        super().__init__(spec)
        self._folder, self._record, self._lost = folder, record, lost
        self._core = threading.Lock()

    def __call__(self, unit: WorkUnit, protection: Protection) -> Iterator[Done]:
        receipt, stats = self._committed(unit, protection)
        yield Done(receipt, stats, receipt.videos, sum(receipt.errors.values()))

    def _committed(self, unit: WorkUnit, protection: Protection) -> tuple[Receipt, Stats]:
        """Reads and commits one attempt at a unit. A retry reads only what needs redoing."""
        folder, record, run, stats = self._folder, self._record, self._record.run, self.stats
        earlier = Receipt(unit.name, attempt=-1, videos=unit.videos)
        lost = self._lost.get(unit.name, {})
        if unit.attempt:
            if folder.read(layout.receipt_name(run, unit.name, unit.attempt)):
                # Committed by an actor that then died. The errors to retry are gone by now.
                return receipts.read(folder, run, unit.name, unit.attempt), Stats()
            earlier = receipts.read(folder, run, unit.name, unit.attempt - 1)
            errors = with_lost_images(commit.errors_of(folder, earlier), lost)
            read = partial(self.read, protection=protection)
            with self._core:
                attempt = next_attempt(unit, errors, record.replaced, read)
        else:
            attempt = first_attempt(unit, record.replaced)

        log = VersionLog(self.spec, earlier)
        outcomes = itertools.chain(self.read(attempt.to_read, protection, log), attempt.failures)
        raises = self.spec.options.on_error == "raise"
        is_gone = removal_in(attempt.to_write.rows) == GONE
        is_revised = earlier.revision < record.revised.get(unit.name, 0)
        with closing(
            UnitWriter(folder, run, self.spec, attempt.to_write, earlier, stats, record.revision)
        ) as writer:
            writer.drop_earlier(
                attempt.redone, stored_rows(unit.rows) if is_revised else None, lost
            )
            # Only waiting for storage overlaps with the actor's other unit.
            with self._core:
                for outcome in outcomes:
                    if isinstance(outcome, Failure) and raises and not is_gone[outcome.row]:
                        raise outcome.error
                    writer.add(outcome)
                writer.flush()
            began = time.perf_counter()
            receipt = writer.commit(log.stored(unit.rows[ROW_ID].to_pylist()))
        if not self._core.locked():
            stats.write_seconds += time.perf_counter() - began
        return receipt, take_counts(stats)


def for_manifest(options: ExtractOptions, manifest: Manifest) -> ExtractOptions:
    """Unsets the sampler that ``encoding="mp4"`` implies, if the rows name their frames."""
    is_implied = options.sample is WHOLE_SPAN and manifest.wants_frames
    return options.model_copy(update={"sample": None}) if is_implied else options
