"""Lists the packets of an MP4 or MOV file from its header alone (ISO 14496-12)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from raydecode.errors import VideoError
from raydecode.storage.source import Range
from raydecode.video import limits
from raydecode.video.container import demux
from raydecode.video.container.demux import HeaderOnlyFile, PacketTable, SourceFile
from raydecode.video.index.model import CUT_OFF, HIDDEN, KEY, Ints, Packets

_MAX_BOXES = 24
_LARGEST_HEADER = 1 << 30
_LARGEST_DESCRIPTION = 1 << 20
_ENDLESS = 1 << 62


def header_only(file: SourceFile) -> HeaderOnlyFile | None:
    """The file without its media, or None if the header alone doesn't list the packets."""
    size = file.source.size
    header: tuple[int, bytes] | None = None
    media: list[Range] = []
    for kind, start, body, stop in _boxes(file.peek, 0, size):
        if kind == b"moof" and header is None and file.peek(4, 8) != b"ftyp":
            raise demux.lone_segment()
        if kind in (b"moov", b"mdat") and header is None and stop > size:
            raise VideoError(
                "truncated", f"the file ends at byte {size}, before the end of its index (moov box)"
            )
        if kind == b"moov" and stop - start <= _LARGEST_HEADER:
            header = start, file.peek(start, stop)
            if list(_find(memoryview(header[1]), b"moov", b"mvex")):
                return None
        elif kind == b"mdat":
            media.append((body, stop if header is None else _ENDLESS))
        if header and media:
            return HeaderOnlyFile(file, header, media)
    return None


def sample_descriptions(file: SourceFile) -> list[bytes]:
    """Each track's stsd box, read without the large tables around it."""
    spans = [(0, file.source.size)]
    for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd"):
        found = (
            ((body, stop) for kind, _, body, stop in _boxes(file.peek, *span) if kind == name)
            for span in spans
        )
        spans = [span for each in found for span in islice(each, None if name == b"trak" else 1)]
    return [file.peek(start, min(stop, start + _LARGEST_DESCRIPTION)) for start, stop in spans]


def is_encrypted(file: SourceFile) -> bool:
    return any(box[12:16] == b"encv" for box in sample_descriptions(file))


def sample_timing(moov: bytes, track_id: int, count: int) -> tuple[Ints, Ints] | None:
    """Each sample's duration and composition offset.

    None unless the track has ``count`` samples, one description, and at most one edit of media.
    """
    tracks = _find(memoryview(moov), b"moov", b"trak")
    named = [track for track in tracks if _track_id(track) == track_id]
    if len(named) != 1 or _media_edits(named[0]) > 1:
        return None
    descriptions, durations, delays = (
        list(_find(named[0], b"mdia", b"minf", b"stbl", kind))
        for kind in (b"stsd", b"stts", b"ctts")
    )
    if [int.from_bytes(box[4:8]) for box in descriptions] != [1] or len(durations) != 1:
        return None
    duration = _expanded(durations[0], count)
    delay = _expanded(delays[-1], count) if delays else np.zeros(count, np.int64)
    # FFmpeg corrects or ignores values that make no sense.
    if duration is None or delay is None or duration.min() < 0 or abs(delay).max() >= 1 << 28:
        return None
    return duration, delay


def _track_id(track: memoryview) -> int | None:
    for header in _find(track, b"tkhd"):
        # Version 1 of a box has 64-bit times.
        return int.from_bytes(header[20:24] if any(header[:1]) else header[12:16])
    return None


def _media_edits(track: memoryview) -> int:
    """How many edits there are, not counting an empty first one, which only delays the track."""
    count = 0
    for edits in _find(track, b"edts", b"elst"):
        first_time = edits[16:24] if any(edits[:1]) else edits[12:16]
        count += int.from_bytes(edits[4:8]) - (int.from_bytes(first_time, signed=True) == -1)
    return count


