"""Walks a container's packets and notes where they lie, and where the container lost some."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Callable

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from raydecode.errors import ErrorKind
from raydecode.video import ffmpeg_log, limits
from raydecode.video.files import SourceFile
from raydecode.video.index import HIDDEN, KEY, NO_TIME, Loss, Packets

# The side data that changes what a decoder outputs.
_SIDE_DATA = ("new_extradata", "palette")
# In Matroska and FLV, a packet's position is that of a small header before it.
_LONGEST_BLOCK_HEADER = 32
_TS_PACKET_SIZES = (188, 192, 204)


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

    def add(self, packet: av.Packet, offset: int) -> None:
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
    corrupt: list[int] = []
    loss = None

    def lose(cause: str) -> Loss:
        # Until something more is read, the trouble may be the end of the file.
        return loss or Loss(len(table), "truncated", cause)

    log.clear()
    try:
        for packet in container.demux():
            if log and (text := ffmpeg_log.first_error(log, name)) and name != "mpegts":
                loss = lose(text)
            if not packet.size:
                continue
            is_video = packet.stream_index == stream.index
            if loss and loss.kind == "truncated":
                loss = Loss(loss.packet, "damaged", loss.cause)
            if packet.is_corrupt and name != "mpegts":
                loss = lose("a packet is incomplete")
            elif packet.is_corrupt and is_video:
                corrupt.append(len(table))
            if not is_video:
                continue
            data = bytes(packet)
            position = -1 if packet.pos is None else packet.pos
            offset = _locate(file, data, position) if contiguous else -1
            contiguous = offset >= 0
            see(data, packet.is_keyframe, offset)
            table.add(packet, offset)
            positions.append(position)
            checksums.append(zlib.crc32(data))
    except av.FFmpegError as error:
        at_end = file.tell() >= file.source.size
        loss = loss or Loss(len(table), "truncated" if at_end else "damaged", str(error.strerror))
    file.check()
    packets = table.finish(None if contiguous else checksums)
    if not contiguous:
        packets.offset[:] = positions
    if name == "mpegts":
        loss = _transport_loss(packets, corrupt, file) or loss
    elif name == "avi":
        loss = _avi_loss(packets, stream, file) or loss
    return packets, loss and _explained(loss, container, stream, packets)


def _locate(file: SourceFile, data: bytes, position: int) -> int:
    """Where the packet's bytes lie in one piece, or -1."""
    if position < 0:
        return -1
    found = file.peek(position, position + len(data) + _LONGEST_BLOCK_HEADER).find(data)
    return found if found < 0 else position + found


def _transport_loss(packets: Packets, corrupt: list[int], file: SourceFile) -> Loss | None:
    """MPEG-TS flags a jump in its packet counter, which two joined recordings also have."""
    for number in corrupt:
        near = slice(number, number + 3)
        steps = np.diff(packets.dts[max(0, number - 1) : number + 3])
        usual = np.median(np.diff(packets.dts)) if len(packets) > 1 else 0
        is_join = (packets.flags[near][1:] & KEY).any() and not (steps > 1.5 * usual).any()
        if not is_join:
            return Loss(number, "damaged", "transport packets are missing")
    tail = file.peek(max(0, file.source.size - 2 * max(_TS_PACKET_SIZES)), file.source.size)
    # Blu-ray's 192-byte packets put their four extra bytes before the sync byte.
    for step, last in zip(_TS_PACKET_SIZES, (188, 188, 204), strict=True):
        if tail[-last:][:1] == tail[-last - step :][:1] == b"G":
            return None
    return Loss(max(0, len(packets) - 1), "truncated", "the last transport packet is incomplete")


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
