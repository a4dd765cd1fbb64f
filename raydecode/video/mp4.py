"""Finds the header of an MP4 or MOV file among its top-level boxes."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from raydecode.errors import VideoError
from raydecode.storage.source import Range
from raydecode.video.files import HollowFile, SourceFile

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
            if _is_fragmented(header[1], body - start):
                return None
        elif kind == b"mdat":
            media.append((body, stop if header is None else _ENDLESS))
        if header and media:
            return HollowFile(file.source, header, media)
    return None


def _is_fragmented(moov: bytes, body: int) -> bool:
    children = _boxes(lambda start, stop: moov[start:stop], body, len(moov), most=1000)
    return any(kind == b"mvex" for kind, *_ in children)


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
