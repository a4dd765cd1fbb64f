"""VP8 (RFC 6386) and VP9 packets."""

from __future__ import annotations

from raydecode.video.bitstream.bits import Bits, Malformed
from raydecode.video.bitstream.inspector import Inspector
from raydecode.video.index import START

_VP8_START_CODE = b"\x9d\x01\x2a"
_VP9_SYNC_CODE = 0x498342


class Vp8Inspector(Inspector):
    def _inspect(self, data: bytes, is_key: bool) -> int:
        self.order += 1
        keyframe = not data[0] & 1
        if int.from_bytes(data[:3], "little") >> 5 > len(data):
            raise Malformed
        if keyframe and data[3:6] != _VP8_START_CODE:
            raise Malformed
        return self._count(data[0] >> 4 & 1) | (START if keyframe else 0)


class Vp9Inspector(Inspector):
    def _inspect(self, data: bytes, is_key: bool) -> int:
        self.order += 1
        headers = [_vp9_header(data[at : at + 8]) for at in _frame_offsets(data)]
        return self._count(sum(shown for _, shown in headers)) | (START if headers[0][0] else 0)


def _frame_offsets(data: bytes) -> list[int]:
    """Where each frame starts. A superframe lists their sizes at its end, between two markers."""
    marker = data[-1]
    count, width = (marker & 7) + 1, (marker >> 3 & 3) + 1
    index = len(data) - 2 - count * width
    if marker >> 5 != 6 or index < 0 or data[index] != marker:
        return [0]
    offsets = [0]
    for at in range(index + 1, len(data) - 1, width):
        offsets.append(offsets[-1] + int.from_bytes(data[at : at + width], "little"))
    if offsets.pop() > index:
        raise Malformed
    return offsets


def _vp9_header(head: bytes) -> tuple[bool, int]:
    """Whether a frame is a keyframe, and whether it shows a picture."""
    bits = Bits(head)
    if bits.read(2) != 2:
        raise Malformed
    if bits.read(2) == 3:
        bits.read(1)
    if bits.read(1):
        return False, 1
    keyframe, shown = not bits.read(1), bits.read(1)
    if keyframe and bits.read(25) & 0xFFFFFF != _VP9_SYNC_CODE:
        raise Malformed
    return keyframe, shown
