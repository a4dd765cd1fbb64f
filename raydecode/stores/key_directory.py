"""A directory that says which part of a folder holds each key's latest entry.

Parts are Parquet files with a ``key`` column, and are only ever added. The directory is sharded by
key, so a lookup among millions of videos loads one small file.
"""

import json
import math
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import RunError, logger
from raydecode.storage import versioned
from raydecode.storage.folder import Folder

KEYS = "_keys"
_is_shard = re.compile(rf"{KEYS}/[\w-]+\.parquet").fullmatch
KEYS_PER_SHARD = 16_384
CACHED_SHARDS = 1024
"""Of 12 bytes a key, and 8 for each of `Layout.numbers`: 16 million videos take 200 MB or more."""


@dataclass(frozen=True)
class Layout:
    """What tells one kind of folder from another."""

    format: str
    record: str
    """The JSON file that lists the directory's shards."""
    prefix: str
    """Of the parts' names."""
    missing: str
    """What to say of a folder that has no record."""
    numbers: tuple[str, ...] = ()
    """Integer columns of the parts that the directory repeats, which saves reading the part."""
    count: str = "videos"
    """The record's name for its number of keys."""
    data_suffix: str = ""
    """If a part describes a file of data, how that file's name ends in place of ``.parquet``."""

    @property
    def schema(self) -> pa.Schema:
        numbers = dict.fromkeys(self.numbers, pa.int64())
        return pa.schema({"key": pa.binary(16), "part": pa.string(), **numbers})

    def new_part(self) -> str:
        """Later parts sort after earlier ones."""
        return f"{self.prefix}-{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.parquet"

    def is_part(self, name: str) -> bool:
        return bool(re.fullmatch(rf"{self.prefix}-\d{{20}}-[0-9a-f]{{8}}\.parquet", name))

    def data_of(self, part: str) -> str:
        return part.removesuffix(".parquet") + self.data_suffix if self.data_suffix else part

    def read_record(self, folder: Folder) -> dict[str, Any] | None:
        record, where = folder.read_json(self.record), f"{folder}/{self.record}"
        if record is not None:
            versioned.check_header(record, self.format, where)
            try:
                versioned.check_seal(json.dumps(record).encode(), where)
            except versioned.Damaged as error:
                raise versioned.Damaged(
                    f"{error}; delete it, and build again to list anew"
                ) from None
        return record

    def write_record(self, folder: Folder, contents: dict[str, Any]) -> None:
        record = {**versioned.header(self.format), **contents, "checksum": versioned.BLANK_SEAL}
        folder.write_json(self.record, json.loads(versioned.sealed(json.dumps(record).encode())))

    def parsed(self, data: bytes | None, where: str, columns: list[str] | None = None) -> pa.Table:
        """A part, or a shard of the directory. Raises `Damaged` unless it is sound, and ours."""
        versioned.check_seal(data or b"", where)
        table = versioned.from_parquet(data, where, columns)
        if (table.schema.metadata or {}).get(b"raydecode.format") != self.format.encode():
            raise versioned.Damaged(f"{where} was not written by raydecode")
        return table


