"""The jobs that give a Ray dataset: `read_frames`, `read_lerobot` and `read_extracted`."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydecode.errors import OptionError, RunError
from raydecode.manifest import Manifest
from raydecode.manifest.fingerprint import identify
from raydecode.manifest.rows import ROW_ID, STORED_BYTES, no_rows
from raydecode.options.models import DatasetOptions
from raydecode.output.code.callables import name_of, without_state
from raydecode.output.code.code_digest import code_digest
from raydecode.output.migrations import released_fingerprints
from raydecode.output.read import parts_in
from raydecode.reader import budget, rng
from raydecode.reader.census import Census
from raydecode.reader.opener import check_folders
from raydecode.reader.requests import WorkUnit
from raydecode.reader.samples import Outcome, Samples, apply_on_error
from raydecode.reader.spec import JobSpec, make_spec
from raydecode.reader.table import OutcomeBuffer, in_row_order, to_table
from raydecode.runtime.buckets import Bucket, buckets_of
from raydecode.runtime.executor import ray_executor
from raydecode.runtime.guard import Protection
from raydecode.runtime.planner import Planner
from raydecode.runtime.replay import block_check
from raydecode.runtime.worker import DecodeWorker, UnitSource
from raydecode.sampling import leaves_out_short
from raydecode.stats import Once, advise, take_counts
from raydecode.storage.folder import Folder
from raydecode.training.epochs import Consumer, Epochs
from raydecode.training.progress import Progress, without
from raydecode.video.decode import backends
from raydecode.video.index.model import Ints

if TYPE_CHECKING:
    from ray.data import Dataset


def frames_dataset(manifest: Manifest, options: DatasetOptions) -> Dataset:
    check_folders(options)
    resume, options = options.resume, options.model_copy(update={"resume": None})
    spec = make_spec(options, manifest)
    backend = backends.choose(
        "torchcodec" if options.gpu and options.decoder == "auto" else options.decoder
    )
    spec = spec.with_backend(backend)
    if (census := _census(manifest, spec)) and census.counts_by_catalog:
        spec = spec.checking([STORED_BYTES])
    executor = ray_executor(options, manifest)
    reservation = executor.reserve(shares_cluster=True)
    from raydecode.runtime import ray_data
    from raydecode.training import epoch_dataset

    if options.proxies and manifest.sample_urls:
        executor.exchange_with_cache([], {})  # It ends with whoever starts it, and actors do end.
    count = options.epochs - options.start_epoch if options.epochs else 1
    is_ordered = options.ordered or count > 1  # Or a unit could overtake a whole epoch.
    planner = Planner(spec, executor, streams=True, is_ordered=is_ordered)
    buckets = buckets_of(
        manifest.select(spec.input_columns), executor, mixes=options.shuffle and spec.wants_frames
    )
    epochs, passes = epochs_of(manifest, spec, resume), Passes(planner, buckets, options)
    on_workers = options.model_copy(update={"backend": backend})
    setup = ray_data.ActorSetup(
        partial(_StreamWorker, spec, epochs.key), on_workers, executor.paths
    )

    def dataset_of(source: Epochs) -> Dataset:
        dataset = ray_data.stream_units(
            setup,
            lambda context: passes.sources(epoch_dataset.start_of_execution(source, context)),
            len(buckets) * count,
            reservation,
            ordered=is_ordered,
        )
        return epoch_dataset.with_consumer(dataset, Consumer((source,)))

    if resume and (not epochs.size or options.drop or options.on_error != "raise"):
        blank = epochs.at(Progress())
        epochs.has_samples_left = lambda start: bool(dataset_of(blank.at(start)).take(1))
    dataset = dataset_of(epochs)
    known = epoch_dataset.Known(
        partial(_schema, manifest, spec), partial(_count, manifest, spec, count)
    )
    return epoch_dataset.with_known(dataset, known)


def _schema(manifest: Manifest, spec: JobSpec) -> pa.Schema | None:
    """The output's columns, unless a frame's shape, its sound or a transform decides one."""
    if spec.options.audio or not all(column.frame_shape for column in spec.pixel_columns):
        return None
    return to_table(spec, WorkUnit(no_rows(manifest.schema)), []).schema


def _count(manifest: Manifest, spec: JobSpec, epochs: int) -> int | None:
    """The rows of a pass, if they are known without decoding."""
    with suppress(OptionError):
        total = census.total() if (census := _census(manifest, spec)) else None
        return total and total * epochs
    return None


def _census(manifest: Manifest, spec: JobSpec) -> Census | None:
    """Counts the job's rows, unless a failure, a transform or decoding decides their number."""
    options = spec.options
    keeps_all = (
        options.on_error == "keep"
        and spec.samples_per_row == 1
        and not leaves_out_short(options.sample)
    )
    if options.transform or not (options.on_error == "raise" or keeps_all):
        return None
    with suppress(OptionError):
        return Census(spec, manifest)
    return None


