"""What H.264 and HEVC share: NAL units, parameter sets, SEI messages and picture order."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import suppress

from raydecode.video.bitstream.bits import Bits, Malformed, check_blanks
from raydecode.video.bitstream.inspector import Inspector
from raydecode.video.index import HIDDEN, OPEN, START, CodecParameters

Span = tuple[int, int]

FILM_GRAIN_SEI = 19
_START_CODE = b"\0\0\1"


def unescape(data: bytes) -> bytes:
    return data.replace(b"\0\0\3", b"\0\0")


def bits_at(data: bytes, start: int, stop: int) -> Bits:
    return Bits(unescape(data[start:stop]))


def split_start_codes(data: bytes) -> list[Span]:
    spans = []
    at = data.find(_START_CODE)
    while at >= 0:
        start = at + 3
        at = data.find(_START_CODE, start)
        stop = len(data) if at < 0 else at
        if stop > start:
            spans.append((start, stop))
    return spans


def split_lengths(data: bytes, length_size: int) -> list[Span]:
    spans: list[Span] = []
    at, end = 0, len(data)
    while at + length_size < end:
        start = at + length_size
        at = start + int.from_bytes(data[at:start])
        if at == start and spans and not data[at:].strip(b"\0"):
            break
        if at == start or at > end:
            raise Malformed
        spans.append((start, at))
    return spans


def sei_messages(payload: bytes) -> Iterator[tuple[int, bytes]]:
    """The type and body of each message. Decoders ignore a malformed tail, and so does this."""
    payload = unescape(payload)
    at = 0
    with suppress(IndexError):
        while at + 2 < len(payload):
            numbers = []
            for _ in range(2):
                number = 0
                while payload[at] == 255:
                    number, at = number + 255, at + 1
                numbers.append(number + payload[at])
                at += 1
            yield numbers[0], payload[at : at + numbers[1]]
            at += numbers[1]


class NalInspector(Inspector):
    def __init__(self, codec: CodecParameters) -> None:
        super().__init__(codec)
        self.may_reorder = self.needs_first_packet = True
        self._length_size = 0
        self._headers: dict[Hashable, bytes] = {}
        self._epoch = 0
        self._anchor = 0
        self._has_placed = False
        self._opening_order: int | None = None
        """The order of the stream's first picture, if that is an open keyframe."""
        extradata = codec.extradata
        try:
            if extradata.startswith((_START_CODE, b"\0" + _START_CODE)):
                units = [extradata[start:stop] for start, stop in split_start_codes(extradata)]
            else:
                units = self._read_record(extradata) if extradata else []
            for unit in units:
                self._parameter_set(unit)
        except (Malformed, IndexError):
            self._doubt("the codec parameters can't be parsed")
        self.setup = b""

    @abstractmethod
    def _read_record(self, record: bytes) -> list[bytes]:
        """Set the length size from an MP4 decoder configuration, and give its NAL units."""

    @abstractmethod
    def _parameter_set(self, unit: bytes) -> None: ...

    def _split(self, data: bytes) -> list[Span]:
        if not self._length_size:
            return split_start_codes(data)
        try:
            return split_lengths(data, self._length_size)
        except Malformed:
            if not data.startswith(b"\0" + _START_CODE):
                raise
        self._doubt("packets have start codes where the container promises lengths")
        return split_start_codes(data)

    def _in_band(self, unit: bytes) -> None:
        try:
            self._parameter_set(unit)
        except (Malformed, IndexError):
            self._doubt("the codec parameters can't be parsed")

    def _remember(self, key: Hashable, unit: bytes, value: bytes | None = None) -> None:
        """Note a header that outlives its packet. Only the first packet may bring new ones."""
        unit = unit.rstrip(b"\0")
        value = unit if value is None else value
        if self._is_first and len(unit) < 256 ** (self._length_size or 4):
            size = self._length_size
            self.setup += (len(unit).to_bytes(size) if size else b"\0" + _START_CODE) + unit
        elif self._headers.get(key) != value:
            self._doubt("new codec parameters arrive mid-stream")
        self._headers[key] = value

    def _place(self, lsb: int, bits: int, *, resets: bool, anchors: bool) -> None:
        """Set ``order`` from the low bits of a picture order count."""
        if resets:
            self._epoch += 1 << 32
            self._anchor = 0
        half = 1 << bits >> 1
        count = self._anchor + (lsb - self._anchor + half - 1) % (2 * half) - half + 1
        if anchors:
            self._anchor = count
        self.order = self._epoch + count
        self._has_placed = True

    def _lacks_parameters(self) -> None:
        if self._has_placed:
            raise Malformed
        self._doubt("a picture comes before its codec parameters")

    def _open_start(self) -> int:
        if self._is_first:
            self._opening_order = self.order
        return START | OPEN

    def _hidden_if_cut_off(self) -> int:
        """For a picture that may refer to others before its keyframe: decoders drop the first."""
        opening = self._opening_order
        return HIDDEN if opening is not None and self.order < opening else 0

    def _check_delimiter(self, unit: bytes) -> None:
        """A delimiter is a few bytes. A long one has swallowed a unit that lost its start code."""
        if not self._length_size and len(unit.rstrip(b"\0")) > 8:
            raise Malformed

    def _check_blanks(self, data: bytes, first_slice: int) -> None:
        """Find a blanked block. Where units have lengths, some encoders don't escape their SEI."""
        if first_slice or not self._length_size:
            check_blanks(data, first_slice if self._length_size else 0)


def read_units(record: bytes, at: int, count: int, units: list[bytes]) -> int:
    """Append ``count`` units with 16-bit lengths, and give the position after them."""
    for _ in range(count):
        stop = at + 2 + int.from_bytes(record[at : at + 2])
        if stop > len(record):
            raise Malformed
        units.append(record[at + 2 : stop])
        at = stop
    return at
