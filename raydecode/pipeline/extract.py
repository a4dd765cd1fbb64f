"""`extract`: frames to a folder of Parquet parts, exactly once."""

from __future__ import annotations

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from raydecode import formats
from raydecode.errors import RunError
from raydecode.manifest import Manifest
from raydecode.manifest.rows import no_rows
from raydecode.options import ExtractOptions, takes, validated
from raydecode.output import commit, layout, receipts, run
from raydecode.output.commit import Destination, UnitWriter, rows_to_retry, same_types
from raydecode.output.encodings import Encoder, size_columns
from raydecode.output.parquet import check_storable
from raydecode.output.receipts import Receipt
from raydecode.output.run import RunRecord, recorded_options
from raydecode.pipeline import jobs, metrics
from raydecode.pipeline.buckets import buckets_of
from raydecode.pipeline.planner import UNIT_BYTES, Planner
from raydecode.pipeline.report import Progress, Report, Tally
from raydecode.pipeline.saved_plan import save_plan, saved_units
from raydecode.pipeline.units import WorkUnit
from raydecode.pipeline.worker import Decoding, Worker
from raydecode.reader.samples import Failure
from raydecode.reader.spec import JobSpec, manifest_of, tracks_of
from raydecode.stats import Stats, take_counts
from raydecode.storage.folder import Folder
from raydecode.storage.urls import has_password, redact
from raydecode.video import backends

_SHRINKAGE = {"tensor": 1, "raw": 1, "png": 2, "jpeg": 6}

_log = logging.getLogger("raydecode")


@takes(ExtractOptions)
def extract(manifest: object, output: str | os.PathLike[str], **options: Any) -> Report:
    """Write a manifest's frames to a folder of Parquet parts.

    >>> report = extract("videos/", "out/", sample=Fps(1), size=256, encoding="jpeg")

    After any interruption, the same call does what is left. Raises `RunError` if nothing
    succeeded, or if there are more than ``max_errors`` errors.
    """
    return run_extraction(manifest, output, validated(ExtractOptions, options))


def run_extraction(
    source: object,
    output: str | os.PathLike[str],
    options: ExtractOptions,
    watch: Callable[[Progress], None] | None = None,
    *,
    quiet: bool = False,
) -> Report:
    began = time.perf_counter()
    folder = Folder(output, options.storage_options)
    manifest = manifest_of(source, options)
    spec = extraction_recipe(options, manifest)
    wanted = RunRecord(
        run=uuid.uuid4().hex[:8],
        options=recorded_options(options),
        manifest={
            "source": redact(os.fspath(source)) if isinstance(source, str | os.PathLike) else None,
            "rows": manifest.num_rows,
            "fingerprint": manifest.fingerprint(),
        },
        pixel_columns=[track.name for track in spec.tracks],
        backend=None if options.backend == "auto" else backends.choose(options.backend),
    )
    if any(has_password(base) for base in {shard.base for shard in manifest.shards}):
        _log.warning(
            "The password in the manifest's or root's URL may be stored in %s as part of the "
            "videos' URLs; give it in storage_options instead",
            folder,
        )
    report = Report(str(folder))
    with folder.claimed():
        if options.overwrite and layout.RECORD in folder.sizes():
            _check_cluster(options, jobs.shared_paths(manifest, folder.location), quiet)
        record = run.start(folder, wanted, overwrite=options.overwrite)
        has_retries = options.retry_errors and record.totals and record.totals["errors"]
        if has_retries or not (record.complete and run.matches_totals(folder, record)):
            _Extraction(folder, record, manifest, spec, options, report, watch).run(quiet)
    report = replace(report, **(record.totals or {}), backend=record.backend)
    report.units = (record.plan or {})["units"]
    report.seconds = time.perf_counter() - began
    _check_errors(report.errors, options, report.first_error, folder)
    if report.errors and not report.samples:
        raise RunError(
            f"nothing was extracted: all of it failed, as listed in {folder}/{layout.ERRORS}, and "
            f"only --retry-errors tries again. The first error: {report.first_error}"
        )
    if not report.samples:
        raise RunError("nothing was extracted: the sampler chose no frame of any video")
    return report


def extraction_recipe(options: ExtractOptions, manifest: Manifest) -> JobSpec:
    check_storable(manifest.schema)
    sizes = [name for track in tracks_of(options, manifest) for name in size_columns(track.name)]
    added = [*commit.COLUMNS, *(sizes if options.chosen_encoding != "tensor" else ())]
    return jobs.recipe_for(options, manifest, also_added=added)


