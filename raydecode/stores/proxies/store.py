"""A folder of proxies: its records, how to fetch one, and how to add more.

A *record* is an entry and the MP4 files that it describes, side by side in a tar shard, so that one
request can fetch it. A video has a *head* record, which holds the source's index, and a short
video's frames too. A longer one also has a record for each *segment* of its frames.

An entry is a MessagePack map, which is parsed in a tenth of the time that Arrow takes for one row.
It ends in its own checksum, and holds that of each packet. Before format version 3 it is an Arrow
IPC stream, which in version 1 has no checksums.
"""

import hashlib
import io
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa

from raydecode.errors import RunError, VideoError, logger
from raydecode.stats import Once, Stats
from raydecode.storage import ByteSource, Storage, VideoRef, versioned
from raydecode.storage.folder import Draft, Folder
from raydecode.storage.source import Range
from raydecode.storage.urls import StorageOptions
from raydecode.storage.versioned import PROXY_FORMAT
from raydecode.stores import index_store, key_directory
from raydecode.stores.index_store import Entry
from raydecode.stores.key_directory import KeyDirectory, Layout
from raydecode.stores.proxies.encode import Encoded, Piece
from raydecode.stores.proxies.quality import Quality
from raydecode.video.index import stored

LAYOUT = Layout(
    PROXY_FORMAT,
    "_proxies.json",
    "proxies",
    "holds no proxies; build them with `raydecode proxy`",
    ("offset", "length", "entry_length", "frames_lost", "stamp"),
    "records",
    ".tar",
)
ERRORS = "_errors.parquet"
SEGMENT_FRAMES = 320
SHARD_BYTES = 256 << 20


_PIECE = pa.struct(
    {
        "first": pa.int64(),
        "source_shape": pa.list_(pa.int64()),
        "position": pa.int64(),  # Of the MP4 file, from the end of the entry's last tar block.
        "index": pa.struct(stored.INDEX_FIELDS),
        # Version 0.1's lack these.
        "checksums": pa.binary(),  # Each packet's CRC-32, little-endian.
        "shape": pa.list_(pa.int64()),
        "probes": pa.list_(pa.binary()),  # Its `Quality`.
        "is_tone_mapped": pa.bool_(),
    }
)
_ENTRY = pa.schema(
    {
        "key": pa.binary(16),
        "source": pa.struct(index_store.SCHEMA),
        "pieces": pa.list_(_PIECE),
        "error_kind": pa.string(),
        "error_cause": pa.string(),
        "pixel_aspect": pa.float64(),  # The source's. Version 0.1's lack it.
    }
)
_PART = pa.schema(
    {"key": pa.binary(16), "uri": pa.string(), **dict.fromkeys(LAYOUT.numbers, pa.int64())}
)


@dataclass(frozen=True)
class NewRecord:
    head: Entry
    segment: int | None
    """None for the head's own record."""
    frames: Encoded
    pixel_aspect: float | None = None


@dataclass(frozen=True)
class Record:
    """Whoever fetches one must close ``data``, in which its pieces' indexes place the packets."""

    source: Entry | None
    pieces: list[Piece]
    frames_lost: int
    first_error: VideoError | None
    data: ByteSource
    pixel_aspect: float | None


def segment_key(head: Entry, number: int) -> bytes:
    return hashlib.sha256(head["key"] + number.to_bytes(8)).digest()[:16]


def stamp_of(head: Entry) -> int:
    """A digest of all that numbers the frames, so that no other version's segment is ever used."""
    names: tuple[str, ...] = (
        "size",
        "file_version",
        "num_frames",
        "distrust",
        "packet_dts",
        "packet_delay",
    )
    names += ("tagged_hdr",) if "tagged_hdr" in head else ()  # Version 0.1 didn't tone-map.
    return int.from_bytes(hashlib.sha256(repr([*map(head.get, names)]).encode()).digest()[:7])


