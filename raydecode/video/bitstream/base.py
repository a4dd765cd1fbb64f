"""Shared by the codec parsers: a bit reader, `Inspector`, and NAL unit handling."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import suppress

from raydecode.video.index.model import (
    DAMAGED,
    HIDDEN,
    NO_CROP,
    OPEN,
    SHOWN,
    START,
    CodecParameters,
    Crop,
)

ZERO_RUN = bytes(24)
"""Enough zeros to be no accident, and to be quick to search for."""
_MOST_SIZES = 64


class Malformed(Exception):
    """The bytes break their codec's syntax."""


def check_zero_runs(data: bytes, start: int = 0) -> None:
    """In a codec with start codes, a run of zeros can only lead to one, or to the end."""
    at = data.find(ZERO_RUN, start)
    if at >= 0 and data[at:].lstrip(b"\0")[:1] not in (b"", b"\1"):
        raise Malformed


class Bits:
    """Reads fields from the start of a few bytes. Reading past their end raises `Malformed`."""

    __slots__ = ("_left", "_value")

    def __init__(self, data: bytes) -> None:
        self._value = int.from_bytes(data)
        self._left = 8 * len(data)

    def read(self, count: int) -> int:
        left = self._left = self._left - count
        if left < 0:
            raise Malformed
        return (self._value >> left) & ((1 << count) - 1)

    def golomb(self) -> int:
        """An unsigned exponential Golomb code."""
        rest = self._value & ((1 << self._left) - 1)
        zeros = self._left - rest.bit_length()
        left = self._left = self._left - 2 * zeros - 1
        if left < 0 or zeros > 32:
            raise Malformed
        return (rest >> left) - 1

    def signed_golomb(self) -> int:
        code = self.golomb()
        return (code + 1) // 2 if code & 1 else -(code // 2)


class Inspector(ABC):
    """Parses one codec's packets in decoding order, from the first packet or a keyframe.

    After each packet, ``order`` is a number that sorts its picture into presentation order.
    ``sequential_reason`` holds the first thing seen that rules out seeking.
    """

    is_compressed = True
    """Whether a packet's bytes look random, so that zeros at its end are odd."""

    def __init__(self, codec: CodecParameters) -> None:
        self.codec = codec
        self.order = 0
        self.sequential_reason: str | None = None
        self.setup = b""
        self.picture_size: tuple[int, int] | None = None
        self.transfer: int | None = None
        """The transfer characteristics in H.264's headers."""
        self.left_crops: set[tuple[int, ...]] = set()
        self.follows_gap = False
        """Whether H.264's frame numbers show that a reference was lost before the last picture."""
        self.may_reorder = False
        self.needs_first_packet = False
        self._is_first = True

    def inspect(self, data: bytes, is_key: bool) -> int:
        """The packet's flags. ``is_key`` is what the container says of it."""
        try:
            return self._inspect(data, is_key)
        except (Malformed, IndexError):
            return DAMAGED
        finally:
            self._is_first = False

    def prime(self, setup: bytes) -> None:
        """Take the headers that another inspector found in the stream's first packet."""
        if setup:
            self.inspect(setup, is_key=False)
        self.setup, self.sequential_reason, self._is_first = setup, None, False

    @abstractmethod
    def _inspect(self, data: bytes, is_key: bool) -> int: ...

    def _rule_out_seeking(self, reason: str) -> None:
        self.sequential_reason = self.sequential_reason or reason

    def _note_size(self, height: int, width: int, left_crop: int = 0) -> None:
        if min(height, width) <= 0:
            return
        if self._is_first or self.picture_size is None:
            self.picture_size = height, width
        if left_crop and len(self.left_crops) < _MOST_SIZES:
            self.left_crops.add((height, width, left_crop))

    def _count(self, pictures: int) -> int:
        """`SHOWN` for a packet of one picture. Any other number rules out seeking."""
        if pictures == 1:
            return SHOWN
        self._rule_out_seeking(
            f"a packet holds {'several pictures' if pictures else 'no picture to show'}"
        )
        return 0


Span = tuple[int, int]

FILM_GRAIN_SEI = 19
_START_CODE = b"\0\0\1"


def unescape(data: bytes) -> bytes:
    return data.replace(b"\0\0\3", b"\0\0")


def bits_at(data: bytes, start: int, stop: int) -> Bits:
    return Bits(unescape(data[start:stop]))


def split_start_codes(data: bytes) -> list[Span]:
    at = data.find(_START_CODE)
    return [] if at < 0 else _split_from(data, at + 3, len(data))


