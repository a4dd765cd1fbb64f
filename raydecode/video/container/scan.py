"""Lists a container's packets by reading the whole file, and detects lost packets.

FFmpeg's demuxers skip some damage silently, and a packet lost that way would renumber every later
frame. So the container's framing (chunk headers, MPEG-TS counters) is checked here too.
"""

from __future__ import annotations

import re
import struct
import zlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from numpy.typing import NDArray

from raydecode.errors import ErrorKind
from raydecode.video.container.demux import (
    LogMessage,
    PacketTable,
    SourceFile,
    all_packets,
    first_error,
)
from raydecode.video.index.model import KEY, Ints, Loss, Packets

# In Matroska and FLV, a packet's position is that of a small header before it.
_LONGEST_BLOCK_HEADER = 32
# In Blu-ray's MPEG-TS, a packet's position is this far before its sync byte.
_LONGEST_PREFIX = 4
_FLV_SIZE = re.compile(rb"\x00\x08filesize\x00(.{8})", re.DOTALL)


def scan(
    container: InputContainer,
    stream: VideoStream,
    file: SourceFile,
    log: list[LogMessage],
    on_packet: Callable[[bytes, bool, int], None],
) -> tuple[Packets, Loss | None]:
    """Read every packet. ``on_packet`` gets its bytes, its keyframe flag, and its offset or -1."""
    name = container.format.name
    table, checksums, positions = PacketTable(), array("I"), array("q")
    contiguous = name not in ("mpegts", "mpeg")
    framing = framing_check_for(name.partition(",")[0], file, stream.id)
    loss = None

    def lose(cause: str) -> Loss:
        # It counts as truncation unless another packet follows.
        return loss or Loss(len(table), "truncated", cause)

    log.clear()
    try:
        for packet in all_packets(container):
            if log and (text := first_error(log, name)) and name != "mpegts":
                loss = lose(text)
            if not packet.size:
                continue
            is_video = packet.stream_index == stream.index
            if loss and loss.kind == "truncated":
                loss = Loss(loss.packet, "damaged", loss.cause)
            if packet.is_corrupt and name != "mpegts":
                loss = lose("a packet is incomplete")
            if not is_video:
                continue
            data = bytes(packet)
            position = -1 if packet.pos is None else packet.pos
            offset = _locate(file, data, position) if contiguous else -1
            contiguous = offset >= 0
            framing.advance(position)
            on_packet(data, packet.is_keyframe, offset)
            table.add(packet, offset)
            positions.append(position)
            checksums.append(zlib.crc32(data))
    except av.FFmpegError as error:
        at_end = file.tell() >= file.source.size
        loss = loss or Loss(len(table), "truncated" if at_end else "damaged", str(error.strerror))
    if not name.startswith("matroska"):  # Its demuxer reports a bad end, and junk may follow it.
        framing.advance(file.source.size)
    file.check()
    packets = table.finish(None if contiguous else checksums)
    if not contiguous:
        packets.offset[:] = positions
    losses = [loss]
    if len(packets) and not _is_complete(packets, container, stream):
        losses.append(_first_framing_loss(packets, np.array(positions, np.int64), framing.errors))
    if name == "avi":
        losses.insert(0, _avi_loss(packets, stream, file))
    elif name == "flv" and _flv_is_short(packets, container, file):
        losses.append(Loss(len(packets), "truncated", "it is shorter than its header says"))
    elif name.startswith("mov") and sum(e.size > 0 for e in stream.index_entries) > len(packets):
        losses.append(Loss(len(packets), "truncated", "a fragment lists packets that are missing"))
    loss = min(filter(None, losses), key=lambda each: each.packet, default=None)
    return packets, loss and _with_user_message(loss, container, stream, packets)


def _locate(file: SourceFile, data: bytes, position: int) -> int:
    """Where the packet's bytes lie in one piece, or -1."""
    if position < 0:
        return -1
    window = file.peek(position, position + len(data) + _LONGEST_BLOCK_HEADER)
    found = 0 if window.startswith(data) else window.find(data)  # `find` first studies the packet.
    return found if found < 0 else position + found


def _first_framing_loss(
    packets: Packets, positions: Ints, errors: list[FramingError]
) -> Loss | None:
    """The loss at the first framing error that is not just a join of two recordings."""
    reached = np.maximum.accumulate(positions)
    steps = np.diff(packets.dts)
    for found in sorted(errors, key=lambda each: each.position):
        after = int(np.searchsorted(reached, found.position - _LONGEST_PREFIX))
        at_keyframe = found.may_be_join and (packets.flags[after : after + 1] & KEY).any()
        # No time is missing at a join, though the clock may start again.
        if at_keyframe and (not after or steps[after - 1] <= 1.5 * np.median(steps)):
            continue
        # Where packets share a position, any of them may lie at the error.
        number = int(np.searchsorted(reached, reached[after - 1])) if after else 0
        return Loss(number, found.kind, found.cause)
    return None


