"""Finds one video's entry, loading only the shard of the directory and the part that hold it."""

from __future__ import annotations

import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode import formats
from raydecode.errors import RunError
from raydecode.indexes.entries import FORMAT, Entry, key_of
from raydecode.storage.folder import Folder
from raydecode.storage.source import VideoId

RECORD = "_index.json"
KEYS = "_keys"

_log = logging.getLogger("raydecode")


def read_record(folder: Folder) -> dict[str, Any] | None:
    record = folder.read_json(RECORD)
    if record is not None:
        formats.check_header(record, FORMAT, f"{folder}/{RECORD}")
    return record


def shard_of(key: bytes, shards: int) -> int:
    return int.from_bytes(key[:4]) * shards >> 32


class StoredIndexes:
    """Threads may share it."""

    def __init__(self, folder: Folder) -> None:
        record = read_record(folder)
        if record is None:
            raise RunError(f"{folder} holds no index; build one with `raydecode index`")
        self._folder = folder
        self._shards: list[str] = record["directory"]
        self._load = lru_cache(maxsize=64)(self._read)
        self._locks = [threading.Lock() for _ in range(32)]
        self._threads = ThreadPoolExecutor(8, "raydecode-index")

    def search(self, video: VideoId) -> Future[Entry | None]:
        """Starts looking, so that the video can be opened meanwhile."""
        return self._threads.submit(self._find, key_of(video))

    def _find(self, key: bytes) -> Entry | None:
        if not self._shards:
            return None
        pointer = self._row(self._shards[shard_of(key, len(self._shards))], key)
        return pointer and self._row(pointer["part"], key)

    def _row(self, name: str, key: bytes) -> dict[str, Any] | None:
        with self._locks[hash(name) % len(self._locks)]:
            table, keys = self._load(name)
        found = np.flatnonzero(keys == np.void(key))
        row: dict[str, Any] | None = None
        if table is not None and len(found):
            row = table.slice(found[0], 1).to_pylist()[0]
        return row

    def _read(self, name: str) -> tuple[pa.Table | None, Any]:
        try:
            table = formats.from_parquet(self._folder.read(name), f"{self._folder}/{name}")
        except formats.Damaged as error:
            _log.warning("%s; its videos are indexed from their own bytes", error)
            return None, np.empty(0, "V16")
        return table, keys_in(table)


def keys_in(table: pa.Table) -> Any:
    column = table["key"].combine_chunks()
    return np.frombuffer(column.buffers()[1] or b"", "V16")[column.offset :][: len(column)]
