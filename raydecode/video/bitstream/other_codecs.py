"""Parses MPEG-1, MPEG-2, MPEG-4 part 2, MS-MPEG4, VP8 and VP9, with fallbacks for other codecs."""

import re
from contextlib import suppress

from raydecode.video.bitstream.base import Bits, Inspector, Malformed, check_zero_runs
from raydecode.video.index.model import DISPOSABLE, OPEN, RESTARTS, SHOWN, START, CodecParameters

_PICTURE, _SEQUENCE, _EXTENSION = b"\0\0\1\0", b"\0\0\1\xb3", b"\0\0\1\xb5"
_VOP = b"\0\0\1\xb6"
_VOP_OR_GROUP = re.compile(rb"\x00\x00\x01[\xb3\xb6]")
_VIDEO_LAYER = re.compile(rb"\x00\x00\x01[\x20-\x2f]")
_PLACEHOLDER_BYTES = 12
_STUDIO_TYPES = (14, 15)


class _AnchoredInspector(Inspector):
    """B-frames are shown before the I- or P-frame that precedes them in the file."""

    def __init__(self, codec: CodecParameters) -> None:
        super().__init__(codec)
        self.may_reorder = True
        self._anchor = 0
        self._between = 0

    def _set_order(self, is_b_frame: bool) -> None:
        if is_b_frame:
            self._between += 1
            self.order = self._between
        else:
            self._between = self._anchor
            self.order = self._anchor = self._anchor + (1 << 20)


class Mpeg2Inspector(_AnchoredInspector):
    def __init__(self, codec: CodecParameters) -> None:
        super().__init__(codec)
        self._format = self._format_in(codec.extradata)

    @staticmethod
    def _format_in(headers: bytes) -> bytes:
        """The size, aspect ratio and rate, and the extension's profile, scan and chroma format."""
        _, found, rest = headers.partition(_SEQUENCE)
        return rest[:4] + rest.partition(_EXTENSION)[2][:2] if found else b""

    def _inspect(self, data: bytes, is_key: bool) -> int:
        check_zero_runs(data)
        at = data.find(_PICTURE)
        if at < 0:
            if b"\0\0\1" not in data:
                raise Malformed
            return self._count(0)
        coding_type = data[at + 5] >> 3 & 7
        self._set_order(coding_type == 3)
        # A sequence header resets the quantiser matrices, which pictures may have changed.
        starts = coding_type == 1 and _SEQUENCE in data[:at]
        flags = self._count(data.count(_PICTURE)) | (START | OPEN if starts else 0)
        if found := self._format_in(data[:at]):
            if self._format and found != self._format and not self._is_first:
                self._rule_out_seeking("new codec parameters arrive mid-stream")
                flags |= RESTARTS
            self._format = found
        return flags


class Mpeg4Inspector(_AnchoredInspector):
    def __init__(self, codec: CodecParameters) -> None:
        super().__init__(codec)
        self.needs_first_packet = True
        self._read_layer(codec.extradata)

    def _read_layer(self, headers: bytes) -> None:
        """Take the size from a video object layer (ISO 14496-2, 6.2.3), if it is a plain one."""
        if not (layer := _VIDEO_LAYER.search(headers)):
            return
        bits = Bits(headers[layer.end() : layer.end() + 32])
        with suppress(Malformed):
            if bits.read(9) & 0xFF in _STUDIO_TYPES:
                return
            bits.read(7 * bits.read(1))  # A version and a priority.
            bits.read(16 if bits.read(4) == 15 else 0)  # The pixels' aspect ratio.
            if bits.read(1):
                bits.read(79 * (bits.read(4) & 1))  # The buffer's parameters.
            if bits.read(3) == 1:  # A rectangle, and a marker bit.
                ticks = bits.read(17) >> 1
                bits.read(max(1, (ticks - 1).bit_length()) * bits.read(1))  # A fixed rate.
                width, height = bits.read(14) & 0x1FFF, bits.read(14) & 0x1FFF
                self._note_size(height, width)

    def _inspect(self, data: bytes, is_key: bool) -> int:
        first = _VOP_OR_GROUP.search(data)
        at = data.find(_VOP)
        if first is None or at < 0:
            if len(data) > _PLACEHOLDER_BYTES and not (
                data.startswith(b"\0\0\1") and _VIDEO_LAYER.search(data)
            ):
                raise Malformed
            return self._count(0)
        headers = data[: first.start()]
        if self._is_first:
            # These name the encoder, whose bugs FFmpeg works around.
            self.setup = headers
            self._read_layer(headers)
        elif headers and headers not in self.setup and headers not in self.codec.extradata:
            self._rule_out_seeking("new codec parameters arrive mid-stream")
        coding_type = data[at + 4] >> 6
        self._set_order(coding_type == 2)
        if len(data) - at <= _PLACEHOLDER_BYTES:
            return self._count(0)
        return self._count(data.count(_VOP)) | (START | OPEN if coding_type == 0 else 0)


