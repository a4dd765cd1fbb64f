"""Parses HEVC packet headers (ITU-T H.265, section 7.3)."""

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

_LEADING, _SKIPPED_LEADING = range(6, 10), (8, 9)
_BLA, _IDR, _CRA = range(16, 19), (19, 20), 21
_VPS, _SPS, _PPS, _DELIMITER, _END_OF_SEQUENCE, _END_OF_STREAM = range(32, 38)
_PREFIX_SEI = 39
_HEADERS = range(_VPS, 41)
"""The units that may make up a packet with no picture."""


@dataclass(frozen=True)
class _Sps:
    top_layer: int
    plane_bits: int
    order_bits: int


@dataclass(frozen=True)
class _Pps:
    sps: int
    has_output_flag: bool
    extra_bits: int


class HevcInspector(NalInspector):
    _slice_bytes = frozenset(range(2 * _VPS))
    _sei_bytes = frozenset(range(2 * _PREFIX_SEI, 2 * _PREFIX_SEI + 4))

    def __init__(self, codec: CodecParameters) -> None:
        self._sps: dict[int, _Sps] = {}
        self._pps: dict[int, _Pps] = {}
        self._sequence_ended = False
        super().__init__(codec)

    def _read_record(self, record: bytes) -> list[bytes]:
        self._length_size = (record[21] & 3) + 1
        units: list[bytes] = []
        at = 23
        for _ in range(record[22]):
            at = read_units(record, at + 3, int.from_bytes(record[at + 1 : at + 3]), units)
        return units

    def _inspect(self, data: bytes, is_key: bool) -> int:
        flags = pictures = first_slice = 0
        kept = False
        spans = self._split(data)
        for start, stop in spans:
            kind = data[start] >> 1
            if data[start] & 0x81 or data[start + 1] >> 3:
                kept = True  # Another layer, such as alpha or a second view.
            elif kind < _VPS:
                first_slice = first_slice or start
                if data[start + 2] & 0x80:
                    pictures += 1
                    flags = self._slice_header(kind, data, start, stop)
            elif kind in (_VPS, _SPS, _PPS):
                kept = True
                self._in_band(data[start:stop])
            elif kind in (_END_OF_SEQUENCE, _END_OF_STREAM):
                kept = self._sequence_ended = True
            elif kind == _DELIMITER:
                self._check_delimiter(data[start:stop])
            elif kind == _PREFIX_SEI:
                self._sei(data[start:stop])
        self._check_zero_runs(data, first_slice)
        if not pictures and (
            not spans or any(data[start] >> 1 not in _HEADERS for start, _ in spans)
        ):
            raise Malformed
        if kept or pictures != 1:
            flags &= ~DISPOSABLE
        return flags | self._count(pictures)

    def _slice_header(self, kind: int, data: bytes, start: int, stop: int) -> int:
        bits = bits_at(data, start + 2, min(stop, start + 20))
        bits.read(1)
        random_access = kind >= _BLA[0]
        if random_access and bits.read(1) and not self._is_first and kind != _CRA:
            self._rule_out_seeking("a keyframe discards the pictures before it")
        pps = self._pps.get(bits.golomb())
        sps = self._sps.get(pps.sps) if pps else None
        if pps is None or sps is None:
            self._lacks_parameters()
            return 0
        bits.read(pps.extra_bits)
        if bits.golomb() > 2:
            raise Malformed
        if pps.has_output_flag and not bits.read(1):
            self._rule_out_seeking("some pictures are marked as not for output")
        bits.read(sps.plane_bits)
        spliced = kind in _BLA or (kind == _CRA and self._sequence_ended)
        if spliced:
            self._rule_out_seeking(
                "the stream is spliced at an open keyframe, where decoders drop pictures"
            )
        self._sequence_ended = False
        layer = (data[start + 1] & 7) - 1
        sublayer_only = kind < _BLA[0] and kind % 2 == 0
        self._set_order(
            0 if kind in _IDR else bits.read(sps.order_bits),
            sps.order_bits,
            resets=kind in _IDR or spliced,
            anchors=layer == 0 and not sublayer_only and kind not in _LEADING,
        )
        if random_access:
            return START if kind in _IDR else self._open_start()
        hidden = self._hidden_if_cut_off() if kind in _SKIPPED_LEADING else 0
        # Higher temporal layers may refer to a sub-layer non-reference picture.
        return hidden | (DISPOSABLE if sublayer_only and layer == sps.top_layer else 0)

    def _sei(self, unit: bytes) -> None:
        if any(kind == FILM_GRAIN_SEI for kind, _ in sei_messages(unit[2:])):
            self._rule_out_seeking("film grain settings carry over between packets")

    def _parameter_set(self, unit: bytes) -> None:
        kind = unit[0] >> 1
        if unit[0] & 1 or unit[1] >> 3:
            return
        bits = bits_at(unit, 2, 256)
        if kind == _VPS:
            self._remember((kind, bits.read(4)), unit)
        elif kind == _SPS:
            self._remember((kind, self._read_sps(bits)), unit)
        elif kind == _PPS:
            number, sps = bits.golomb(), bits.golomb()
            self._pps[number] = _Pps(sps, bool(bits.read(2) & 1), bits.read(3))
            self._remember((kind, number), unit)

    def _read_sps(self, bits: Bits) -> int:
        top_layer = bits.read(8) >> 1 & 7
        bits.read(96)
        present = [bits.read(2) for _ in range(top_layer)]
        if top_layer:
            bits.read(2 * (8 - top_layer))
        bits.read(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in present))
        number, chroma = bits.golomb(), bits.golomb()
        planes = bits.read(1) if chroma == 3 else 0
        width, height = bits.golomb(), bits.golomb()
        left, right, top, bottom = read_crop(bits, chroma)
        bits.golomb(), bits.golomb()
        order_bits = bits.golomb() + 4
        if order_bits > 16:
            raise Malformed
        self._note_size(height - top - bottom, width - left - right, left)
        self._sps[number] = _Sps(top_layer, 2 * planes, order_bits)
        return number
