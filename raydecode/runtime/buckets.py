"""Divides a manifest into buckets: sets of videos whose rows one task can plan in memory.

A large one is regrouped in one pass. Its rows wait, compressed, in Ray's object store, or without
Ray in a temporary file.
"""

import hashlib
import math
import os
import tempfile
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raydecode.errors import StorageError
from raydecode.manifest import LeRobotManifest, Manifest, Shard, row_sizes
from raydecode.manifest import rows as names
from raydecode.manifest.secrets import replaced_urls
from raydecode.manifest.table_videos import NEIGHBOURS
from raydecode.reader import rng
from raydecode.runtime.executor import Executor
from raydecode.storage import retry, versioned
from raydecode.storage.urls import without_secrets

Key = Callable[[pa.Table], NDArray[Any]]
"""Gives each row's group."""
Source = Callable[[], Iterator[pa.Table]]
"""Yields some of a group's rows."""
_Pack = dict[int, list[bytes]]
"""By group, rows as IPC streams."""

_BATCH_BYTES = 64 << 20
_HELD_BYTES = 64 << 20
_PACK_BYTES = 256 << 10
"""Ray keeps a result of under 100 kB in the driver's own memory, so small groups share one."""


def regroup_here(shards: Sequence[Shard], key: Key) -> dict[int, list[Source]]:
    """Each group's rows, in the manifest's order."""
    spill, groups = SpillFile(), defaultdict(list)
    for pack in _packs(shards, key):
        for number, streams in pack.items():
            groups[number].append(spill.add(streams))
    return groups


def regroup_on_ray(tasks: Sequence[Sequence[Shard]], key: Key) -> dict[int, list[Source]]:
    """Likewise, with a task for each list of shards. They reserve no CPU, as in `start_tasks`."""
    import ray

    from raydecode.runtime import cluster

    capacity = cluster.current_capacity()
    settings = {"scheduling_strategy": "SPREAD", "label_selector": capacity.worker_selector()}
    task: Any = ray.remote(_labelled_packs)
    groups: dict[int, list[Source]] = defaultdict(list)
    running: deque[Any] = deque()

    def collect(results: Any) -> None:
        for label in results:
            numbers, pack = cluster.result_of(label), next(results)
            for number in numbers:
                groups[number].append(partial(_fetch, pack, number))

    for shards in tasks:
        if len(running) >= max(1, capacity.total("CPU")):
            collect(running.popleft())
        running.append(
            task.options(num_cpus=0, **settings).remote(shards, key, retry.for_workers())
        )
    for results in running:
        collect(results)
    return groups


