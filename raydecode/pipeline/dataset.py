"""`read_frames` and `read_lerobot`: frames as a lazy Ray dataset."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydecode.manifest import Manifest
from raydecode.options import DatasetOptions, takes, validated
from raydecode.pipeline import jobs, units
from raydecode.pipeline.buckets import Bucket, buckets_of
from raydecode.pipeline.planner import Planner
from raydecode.pipeline.worker import Decoding
from raydecode.reader import rng
from raydecode.reader.spec import manifest_of
from raydecode.video import backends

if TYPE_CHECKING:
    from ray.data import DataContext, Dataset

    from raydecode.pipeline.task_source import Read

_CPUS_PER_PLANNER = 32
_BLOCKS_PER_BUCKET = 2048


@takes(DatasetOptions)
def read_frames(manifest: object, **options: Any) -> Dataset:
    """A manifest's frames, decoded by a pool of actors whenever the dataset is consumed.

    >>> dataset = read_frames("s3://bucket/manifest/", sample=Uniform(8), size=(224, 224))

    A row has ``frame``, uint8 ``[H, W, 3]``, or ``clip``, uint8 ``[T, H, W, 3]``. The order of
    the rows is unspecified: ``row_id`` and ``sample_index`` identify each.
    """
    checked = validated(DatasetOptions, options)
    return _dataset(manifest_of(manifest, checked), checked)


@takes(DatasetOptions)
def read_lerobot(root: str | os.PathLike[str], **options: Any) -> Dataset:
    """A LeRobot dataset, v2.1 or v3.0: a row for each step, and a tensor column for each camera.

    >>> dataset = read_lerobot(root, delta_timestamps={"observation.images.top": [-0.1, 0.0]})
    """
    checked = validated(DatasetOptions, options)
    return _dataset(manifest_of(root, checked, lerobot=True), checked)


def _dataset(manifest: Manifest, options: DatasetOptions) -> Dataset:
    spec = jobs.recipe_for(options, manifest, with_epoch=options.epochs is not None)
    backend = backends.choose("torchcodec" if options.device == "cuda" else options.backend)
    import ray.data

    from raydecode.pipeline import cluster, streamer
    from raydecode.pipeline.task_source import TaskSource

    cluster.connect()
    found = cluster.capacity()
    room = cluster.reservation(options, found, shares_cluster=True)
    paths = jobs.shared_paths(manifest, options.index)
    cluster.check_paths_on_workers(paths)

    planner = Planner(
        spec, lambda: backend, options.hang_timeout, shuffle=options.shuffle, drops_columns=True
    )
    buckets = buckets_of(manifest)
    planners = min(len(buckets), math.ceil(max(found.total("CPU"), 1) / _CPUS_PER_PLANNER))
    passes = _Passes(planner, buckets, options)
    planned = ray.data.read_datasource(
        TaskSource("Manifest", passes),
        # Ray cuts each task's units into this many blocks. `repartition` would do it too, but
        # waits for a whole CPU, which Train's workers may never leave.
        override_num_blocks=len(passes(None)) * _BLOCKS_PER_BUCKET,
        num_cpus=0,
        label_selector=found.off_idle_nodes(),
        compute=ray.data.TaskPoolStrategy(size=planners),
    )
    planned.context.raise_original_map_exception = True

    is_elastic = math.isinf(room.most) and room.can_grow
    # Actors that take whole CPUs leave some for whatever consumes the frames.
    spared = math.ceil(room.fitting / 8) if math.isinf(room.most) and room.cpus >= 1 else 0
    size = max(1, room.fitting - spared)
    pool = ray.data.ActorPoolStrategy(
        min_size=1 if is_elastic else size,
        initial_size=max(1, size // 2) if is_elastic else size,
        max_size=None if is_elastic else size,
        max_tasks_in_flight_per_actor=streamer.IN_FLIGHT,
    )
    decoding = Decoding(spec, backend, options.hang_timeout, jobs.threads_per_actor(options))
    dataset: Dataset = planned.map_batches(
        streamer.DecodeFrames,
        fn_constructor_args=(decoding, paths, options.shuffle),
        batch_size=None,
        batch_format="pyarrow",
        compute=pool,
        **room.arguments,
    )
    return dataset


@dataclass(frozen=True)
class _Passes:
    """The planning tasks of a pass over the dataset: one for each epoch and bucket, in order."""

    planner: Planner
    buckets: list[Bucket]
    options: DatasetOptions

    def __call__(self, context: DataContext | None) -> list[Read]:
        options = self.options
        if options.epochs is None:
            # No public call gives the number of the pass, though Ray's own shuffles go by it.
            first = options.start_epoch + (context._execution_idx if context else 0)
            epochs = range(first, first + 1)
        else:
            epochs = range(options.start_epoch, options.epochs)
        return [
            partial(_plan, self.planner, bucket, epoch)
            for epoch in epochs
            for bucket in self._in_order(epoch)
        ]

    def _in_order(self, epoch: int) -> list[Bucket]:
        if not self.options.shuffle:
            return self.buckets
        draws = rng.draws(rng.BUCKET_ORDER, self.options.seed, epoch, range(len(self.buckets)))
        return [self.buckets[at] for at in np.argsort(draws)]


def _plan(planner: Planner, bucket: Bucket, epoch: int) -> Iterator[pa.Table]:
    return (units.to_table([unit]) for unit in planner.units(bucket, epoch))
