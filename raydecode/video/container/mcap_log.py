"""Finds the messages of an MCAP log's topics, and fetches the chunks that hold them.

The ``mcap`` package parses the records. Chunks are decompressed here, to a bounded size.
"""

from __future__ import annotations

import io
import struct
import zlib
from array import array
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydecode import watchdog
from raydecode.errors import BackendError, VideoError
from raydecode.storage.source import ByteSource, read_ranges
from raydecode.video import limits
from raydecode.video.container.demux import SourceFile
from raydecode.video.container.mcap_messages import camera_schema
from raydecode.video.index.model import Ints

try:
    from mcap.data_stream import ReadDataStream
    from mcap.exceptions import McapError
    from mcap.opcode import Opcode
    from mcap.records import Channel, ChunkIndex, Footer, Schema, Statistics
except ImportError:
    raise BackendError("MCAP logs need an extra: pip install 'raydecode[mcap]'") from None

MAX_CHUNK_BYTES = 256 << 20
_CACHE_BYTES = 32 << 20
_MAGIC_BYTES, _FOOTER_BYTES = 8, 29
_RECORD = struct.Struct("<BQ")
"""How each record begins: its opcode, and the length of the rest."""
_CHUNK = struct.Struct("<BQ16xQII")
"""Then in a chunk: its size and CRC when uncompressed, and the length of its compression's name."""
_MESSAGE = struct.Struct("<BQH4xQ8x")
"""And in a message: its channel and its log time."""
_INDEX = struct.Struct("<BQHI")
"""And in a message index: its channel, and the bytes of its pairs."""
_PAIR_BYTES = 16
"""A message's log time, and its place in the chunk."""
_SEQUENCE = struct.Struct("<BQHI")
"""A message again: its channel and its sequence number."""
_SALVAGE_BYTES = 4096


class Topic(NamedTuple):
    """A camera's topic. Each of its publishers may have a channel."""

    name: str
    schema: str
    channels: tuple[int, ...]


class Places(NamedTuple):
    """Where a topic's messages lie, in the order of the file."""

    offset: Ints
    size: Ints
    """These two are of the record that holds each: a chunk, or else the message itself."""
    within: Ints
    log_time: Ints


