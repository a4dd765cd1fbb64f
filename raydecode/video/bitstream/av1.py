"""AV1 packets (AV1 bitstream specification, section 5)."""

from __future__ import annotations

from collections.abc import Iterator

from raydecode.video.bitstream.bits import Malformed
from raydecode.video.bitstream.inspector import Inspector
from raydecode.video.index import START

SEQUENCE_HEADER, FRAME_HEADER, TILE_GROUP, FRAME = 1, 3, 4, 6


def obus(data: bytes) -> Iterator[tuple[int, int, int, int]]:
    """Each unit's type, its start, its payload's start, and its stop."""
    at, end = 0, len(data)
    while at < end:
        start, header = at, data[at]
        if header & 0x80:
            raise Malformed
        at += 2 if header & 4 else 1
        size = end - at
        if header & 2:
            size = shift = 0
            while data[at] & 0x80 and shift < 56:
                size, shift, at = size | (data[at] & 0x7F) << shift, shift + 7, at + 1
            size, at = size | data[at] << shift, at + 1
        if size < 0 or at + size > end:
            raise Malformed
        yield header >> 3, start, at, at + size
        at += size


class Av1Inspector(Inspector):
    def _inspect(self, data: bytes, is_key: bool) -> int:
        self.order += 1
        flags = frames = shown = 0
        has_sequence = has_reserved = False
        for kind, _, payload, _ in obus(data):
            if kind == SEQUENCE_HEADER:
                has_sequence = True
                if data[payload] & 8:
                    self._doubt("the stream has the reduced headers of a still picture")
            elif kind in (FRAME, FRAME_HEADER):
                # The bits are show_existing_frame, two of frame_type, and show_frame.
                head = data[payload] >> 4
                shown += bool(head & 0b1001)
                # A flushed decoder forgets the sequence header, so a start must carry one.
                if head == 0b0001 and has_sequence and not frames:
                    flags = START
                frames += 1
            elif not kind or 8 < kind < 15:
                has_reserved = True
        if not shown and (has_reserved or not (frames or has_sequence)):
            raise Malformed
        return flags | self._count(shown)
