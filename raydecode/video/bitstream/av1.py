"""Parses AV1 packets, and drops frames that no wanted picture needs (AV1 specification, 5).

A packet may hold several frames, all but one hidden. Each names the reference slots that it reads
and those that it overwrites, and takes all its state from the slots that it reads.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from raydecode.video.bitstream.base import Bits, Inspector, Malformed
from raydecode.video.index.model import START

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
                    self._rule_out_seeking("the stream has the reduced headers of a still picture")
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


NumberedPacket = tuple[int, bytes]
"""A packet's number and its bytes."""

WINDOW_BYTES = 32 << 20
"""The most bytes buffered to trace references. At a window's end, every slot counts as needed."""

_PICTURE = (FRAME, FRAME_HEADER)
_HARMLESS = (2, 5, 15)  # A temporal delimiter, metadata and padding.
_KEY, _INTER, _INTRA_ONLY, _SWITCH = range(4)
_ALL_SLOTS = 0xFF
_SELECT = 2


class _Unsupported(Exception):
    """The stream uses a feature under which leaving frames out has not been proven safe."""


@dataclass(frozen=True)
class _Sequence:
    screen_content: int
    integer_motion: int
    order_bits: int


@dataclass
class _Frame:
    shown: bool
    reads: int
    writes: int
    """Both are masks of slots."""
    spans: list[tuple[int, int]] = field(default_factory=list)


def closure(
    packets: Iterable[NumberedPacket], wanted: Container[int], starts: Container[int]
) -> Iterator[NumberedPacket]:
    """Packets that give the same pictures for ``wanted``. The first must be one of ``starts``.

    A hidden frame whose packet is otherwise left out joins the next packet that is kept.
    """
    sequence: bytes | None = None
    for window, continues in _windows(packets, starts):
        if window[0][0] in starts:
            sequence = b""
        is_dense = not continues and all(number in wanted for number, _ in window[1:])
        if sequence is not None and not is_dense:
            try:
                sequence = sequence or _sequence_header(window[0][1])
                window = _pruned(window, wanted, sequence, continues)
            except (_Unsupported, Malformed, IndexError):
                sequence = None  # Until the next start, what the slots hold is unknown.
        yield from window


def _windows(
    packets: Iterable[NumberedPacket], starts: Container[int]
) -> Iterator[tuple[list[NumberedPacket], bool]]:
    """Groups of packets, each with whether later ones may refer to it."""
    window: list[NumberedPacket] = []
    size = 0
    for number, data in packets:
        if window and (number in starts or size > WINDOW_BYTES):
            yield window, number not in starts
            window, size = [], 0
        window.append((number, data))
        size += len(data) + 1024  # What a packet costs once it is parsed.
    if window:
        yield window, False


def _pruned(
    window: list[NumberedPacket], wanted: Container[int], header: bytes, continues: bool
) -> list[NumberedPacket]:
    sequence = _read_sequence(Bits(header))
    parsed = [_frames(data, header, sequence) for _, data in window]
    live = _ALL_SLOTS if continues else 0
    # The first packet brings the sequence header, and the last takes any hidden frames.
    ends = (window[0][0], window[-1][0])
    for (number, _), frames in zip(reversed(window), reversed(parsed), strict=True):
        for frame in reversed(frames):
            if frame.writes & live or (frame.shown and (number in wanted or number in ends)):
                live = live & ~frame.writes | frame.reads
            else:
                frame.spans.clear()
    kept: list[NumberedPacket] = []
    pieces: list[bytes] = []
    for (number, data), frames in zip(window, parsed, strict=True):
        pieces += (data[start:stop] for frame in frames for start, stop in frame.spans)
        if frames[-1].spans:
            front = data[: next(start for kind, start, *_ in obus(data) if kind in _PICTURE)]
            kept.append((number, b"".join([front, *pieces])))
            pieces.clear()
    return kept


def _sequence_header(data: bytes) -> bytes:
    for kind, _, payload, stop in obus(data):
        if kind == SEQUENCE_HEADER:
            return data[payload:stop]
    raise _Unsupported