def extracted_dataset(folder: Folder, allow_incomplete: bool) -> Dataset:
    parts = parts_in(folder, allow_incomplete=allow_incomplete)
    if not parts:
        raise RunError(f"{folder} holds no frames")
    import ray.data

    from raydecode.runtime import cluster, ray_data
    from raydecode.training import epoch_dataset

    cluster.connect()
    reads = [part.tables for part in parts]
    source = ray_data.FunctionSource("Extracted", lambda _: reads, selects=True)
    dataset: Dataset = ray.data.read_datasource(source, override_num_blocks=len(parts))
    return epoch_dataset.with_consumer(dataset, Consumer())  # For those that its union takes in.


def epochs_of(manifest: Manifest, spec: JobSpec, resume: object) -> Epochs:
    """Raises `OptionError` if ``resume`` holds a state of another dataset."""
    options = spec.options
    assert isinstance(options, DatasetOptions)
    found = identify(requests := manifest.select(()))
    released = released_fingerprints(requests) if resume and found.is_signed else ()
    # States of version 0.1 name the Qwen presets' sampler without its `repeat`.
    sample = options.sample and without_state(name_of(options.sample).removesuffix(",repeat=False"))
    identity = {
        "manifest": f"{manifest.num_rows} {found.fingerprint}",
        "sample": sample,
        "code": code_digest(options.sample),
        **{name: getattr(options, name) for name in ("seed", "views", "tolerance")},
        "episodes": options.episodes and sorted(set(options.episodes)),
    }
    epochs = Epochs(
        identity,
        first=options.start_epoch,
        is_one_pass=bool(options.epochs),
        size=spec.samples_per_row and spec.samples_per_row * manifest.num_rows,
        resume=resume,
        allow_changed_code=options.allow_changed_code,
        released_manifests=[f"{manifest.num_rows} {each}" for each in released],
    )
    if resume and not callable(resume):
        epochs.resume = [epochs.merged(resume).state_dict()]
    return epochs


@dataclass(frozen=True)
class Passes:
    """Plans each pass over a dataset. Under Ray Train, it does so in an actor."""

    planner: Planner
    buckets: list[Bucket]
    options: DatasetOptions

    def sources(self, start: Progress) -> list[UnitSource]:
        """A task for each epoch and bucket, in order."""
        options, first = self.options, start.epoch
        sources: list[UnitSource] = []
        for epoch in range(first, options.epochs or first + 1):
            order, consumed = np.arange(len(self.buckets)), start.consumed.get(epoch)
            if options.shuffle:
                order = np.argsort(rng.draws(rng.BUCKET_ORDER, options.seed, epoch, order))
            sources += [
                partial(_units, self.planner, self.buckets[at], epoch, consumed) for at in order
            ]
        return sources


def _units(planner: Planner, bucket: Bucket, epoch: int, consumed: Any) -> Iterator[WorkUnit]:
    """Samples are left out after planning, so that the rest keep their order."""
    if not consumed:
        yield from planner.units(bucket, epoch)
        return
    keys = np.frombuffer(consumed.to_array(), np.uint64)
    for unit in planner.units(bucket, epoch):
        if len(rows := without(unit.rows, keys, planner.spec.samples_per_row)):
            yield replace(unit, rows=rows)


class _StreamWorker(DecodeWorker):
    """Yields a unit's samples as blocks."""

    def __init__(self, spec: JobSpec, job: str) -> None:
        super().__init__(spec)
        self._job, self._once = job, Once()

    def __call__(self, unit: WorkUnit, protection: Protection) -> Iterator[pa.Table]:
        from raydecode.runtime.cluster import exchange_with_cache, publish_metrics

        buffer = OutcomeBuffer(self.spec, unit, budget.BLOCK_BYTES)
        check = block_check(unit, self.spec.storage.witnesses)
        with self.sharing_versions(unit, partial(exchange_with_cache, shelf=self._job)):
            for outcome in apply_on_error(self.read(unit, protection), self.spec.options.on_error):
                for group in buffer.add(outcome):
                    check(group)
                    yield self._block(unit, group)
        check(group := buffer.take())
        if group:
            yield self._block(unit, group)
        advise(self.stats, self._is_first_in_job)
        publish_metrics(take_counts(self.stats))

    def _is_first_in_job(self, name: str) -> bool:
        from raydecode.runtime._ray_compat import first_value

        token = uuid.uuid4().hex
        return self._once(name) and first_value(f"{self._job}/{name}", token) == token

    def _block(self, unit: WorkUnit, buffered: list[Outcome]) -> pa.Table:
        """Empties ``buffered``, so that the frames are freed before the next are decoded."""
        began, options = time.perf_counter(), self.spec.options
        shuffles = isinstance(options, DatasetOptions) and options.shuffle
        order = partial(_shuffled, unit, options.seed) if shuffles else in_row_order
        table = to_table(self.spec, unit, buffered, order)
        buffered.clear()
        self.stats.write_seconds += time.perf_counter() - began
        return table


def _shuffled(unit: WorkUnit, seed: int, samples: Samples) -> Ints:
    row_ids = unit.rows[ROW_ID].to_numpy()[samples.row]
    return np.argsort(rng.draws(rng.SAMPLE_ORDER, seed, unit.epoch, row_ids, samples.index))
