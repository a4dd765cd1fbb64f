"""Regroups a large manifest's rows by a key, in one pass and in bounded memory.

The rows wait, compressed, in Ray's object store, or without Ray in a temporary file.
"""

import os
import tempfile
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydecode.errors import StorageError
from raydecode.manifest import Shard, row_sizes
from raydecode.storage import retry, versioned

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
    spill, groups = _SpillFile(), defaultdict(list)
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


class _SpillFile:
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
