"""A folder of proxies: its records, how to fetch one, and how to add more.

A *record* is an entry and the MP4 files that it describes, side by side in a tar shard, so that one
request can fetch it. A video has a *head* record, which holds the source's index, and a short
video's frames too. A longer one also has a record for each *segment* of its frames.
"""

import hashlib
import io
import tarfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from raydecode import formats, index_store, key_directory
from raydecode.errors import RunError, VideoError
from raydecode.formats import PROXY_FORMAT
from raydecode.index_store import Entry
from raydecode.key_directory import KeyDirectory, Layout
from raydecode.proxies.encode import Encoded, Piece
from raydecode.stats import Stats
from raydecode.storage import ByteSource, VideoId, open_source
from raydecode.storage.folder import Draft, Folder
from raydecode.storage.urls import StorageOptions
from raydecode.video import stored

LAYOUT = Layout(
    PROXY_FORMAT,
    "_proxies.json",
    "proxies",
    "holds no proxies; build them with `raydecode proxy`",
    ("offset", "length", "entry_length", "frames_lost", "stamp"),
    "records",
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
    }
)
_ENTRY = pa.schema(
    {
        "key": pa.binary(16),
        "source": pa.struct(index_store.SCHEMA),
        "pieces": pa.list_(_PIECE),
        "error_kind": pa.string(),
        "error_cause": pa.string(),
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


@dataclass(frozen=True)
class Record:
    """Whoever fetches one must close ``data``, in which its pieces' indexes place the packets."""

    source: Entry | None
    pieces: list[Piece]
    frames_lost: int
    first_error: VideoError | None
    data: ByteSource


def segment_key(head: Entry, number: int) -> bytes:
    return hashlib.sha256(head["key"] + number.to_bytes(8)).digest()[:16]


def stamp_of(head: Entry) -> int:
    """A digest of all that numbers the frames, so that no other version's segment is ever used."""
    names = ("size", "file_version", "num_frames", "distrust", "packet_dts", "packet_delay")
    return int.from_bytes(hashlib.sha256(repr([*map(head.get, names)]).encode()).digest()[:7])


class ProxyStore:
    """Threads may share one."""

    def __init__(self, location: str, storage_options: StorageOptions | None) -> None:
        self.folder = Folder(location, storage_options)
        self._storage_options = storage_options
        self._directory = KeyDirectory(self.folder, LAYOUT)
        self.size: int = self._directory.record["size"]
        self.segment_frames: int = self._directory.record["segment_frames"]
        self.threads = ThreadPoolExecutor(16, "raydecode-proxy")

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
            place = VideoId(f"{self.folder.location}/{shard_of(part)}", offset, length)
            with suppress(VideoError, ValueError, OSError, pa.ArrowException), ExitStack() as undo:
                first = length if whole else entry_length
                data = open_source(place, stats, self._storage_options, head_bytes=first)
                undo.callback(data.close)
                (entry,) = formats.from_stream(data.read(0, entry_length)).to_pylist()
                if entry["key"] == key:
                    pieces = [_piece(each, _padded(entry_length)) for each in entry["pieces"]]
                    kind, cause = entry["error_kind"], entry["error_cause"]
                    undo.pop_all()
                    error = VideoError(kind, cause) if kind else None
                    return Record(entry["source"], pieces, lost, error, data)
        return None


def _piece(found: dict[str, Any], start: int) -> Piece:
    index = stored.from_record(found["index"])
    packets = replace(index.packets, offset=index.packets.offset + start + found["position"])
    index = replace(index, survey=replace(index.survey, packets=packets))
    return Piece(found["first"], tuple(found["source_shape"]), index)


def _padded(length: int) -> int:
    return length + -length % tarfile.BLOCKSIZE


def shard_of(part: str) -> str:
    return part.removesuffix(".parquet") + ".tar"


def write_shards(folder: Folder, records: Iterator[NewRecord]) -> None:
    """A shard's records count once its part is there, which is written after it."""
    for record in records:
        with folder.draft() as draft:
            with tarfile.open(fileobj=draft.sink, mode="w", format=tarfile.USTAR_FORMAT) as tar:
                rows = [_append(tar, record)]
                while tar.offset < SHARD_BYTES and (more := next(records, None)):
                    rows.append(_append(tar, more))
            _publish(folder, draft, rows)


def _publish(folder: Folder, draft: Draft, rows: Sequence[dict[str, Any]]) -> None:
    part = LAYOUT.new_part()
    draft.publish(shard_of(part))
    folder.write(part, formats.to_parquet(pa.Table.from_pylist(rows, _PART), PROXY_FORMAT))


def _append(tar: tarfile.TarFile, record: NewRecord) -> dict[str, Any]:
    head, is_head = record.head, record.segment is None
    key = head["key"] if record.segment is None else segment_key(head, record.segment)

    def add(suffix: str, data: bytes) -> None:
        member = tarfile.TarInfo(key.hex() + suffix)
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))

    (pieces, frames_lost, error), described, end = record.frames, [], 0
    for piece in pieces:
        position, index = end + tarfile.BLOCKSIZE, stored.to_record(piece.index)
        described.append(vars(piece) | {"position": position, "index": index})
        end = position + _padded(len(piece.data))
    entry: dict[str, Any] = {"key": key, "source": head if is_head else None, "pieces": described}
    entry |= {"error_kind": error.kind, "error_cause": error.cause} if error else {}
    packed = formats.to_stream(pa.Table.from_pylist([entry], _ENTRY))
    offset = tar.offset + tarfile.BLOCKSIZE
    add(".arrow", packed)
    for piece in pieces:
        add(f"-{piece.first:08d}.mp4", piece.data)
    numbers = offset, tar.offset - offset, len(packed), frames_lost, stamp_of(head)
    return {"key": key, "uri": head["uri"], **dict(zip(LAYOUT.numbers, numbers, strict=True))}


def update_directory(folder: Folder, size: int) -> list[int]:
    """Takes in what has been written, and deletes what is of no use. Gives the shards' sizes."""
    record = LAYOUT.read_record(folder) or {"size": size, "segment_frames": SEGMENT_FRAMES}
    if record["size"] != size:
        raise RunError(
            f"{folder} holds proxies of size {record['size']}, not {size}; use another folder"
        )
    files = folder.sizes()
    folder.delete(part for part in filter(LAYOUT.is_part, files) if shard_of(part) not in files)
    key_directory.update(folder, LAYOUT, size=size, segment_frames=record["segment_frames"])
    in_use = set(map(shard_of, filter(LAYOUT.is_part, folder.sizes())))
    shards = {n for n in files if n.endswith(".tar") and LAYOUT.is_part(f"{n[:-4]}.parquet")}
    folder.delete(shards - in_use)
    return [files[name] for name in shards & in_use]