def _avi_loss(packets: Packets, stream: VideoStream, file: SourceFile) -> Loss | None:
    """The AVI demuxer skips damage silently, but the file's own index shows it."""
    if int.from_bytes(file.peek(4, 8), "little") > file.source.size and stream.frames:
        return Loss(max(0, len(packets) - 1), "truncated", "it is shorter than its header says")
    listed = [entry.size for entry in stream.index_entries if entry.size]
    if len(listed) <= len(packets) or packets.checksum is not None:
        return None
    differs = np.flatnonzero(np.array(listed[: len(packets)]) != packets.size)
    number = int(differs[0]) if len(differs) else len(packets)
    return Loss(max(0, number - 1), "damaged", "chunks that its index lists are missing")


def _flv_is_short(packets: Packets, container: InputContainer, file: SourceFile) -> bool:
    """Whether its metadata declares both more bytes and more milliseconds than there are."""
    match = _FLV_SIZE.search(file.peek(0, 4096))
    if match is None or not len(packets):
        return False
    declared = (container.duration or 0) * 1000 // av.time_base
    size: float = struct.unpack(">d", match[1])[0]
    return size > file.source.size and declared > int(packets.dts[-1]) + 200


def _is_complete(packets: Packets, container: InputContainer, stream: VideoStream) -> bool:
    """Whether all packets that the header declares are there, so junk among them is harmless."""
    if container.format.name.startswith("mov"):
        return stream.frames >= len(packets)  # Then it has no fragments.
    return container.format.name == "avi" and 0 < stream.frames <= int(packets.dts[-1]) + 1


def _with_user_message(
    loss: Loss, container: InputContainer, stream: VideoStream, packets: Packets
) -> Loss:
    """Add the message for users, and the number of frames that the header declares missing."""
    declared = stream.frames
    if container.format.name == "avi" and len(packets) > 1:
        # Its header counts the empty chunks between frames too.
        declared = round(declared / max(1, float(np.diff(packets.dts).mean())))
    if not declared and container.duration and container.format.name != "mpegts":
        rate = stream.average_rate or stream.guessed_rate or 0
        declared = round(container.duration / av.time_base * rate)
    missing = max(declared - len(packets), int(loss.packet == len(packets)))
    kind: ErrorKind = loss.kind
    state = "the file is cut short" if kind == "truncated" else "the file is damaged"
    cause = f"{state} at or after packet {loss.packet} ({loss.cause})"
    return Loss(loss.packet, kind, cause, min(missing, 1_000_000))


_STEP = 1 << 20
_SYNC = 0x47
_TS_PACKET = 188
_TS_STRIDES = (188, 192, 204)
_HEAD = 16
_FLV_VIDEO = 9
_FLV_TAGS = (8, _FLV_VIDEO, 15, 18)
_MP4_BOXES = (
    b"ftyp styp moov moof mdat mfra sidx ssix emsg prft free skip wide meta udta uuid".split()
)
_TRAILER = 4  # An FLV tag ends with its length, without which nothing is lost.
_MATROSKA_PARENTS = {0x18538067, 0x1F43B675}  # A segment and a cluster.
_MATROSKA_LEAVES = {
    *(0x1A45DFA3, 0xEC, 0xBF),  # The file's header, padding and a checksum.
    *(0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367),
    *(0xE7, 0x5854, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF),  # What a cluster holds.
}
_CHUNK_NAME = re.compile(rb"[0-9A-Za-z _]{4}")


@dataclass(frozen=True)
class FramingError:
    position: int
    kind: ErrorKind
    cause: str
    may_be_join: bool = False
    """Two recordings that were concatenated give the same error."""


class FramingCheck:
    """Runs in step with the demuxer, while the bytes are cached. The base class checks nothing."""

    def __init__(self, file: SourceFile) -> None:
        self.errors: list[FramingError] = []
        self._file = file
        self._at = 0

    def advance(self, position: int) -> None:
        """Call this with the position of each video packet, and last with the file's size."""

    def _stop(self, position: int, kind: ErrorKind, cause: str) -> None:
        self.errors.append(FramingError(position, kind, cause))
        self._at = self._file.source.size


class _ChunkCheck(FramingCheck):
    """A file of chunks, each of which says where the next begins."""

    def __init__(self, file: SourceFile, length: Callable[[bytes], int | None]) -> None:
        super().__init__(file)
        self._length = length

    def advance(self, position: int) -> None:
        size = self._file.source.size
        while self._at < position:
            head = self._file.peek(self._at, self._at + _HEAD)
            length = self._length(head)
            if length is None and len(head) == _HEAD:
                self._stop(self._at, "damaged", "a chunk's header is damaged")
            elif head[4:8] == b"mdat" and length is not None:
                # Of media that is cut short, the fragment's table says which packets are lost.
                self._at = self._at + length if length else size
            elif length is None or self._at + length > size + _TRAILER:
                self._stop(self._at, "truncated", "the last chunk is incomplete")
            else:
                self._at = self._at + length if length else size


