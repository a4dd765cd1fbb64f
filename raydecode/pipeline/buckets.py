"""A manifest in buckets that fit in memory, with all of a video's rows in one."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raydecode.formats import compacted
from raydecode.manifest import LeRobotManifest, Manifest, Shard
from raydecode.manifest.rows import OFFSET, URI, of_camera
from raydecode.reader import chance

BUCKET_ROWS = 250_000
# Regrouping makes an object for each pair of a task and a bucket.
_MOST_BUCKETS = 1024
_MOST_TASKS = 256


@dataclass(frozen=True)
class Bucket:
    number: int
    count: int
    """How many buckets the manifest has."""
    shards: Sequence[Shard] = ()
    pieces: Sequence[Any] = ()
    """References to tables in Ray's object store."""

    def read(self) -> pa.Table:
        if not self.pieces:
            return _read(self.shards)
        from raydecode.pipeline.cluster import result_of

        return pa.concat_tables(result_of(list(self.pieces)))


def buckets_of(manifest: Manifest) -> list[Bucket]:
    """A large manifest is read now, shard by shard on Ray. The driver holds none of it."""
    rows = BUCKET_ROWS
    if isinstance(manifest, LeRobotManifest):
        rows = min(rows, manifest.rows_in_memory)
    if manifest.num_rows <= rows:
        return [Bucket(0, 1, manifest.shards)]
    from raydecode.pipeline.cluster import result_of, start_tasks

    count = min(math.ceil(manifest.num_rows / rows), _MOST_BUCKETS)
    rows_per_task = max(rows, math.ceil(manifest.num_rows / _MOST_TASKS))
    groups: dict[int, list[Shard]] = {}
    for shard in manifest.shards:
        groups.setdefault(shard.first_row_id // rows_per_task, []).append(shard)
    pieces = []
    for done, *tables in start_tasks(_scatter, ((g, count) for g in groups.values()), count + 1):
        result_of(done)
        pieces.append(tables)
    return [
        Bucket(number, count, (), each) for number, each in enumerate(zip(*pieces, strict=True))
    ]


def video_hashes(rows: pa.Table, camera: int = 0) -> NDArray[np.uint64]:
    """For each row, a number that stands for its video in every process."""
    uris = pc.dictionary_encode(rows[of_camera(URI, camera)].combine_chunks(), "encode")
    paths = uris.dictionary.cast(pa.binary()).to_pylist()
    digests = b"".join(hashlib.blake2b(path or b"", digest_size=8).digest() for path in paths)
    hashes = np.frombuffer(digests, "<u8")[uris.indices.to_numpy()]
    return chance.mixed(hashes ^ rows[OFFSET].to_numpy().astype(np.uint64))


def _read(shards: Sequence[Shard]) -> pa.Table:
    return pa.concat_tables(table for shard in shards for table in shard.read())


def _scatter(shards: Sequence[Shard], count: int) -> list[pa.Table | None]:
    """A mark of success, then each bucket's rows."""
    rows = _read(shards).combine_chunks()
    bucket = (video_hashes(rows) % np.uint64(count)).astype(np.int16)
    order = np.argsort(bucket, kind="stable")
    bounds = np.searchsorted(bucket[order], np.arange(1, count))
    return [None, *(compacted(rows.take(positions)) for positions in np.split(order, bounds))]