def _split_from(data: bytes, start: int, end: int) -> list[Span]:
    """The unit at ``start``, and those that start codes lead to before ``end``."""
    spans = []
    while start < end:
        at = data.find(_START_CODE, start, end)
        stop = end if at < 0 else at
        if stop > start:
            spans.append((start, stop))
        start = stop + 3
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
    """What H.264 and HEVC share: NAL units, parameter sets, SEI messages and picture order."""

    _slice_bytes: frozenset[int]
    _sei_bytes: frozenset[int]
    """The values that the first byte of such a unit may have."""

    def __init__(self, codec: CodecParameters) -> None:
        super().__init__(codec)
        self.may_reorder = self.needs_first_packet = True
        self._length_size = 0
        self._headers: dict[Hashable, bytes] = {}
        self._epoch = 0
        self._anchor = 0
        self._has_order = False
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
            self._rule_out_seeking("the codec parameters can't be parsed")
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
            return self._with_inner_units(data, split_lengths(data, self._length_size))
        except Malformed:
            if not data.startswith(b"\0" + _START_CODE):
                raise
        self._rule_out_seeking("packets have start codes where the container promises lengths")
        return split_start_codes(data)

    def _with_inner_units(self, data: bytes, spans: list[Span]) -> list[Span]:
        """One length may cover several units with start codes between them, which FFmpeg finds.

        Slices are not searched, which would be slow: what follows one belongs to its picture. Nor
        is an SEI beside a slice, because some encoders don't escape theirs.
        """
        slices = self._slice_bytes
        if len(spans) == 1 and data[spans[0][0]] in slices:
            return spans
        has_slice = any(data[start] in slices for start, _ in spans)
        units = []
        for start, stop in spans:
            is_whole = data[start] in slices or (has_slice and data[start] in self._sei_bytes)
            units += [(start, stop)] if is_whole else _split_from(data, start, stop)
        return units

    def _in_band(self, unit: bytes) -> None:
        try:
            self._parameter_set(unit)
        except (Malformed, IndexError):
            self._rule_out_seeking("the codec parameters can't be parsed")

    def _remember(self, key: Hashable, unit: bytes, value: bytes | None = None) -> None:
        """Note a header that outlives its packet. Only the first packet may bring new ones."""
        unit = unit.rstrip(b"\0")
        value = unit if value is None else value
        if self._is_first and len(unit) < 256 ** (self._length_size or 4):
            size = self._length_size
            self.setup += (len(unit).to_bytes(size) if size else b"\0" + _START_CODE) + unit
        elif self._headers.get(key) != value:
            self._rule_out_seeking("new codec parameters arrive mid-stream")
        self._headers[key] = value

    def _set_order(self, lsb: int, bits: int, *, resets: bool, anchors: bool) -> None:
        """Set ``order`` from the low bits of a picture order count."""
        if resets:
            self._epoch += 1 << 32
            self._anchor = 0
        half = 1 << bits >> 1
        count = self._anchor + (lsb - self._anchor + half - 1) % (2 * half) - half + 1
        if anchors:
            self._anchor = count
        self.order = self._epoch + count
        self._has_order = True

    def _lacks_parameters(self) -> None:
        if self._has_order:
            raise Malformed
        self._rule_out_seeking("a picture comes before its codec parameters")

    def _open_start(self) -> int:
        if self._is_first:
            self._opening_order = self.order
        return START | OPEN

    def _hidden_if_cut_off(self) -> int:
        """`HIDDEN` for a leading picture of the stream's first keyframe, which decoders drop."""
        opening = self._opening_order
        return HIDDEN if opening is not None and self.order < opening else 0

    def _check_delimiter(self, unit: bytes) -> None:
        """A delimiter is a few bytes. A long one has swallowed a unit that lost its start code."""
        if not self._length_size and len(unit.rstrip(b"\0")) > 8:
            raise Malformed

    def _check_zero_runs(self, data: bytes, first_slice: int) -> None:
        """Find a zeroed block. Where units have lengths, some encoders don't escape their SEI."""
        if first_slice or not self._length_size:
            check_zero_runs(data, first_slice if self._length_size else 0)


def read_crop(bits: Bits, chroma_format: int) -> Crop:
    """A sequence parameter set's optional crop, which it gives in chroma samples."""
    if not bits.read(1):
        return NO_CROP
    across, down = 2 if chroma_format in (1, 2) else 1, 2 if chroma_format == 1 else 1
    return Crop(*(bits.golomb() * unit for unit in (across, across, down, down)))


def read_units(record: bytes, at: int, count: int, units: list[bytes]) -> int:
    """Append ``count`` units with 16-bit lengths, and give the position after them."""
    for _ in range(count):
        stop = at + 2 + int.from_bytes(record[at : at + 2])
        if stop > len(record):
            raise Malformed
        units.append(record[at + 2 : stop])
        at = stop
    return at
