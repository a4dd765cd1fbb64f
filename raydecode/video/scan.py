"""Walks a container's packets and notes where they lie, and where the container lost some."""

from __future__ import annotations

import re
import struct
import zlib
from array import array
from collections.abc import Callable
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from raydecode.errors import ErrorKind
from raydecode.video import ffmpeg_log, limits
from raydecode.video.container import demux
from raydecode.video.files import SourceFile
from raydecode.video.framing import Break, framing_of
from raydecode.video.index import HIDDEN, KEY, NO_TIME, Ints, Loss, Packets

# The side data that changes what a decoder outputs.
_SIDE_DATA = ("new_extradata", "palette")
# In Matroska and FLV, a packet's position is that of a small header before it.
_LONGEST_BLOCK_HEADER = 32
# In Blu-ray's MPEG-TS, a packet's position is this far before its sync byte.
_LONGEST_PREFIX = 4
_FLV_SIZE = re.compile(rb"\x00\x08filesize\x00(.{8})", re.DOTALL)


class PacketTable:
    """Collects packets as a demuxer gives them."""

    def __init__(self) -> None:
        self._numbers = array("q")
        self._flags = array("H")
        self._side_data: dict[int, dict[str, bytes]] = {}
        self._latest = NO_TIME
        self._last_duration = 0

    def __len__(self) -> int:
        return len(self._flags)

    def add(self, packet: av.Packet[Any], offset: int) -> None:
        pts, dts = packet.pts, packet.dts
        pts, dts = NO_TIME if pts is None else pts, NO_TIME if dts is None else dts
        for extra in packet.iter_sidedata():
            if extra.data_type in _SIDE_DATA:
                self._side_data.setdefault(len(self), {})[extra.data_type] = bytes(extra)
        hidden = packet.is_discard
        if pts >= self._latest and not hidden:
            self._latest, self._last_duration = pts, packet.duration or 0
        self._numbers.extend((offset, packet.size, pts, dts))
        self._flags.append(KEY * packet.is_keyframe | HIDDEN * hidden)
        if len(self._flags) > limits.MAX_PACKETS:
            limits.check_count(len(self), "packets")

    def finish(self, checksum: array[int] | None = None) -> Packets:
        offset, size, pts, dts = np.array(self._numbers, np.int64).reshape(-1, 4).T.copy()
        return Packets(
            offset,
            size,
            pts,
            dts,
            np.array(self._flags, np.uint16),
            self._last_duration,
            None if checksum is None else np.array(checksum, np.uint32),
            self._side_data,
        )


def scan(
    container: InputContainer,
    stream: VideoStream,
    file: SourceFile,
    log: list[ffmpeg_log.Message],
    see: Callable[[bytes, bool, int], None],
) -> tuple[Packets, Loss | None]:
    """Read every packet. ``see`` gets its bytes, its keyframe flag, and its offset or -1."""
    name = container.format.name
    table, checksums, positions = PacketTable(), array("I"), array("q")
    contiguous = name not in ("mpegts", "mpeg")
    framing = framing_of(name.partition(",")[0], file, stream.id)
    loss = None

    def lose(cause: str) -> Loss:
        # Until something more is read, the trouble may be the end of the file.
        return loss or Loss(len(table), "truncated", cause)

    log.clear()
    try:
        for packet in demux(container):
            if log and (text := ffmpeg_log.first_error(log, name)) and name != "mpegts":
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
            see(data, packet.is_keyframe, offset)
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
        losses.append(_first_break(packets, np.array(positions, np.int64), framing.breaks))
    if name == "avi":
        losses.insert(0, _avi_loss(packets, stream, file))
    elif name == "flv" and _flv_is_short(packets, container, file):
        losses.append(Loss(len(packets), "truncated", "it is shorter than its header says"))
    elif name.startswith("mov") and sum(e.size > 0 for e in stream.index_entries) > len(packets):
        losses.append(Loss(len(packets), "truncated", "a fragment lists packets that are missing"))
    loss = min(filter(None, losses), key=lambda each: each.packet, default=None)
    return packets, loss and _explained(loss, container, stream, packets)


def _locate(file: SourceFile, data: bytes, position: int) -> int:
    """Where the packet's bytes lie in one piece, or -1."""
    if position < 0:
        return -1
    found = file.peek(position, position + len(data) + _LONGEST_BLOCK_HEADER).find(data)
    return found if found < 0 else position + found


def _first_break(packets: Packets, positions: Ints, breaks: list[Break]) -> Loss | None:
    """The loss at the first break that is more than a join, from the packet that it may touch."""
    reached = np.maximum.accumulate(positions)
    steps = np.diff(packets.dts)
    for found in sorted(breaks, key=lambda each: each.position):
        after = int(np.searchsorted(reached, found.position - _LONGEST_PREFIX))
        at_keyframe = found.may_be_join and (packets.flags[after : after + 1] & KEY).any()
        # No time is missing at a join, though the clock may start again.
        if at_keyframe and (not after or steps[after - 1] <= 1.5 * np.median(steps)):
            continue
        # Where packets share a position, any of them may lie at the break.
        number = int(np.searchsorted(reached, reached[after - 1])) if after else 0
        return Loss(number, found.kind, found.cause)
    return None


def _avi_loss(packets: Packets, stream: VideoStream, file: SourceFile) -> Loss | None:
    """The AVI demuxer steps over damage without a word, but the file's own index shows it."""
    if int.from_bytes(file.peek(4, 8), "little") > file.source.size and stream.frames:
        return Loss(max(0, len(packets) - 1), "truncated", "it is shorter than its header says")
    listed = [entry.size for entry in stream.index_entries if entry.size]
    if len(listed) <= len(packets) or packets.checksum is not None:
        return None
    differs = np.flatnonzero(np.array(listed[: len(packets)]) != packets.size)
    number = int(differs[0]) if len(differs) else len(packets)
    return Loss(max(0, number - 1), "damaged", "chunks that its index lists are missing")


def _flv_is_short(packets: Packets, container: InputContainer, file: SourceFile) -> bool:
    """Whether its metadata promises both more bytes and more milliseconds than there are."""
    declared = _FLV_SIZE.search(file.peek(0, 4096))
    if declared is None or not len(packets):
        return False
    promised = (container.duration or 0) * 1000 // av.time_base
    size: float = struct.unpack(">d", declared[1])[0]
    return size > file.source.size and promised > int(packets.dts[-1]) + 200


def _is_complete(packets: Packets, container: InputContainer, stream: VideoStream) -> bool:
    """Whether the header vouches for the packets, so that junk between or after them is no loss."""
    if container.format.name.startswith("mov"):
        return stream.frames >= len(packets)  # Then it has no fragments.
    return container.format.name == "avi" and 0 < stream.frames <= int(packets.dts[-1]) + 1


def _explained(
    loss: Loss, container: InputContainer, stream: VideoStream, packets: Packets
) -> Loss:
    """Word a loss for users, and count the frames that the header promised."""
    promised = stream.frames
    if not promised and container.duration and container.format.name != "mpegts":
        rate = stream.average_rate or stream.guessed_rate or 0
        promised = round(container.duration / av.time_base * rate)
    missing = max(promised - len(packets), int(loss.packet == len(packets)))
    kind: ErrorKind = loss.kind
    state = "the file is cut short" if kind == "truncated" else "the file is damaged"
    cause = f"{state} at or after packet {loss.packet} ({loss.cause})"
    return Loss(loss.packet, kind, cause, min(missing, 1_000_000))