def _flv_length(head: bytes) -> int | None:
    if head.startswith(b"FLV"):
        return int.from_bytes(head[5:9]) + _TRAILER
    if len(head) < 12 or head[0] & 0x1F not in _FLV_TAGS or any(head[8:11]):
        return None
    size = int.from_bytes(head[1:4])
    has_no_frame_type = head[0] == _FLV_VIDEO and size and not head[11] >> 4
    return None if has_no_frame_type else 11 + size + _TRAILER


def _mp4_length(head: bytes) -> int | None:
    if head[4:8] not in _MP4_BOXES:
        return None
    size = int.from_bytes(head[:4])
    size = int.from_bytes(head[8:16]) if size == 1 else size
    return size if size >= 8 or not size else None  # Zero means to the end of the file.


def _avi_length(head: bytes) -> int | None:
    if len(head) < 8 or not _CHUNK_NAME.match(head):
        return None
    if head.startswith(b"RIFF") or (head.startswith(b"LIST") and head[8:12] in (b"movi", b"rec ")):
        return 12
    size = int.from_bytes(head[4:8], "little")
    return 8 + size + size % 2


def _matroska_length(head: bytes) -> int | None:
    # An element's ID and its size each give their own width, by their leading zeros.
    at = 9 - head[0].bit_length()
    name = int.from_bytes(head[:at])
    if at >= len(head) or not (name in _MATROSKA_PARENTS or name in _MATROSKA_LEAVES):
        return None
    width = 9 - head[at].bit_length()
    size = int.from_bytes(head[at : at + width]) & ((1 << 7 * width) - 1)
    return at + width + (0 if name in _MATROSKA_PARENTS else size)


class _MpegTsCheck(FramingCheck):
    """MPEG-TS: sync bytes, the video's packet counter, and the start of each of its payloads."""

    def __init__(self, file: SourceFile, pid: int) -> None:
        super().__init__(file)
        self._pid = pid
        self._stride = 0
        self._counter: int | None = None

    def advance(self, position: int) -> None:
        size = self._file.source.size
        if not self._stride and position >= 0:
            self._synchronise(position)
        while self._at < position and (position - self._at > _STEP or position == size):
            block = self._file.peek(self._at, self._at + _STEP // self._stride * self._stride)
            count = (len(block) + self._stride - _TS_PACKET) // self._stride
            if not count:
                self._stop(size, "truncated", "the last transport packet is incomplete")
            else:
                self._check(np.frombuffer(block.ljust(count * self._stride), np.uint8), count)

    def _synchronise(self, position: int) -> None:
        head = self._file.peek(position, position + 3 * max(_TS_STRIDES))
        # Blu-ray's 192-byte packets put their four extra bytes before the sync byte.
        for stride, skip in zip((*_TS_STRIDES, 192), (0, 4, 0, 0), strict=True):
            if set(head[skip::stride][:3]) == {_SYNC}:
                self._stride, self._at = stride, position + skip
                # What comes before the video is checked too, unless the file starts with junk.
                if self._file.peek(self._at % stride, self._at % stride + 1) == b"G":
                    self._at %= stride
                return
        self._stride = _TS_PACKET
        self._stop(position, "damaged", "transport packets are out of step")

    def _check(self, block: NDArray[np.uint8], count: int) -> None:
        rows = block[: count * self._stride].reshape(count, self._stride)
        start, self._at = self._at, self._at + count * self._stride
        pids = (rows[:, 1].astype(np.int64) & 0x1F) << 8 | rows[:, 2]
        ours = np.flatnonzero((pids == self._pid) & (rows[:, 3] & 0x10 != 0))
        broken = rows[:, 0] != _SYNC
        if len(ours):
            counters = rows[ours, 3].astype(np.int64) & 15
            steps = np.diff(
                counters, prepend=counters[0] if self._counter is None else self._counter
            )
            self._counter = int(counters[-1])
            field = np.where(rows[ours, 3] & 0x20, rows[ours, 4].astype(np.int64) + 1, 0)
            announced = (field > 1) & (rows[ours, 5] & 0x80 != 0)
            jumps = (steps % 16 > 1) & ~announced
            opens = rows[ours, 1] & 0x40 != 0
            prefix = rows[ours[:, None], np.minimum(4 + field[:, None] + np.arange(3), 187)]
            no_prefix = (prefix != (0, 0, 1)).any(axis=1) & (field < 182)
            broken[ours] |= (rows[ours, 1] & 0x80 != 0) | np.where(opens, no_prefix, jumps)
            for row in ours[jumps & opens].tolist():
                at = start + row * self._stride
                self.errors.append(
                    FramingError(at, "damaged", "transport packets are missing", True)
                )
        if broken.any():
            at = start + int(broken.argmax()) * self._stride
            self._stop(at, "damaged", "transport packets are missing or damaged")


def framing_check_for(container: str, file: SourceFile, stream_id: int) -> FramingCheck:
    if container == "mpegts":
        return _MpegTsCheck(file, stream_id)
    lengths = {
        "avi": _avi_length,
        "flv": _flv_length,
        "matroska": _matroska_length,
        "mov": _mp4_length,
    }
    return _ChunkCheck(file, lengths[container]) if container in lengths else FramingCheck(file)
