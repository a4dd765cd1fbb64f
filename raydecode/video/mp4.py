"""Finds the header of an MP4 or MOV file, and reads a track's timing from it (ISO 14496-12)."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from raydecode.errors import VideoError
from raydecode.storage.source import Range
from raydecode.video.files import HollowFile, SourceFile
from raydecode.video.index import Ints

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide", b"styp", b"pnot")
_MOST_BOXES = 24
_LARGEST_HEADER = 1 << 30
_ENDLESS = 1 << 62


def is_mp4(head: bytes) -> bool:
    return head[4:8] in _FIRST_BOXES


def hollowed(file: SourceFile) -> HollowFile | None:
    """The file without its media, or None if the header alone doesn't list the packets."""
    size = file.source.size
    header: tuple[int, bytes] | None = None
    media: list[Range] = []
    for kind, start, body, stop in _boxes(file.peek, 0, size):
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
            return HollowFile(file.source, header, media)
    return None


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
    peek: Callable[[int, int], bytes], at: int, end: int, most: int = _MOST_BOXES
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