def _expanded(table: memoryview, count: int) -> Ints | None:
    """The values of a run-length table, if there are ``count`` of them."""
    runs = int.from_bytes(table[4:8])
    if not runs or len(table) != 8 + 8 * runs:
        return None
    lengths, values = np.frombuffer(table[8:], ">i4").astype(np.int64).reshape(-1, 2).T
    return np.repeat(values, lengths) if lengths.min() > 0 and lengths.sum() == count else None


def _find(data: memoryview, *path: bytes) -> Iterator[memoryview]:
    """The body of each box at the end of a path of box types."""
    if not path:
        yield data
        return
    for kind, _, body, stop in _boxes(lambda a, b: bytes(data[a:b]), 0, len(data), most=1000):
        if kind == path[0]:
            yield from _find(data[body:stop], *path[1:])


def _boxes(
    peek: Callable[[int, int], bytes], at: int, end: int, most: int = _MAX_BOXES
) -> Iterator[tuple[bytes, int, int, int]]:
    """Each box's type, its start, its body's start, and its stop."""
    for _ in range(most):
        head = peek(at, min(end, at + 16))
        if len(head) < 8:
            return
        size, body = int.from_bytes(head[:4]) or end - at, at + 8
        if size == 1:
            size, body = int.from_bytes(head[8:16]), at + 16
        if at + size < body:
            return
        yield head[4:8], at, body, at + size
        at += size


_PACKETS_TO_COMPARE = 8
_ENTRY = attrgetter("pos", "size", "timestamp", "flags")
_ENTRY_KEY, _ENTRY_DISCARD = 1, 2


def packets_from_header(
    container: InputContainer, video: VideoStream, file: HeaderOnlyFile
) -> Packets:
    demux.ignore_other_streams(container, video)
    limits.check_count(len(video.index_entries), "packets")
    demuxed = demux.video_packets(container, video)
    try:
        first = list(islice(demuxed, _PACKETS_TO_COMPARE))
        packets = _from_tables(video, file, _as_demuxed(first, file))
        if packets is None:
            packets = _as_demuxed(chain(first, demuxed), file)
    except av.FFmpegError as error:
        file.check()
        raise VideoError("damaged", f"the table of packets is damaged: {error.strerror}") from None
    file.check()
    outside = (packets.offset + packets.size > file.source.size) | (packets.offset < 0)
    packets.flags[outside] |= CUT_OFF
    return packets


def _as_demuxed(packets: Iterable[av.Packet[Any]], file: HeaderOnlyFile) -> Packets:
    table, total = PacketTable(), 0
    for packet in packets:
        table.add(packet, -1 if packet.pos is None else packet.pos)
        total += packet.size
        if total > (1 << 30) + 1000 * file.source.size:
            raise VideoError("truncated", "the header lists far more media than the file has")
    return table.finish()


def _from_tables(video: VideoStream, file: HeaderOnlyFile, first: Packets) -> Packets | None:
    """The same result as demuxing, several times faster. None unless the track is simple.

    FFmpeg's own index has all but the presentation times. ``first`` are some demuxed packets.
    """
    entries, count = video.index_entries, len(video.index_entries)
    timing = sample_timing(file.header, video.id, count)
    if timing is None or first.side_data or not 0 < len(first) <= count:
        return None
    durations, delays = timing
    table = np.fromiter(chain.from_iterable(map(_ENTRY, entries)), np.int64, 4 * count)
    offset, size, dts, bits = table.reshape(count, 4).T.copy()
    if size.min() <= 0 or (np.diff(offset) <= 0).any():
        return None
    pts = dts + delays + (first.pts[0] - first.dts[0] - delays[0])
    flags = (KEY * (bits & _ENTRY_KEY != 0) | HIDDEN * (bits & _ENTRY_DISCARD != 0)).astype(
        np.uint16
    )
    ours = np.stack([column[: len(first)] for column in (offset, size, pts, dts, flags)])
    if (ours != np.stack([first.offset, first.size, first.pts, first.dts, first.flags])).any():
        return None
    latest = np.argmax(np.where(flags & HIDDEN, pts.min(), pts))
    return Packets(offset, size, pts, dts, flags, int(durations[latest]))
