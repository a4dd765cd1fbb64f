"""A folder of stored video indexes: its entries, how to look one up, and how to add more.

An entry is a video's index and the version of the file that it describes. Entries lie in parts,
which are only ever added. A directory, sharded by key, points to each video's latest part.
"""

import hashlib
import logging
import math
import re
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode import formats
from raydecode.errors import RunError
from raydecode.formats import INDEX_FORMAT
from raydecode.storage.folder import Folder
from raydecode.storage.source import ByteSource, VideoId, same_version
from raydecode.storage.urls import WEB, protocol_of, redact
from raydecode.video import outdated, stored
from raydecode.video.index import VideoIndex
from raydecode.video.open_video import OpenVideo

RECORD = "_index.json"
KEYS = "_keys"
PART_BYTES = 256 << 10
"""A reader fetches a part whole."""
KEYS_PER_SHARD = 16_384
CACHED_PARTS = 64
CACHED_SHARDS = 1024
"""Of 12 bytes a key: the directory of 16 million videos takes 200 MB."""

_PART = re.compile(r"index-\d{20}-[0-9a-f]{8}\.parquet")
_DIRECTORY = pa.schema([("key", pa.binary(16)), ("part", pa.string())])

_log = logging.getLogger("raydecode")

# Keys are stored, so these two can't change.
_SIGNATURE = re.compile(r"(?i)(x-amz-signature|x-goog-signature|signature|sig)=")
_SIGNING = re.compile(
    r"(?i)x-amz-|x-goog-|(awsaccesskeyid|expires|googleaccessid|key-pair-id|policy|se|sig|signature"
    r"|ske|skoid|sks|skt|sktid|skv|st)="
)

Entry = dict[str, Any]

SCHEMA = pa.schema(
    [
        ("key", pa.binary(16)),
        ("uri", pa.string()),
        ("offset", pa.int64()),
        ("length", pa.int64()),
        ("size", pa.int64()),
        ("file_version", pa.string()),
        *stored.INDEX_FIELDS,
    ]
)


def key_of(video: VideoId) -> bytes:
    """The same however often a URL is signed again."""
    uri = video.uri
    if protocol_of(uri) in WEB:
        uri, _, query = uri.partition("?")
        pairs = query.split("&")
        if any(map(_SIGNATURE.match, pairs)):
            pairs = [pair for pair in pairs if not _SIGNING.match(pair)]
        uri += "?" + "&".join(pairs)
    identity = f"{uri}\0{video.offset}\0{'' if video.length is None else video.length}"
    return hashlib.sha256(identity.encode()).digest()[:16]


def entry_of(key: VideoId, video: OpenVideo) -> Entry:
    return {
        "key": key_of(key),
        "uri": redact(key.uri),
        "offset": key.offset,
        "length": key.length,
        "size": video.source.size,
        "file_version": video.source.version,
        **stored.to_record(video.index),
    }


def describes(entry: Entry, source: ByteSource) -> bool:
    is_same = entry["size"] == source.size and same_version(entry["file_version"], source.version)
    return is_same and not omits_the_header(entry, source)


def omits_the_header(entry: Entry, source: ByteSource) -> bool:
    """Whether the file's header may say more than an entry of the first release has room for."""
    return not entry.get("revision") and outdated.by_the_header(entry.get("container"), source)


def index_in(entry: Entry) -> VideoIndex | None:
    """None if the entry is damaged or outdated. The video's own bytes then give the index."""
    try:
        index = stored.from_record(entry)
        return None if not entry.get("revision") and outdated.by_its_contents(index) else index
    except ValueError:
        return None


def pack(entry: Entry) -> bytes:
    return formats.to_stream(pa.Table.from_pylist([entry], SCHEMA))


def unpack(data: bytes | None) -> Entry | None:
    return formats.from_stream(data).to_pylist()[0] if data else None


def read_record(folder: Folder) -> dict[str, Any] | None:
    record = folder.read_json(RECORD)
    if record is not None:
        formats.check_header(record, INDEX_FORMAT, f"{folder}/{RECORD}")
    return record


class StoredIndexes:
    """Looks entries up, loading only the shards and parts that it needs. Threads may share it."""

    def __init__(self, folder: Folder) -> None:
        record = read_record(folder)
        if record is None:
            raise RunError(f"{folder} holds no index; build one with `raydecode index`")
        self._folder = folder
        self._shards: list[str] = record["directory"]
        # Keys are hashes, so lookups visit every shard. The parts must not evict those.
        self._shard = lru_cache(CACHED_SHARDS)(self._read_shard)
        self._part = lru_cache(CACHED_PARTS)(self._read)
        self._part_numbers: dict[str, int] = {}
        self._part_names: list[str] = []
        self._numbering = threading.Lock()
        self._locks = [threading.Lock() for _ in range(32)]
        self._threads = ThreadPoolExecutor(8, "raydecode-index")

    def search(self, video: VideoId) -> Future[Entry | None]:
        """Starts looking, so that the video can be opened meanwhile."""
        return self._threads.submit(self._find, key_of(video))

    def _find(self, key: bytes) -> Entry | None:
        if not self._shards:
            return None
        shard = self._shards[int.from_bytes(key[:4]) * len(self._shards) >> 32]
        prefixes, parts = self._once(self._shard, shard)
        for number in parts[prefixes == np.frombuffer(key, np.uint64)[0]]:
            table = self._once(self._part, self._part_names[number])
            if len(found := np.flatnonzero(keys_in(table) == np.void(key))):
                entry: Entry = table.slice(found[0], 1).to_pylist()[0]
                return entry
        return None

    def _once(self, cache: Callable[[str], Any], name: str) -> Any:
        """Threads that miss the cache together read the file once."""
        with self._locks[hash(name) % len(self._locks)]:
            return cache(name)

    def _read_shard(self, name: str) -> tuple[Any, Any]:
        """The first half of each key, which the part will confirm, and its part's number."""
        table = self._read(name)
        parts = table["part"].combine_chunks().dictionary_encode()
        with self._numbering:
            names = parts.dictionary.to_pylist()
            for part in names:
                if part not in self._part_numbers:
                    self._part_numbers[part] = len(self._part_names)
                    self._part_names.append(part)
            numbers = np.array([self._part_numbers[part] for part in names], np.uint32)
        return keys_in(table).view(np.uint64)[::2].copy(), numbers[parts.indices.to_numpy()]

    def _read(self, name: str) -> pa.Table:
        try:
            return formats.from_parquet(self._folder.read(name), f"{self._folder}/{name}")
        except formats.Damaged as error:
            _log.warning("%s; its videos are indexed from their own bytes", error)
            return _DIRECTORY.empty_table()


def keys_in(table: pa.Table) -> Any:
    column = table["key"].combine_chunks()
    return np.frombuffer(column.buffers()[1] or b"", "V16")[column.offset :][: len(column)]


def write_parts(folder: Folder, entries: Sequence[Entry]) -> None:
    first = nbytes = 0
    for count, entry in enumerate(entries, 1):
        nbytes += 200 + sum(len(value) for value in entry.values() if isinstance(value, bytes))
        if nbytes >= PART_BYTES or count == len(entries):
            table = pa.Table.from_pylist(entries[first:count], SCHEMA)
            name = f"index-{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.parquet"
            folder.write(name, formats.to_parquet(table, INDEX_FORMAT))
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
        folder.write(name, formats.to_parquet(table.slice(first, stop - first), INDEX_FORMAT))
    folder.write_json(
        RECORD, {**formats.header(INDEX_FORMAT), "videos": len(table), "directory": shards}
    )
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
