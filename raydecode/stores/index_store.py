"""A folder of stored video indexes: its entries, how to look one up, and how to add more.

An entry is a video's index and the version of the file that it describes. Entries lie in parts, and
a `KeyDirectory` points to each video's latest.
"""

import hashlib
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.storage import versioned
from raydecode.storage.folder import Folder
from raydecode.storage.source import ByteSource, VideoRef, same_version
from raydecode.storage.urls import WEB, is_local, protocol_of, without_secrets
from raydecode.storage.versioned import INDEX_FORMAT
from raydecode.stores import key_directory, migrations
from raydecode.stores.key_directory import KeyDirectory, Layout, keys_in
from raydecode.video.decode.source import FrameSource
from raydecode.video.index import stored
from raydecode.video.index.model import VideoIndex

LAYOUT = Layout(
    INDEX_FORMAT, "_index.json", "index", "holds no index; build one with `raydecode index`"
)
PART_BYTES = 256 << 10
"""A reader fetches a part whole."""
CACHED_PARTS = 64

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


def key_of(video: VideoRef) -> bytes:
    """The key under which a video is stored: the same whatever its URL's secrets are."""
    uri = video.uri if is_local(video.uri) else without_secrets(video.uri)
    return _key(video, f"{uri}?" if protocol_of(uri) in WEB and "?" not in uri else uri)


def keys_of(video: VideoRef) -> list[bytes]:
    """The keys to look a video up by, in order. Version 0.1 took some secrets into its keys."""
    return list(dict.fromkeys([key_of(video), _key(video, migrations.url_in_key(video.uri))]))


def _key(video: VideoRef, uri: str) -> bytes:
    identity = f"{uri}\0{video.offset}\0{'' if video.length is None else video.length}"
    return hashlib.sha256(identity.encode()).digest()[:16]


def entry_of(key: VideoRef, video: FrameSource) -> Entry:
    return {
        "key": key_of(key),
        "uri": without_secrets(key.uri),
        "offset": key.offset,
        "length": key.length,
        "size": video.source.stored.size,
        "file_version": video.source.version,
        **stored.to_record(video.index),
    }


def describes(entry: Entry, source: ByteSource) -> bool:
    is_same = entry["size"] == source.size and same_version(entry["file_version"], source.version)
    return is_same and not omits_the_header(entry, source)


def omits_the_header(entry: Entry, source: ByteSource) -> bool:
    """Whether the file's header may say more than an entry of the first release has room for."""
    return not entry.get("revision") and migrations.has_more_in_its_header(
        entry.get("container"), source
    )


def index_in(entry: Entry) -> VideoIndex | None:
    """None if the entry is damaged or outdated. The video's own bytes then give the index."""
    try:
        index = stored.from_record(entry)
        return None if not entry.get("revision") and migrations.is_outdated(index) else index
    except ValueError:
        return None


def index_for(entry: Entry | None, source: ByteSource) -> VideoIndex | None:
    """The entry's index, if there is one and it still describes these bytes."""
    return index_in(entry) if entry and describes(entry, source) else None


def pack(entry: Entry) -> bytes:
    return versioned.to_stream(pa.Table.from_pylist([entry], SCHEMA))


def unpack(data: bytes | None) -> Entry | None:
    return versioned.from_stream(data).to_pylist()[0] if data else None


class StoredIndexes:
    """Looks entries up, loading only the parts that it needs. Threads may share it."""

    def __init__(self, folder: Folder) -> None:
        self._directory = KeyDirectory(folder, LAYOUT)
        self._part = lru_cache(CACHED_PARTS)(self._directory.read)
        self._threads = ThreadPoolExecutor(8, "raydecode-index")

    def search(self, video: VideoRef) -> Future[Entry | None]:
        """Starts looking, so that the video can be opened meanwhile."""
        return self._threads.submit(next, filter(None, map(self._find, keys_of(video))), None)

    def _find(self, key: bytes) -> Entry | None:
        for part, _ in self._directory.candidates(key):
            table = self._directory.once(self._part, part)
            if len(found := np.flatnonzero(keys_in(table) == np.void(key))):
                entry: Entry = table.slice(found[0], 1).to_pylist()[0]
                return entry
        return None


def write_parts(folder: Folder, new: Iterable[Entry]) -> None:
    entries, first, nbytes = list(new), 0, 0
    for count, entry in enumerate(entries, 1):
        nbytes += 200 + sum(len(value) for value in entry.values() if isinstance(value, bytes))
        if nbytes >= PART_BYTES or count == len(entries):
            table = pa.Table.from_pylist(entries[first:count], SCHEMA)
            folder.write(LAYOUT.new_part(), versioned.to_parquet(table, INDEX_FORMAT))
            first, nbytes = count, 0


def update_directory(folder: Folder) -> int:
    """Gives the number of videos."""
    return key_directory.update(folder, LAYOUT)