class _Extraction:
    def __init__(
        self,
        folder: Folder,
        record: RunRecord,
        manifest: Manifest,
        spec: JobSpec,
        options: ExtractOptions,
        report: Report,
        watch: Callable[[Progress], None] | None,
    ) -> None:
        self._folder = folder
        self._record = record
        self._manifest = manifest
        self._spec = spec
        self._options = options
        self._report = report
        self._tally = Tally(report, watch)

    def run(self, quiet: bool) -> None:
        folder, record = self._folder, self._record
        if record.complete:
            record.complete = False
            run.update(folder, record)
        done = self._receipts()
        retries = {unit for unit, receipt in done.items() if receipt.errors}
        if not self._options.retry_errors:
            retries &= run.half_retried(folder, done)
        if retries or not record.plan or len(done) < record.plan["units"]:
            self._decode(done, retries, quiet)

        done = run.intact(folder, receipts.latest(folder, record.run, done.values()))
        if not record.plan or len(done) < record.plan["units"]:
            raise RunError(f"files vanished from {folder} during the run; run it again")
        _pixel_types(done)
        run.finish(folder, record, done, commit.error_table(no_rows(self._manifest.schema), []))

    def _receipts(self) -> dict[str, Receipt]:
        """Those of the finished units. A unit that has lost a file is no longer finished."""
        folder, name = self._folder, self._record.run
        found = receipts.latest(folder, name)
        done = run.intact(folder, found)
        for lost in (found[unit] for unit in found.keys() - done.keys()):
            folder.delete(layout.receipt_name(name, lost.unit, n) for n in range(lost.attempt + 1))
            folder.delete(lost.files)
        return done

    def _decode(self, done: dict[str, Receipt], retries: set[str], quiet: bool) -> None:
        from raydecode.pipeline.starting import started_pool

        folder, record, options = self._folder, self._record, self._options
        paths = jobs.shared_paths(self._manifest, folder.location, options.index)
        most = record.plan["units"] - len(done) + len(retries) if record.plan else None
        with started_pool(options, options, paths, most, quiet) as pool:
            if not record.plan:
                unit_bytes = UNIT_BYTES * _SHRINKAGE[options.chosen_encoding]
                planner = Planner(
                    self._spec, pool.backend, options.hang_timeout, unit_bytes, pool=pool
                )
                buckets = buckets_of(self._manifest)
                record.plan = save_plan(folder, record.run, planner, buckets, self._report.stats)
                metrics.publish(self._report.stats)
            run.refuse_changes(folder, record, replace(record, backend=pool.backend()))
            record.backend = backend = pool.backend()
            run.update(folder, record)

            kept = [receipt for unit, receipt in done.items() if unit not in retries]
            so_far = receipts.totals(kept)
            _check_errors(so_far["errors"], options, so_far["first_error"], folder)
            self._report.units, self._report.videos = record.plan["units"], record.plan["videos"]
            left = record.plan["units"] - len(kept)
            self._tally.start(left, record.plan["videos"] - so_far["videos"], so_far["errors"])

            threads = jobs.threads_per_actor(options)
            decoding = Decoding(self._spec, backend, options.hang_timeout, threads)
            to = Destination(folder, record.run, Encoder(options.chosen_encoding, options.quality))
            units = self._units(record.plan["buckets"], dict(done), retries)
            types = _pixel_types(done)
            for unit, node, (receipt, stats) in pool.run(
                partial(Extractor, decoding, to), units, left
            ):
                done[unit.name] = receipt
                types = same_types(types, receipt.pixel_types)
                self._tally.add(node, stats, unit.videos, sum(receipt.errors.values()))
                _check_errors(self._tally.errors, options, receipt.first_error, folder)

    def _units(
        self, buckets: int, done: dict[str, Receipt], retries: set[str]
    ) -> Iterator[WorkUnit]:

        for unit in saved_units(self._folder, self._record.run, buckets):
            if unit.name in retries:
                yield Retry(**vars(unit), earlier=done[unit.name])
            elif unit.name not in done:
                yield unit


def _pixel_types(done: dict[str, Receipt]) -> str | None:
    """Raises unless the units' parts are all of one schema."""
    return reduce(same_types, (receipt.pixel_types for receipt in done.values()), None)


def _check_cluster(options: ExtractOptions, paths: Sequence[str], quiet: bool) -> None:
    """A job that can't start must not cost the run that it would replace."""
    from raydecode.pipeline.starting import started_pool

    with started_pool(options, options, paths, 1, quiet) as pool:
        pool.backend()


def _check_errors(count: int, options: ExtractOptions, example: str | None, folder: Folder) -> None:
    if options.max_errors is not None and count > options.max_errors:
        raise RunError(
            f"max_errors is {options.max_errors}, and {count:,} samples failed, as listed in "
            f"{folder}/{layout.ERRORS}. One error: {example}"
        )


@dataclass(frozen=True)
class Retry(WorkUnit):
    """A finished unit whose failed samples are to be tried again."""

    earlier: Receipt | None = None


class Extractor:
    def __init__(self, decoding: Decoding, to: Destination) -> None:
        self._spec = decoding.spec
        self._to = to
        self._worker = Worker(decoding)
        self._core = threading.Lock()

    def __call__(self, unit: WorkUnit, careful: bool) -> tuple[Receipt, Stats]:
        folder, stats = self._to.folder, self._worker.stats
        earlier = Receipt(unit.name, attempt=-1, videos=unit.videos)
        if isinstance(unit, Retry) and unit.earlier and (name := unit.earlier.error_file):
            earlier = unit.earlier
            errors = formats.from_parquet(folder.read(name), f"{folder}/{name}")
            rows = formats.to_stream(rows_to_retry(unit.table, errors))
            unit = replace(
                unit, rows=rows, entry=unit.entry if "changed" in earlier.errors else None
            )

        work, outcomes = self._worker.read(unit, careful=careful)
        with closing(UnitWriter(self._to, self._spec, work.rows, earlier, stats)) as writer:
            # Only waiting for storage overlaps with the actor's other unit.
            with self._core:
                for outcome in outcomes:
                    if isinstance(outcome, Failure) and self._spec.options.on_error == "raise":
                        raise outcome.error
                    writer.add(outcome)
                writer.flush()
            began = time.perf_counter()
            run.confirm(folder, self._to.run)
            receipt = receipts.commit(folder, self._to.run, writer.finish())
        folder.delete(earlier.files - receipt.files)
        if not self._core.locked():
            stats.write_seconds += time.perf_counter() - began
        return receipt, take_counts(stats)