class ProxyStore:
    """Threads may share one."""

    def __init__(self, location: str, storage_options: StorageOptions | None) -> None:
        self.folder = Folder(location, storage_options)
        self._storage = Storage(storage_options)
        self._directory = KeyDirectory(self.folder, LAYOUT)
        self.size: int = self._directory.record["size"]
        self.segment_frames: int = self._directory.record["segment_frames"]
        self.stream_index: int | None = self._directory.record.get("stream_index")
        """The stream that was asked for when they were built. None is each video's main one."""
        self.threads = ThreadPoolExecutor(16, "raydecode-proxy")
        self._once = Once()

    def frames_lost(self, key: bytes, stamp: int) -> int | None:
        """None if there is no such record. It fetches none."""
        found = self._directory.candidates(key)
        return next((lost for _, (*_, lost, own) in found if own == stamp), None)

    def fetch(
        self, key: bytes, stats: Stats, *, whole: bool, stamp: int | None = None
    ) -> Record | None:
        """None if it is missing or damaged. Unless ``whole``, packets are fetched when needed."""
        for part, (offset, length, entry_length, lost, own) in self._directory.candidates(key):
            if stamp not in (None, own):
                continue
            shard = LAYOUT.data_of(part)
            place = VideoRef(f"{self.folder.location}/{shard}", offset, length)
            note_damage = partial(self._note_damage, shard)
            with ExitStack() as undo:
                try:
                    first = length if whole else entry_length
                    data = self._storage.open(place, stats, head_bytes=first)
                    undo.callback(data.close)
                    entry, start = _entry(data.read(0, entry_length)), _padded(entry_length)
                    if entry["key"] != key:
                        continue
                    pieces = [_piece(each, start) for each in entry["pieces"]]
                    kind, cause = entry["error_kind"], entry["error_cause"]
                    error = VideoError(kind, cause) if kind else None
                    data = _CheckedSource(data, pieces, entry["pieces"], note_damage)
                except (VideoError, *_MISREAD) as fault:
                    if getattr(fault, "kind", None) != "not_found":  # A build may have replaced it.
                        note_damage()
                    continue
                undo.pop_all()
                return Record(entry["source"], pieces, lost, error, data, entry.get("pixel_aspect"))
        return None

    def head_of(self, video: VideoRef, stats: Stats, *, whole: bool) -> Record | None:
        found = (self.fetch(key, stats, whole=whole) for key in index_store.keys_of(video))
        return next(filter(None, found), None)

    def _note_damage(self, shard: str) -> None:
        if self._once(shard):
            logger.warning(
                "the proxies in %s/%s are damaged, so their sources are read; to mend them, "
                "delete that file and build again",
                self.folder,
                shard,
            )


_MISREAD = versioned.Damaged, pa.ArrowException, OSError, ValueError, KeyError, TypeError
"""What parsing a damaged entry raises, where it has no checksum."""
_ARROW_STREAM = b"\xff" * 4
"""How one begins, and no MessagePack map does."""


def _entry(data: bytes) -> dict[str, Any]:
    is_sealed = versioned.check_seal(data, "the entry")
    entry: dict[str, Any]
    if is_sealed and not data.startswith(_ARROW_STREAM):
        entry = msgpack.unpackb(memoryview(data)[: -len(versioned.BLANK_SEAL)])
        return entry
    table = versioned.from_stream(data)
    if not is_sealed:
        table.validate(full=True)
        if table.schema.field("pieces").type.value_type.get_field_index("checksums") >= 0:
            raise versioned.Damaged("the entry has lost its checksum")
    (entry,) = table.to_pylist()
    return entry


class _CheckedSource(ByteSource):
    """A record's bytes. A read raises `VideoError` if it covers a packet that is damaged."""

    def __init__(
        self,
        data: ByteSource,
        pieces: Sequence[Piece],
        described: Sequence[dict[str, Any]],
        note_damage: Callable[[], None],
    ) -> None:
        self.size, self.version, self.is_small = data.size, data.version, data.is_small
        self._data, self._note_damage = data, note_damage
        columns = [np.empty((3, 0), np.int64)]
        for piece, found in zip(pieces, described, strict=True):
            if checksums := found.get("checksums"):
                starts, sizes = piece.index.packets.offset, piece.index.packets.size
                columns.append(np.array([starts, starts + sizes, np.frombuffer(checksums, "<u4")]))
        self._packets = np.hstack(columns)
        """The starts, stops and checksums, in file order."""

    def read(self, start: int, stop: int) -> bytes:
        return self._checked(start, self._data.read(start, stop))

    def read_ahead(self, ranges: Sequence[Range]) -> Iterator[bytes]:
        return map(self._checked, (start for start, _ in ranges), self._data.read_ahead(ranges))

    @property
    def held_bytes(self) -> int:
        return self._data.held_bytes

    def close(self) -> None:
        self._data.close()

    def _checked(self, at: int, data: bytes) -> bytes:
        (starts, stops, _), view = self._packets, memoryview(data)
        covered = slice(starts.searchsorted(at), stops.searchsorted(at + len(data), "right"))
        for start, stop, checksum in self._packets[:, covered].T.tolist():
            if zlib.crc32(view[start - at : stop - at]) != checksum:
                self._note_damage()
                raise VideoError("damaged", "a packet of its proxy has the wrong checksum")
        return data


