"""Adds entries to an index folder.

Parts are only ever added. An entry counts once the directory points to it, and of two entries
for one video it points to that in the later part.
"""

from __future__ import annotations

import math
import re
import time
import uuid
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode import formats
from raydecode.indexes.entries import FORMAT, SCHEMA, Entry
from raydecode.indexes.lookup import KEYS, RECORD, keys_in, read_record
from raydecode.storage.folder import Folder

PART_BYTES = 256 << 10
"""A reader fetches a part whole."""
KEYS_PER_SHARD = 16_384

_PART = re.compile(r"index-\d{20}-[0-9a-f]{8}\.parquet")
_DIRECTORY = pa.schema([("key", pa.binary(16)), ("part", pa.string())])


def write_parts(folder: Folder, entries: Sequence[Entry]) -> None:
    first = nbytes = 0
    for count, entry in enumerate(entries, 1):
        nbytes += 200 + sum(len(value) for value in entry.values() if isinstance(value, bytes))
        if nbytes >= PART_BYTES or count == len(entries):
            table = pa.Table.from_pylist(entries[first:count], SCHEMA)
            name = f"index-{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.parquet"
            folder.write(name, formats.to_parquet(table, FORMAT))
            first, nbytes = count, 0


def update_directory(folder: Folder) -> int:
    """Point the directory at every part that is there, and delete parts that are superseded.

    Gives the number of videos.
    """
    record = read_record(folder)
    old = record["directory"] if record else []
    parts = {name for name in folder.sizes() if _PART.fullmatch(name)}
    known = pa.concat_tables(
        [_DIRECTORY.empty_table(), *folder.each(lambda name: _pointers(folder, name), old)]
    )
    listed = set(known["part"].unique().to_pylist())
    if record and parts == listed and len(known) == record["videos"]:
        return len(known)

    new = folder.each(lambda name: _pointers(folder, name), sorted(parts - listed))
    known = known.filter(pc.is_in(known["part"], pa.array(parts, pa.string())))
    table = pa.concat_tables([known, *new]).sort_by([("key", "ascending"), ("part", "descending")])
    keys, newest = np.unique(keys_in(table), return_index=True)
    table = table.take(newest)

    count = math.ceil(len(table) / KEYS_PER_SHARD)
    shard = keys.view(">u4")[::4].astype(np.int64) * count >> 32
    bounds = np.searchsorted(shard, np.arange(count + 1))
    build = uuid.uuid4().hex[:8]
    shards = [f"{KEYS}/{build}-{number:05d}.parquet" for number in range(count)]
    for name, first, stop in zip(shards, bounds[:-1], bounds[1:], strict=True):
        folder.write(name, formats.to_parquet(table.slice(first, stop - first), FORMAT))
    folder.write_json(RECORD, {**formats.header(FORMAT), "videos": len(table), "directory": shards})
    folder.delete([*old, *parts.difference(table["part"].unique().to_pylist())])
    return len(table)


def _pointers(folder: Folder, name: str) -> pa.Table:
    """A shard of the directory, or what a part adds to it. A damaged file gives nothing."""
    is_part = _PART.fullmatch(name)
    try:
        table = formats.from_parquet(folder.read(name), name, ["key"] if is_part else None)
    except formats.Damaged:
        return _DIRECTORY.empty_table()
    parts = pa.repeat(name, len(table)) if is_part else table["part"]
    return pa.table([table["key"], parts], schema=_DIRECTORY)
