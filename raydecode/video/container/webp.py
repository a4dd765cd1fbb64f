"""Reads the chunks of an animated WebP (RFC 9649), which FFmpeg can't open, as packets."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from raydecode.errors import VideoError
from raydecode.storage.source import ByteSource
from raydecode.video import limits
from raydecode.video.container.demux import SourceFile, no_such_stream, still_picture
from raydecode.video.index.model import (
    KEY,
    SHOWN,
    START,
    CodecParameters,
    Loss,
    Packets,
    Stream,
    Survey,
)
from raydecode.video.picture import UNSPECIFIED

_FRAME_HEADER = 16
_ANIMATED = 2
# As in browsers, a frame that is given no duration lasts a tenth of a second.
_DEFAULT_MS = 100


def is_webp(source: ByteSource) -> bool:
    head = source.read(0, min(12, source.size))
    return head.startswith(b"RIFF") and head[8:12] == b"WEBP"


def is_animated(file: SourceFile) -> bool:
    head = file.peek(0, 21).ljust(21, b"\0")
    return head[12:16] == b"VP8X" and bool(head[20] & _ANIMATED)


def _numbers(data: bytes) -> list[int]:
    return [int.from_bytes(data[at : at + 3], "little") for at in range(0, len(data), 3)]


def survey(source: ByteSource, stream: int | None) -> Survey:
    file = SourceFile(source)
    if stream:
        raise no_such_stream(stream, [0])
    if not is_animated(file):
        raise still_picture()
    head = file.peek(0, 30).ljust(30, b"\0")
    width, height = (side + 1 for side in _numbers(head[24:30]))
    limits.check_pixels(height, width)
    rows: list[tuple[int, int, int, int]] = []
    at, end, loss = 12, 8 + int.from_bytes(head[4:8], "little"), None
    while at < end:
        chunk = file.peek(at, at + 8 + _FRAME_HEADER)
        size = int.from_bytes(chunk[4:8], "little")
        is_whole = at + 8 + size <= file.source.size
        if not is_whole and end > file.source.size:
            loss = Loss(len(rows), "truncated", f"the file is cut short at frame {len(rows)}", 1)
            break
        if not is_whole or not chunk[:3].isalnum():
            loss = Loss(len(rows), "damaged", f"the chunk at byte {at} is damaged", 1)
            break
        if chunk.startswith(b"ANMF") and size > _FRAME_HEADER:
            _, _, right, bottom, duration = _numbers(chunk[8:23])
            covers = (bottom + 1, right + 1) == (height, width)
            flags = SHOWN | (KEY | START if covers or not rows else 0)
            rows.append((at + 8, size, duration or _DEFAULT_MS, flags))
            limits.check_count(len(rows), "packets")
        at += 8 + size + size % 2
    if not rows:
        raise (
            loss.error(0) if loss else VideoError("no_video_stream", "the animation has no frames")
        )
    offset, sizes, durations, all_flags = np.array(rows, np.int64).T.copy()
    pts = np.cumsum(durations) - durations
    codec = CodecParameters("webp", "pillow", b"", 0, width, height, 0, None, 0, UNSPECIFIED)
    return Survey(
        stream=Stream("webp", 0, codec, Fraction(1, 1000), int(durations[0]) / 1000),
        packets=Packets(offset, sizes, pts, pts, all_flags.astype(np.uint16), int(durations[-1])),
        picture_size=(height, width),
        setup=b"",
        inspected=True,
        sequential_reason=loss.cause if loss else "the keyframes of webp can't be verified",
        loss=loss,
    )
