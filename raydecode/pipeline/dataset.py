"""The jobs that give a Ray dataset: `read_frames`, `read_lerobot` and `read_extracted`."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydecode import resuming
from raydecode.errors import RunError
from raydecode.manifest import Manifest
from raydecode.manifest.rows import ROW_ID
from raydecode.options.models import DatasetOptions
from raydecode.output.callables import name_of, without_state
from raydecode.output.read import parts_in
from raydecode.pipeline.buckets import Bucket, buckets_of
from raydecode.pipeline.executor import RayExecutor, UnitSource, executor_for
from raydecode.pipeline.guard import Protection
from raydecode.pipeline.planner import Planner
from raydecode.pipeline.replay import block_check
from raydecode.pipeline.worker import DecodeWorker
from raydecode.reader import budget, rng
from raydecode.reader.columns import in_row_order, to_table
from raydecode.reader.opener import check_folders
from raydecode.reader.samples import Outcome, Samples, apply_on_error
from raydecode.reader.spec import JobSpec, WorkUnit, make_spec
from raydecode.stats import Once, advise, take_counts
from raydecode.storage.folder import Folder
from raydecode.video import backends
from raydecode.video.index import Ints

if TYPE_CHECKING:
    from ray.data import Dataset


def frames_dataset(manifest: Manifest, options: DatasetOptions) -> Dataset:
    check_folders(options)
    resume, options = options.resume, options.model_copy(update={"resume": None})
    spec = make_spec(options, manifest)
    backend = backends.choose(options.backend if options.device == "cpu" else "torchcodec")
    spec = spec.with_backend(backend)
    executor = executor_for(options, manifest, options.index, options.proxies)
    assert isinstance(executor, RayExecutor)
    reservation = executor.reserve(shares_cluster=True)
    from raydecode.pipeline import ray_data

    planner = Planner(spec, executor, streams=True)
    buckets = buckets_of(
        manifest.select(spec.input_columns), executor, mixes=options.shuffle and spec.wants_frames
    )
    passes = _Passes(
        uuid.uuid4().hex, planner, buckets, options, _identity(manifest, options), resume
    )
    if resume is not None and not callable(resume):
        state = resuming.merged(resume, passes.identity)  # Refuses a wrong state now.
        resuming.announce(passes.key, state, state.epoch, has_epochs=bool(options.epochs))
    on_workers = options.model_copy(update={"backend": backend})
    setup = ray_data.ActorSetup(
        partial(_StreamWorker, spec, passes.key), on_workers, executor.paths
    )
    count = len(buckets) * (options.epochs - options.start_epoch if options.epochs else 1)
    dataset = ray_data.stream_units(
        setup, passes.sources, count, reservation, ordered=options.ordered
    )
    dataset.context.set_config(resuming.DATASET_KEY, passes.key)
    return dataset


def extracted_dataset(folder: Folder, allow_incomplete: bool) -> Dataset:
    parts = parts_in(folder, allow_incomplete=allow_incomplete)
    if not parts:
        raise RunError(f"{folder} holds no frames")
    import ray.data

    from raydecode.pipeline import cluster, ray_data

    cluster.connect()
    reads = [part.tables for part in parts]
    source = ray_data.FunctionSource("Extracted", lambda _: reads, selects=True)
    dataset: Dataset = ray.data.read_datasource(source, override_num_blocks=len(parts))
    return dataset


def _identity(manifest: Manifest, options: DatasetOptions) -> dict[str, Any]:
    """All that decides which frames a ``row_id`` and a ``sample_index`` stand for."""
    return {
        "manifest": f"{manifest.num_rows} {manifest.select(()).fingerprint()}",
        "sample": options.sample and without_state(name_of(options.sample)),
        **{name: getattr(options, name) for name in ("seed", "views", "tolerance")},
        "episodes": options.episodes and sorted(set(options.episodes)),
    }


@dataclass(frozen=True)
class _Passes:
    """Plans each pass over a dataset. Under Ray Train, it does so in an actor."""

    key: str
    planner: Planner
    buckets: list[Bucket]
    options: DatasetOptions
    identity: dict[str, Any]
    resume: object

    def sources(self, pass_number: int) -> list[UnitSource]:
        """A task for each epoch and bucket, in order. Train's restart begins again at pass 0."""
        options = self.options
        if not pass_number and not callable(self.resume):
            resuming.warn_of_replay(self.key)
        state = resuming.announced_state(self.key) if pass_number else None
        state = state or resuming.merged(self.resume, self.identity)
        first = max(options.start_epoch, state.epoch) + (0 if options.epochs else pass_number)
        resuming.announce(self.key, state, first, has_epochs=bool(options.epochs))
        sources: list[UnitSource] = []
        for epoch in range(first, options.epochs or first + 1):
            order, consumed = np.arange(len(self.buckets)), resuming.consumed_in(state, epoch)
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
        if len(rows := resuming.without(unit.rows, keys, planner.spec.samples_per_row)):
            yield replace(unit, rows=rows)


class _StreamWorker(DecodeWorker):
    """Yields a unit's samples as blocks."""

    def __init__(self, spec: JobSpec, job: str) -> None:
        super().__init__(spec)
        self._job, self._once = job, Once()

    def __call__(self, unit: WorkUnit, protection: Protection) -> Iterator[pa.Table]:
        from raydecode.pipeline.cluster import publish_metrics

        buffer = budget.OutcomeBuffer(self.spec, unit, budget.BLOCK_BYTES)
        check = block_check(unit, self.spec.witnesses)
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
        from raydecode.pipeline._ray_compat import first_value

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