def _packs(shards: Sequence[Shard], key: Key) -> Iterator[_Pack]:
    held: _Pack = defaultdict(list)
    nbytes, tables = 0, (table for shard in shards for table in shard.read())
    for rows, is_last in row_sizes.batches(tables, _BATCH_BYTES):
        groups = key(rows)
        order = np.argsort(groups, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            stream = versioned.to_stream(rows.take(positions))
            held[int(groups[positions[0]])].append(stream)
            nbytes += len(stream)
        del rows  # Before the next are read.
        if is_last or nbytes >= _HELD_BYTES:
            pack, nbytes = {}, 0
            for number in sorted(held):
                pack[number] = held.pop(number)
                nbytes += sum(map(len, pack[number]))
                if nbytes >= _PACK_BYTES or not held:
                    yield pack
                    pack, nbytes = {}, 0


def _labelled_packs(
    shards: Sequence[Shard], key: Key, environment: dict[str, str]
) -> Iterator[Any]:
    """Each pack follows the list of its groups, which is all that the driver fetches."""
    os.environ.update(environment)
    for pack in _packs(shards, key):
        yield list(pack)
        yield pack


def _fetch(pack: Any, number: int) -> Iterator[pa.Table]:
    from raydecode.runtime.cluster import result_of

    return map(versioned.from_stream, result_of(pack)[number])


class SpillFile:
    """It has no name, and goes with the last `Source` that reads it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, streams: Sequence[bytes]) -> Source:
        try:
            start = self._file.seek(0, os.SEEK_END)
            self._file.writelines(streams)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"the manifest's rows can't be regrouped in {tempfile.gettempdir()}: "
                f"{error.strerror}; TMPDIR names another folder"
            ) from None
        return partial(self._read, start, list(map(len, streams)))

    def _read(self, start: int, lengths: Sequence[int]) -> Iterator[pa.Table]:
        for length in lengths:
            yield versioned.from_stream(os.pread(self._file.fileno(), length, start))
            start += length


BUCKET_ROWS = 250_000
BUCKET_BYTES = 96 << 20
BATCH_BYTES = 192 << 20
"""The most of a bucket that is planned at once. One video's rows alone may be more."""
# Regrouping makes up to an object for each pair of a task and a bucket.
_MOST_BUCKETS = 1024
_MOST_TASKS = 256
_LONG_VIDEO_ROWS = 1024


@dataclass(frozen=True)
class Bucket:
    """A piece of a manifest that has all the rows of its videos, and usually fits in memory."""

    number: int
    count: int
    """How many buckets the manifest has."""
    sources: Sequence[Source]

    def batches(self) -> Iterator[tuple[pa.Table, bool]]:
        """Yields its rows as tables, in the manifest's order, each with whether it is the only."""
        tables = (table for source in self.sources for table in source())
        is_first = True
        for rows, is_last in row_sizes.batches(tables, BATCH_BYTES):
            yield rows, is_first and is_last
            is_first = False
            del rows  # Before the next are read.


def buckets_by_rows(manifest: Manifest) -> int:
    """How many buckets a manifest of short rows has."""
    rows = BUCKET_ROWS
    if isinstance(manifest, LeRobotManifest):
        rows = min(rows, manifest.rows_in_memory)
    return min(math.ceil(manifest.num_rows / rows), _MOST_BUCKETS)


def buckets_of(
    manifest: Manifest, executor: Executor, count: int | None = None, *, mixes: bool = False
) -> list[Bucket]:
    """Divides a manifest into buckets. If there are several, its rows are regrouped now.

    ``count`` is the number of buckets of a plan that has been begun. With ``mixes``, the rows of
    long videos are spread over all the buckets, as an epoch goes through one bucket after another.
    """
    if count is None:
        by_bytes = math.ceil(sum(manifest.column_bytes().values()) / BUCKET_BYTES)
        count = max(buckets_by_rows(manifest), min(by_bytes, _MOST_BUCKETS))
    if count == 1:
        return [Bucket(0, 1, [shard.read for shard in manifest.shards])]
    first = next(manifest.shards[0].read()) if mixes else None
    by_row = first is not None and len(first) > _LONG_VIDEO_ROWS * len(set(video_hashes(first)))
    key = partial(_bucket_numbers, count=count, by_row=by_row)
    if executor.uses_ray:
        rows_per_task = math.ceil(manifest.num_rows / min(count, _MOST_TASKS))
        tasks: dict[int, list[Shard]] = {}
        for shard in manifest.shards:
            tasks.setdefault(shard.first_row_id // rows_per_task, []).append(shard)
        sources = regroup_on_ray(list(tasks.values()), key)
    else:
        sources = regroup_here(manifest.shards, key)
    return [Bucket(number, count, sources.get(number, ())) for number in range(count)]


def video_hashes(rows: pa.Table, camera: int = 0, *, in_runs: bool = True) -> NDArray[np.uint64]:
    """For each row, a number that stands for its video in every process.

    With ``in_runs``, videos that are neighbours in a table share theirs.
    """
    uris = pc.dictionary_encode(rows[names.of_camera(names.URI, camera)].combine_chunks(), "encode")
    # Signing a URL again must not move its rows.
    paths = replaced_urls(without_secrets, uris.dictionary).cast(pa.binary()).to_pylist()
    digests = b"".join(hashlib.blake2b(path or b"", digest_size=8).digest() for path in paths)
    hashes = np.frombuffer(digests, "<u8")[uris.indices.to_numpy()]
    offsets = rows[names.OFFSET].to_numpy().astype(np.uint64)
    return rng.mixed(hashes ^ np.where(is_in_table(rows) & in_runs, offsets // NEIGHBOURS, offsets))


def is_in_table(rows: pa.Table) -> NDArray[np.bool_]:
    return np.asarray(pc.equal(rows[names.LENGTH], 0).fill_null(False))


def _bucket_numbers(rows: pa.Table, count: int, by_row: bool) -> NDArray[np.int16]:
    hashes = (
        rng.mixed(rows[names.ROW_ID].to_numpy().astype(np.uint64)) if by_row else video_hashes(rows)
    )
    return (hashes % np.uint64(count)).astype(np.int16)