def _frames(data: bytes, header: bytes, sequence: _Sequence) -> list[_Frame]:
    """A packet's frames, of which the last and no other is shown."""
    frames: list[_Frame] = []
    for kind, start, payload, stop in obus(data):
        if data[start] & 6 != 2:
            raise _Unsupported  # It belongs to a layer, or has no size and so can't be moved.
        if kind in _PICTURE:
            frames.append(_read_frame(Bits(data[payload : min(stop, payload + 24)]), sequence))
        elif kind in _HARMLESS or (kind == SEQUENCE_HEADER and data[payload:stop] == header):
            continue
        elif kind != TILE_GROUP:
            raise _Unsupported
        frames[-1].spans.append((start, stop))
    if not frames[-1].shown or any(frame.shown for frame in frames[:-1]):
        raise _Unsupported
    return frames


def _read_sequence(bits: Bits) -> _Sequence:
    if bits.read(5) & 1:
        raise _Unsupported  # A still picture's reduced header.
    if bits.read(1):
        bits.read(64)
        if bits.read(1):
            bits.golomb()
        if bits.read(1):
            raise _Unsupported  # A decoder model, which adds times to frame headers.
    has_display_delay = bits.read(1)
    if bits.read(5) or bits.read(12):
        raise _Unsupported  # Operating points, for layers.
    if bits.read(5) > 7:
        bits.read(1)
    if has_display_delay and bits.read(1):
        bits.read(4)
    bits.read(bits.read(4) + bits.read(4) + 2)
    if bits.read(1):
        raise _Unsupported  # Frame IDs, whose gaps a decoder may take for loss.
    bits.read(7)
    has_order = bits.read(1)
    bits.read(2 * has_order)
    screen_content = _SELECT if bits.read(1) else bits.read(1)
    integer_motion = _SELECT if not screen_content or bits.read(1) else bits.read(1)
    return _Sequence(screen_content, integer_motion, bits.read(3) + 1 if has_order else 0)


def _read_frame(bits: Bits, sequence: _Sequence) -> _Frame:
    if bits.read(1):
        return _Frame(True, reads=1 << bits.read(3), writes=0)
    kind, shown = bits.read(2), bool(bits.read(1))
    if kind == _KEY:
        if not shown:
            raise _Unsupported  # Showing it later overwrites every slot.
        return _Frame(True, reads=0, writes=_ALL_SLOTS)
    bits.read(not shown)
    if kind == _SWITCH or bits.read(1):
        # An error-resilient frame lists every slot's order, and blanks the slots that differ.
        return _Frame(shown, reads=_ALL_SLOTS, writes=_ALL_SLOTS)
    _read_order_hint(bits, sequence)
    if kind == _INTRA_ONLY:
        return _Frame(shown, reads=0, writes=bits.read(8))
    writes = bits.read(11) & _ALL_SLOTS
    if sequence.order_bits and bits.read(1):
        # Its references are worked out from the order of the frames in all the slots.
        return _Frame(shown, reads=_ALL_SLOTS, writes=writes)
    reads = 0
    slots = bits.read(21)
    for shift in range(0, 21, 3):
        reads |= 1 << (slots >> shift & 7)
    return _Frame(shown, reads, writes)


def order_hint(keyframe: bytes, data: bytes) -> tuple[int, int] | None:
    """The order hint of a packet's shown frame, and how many values a hint has before it wraps.

    ``keyframe`` is an earlier packet with the sequence header. None if the frame has no hint.
    """
    try:
        sequence = _read_sequence(Bits(_sequence_header(keyframe)))
        *_, start = (payload for kind, _, payload, _ in obus(data) if kind in _PICTURE)
        bits = Bits(data[start : start + 24])
        if not sequence.order_bits or bits.read(1):
            return None
        kind, is_shown = bits.read(2), bits.read(1)
        if kind == _SWITCH or not is_shown:
            return None
        bits.read(kind != _KEY)
        return _read_order_hint(bits, sequence), 1 << sequence.order_bits
    except (_Unsupported, Malformed, IndexError, ValueError):
        return None


def _read_order_hint(bits: Bits, sequence: _Sequence) -> int:
    """Reads a frame's header on from ``error_resilient_mode``, to the end of its order hint."""
    bits.read(1)
    screen_content = bits.read(1) if sequence.screen_content == _SELECT else sequence.screen_content
    if screen_content and sequence.integer_motion == _SELECT:
        bits.read(1)
    bits.read(1)
    return bits.read(sequence.order_bits)