class MsMpeg4Inspector(Inspector):
    """For MS-MPEG4 v2, v3 (DivX 3) and WMV 7, which have only I- and P-frames."""

    def _inspect(self, data: bytes, is_key: bool) -> int:
        self.order += 1
        if len(data) <= _PLACEHOLDER_BYTES:
            return self._count(0)
        coding_type, quantiser = data[0] >> 6, data[0] >> 1 & 31
        if coding_type > 1 or not quantiser:
            raise Malformed
        if coding_type == 0 and data.endswith(b"\0\0\0"):
            # FFmpeg then misses the rounding mode at its end, and keeps an earlier keyframe's.
            self._rule_out_seeking("a keyframe is padded")
        return self._count(1) | (START if coding_type == 0 else 0)


class IntraInspector(Inspector):
    """For codecs in which every packet is a keyframe."""

    is_compressed = False

    def _inspect(self, data: bytes, is_key: bool) -> int:
        self.order += 1
        return START | DISPOSABLE | SHOWN


class OpaqueInspector(Inspector):
    """For codecs that have no parser here, which take the sequential path."""

    is_compressed = False

    def __init__(self, codec: CodecParameters) -> None:
        super().__init__(codec)
        self._rule_out_seeking(f"the keyframes of {codec.name} can't be verified")

    def _inspect(self, data: bytes, is_key: bool) -> int:
        self.order += 1
        return START if is_key else 0


_VP8_START_CODE = b"\x9d\x01\x2a"
_VP9_SYNC_CODE = 0x498342
_VP9_RGB = 7


class Vp8Inspector(Inspector):
    def _inspect(self, data: bytes, is_key: bool) -> int:
        self.order += 1
        keyframe = not data[0] & 1
        if int.from_bytes(data[:3], "little") >> 5 > len(data):
            raise Malformed
        if keyframe and data[3:6] != _VP8_START_CODE:
            raise Malformed
        if keyframe:
            width, height = (int.from_bytes(data[at : at + 2], "little") & 0x3FFF for at in (6, 8))
            self._note_size(height, width)
        return self._count(data[0] >> 4 & 1) | (START if keyframe else 0)


class Vp9Inspector(Inspector):
    def _inspect(self, data: bytes, is_key: bool) -> int:
        self.order += 1
        headers = [_vp9_header(data[at : at + 8]) for at in _frame_offsets(data)]
        if headers[0][0] and self.picture_size is None:
            self._note_size(*_vp9_size(data[:16]))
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


def _vp9_size(keyframe: bytes) -> tuple[int, int]:
    bits = Bits(keyframe)
    _, is_odd, is_deep = bits.read(2), bits.read(1), bits.read(1)  # The profile's two bits.
    bits.read((is_odd & is_deep) + 28 + is_deep)
    bits.read(is_odd if bits.read(3) == _VP9_RGB else 1 + 3 * is_odd)
    width, height = bits.read(16) + 1, bits.read(16) + 1
    return height, width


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