class Log:
    """A log's topics and their messages' places. Without a whole summary, it is read through."""

    def __init__(self, source: ByteSource) -> None:
        self._source, self.is_cut = source, False
        self._records: dict[type, list[Any]] = defaultdict(list)
        self._walked: dict[int, array[int]] | None = None
        self._read_summary()
        chunks = self._records[ChunkIndex]
        has_indexes = chunks and all(chunk.message_index_length for chunk in chunks)
        if not (has_indexes and self._records[Channel] and self._records[Schema]):
            self._walk()

    @cached_property
    def topics(self) -> list[Topic]:
        """Those that hold compressed video or images, in the order of their channels."""
        schemas = {each.id: each.name for each in self._records[Schema]}
        found: dict[str, Topic] = {}
        for number, channel in sorted({each.id: each for each in self._records[Channel]}.items()):
            if schema := camera_schema(
                schemas.get(channel.schema_id, ""), channel.message_encoding
            ):
                topic = found.setdefault(channel.topic, Topic(channel.topic, schema, ()))
                found[topic.name] = topic._replace(channels=(*topic.channels, number))
        return list(found.values())

    @property
    def usual_topics(self) -> list[str]:
        """The names of those that are read unless others are named: not empty, and not depth."""
        counts = {n: len(places) for n, places in (self._walked or {}).items()}
        for statistics in self._records[Statistics] if self._walked is None else ():
            counts = statistics.channel_message_counts
        return sorted(
            topic.name
            for topic in self.topics
            if not topic.name.endswith("/compressedDepth")
            and (not counts or any(map(counts.get, topic.channels)))
        )

    def topic(self, name: str | None, number: int | None) -> Topic:
        """The one of this name, with or without its first slash; or of this number; or the only."""
        names = [topic.name for topic in self.topics]
        alike = [each for each in names if name and each.lstrip("/") == name.lstrip("/")]
        if alike:
            return self.topics[names.index(name if name in alike else alike[0])]
        if not name and number is None and len(usual := self.usual_topics or names) == 1:
            return self.topics[names.index(usual[0])]
        if not name and number is not None and number < len(names):
            return self.topics[number]
        listed = f"its cameras are {', '.join(names)}" if names else "it has no camera"
        if not name and names and number is None:
            cause = (
                f"{listed}; choose with cameras, or after the log's name, as in a.mcap#{names[0]}"
            )
            raise VideoError("no_video_stream", cause)
        schemas = {each.id: each.name for each in self._records[Schema]}
        for channel in self._records[Channel]:
            if channel.topic == name:
                what = f"{schemas.get(channel.schema_id, 'messages')} as {channel.message_encoding}"
                cause = f"{name} holds {what}, not compressed video or images; {listed}"
                raise VideoError("unsupported_codec", cause)
        lack = f"topic {name or number}" if name or number else "compressed video or images"
        log = "the log is cut off, and what is left" if self.is_cut else "the log"
        raise VideoError("no_video_stream", f"{log} has no {lack}; {listed}")

    def places(self, topic: Topic) -> Places:
        rows = None if self._walked is not None else self._indexed(topic)
        if rows is None:
            walked = self._walk() if self._walked is None else self._walked
            rows = np.concatenate([np.array(walked[n], np.int64) for n in topic.channels])
        rows = rows.reshape(-1, len(Places._fields))
        return Places(*rows[np.lexsort((rows[:, 2], rows[:, 0]))].T.copy())

    def _read_summary(self) -> None:
        source, end = self._source, self._source.size - _MAGIC_BYTES
        tail = source.read(max(end - _FOOTER_BYTES, 0), source.size)
        if tail[_FOOTER_BYTES:] != source.read(0, _MAGIC_BYTES) or tail[0] != Opcode.FOOTER:
            return
        footer = Footer.read(ReadDataStream(io.BytesIO(tail[_RECORD.size :])))
        if footer.summary_start and 0 < end - footer.summary_start <= MAX_CHUNK_BYTES:
            summary = source.read(footer.summary_start, end - 4)  # The CRC covers all before it.
            if footer.summary_crc in (0, zlib.crc32(summary)):
                self._note(summary, "its summary")

    def _note(self, records: bytes | memoryview, where: str) -> list[tuple[int, int, int]]:
        """Keeps the records that describe the log. Gives each message's channel, place and time."""
        messages, at = [], 0
        with _parsing(where):
            while at + _RECORD.size <= len(records):
                opcode, length = _RECORD.unpack_from(records, at)
                if (end := at + _RECORD.size + length) > len(records) or not opcode:
                    break
                if opcode == Opcode.MESSAGE:
                    *_, channel, time = _MESSAGE.unpack_from(records, at)
                    messages.append((channel, at, time))
                elif kind := _DESCRIBING.get(opcode):
                    body = io.BytesIO(records[at + _RECORD.size : end])
                    self._records[kind].append(kind.read(ReadDataStream(body)))
                at = end
        return messages

    def _indexed(self, topic: Topic) -> Ints | None:
        """The places by the indexes after each chunk. None if they miss some of the messages."""
        found = []
        for chunk in sorted(self._records[ChunkIndex], key=lambda each: each.chunk_start_offset):
            starts = chunk.message_index_offsets
            end = chunk.chunk_start_offset + chunk.chunk_length + chunk.message_index_length
            for start in sorted(starts[n] for n in topic.channels if n in starts):
                stop = min((at for at in starts.values() if at > start), default=end)
                if not start < stop <= min(start + MAX_CHUNK_BYTES, self._source.size):
                    return None
                found.append((chunk, (start, stop)))
        pairs, count = [], 0
        indexes = read_ranges(self._source, [span for _, span in found])
        for data in indexes:
            watchdog.beat()
            opcode, _, channel, size = _INDEX.unpack(data[: _INDEX.size].ljust(_INDEX.size))
            is_whole = not size % _PAIR_BYTES and size <= len(data) - _INDEX.size
            if opcode != Opcode.MESSAGE_INDEX or channel not in topic.channels or not is_whole:
                return None
            pairs.append(data[_INDEX.size : _INDEX.size + size])
            limits.check_count(count := count + size // _PAIR_BYTES, "messages")
        for statistics in self._records[Statistics]:
            counts = statistics.channel_message_counts
            if counts and count != sum(counts.get(n, 0) for n in topic.channels):
                return None
        records = [(chunk.chunk_start_offset, chunk.chunk_length) for chunk, _ in found]
        counts_in = np.array([len(each) // _PAIR_BYTES for each in pairs], np.int64)
        chunks = np.array(records, np.uint64).view(np.int64).reshape(-1, 2).repeat(counts_in, 0)
        times, within = np.frombuffer(b"".join(pairs), "<i8").reshape(-1, 2).T
        return np.column_stack([chunks, within, times])

    def _walk(self) -> dict[int, array[int]]:
        """Reads every record. Gives the places of each camera's channel, four numbers each."""
        file, at, size = SourceFile(self._source), _MAGIC_BYTES, self._source.size
        walked = self._walked = defaultdict(lambda: array("q"))
        cameras: set[int] = set()
        while len(head := file.peek(at, at + _RECORD.size)) == _RECORD.size and head[0]:
            watchdog.beat()
            opcode, length = _RECORD.unpack(head)
            if opcode == Opcode.DATA_END:
                return walked
            # A writer may fill in a chunk's length only once it is whole.
            stop = (
                min(at + _RECORD.size + length, size) if length or opcode != Opcode.CHUNK else size
            )
            if opcode in (Opcode.CHUNK, Opcode.MESSAGE, Opcode.SCHEMA, Opcode.CHANNEL):
                _check_size(stop - at, at)
                known = len(self._records[Channel])
                try:
                    records, end = records_in(record := file.peek(at, stop), at), stop
                except VideoError as error:
                    # A crash can leave zeros where the rest of the file was to be.
                    if error.kind != "damaged" or file.peek(stop - 1, stop + 4096).strip(b"\0"):
                        raise
                    record = record.rstrip(b"\0")
                    records, end = records_in(record, at), at + len(record)
                messages = self._note(records, f"the record at byte {at}")
                if len(self._records[Channel]) > known or not cameras:
                    vars(self).pop("topics", None)
                    cameras = {number for topic in self.topics for number in topic.channels}
                for channel, within, time in messages:
                    if channel in cameras:
                        walked[channel].extend((at, end - at, within, time % (1 << 63)))
                        limits.check_count(len(walked[channel]) // 4, "messages")
            at = stop
        if file.peek(max(at, size - 4096), size).strip(b"\0") and size - at > _RECORD.size:
            raise _damaged(f"the record at byte {at}", "it has no opcode")
        self.is_cut = True
        return walked


_DESCRIBING: dict[int, Any] = {
    Opcode.SCHEMA: Schema,
    Opcode.CHANNEL: Channel,
    Opcode.CHUNK_INDEX: ChunkIndex,
    Opcode.STATISTICS: Statistics,
}


class Messages:
    """Gives a topic's messages by their numbers.

    Of the chunks that it used last it keeps this topic's messages, which may be a small part.
    """

    def __init__(self, source: ByteSource, places: Places) -> None:
        self._source, self._places = source, places
        self._chunks: OrderedDict[int, dict[int, bytes]] = OrderedDict()
        self._expected: deque[int] = deque()
        self._coming: Iterator[bytes] = iter(())
        self.nbytes = 0

    def expect(self, numbers: Iterable[int]) -> None:
        """Starts fetching the chunks of these messages, which will be asked for in this order."""
        offset, size = self._places.offset, self._places.size
        spans = {int(offset[n]): int(offset[n] + size[n]) for n in numbers}
        wanted = [
            s for s in spans.items() if s[0] not in self._chunks and s[1] - s[0] <= MAX_CHUNK_BYTES
        ]
        self._expected = deque(start for start, _ in wanted)
        self._coming = self._source.read_ahead(wanted)

    def __getitem__(self, number: int) -> memoryview:
        return memoryview(self._record(number))[_MESSAGE.size :]

    def skips_a_number(self, number: int) -> bool:
        """Whether the sequence numbers go by ones, but for a leap to this message.

        Writers may leave them at 0, or count all their topics together.
        """
        nearby = range(max(number - 2, 0), min(number + 3, len(self._places.offset)))
        sequence = [_SEQUENCE.unpack_from(self._record(n))[-1] for n in nearby]
        steps = np.diff(sequence).tolist()
        return bool(steps[number - nearby.start - 1] > 1 and 1 in steps)

    def _record(self, number: int) -> bytes:
        offset, size = int(self._places.offset[number]), int(self._places.size[number])
        if offset not in self._chunks:
            self._keep(offset, records_in(self._fetch(offset, size), offset))
        self._chunks.move_to_end(offset)
        if number not in self._chunks[offset]:
            raise _damaged(f"message {number}", "it is not where its index says")
        return self._chunks[offset][number]

    def _fetch(self, offset: int, size: int) -> bytes:
        _check_size(size, offset)
        data = None
        while self._expected and self._expected[0] <= offset:
            start, fetched = self._expected.popleft(), next(self._coming)
            data = fetched if start == offset else None
        return data or self._source.read(offset, offset + size)

    def _keep(self, offset: int, records: memoryview) -> None:
        """Copies the topic's messages out of a chunk, if they are where its index says."""
        places, found, end = self._places, {}, 0
        for number in range(*np.searchsorted(places.offset, [offset, offset + 1])):
            within = int(places.within[number])
            if end <= within <= len(records) - _MESSAGE.size:
                opcode, length, _, time = _MESSAGE.unpack_from(records, within)
                stop, log_time = within + _RECORD.size + length, int(places.log_time[number])
                if (opcode, time) == (Opcode.MESSAGE, log_time) and stop <= len(records):
                    found[number], end = bytes(records[within:stop]), stop
        self._chunks[offset] = found
        self.nbytes += sum(map(len, found.values()))
        while self.nbytes > _CACHE_BYTES and len(self._chunks) > 1:
            self.nbytes -= sum(map(len, self._chunks.popitem(last=False)[1].values()))


def records_in(record: bytes, offset: int) -> memoryview:
    """The records in a chunk, as far as it goes if it is cut off. Another record is itself."""
    if record[:1] != bytes([Opcode.CHUNK]) or len(record) < _CHUNK.size:
        return memoryview(record)
    _, length, size, crc, name_length = _CHUNK.unpack_from(record)
    compression = record[_CHUNK.size : _CHUNK.size + name_length].decode(errors="replace")
    start, where = _CHUNK.size + name_length + 8, f"the chunk at byte {offset}"
    data = memoryview(record)[start:]
    if data and compression not in ("", "zstd", "lz4"):
        raise VideoError("unsupported_codec", f"{where} is compressed with {compression!r:.40}")
    if _RECORD.size + length != len(record):
        return _salvaged(data, compression, offset) if data and compression else data
    _check_size(size, offset)
    data = data[: int.from_bytes(record[start - 8 : start], "little")]
    with _parsing(where):
        records = (
            memoryview(pa.decompress(data, size, compression)).cast("B")
            if compression and size
            else data
        )
    if crc and crc != zlib.crc32(records):
        raise _damaged(where, "its checksum is wrong")
    return records


def _salvaged(data: memoryview, compression: str, offset: int) -> memoryview:
    records = bytearray()
    with suppress(OSError), pa.CompressedInputStream(pa.BufferReader(data), compression) as stream:
        while piece := stream.read(_SALVAGE_BYTES):
            records += piece
            _check_size(len(records), offset)
    return memoryview(records)


def _check_size(size: int, offset: int) -> None:
    if size > MAX_CHUNK_BYTES:
        cause = f"the record at byte {offset} takes over the limit of {MAX_CHUNK_BYTES >> 20} MiB"
        raise VideoError("too_large", cause)


def _damaged(where: str, cause: object) -> VideoError:
    return VideoError("damaged", f"{where} is damaged: {cause}")


@contextmanager
def _parsing(where: str) -> Iterator[None]:
    try:
        yield
    except (McapError, struct.error, ValueError, OverflowError, OSError) as error:
        raise _damaged(where, str(error) or "it is too short") from None
