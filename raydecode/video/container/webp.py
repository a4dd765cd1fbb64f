"""Animated WebP (RFC 9649), which FFmpeg can't decode.

Each ANMF chunk is a packet. Pillow decodes its picture, which is then drawn on the canvas.
"""

from __future__ import annotations

import io
import zlib
from fractions import Fraction

import av
import numpy as np

from raydecode.errors import VideoError
from raydecode.video import limits
from raydecode.video.container.demux import SourceFile, still_picture
from raydecode.video.decode.backends.errors import DecodeError
from raydecode.video.index.model import (
    KEY,
    SHOWN,
    START,
    CodecParameters,
    Loss,
    Packets,
    SideData,
    Stream,
    Survey,
)
from raydecode.video.picture import Colors, Picture, Pixels, RawPicture

_FRAME_HEADER = 16
_DISPOSES, _REPLACES = 1, 2
_ANIMATED, _HAS_ALPHA = 2, 16
_UNSPECIFIED = 2
# As in browsers, a frame that is given no duration lasts a tenth of a second.
_DEFAULT_MS = 100


def is_webp(head: bytes) -> bool:
    return head.startswith(b"RIFF") and head[8:12] == b"WEBP"


def is_animated(file: SourceFile) -> bool:
    head = file.peek(0, 21).ljust(21, b"\0")
    return head[12:16] == b"VP8X" and bool(head[20] & _ANIMATED)


def _numbers(data: bytes) -> list[int]:
    return [int.from_bytes(data[at : at + 3], "little") for at in range(0, len(data), 3)]


def survey(file: SourceFile) -> Survey:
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
    codec = CodecParameters("webp", "pillow", b"", 0, width, height, 0, None, 0, _UNSPECIFIED)
    return Survey(
        stream=Stream("webp", 0, codec, Fraction(1, 1000), int(durations[0]) / 1000),
        packets=Packets(offset, sizes, pts, pts, all_flags.astype(np.uint16), int(durations[-1])),
        picture_size=(height, width),
        setup=b"",
        inspected=True,
        sequential_reason=loss.cause if loss else "the keyframes of webp can't be verified",
        loss=loss,
    )


class _Picture(RawPicture):
    bit_depth, colors = 8, Colors()

    def __init__(self, packet: int, rgba: Pixels) -> None:
        self.packet = packet
        self.shape = rgba.shape[0], rgba.shape[1]
        self._rgba = rgba

    def checksum(self) -> int:
        return zlib.crc32(self.to_rgb().data)

    def to_rgb(self) -> Pixels:
        return self._rgba[..., :3].copy()

    def yuv_planes(self) -> None:
        return None

    def as_frame(self) -> av.VideoFrame:
        return av.VideoFrame.from_ndarray(self._rgba, "rgba")


class WebpDecoder:
    def __init__(self, stream: Stream) -> None:
        from PIL import Image

        self._canvas = Image.new("RGBA", (stream.codec.width, stream.codec.height))

    def decode(self, data: bytes, number: int, side_data: SideData, is_key: bool) -> list[Picture]:
        from PIL import Image

        x, y, right, bottom = _numbers(data[:12])
        box = 2 * x, 2 * y, 2 * x + right + 1, 2 * y + bottom + 1
        if box[2] > self._canvas.width or box[3] > self._canvas.height:
            raise DecodeError("its picture lies outside the canvas")
        header = b"WEBPVP8X\x0a\0\0\0" + _HAS_ALPHA.to_bytes(4, "little") + data[6:12]
        still = header + data[_FRAME_HEADER:]
        try:
            file = io.BytesIO(b"RIFF" + len(still).to_bytes(4, "little") + still)
            image = Image.open(file, formats=["WEBP"]).convert("RGBA")
        except (OSError, EOFError) as error:
            raise DecodeError(str(error)) from None
        if data[15] & _REPLACES or not number:
            self._canvas.paste(image, box)
        else:
            self._canvas.alpha_composite(image, box[:2])
        picture = _Picture(number, np.asarray(self._canvas))
        if data[15] & _DISPOSES:
            self._canvas.paste((0, 0, 0, 0), box)
        return [picture]

    def finish(self) -> list[Picture]:
        self._canvas.paste((0, 0, 0, 0), (0, 0, *self._canvas.size))
        return []