class KeyDirectory:
    """Looks keys up, loading only the shards that it needs. Threads may share it."""

    def __init__(self, folder: Folder, layout: Layout) -> None:
        record = layout.read_record(folder)
        if record is None:
            raise RunError(f"{folder} {layout.missing}")
        self.record = record
        self._folder = folder
        self._layout = layout
        self._shards: list[str] = record["directory"]
        self._shard = lru_cache(CACHED_SHARDS)(self._read_shard)
        self._part_numbers: dict[str, int] = {}
        self._part_names: list[str] = []
        self._numbering = threading.Lock()
        self._locks = [threading.Lock() for _ in range(32)]

    def candidates(self, key: bytes) -> Iterator[tuple[str, list[int]]]:
        """The part and the numbers of each key that begins as this one does."""
        if not (shards := self._shards):
            return
        shard = shards[int.from_bytes(key[:4]) * len(shards) >> 32]
        prefixes, parts, numbers = self.once(self._shard, shard)
        if shards is not self._shards:
            yield from self.candidates(key)
            return
        for at in np.flatnonzero(prefixes == np.frombuffer(key, np.uint64)[0]):
            yield self._part_names[parts[at]], [int(column[at]) for column in numbers]

    def once(self, cache: Callable[[str], Any], name: str) -> Any:
        """Threads that miss the cache together read the file once."""
        with self._locks[hash(name) % len(self._locks)]:
            return cache(name)

    def read(self, name: str) -> pa.Table:
        """A part, or no rows if it is damaged."""
        return self._parsed(self._folder.read(name), name)

    def _parsed(self, data: bytes | None, name: str) -> pa.Table:
        try:
            return self._layout.parsed(data, f"{self._folder}/{name}")
        except versioned.Damaged as error:
            logger.warning("%s; its videos are read from their own bytes", error)
            return self._layout.schema.empty_table()

    def _read_shard(self, name: str) -> tuple[Any, Any, list[Any]]:
        data = self._folder.read(name)
        record = None if data else self._layout.read_record(self._folder)
        if record and name not in record["directory"]:  # A build has replaced the directory.
            self._shards, table = record["directory"], self._layout.schema.empty_table()
        else:
            table = self._parsed(data, name)
        parts = table["part"].combine_chunks().dictionary_encode()
        with self._numbering:
            names = parts.dictionary.to_pylist()
            for part in names:
                if part not in self._part_numbers:
                    self._part_numbers[part] = len(self._part_names)
                    self._part_names.append(part)
            numbers = np.array([self._part_numbers[part] for part in names], np.uint32)
        return (
            keys_in(table).view(np.uint64)[::2].copy(),
            numbers[parts.indices.to_numpy()],
            [table[column].to_numpy() for column in self._layout.numbers],
        )


def keys_in(table: pa.Table) -> Any:
    column = table["key"].combine_chunks()
    return np.frombuffer(column.buffers()[1] or b"", "V16")[column.offset :][: len(column)]


def update(folder: Folder, layout: Layout, **settings: object) -> int:
    """Points the directory at every part that is there, and deletes parts that are of no use.

    Gives the number of keys. ``settings`` go into the record. A file is deleted only if the
    directory lists it, or it is a sound part of ours, or such a part's data.
    """

    def pointers(name: str) -> pa.Table | None:
        """A shard of the directory, or what a part adds to it. None if it is damaged."""
        columns = ["key", *layout.numbers] if layout.is_part(name) else None
        try:
            table = layout.parsed(folder.read(name), name, columns)
        except versioned.Damaged:
            return None
        if columns:
            table = table.add_column(1, "part", pa.repeat(name, len(table)))
        return pa.table(table.columns, schema=layout.schema)

    def sound(names: list[str]) -> dict[str, pa.Table]:
        found = zip(names, folder.each(pointers, names), strict=True)
        return {name: table for name, table in found if table is not None}

    record, files, nothing = layout.read_record(folder), folder.sizes(), layout.schema.empty_table()
    old = list(filter(_is_shard, record["directory"])) if record else []
    known = pa.concat_tables([nothing, *sound(old).values()])
    listed = set(known["part"].unique().to_pylist())
    is_whole = bool(record and len(known) == record[layout.count])
    new = sound([n for n in sorted(files) if layout.is_part(n) and not (is_whole and n in listed)])
    ours = listed.intersection(files).union(new)
    parts = {part for part in ours if layout.data_of(part) in files}
    if is_whole and ours == parts == listed:
        return len(known)
    table = pa.concat_tables([known, *new.values()])
    table = table.filter(pc.is_in(table["part"], pa.array(parts, pa.string())))
    table = table.sort_by([("key", "ascending"), ("part", "descending")])
    keys, newest = np.unique(keys_in(table), return_index=True)
    table = table.take(newest)

    count = math.ceil(len(table) / KEYS_PER_SHARD)
    shard = keys.view(">u4")[::4].astype(np.int64) * count >> 32
    bounds = np.searchsorted(shard, np.arange(count + 1))
    build = uuid.uuid4().hex[:8]
    shards = [f"{KEYS}/{build}-{number:05d}.parquet" for number in range(count)]
    for name, first, stop in zip(shards, bounds[:-1], bounds[1:], strict=True):
        folder.write(name, versioned.to_parquet(table.slice(first, stop - first), layout.format))
    layout.write_record(folder, {**settings, layout.count: len(table), "directory": shards})
    useless = ours.difference(table["part"].unique().to_pylist())
    # Data goes first, while its part still lists it.
    folder.delete(set(map(layout.data_of, useless)).intersection(files) - useless)
    folder.delete([*old, *useless])
    return len(table)
