"""Parses H.264 packet headers (ITU-T H.264, section 7.3)."""

import re
from contextlib import suppress
from dataclasses import dataclass

from raydecode.video.bitstream.base import (
    FILM_GRAIN_SEI,
    Bits,
    Malformed,
    NalInspector,
    bits_at,
    read_crop,
    read_units,
    sei_messages,
)
from raydecode.video.index.model import DISPOSABLE, START, CodecParameters

_SLICE, _IDR, _SEI, _SPS, _PPS, _DELIMITER, _FILLER = 1, 5, 6, 7, 8, 9, 12
_HEADERS = (*range(_SEI, 14), 15)
"""The units that may make up a packet with no picture."""
_USER_DATA_SEI, _RECOVERY_POINT_SEI = 5, 6
_HIGH_PROFILES = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 144, 244}
_CUSTOM_ASPECT = 255
_X264_BUILD = re.compile(rb"x264 - core \d+")


@dataclass(frozen=True)
class _Sps:
    plane_bits: int
    number_bits: int
    """These two are of the slice header's colour plane and frame number."""
    allows_gaps: bool
    order_bits: int
    """Zero if the slice header has no picture order count."""
    frames_only: bool


class H264Inspector(NalInspector):
    _slice_bytes = frozenset(byte for byte in range(128) if byte & 31 in (_SLICE, _IDR))
    _sei_bytes = frozenset(range(_SEI, 128, 32))

    def __init__(self, codec: CodecParameters) -> None:
        self._sps: dict[int, _Sps] = {}
        self._pps: dict[int, int] = {}
        self._next_number = 0
        super().__init__(codec)

    def _read_record(self, record: bytes) -> list[bytes]:
        self._length_size = (record[4] & 3) + 1
        units: list[bytes] = []
        at = read_units(record, 6, record[5] & 31, units)
        read_units(record, at + 1, record[at], units)
        return units

    def _inspect(self, data: bytes, is_key: bool) -> int:
        pictures = first_slice = 0
        disposable = True
        idr = recovers = intra = False
        spans = self._split(data)
        for start, stop in spans:
            kind = data[start] & 0x9F
            if kind in (_SLICE, _IDR):
                first_slice = first_slice or start
                disposable = disposable and not data[start] & 0x60
                if data[start + 1] & 0x80:
                    idr = kind == _IDR
                    is_frame, intra = self._slice_header(data, start, stop)
                    pictures += 1 if is_frame else 2
            elif kind == _SEI:
                recovers = self._sei(data[start:stop]) or recovers
            elif kind == _DELIMITER:
                self._check_delimiter(data[start:stop])
            elif kind != _FILLER:
                disposable = False
                self._in_band(data[start:stop])
        self._check_zero_runs(data, first_slice)
        if not pictures and (
            not spans or any(data[start] & 0x9F not in _HEADERS for start, _ in spans)
        ):
            raise Malformed
        flags = self._count(pictures)
        if pictures and idr:
            return flags | START
        if pictures and recovers and intra:
            return flags | self._open_start()
        if pictures == 1:
            flags |= self._hidden_if_cut_off()
        return flags | DISPOSABLE if disposable and pictures == 1 else flags

    def _slice_header(self, data: bytes, start: int, stop: int) -> tuple[bool, bool]:
        """Set ``order``. Returns whether the picture is a whole frame, and whether it is intra."""
        bits = bits_at(data, start + 1, min(stop, start + 20))
        bits.read(1)
        slice_type = bits.golomb()
        if slice_type > 9:
            raise Malformed
        sps = self._sps.get(self._pps.get(bits.golomb(), -1))
        if sps is None:
            self._lacks_parameters()
            return False, False
        bits.read(sps.plane_bits)
        number = bits.read(sps.number_bits)
        self.follows_gap = number != self._next_number and not sps.allows_gaps
        self._next_number = (number + bool(data[start] & 0x60)) % (1 << sps.number_bits)
        if not sps.frames_only and bits.read(1):
            self._rule_out_seeking("frames are coded as separate fields")
            return False, False
        idr = data[start] & 31 == _IDR
        if idr:
            bits.golomb()
        if sps.order_bits:
            anchors = bool(data[start] & 0x60)
            self._set_order(bits.read(sps.order_bits), sps.order_bits, resets=idr, anchors=anchors)
        else:
            self.order += 1
            if slice_type % 5 == 1 and self.may_reorder:
                self._rule_out_seeking(
                    "B-frames have no picture order count to check timestamps against"
                )
        return True, slice_type % 5 == 2

    def _sei(self, unit: bytes) -> bool:
        """Whether the unit makes its picture an exact, immediate recovery point."""
        recovers = False
        for kind, body in sei_messages(unit[1:]):
            if kind == _RECOVERY_POINT_SEI and body:
                # The bits are: zero frames to recover, and an exact match.
                recovers = body[0] >> 6 == 3
                if not body[0] >> 7:
                    self._rule_out_seeking(
                        "keyframes are only gradual recovery points (intra refresh)"
                    )
            elif kind == _USER_DATA_SEI and (build := _X264_BUILD.match(body, 16)):
                # FFmpeg works around the bugs of the x264 build that it reads here.
                self._remember("x264", unit, build[0])
            elif kind == FILM_GRAIN_SEI:
                self._rule_out_seeking("film grain settings carry over between packets")
        return recovers

    def _parameter_set(self, unit: bytes) -> None:
        kind = unit[0] & 0x9F
        if kind == _SPS:
            self._remember((kind, self._read_sps(bits_at(unit, 1, 2048))), unit)
        elif kind == _PPS:
            bits = bits_at(unit, 1, 16)
            number = bits.golomb()
            self._pps[number] = bits.golomb()
            self._remember((kind, number), unit)

    def _read_sps(self, bits: Bits) -> int:
        profile = bits.read(24) >> 16
        number = bits.golomb()
        chroma, planes = 1, 0
        if profile in _HIGH_PROFILES:
            chroma = bits.golomb()
            planes = bits.read(1) if chroma == 3 else 0
            bits.golomb(), bits.golomb(), bits.read(1)
            if bits.read(1):
                for matrix in range(12 if chroma == 3 else 8):
                    _skip_scaling_list(bits, 16 if matrix < 6 else 64)
        frame_number_bits = bits.golomb() + 4
        order_type = bits.golomb()
        order_bits = bits.golomb() + 4 if order_type == 0 else 0
        if order_type == 1:
            bits.read(1), bits.golomb(), bits.golomb()
            for _ in range(bits.golomb()):
                bits.golomb()
        bits.golomb()
        allows_gaps = bool(bits.read(1))
        width, height = 16 * (bits.golomb() + 1), 16 * (bits.golomb() + 1)
        frames_only = bool(bits.read(1))
        bits.read(1 if frames_only else 2)
        left, right, top, bottom = read_crop(bits, chroma)
        height, width = (height - top - bottom) * (1 if frames_only else 2), width - left - right
        if max(frame_number_bits, order_bits) > 16:
            raise Malformed
        # FFmpeg takes the container's size if that only cuts into the last macroblocks.
        sides = (self.codec.height, height), (self.codec.width, width)
        if not (left or top) and all((ours - 1) // 16 * 16 < its <= ours for its, ours in sides):
            height, width = self.codec.height, self.codec.width
        self._note_size(height, width, left)
        self.may_reorder = order_type != 2
        self._sps[number] = _Sps(
            2 * planes, frame_number_bits, allows_gaps, order_bits, frames_only
        )
        with suppress(Malformed):  # Decoders put up with usability information that is cut short.
            self.transfer = _read_transfer(bits)
        return number


def _read_transfer(bits: Bits) -> int | None:
    """The transfer characteristics, from the usability information that ends an SPS (E.1.1)."""
    if not bits.read(1):
        return None
    if bits.read(1) and bits.read(8) == _CUSTOM_ASPECT:
        bits.read(32)
    bits.read(bits.read(1))  # Overscan.
    has_colors = bits.read(1) and bits.read(5) & 1
    return bits.read(16) & 0xFF if has_colors else None


def _skip_scaling_list(bits: Bits, size: int) -> None:
    if bits.read(1):
        scale = 8
        for _ in range(size):
            scale = (scale + bits.signed_golomb()) % 256
            if not scale:
                break
