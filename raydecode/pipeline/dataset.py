"""The jobs that give a Ray dataset: `read_frames`, `read_lerobot` and `read_extracted`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from raydecode.errors import RunError
from raydecode.manifest import Manifest
from raydecode.manifest.rows import ROW_ID
from raydecode.options.models import DatasetOptions
from raydecode.output.read import parts_in
from raydecode.pipeline.executor import RayExecutor, UnitSource, executor_for
from raydecode.pipeline.guard import Protection
from raydecode.pipeline.planner import Bucket, Planner, buckets_of
from raydecode.pipeline.replay import block_check
from raydecode.pipeline.worker import DecodeWorker
from raydecode.reader import budget, rng
from raydecode.reader.columns import in_row_order, to_table
from raydecode.reader.opener import check_folders
from raydecode.reader.samples import Outcome, Samples, apply_on_error
from raydecode.reader.spec import WorkUnit, make_spec
from raydecode.stats import take_counts
from raydecode.storage.folder import Folder
from raydecode.video import backends
from raydecode.video.index import Ints

if TYPE_CHECKING:
    from ray.data import Dataset


def frames_dataset(manifest: Manifest, options: DatasetOptions) -> Dataset:
    check_folders(options)
    spec = make_spec(options, manifest)
    backend = backends.choose(options.backend if options.device == "cpu" else "torchcodec")
    spec = spec.with_backend(backend)
    executor = executor_for(options, manifest, options.index, options.proxies)
    assert isinstance(executor, RayExecutor)
    reservation = executor.reserve(shares_cluster=True)
    from raydecode.pipeline import ray_data

    planner = Planner(spec, executor, streams=True)
    buckets = buckets_of(manifest.select(spec.input_columns), executor)
    sources = partial(_sources, planner, buckets, options)
    on_workers = options.model_copy(update={"backend": backend})
    setup = ray_data.ActorSetup(partial(_StreamWorker, spec), on_workers, executor.paths)
    return ray_data.stream_units(setup, sources, reservation)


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


def _sources(
    planner: Planner, buckets: list[Bucket], options: DatasetOptions, pass_number: int
) -> list[UnitSource]:
    """The planning of one pass over the dataset: a task for each epoch and bucket, in order."""
    first = options.start_epoch + (0 if options.epochs else pass_number)
    sources: list[UnitSource] = []
    for epoch in range(first, options.epochs or first + 1):
        order = np.arange(len(buckets))
        if options.shuffle:
            order = np.argsort(rng.draws(rng.BUCKET_ORDER, options.seed, epoch, order))
        sources += [partial(planner.units, buckets[at], epoch) for at in order]
    return sources


class _StreamWorker(DecodeWorker):
    """Yields a unit's samples as blocks."""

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
        publish_metrics(take_counts(self.stats))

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