def _piece(found: dict[str, Any], start: int) -> Piece:
    index = stored.from_record(found["index"])
    index.packets.offset[:] += start + found["position"]
    quality = Quality(found["probes"]) if found.get("probes") else None
    source_shape, is_tone_mapped = tuple(found["source_shape"]), found.get("is_tone_mapped")
    height, width = found.get("shape") or index.survey.picture_size
    return Piece(found["first"], source_shape, (height, width), index, quality, is_tone_mapped)


def _described(piece: Piece, position: int) -> dict[str, Any]:
    packets, view = piece.index.packets, memoryview(piece.data)
    spans = zip(packets.offset.tolist(), (packets.offset + packets.size).tolist(), strict=True)
    checksums = np.array([zlib.crc32(view[start:stop]) for start, stop in spans], "<u4")
    return vars(piece) | {
        "position": position,
        "index": stored.to_record(piece.index),
        "checksums": checksums.tobytes(),
        "probes": piece.quality and piece.quality.probes,
    }


def _padded(length: int) -> int:
    return length + -length % tarfile.BLOCKSIZE


def write_shards(folder: Folder, records: Iterator[NewRecord]) -> None:
    """A shard's part is written before it, so that no shard of ours is ever unlisted."""
    for record in records:
        with folder.draft() as draft:
            with tarfile.open(fileobj=draft.sink, mode="w", format=tarfile.USTAR_FORMAT) as tar:
                rows = [_append(tar, record)]
                while tar.offset < SHARD_BYTES and (more := next(records, None)):
                    rows.append(_append(tar, more))
            _publish(folder, draft, rows)


def _publish(folder: Folder, draft: Draft, rows: Sequence[dict[str, Any]]) -> None:
    part = LAYOUT.new_part()
    folder.write(part, versioned.to_parquet(pa.Table.from_pylist(rows, _PART), PROXY_FORMAT))
    draft.publish(LAYOUT.data_of(part))


def _append(tar: tarfile.TarFile, record: NewRecord) -> dict[str, Any]:
    head, is_head = record.head, record.segment is None
    key = head["key"] if record.segment is None else segment_key(head, record.segment)

    def add(suffix: str, data: bytes) -> None:
        member = tarfile.TarInfo(key.hex() + suffix)
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))

    (pieces, frames_lost, error), described, end = record.frames, [], 0
    for piece in pieces:
        described.append(_described(piece, position := end + tarfile.BLOCKSIZE))
        end = position + _padded(len(piece.data))
    entry: dict[str, Any] = {"key": key, "source": head if is_head else None, "pieces": described}
    entry["pixel_aspect"] = record.pixel_aspect
    entry |= {"error_kind": error.kind, "error_cause": error.cause} if error else {}
    (entry,) = pa.Table.from_pylist([entry], _ENTRY).to_pylist()  # Just its fields, as their types.
    packed = versioned.sealed(msgpack.packb(entry) + versioned.BLANK_SEAL.encode())
    offset = tar.offset + tarfile.BLOCKSIZE
    add(".msgpack", packed)
    for piece in pieces:
        add(f"-{piece.first:08d}.mp4", piece.data)
    numbers = offset, tar.offset - offset, len(packed), frames_lost, stamp_of(head)
    return {"key": key, "uri": head["uri"], **dict(zip(LAYOUT.numbers, numbers, strict=True))}


def update_directory(folder: Folder, size: int, stream_index: int | None) -> list[int]:
    """Takes in what has been written, and deletes what is of no use. Gives the shards' sizes."""
    wanted = {"size": size, "stream_index": stream_index}
    record = LAYOUT.read_record(folder) or wanted | {"segment_frames": SEGMENT_FRAMES}
    for name, value in wanted.items():
        if record.get(name) != value:
            raise RunError(
                f"{folder} holds proxies of {name} {record.get(name)}, not {value}; use another "
                "folder"
            )
    key_directory.update(folder, LAYOUT, **wanted, segment_frames=record["segment_frames"])
    files = folder.sizes()
    return [files[n] for n in map(LAYOUT.data_of, filter(LAYOUT.is_part, files)) if n in files]
