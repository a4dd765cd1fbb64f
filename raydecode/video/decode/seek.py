"""The seeking path: decodes planned runs, and checks each picture against the index."""

import heapq
from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice

from raydecode.video.bitstream import Inspection
from raydecode.video.bitstream.av1 import NumberedPacket, closure
from raydecode.video.decode.backends import StreamDecoder
from raydecode.video.decode.backends.errors import DecodeError
from raydecode.video.index.model import (
    DAMAGED,
    DISPOSABLE,
    HIDDEN,
    KEY,
    OPEN,
    START,
    ZERO_TAIL,
    VideoIndex,
)
from raydecode.video.index.plan import Run
from raydecode.video.picture import Picture


class LikelyCause(Enum):
    """The likely cause of an `IndexMismatch`, which decides how `OpenVideo` recovers."""

    INDEX = auto()
    PACKET = auto()
    """The decoder rejected a packet, though it had every packet since a closed keyframe."""
    DRAINING = auto()
    """A picture was lost at the end of a run from an open keyframe."""


class IndexMismatch(Exception):
    """A packet, or what it decoded to, is not what the index says."""

    def __init__(
        self, packet: int, detail: str, likely_cause: LikelyCause = LikelyCause.INDEX
    ) -> None:
        super().__init__(detail)
        self.packet = packet
        self.detail = detail
        self.likely_cause = likely_cause


def decode_run(
    index: VideoIndex,
    run: Run,
    data: Iterator[bytes],
    decoder: StreamDecoder,
    inspection: Inspection | None,
) -> Iterator[tuple[int, Picture]]:
    """Yield a run's frames in order, taking its packets' bytes from ``data``.

    Packets that the index has not inspected pass through ``inspection`` first.
    """
    packets, start = index.packets, int(run.packets[0])
    is_open = bool(packets.flags[start] & OPEN)
    frame_of = dict(
        zip(run.packets.tolist(), index.packet_frame[run.packets].tolist(), strict=True)
    )
    # Leading pictures, shown before the run's keyframe, lack their references and are ignored.
    leading = set(run.packets[packets.pts[run.packets] < packets.pts[start]].tolist())
    wanted = set(index.frame_packet[run.frames].tolist())
    last_frame = int(run.frames[-1])
    due: list[int] = []

    def deliver(
        pictures: list[Picture], likely_cause: LikelyCause
    ) -> Iterator[tuple[int, Picture]]:
        for picture in pictures:
            number = picture.packet
            if number is None or number not in frame_of:
                raise IndexMismatch(start, "the decoder gave a picture that belongs to no packet")
            frame = frame_of[number]
            if frame < 0 or number in leading:
                continue
            if not due or frame < due[0]:
                raise IndexMismatch(number, "the decoder gave a picture twice")
            if frame > due[0]:
                check_none_missing(likely_cause)
                return
            heapq.heappop(due)
            if number in wanted:
                yield frame, picture

    def check_none_missing(likely_cause: LikelyCause) -> None:
        if due and due[0] <= last_frame:
            number = int(index.frame_packet[due[0]])
            raise IndexMismatch(number, "the decoder gave no picture for it", likely_cause)

    for number, payload in _to_decode(index, run, data, wanted, inspection):
        if frame_of[number] >= 0 and number not in leading:
            heapq.heappush(due, frame_of[number])
        try:
            pictures = decoder.send(number, payload)
        except DecodeError as error:
            if number not in leading:
                likely_cause = LikelyCause.INDEX if is_open else LikelyCause.PACKET
                raise IndexMismatch(
                    number, f"the decoder rejected it: {error}", likely_cause
                ) from None
            pictures = error.pictures
        if pictures:
            yield from deliver(pictures, LikelyCause.INDEX)
    likely_cause = LikelyCause.DRAINING if is_open else LikelyCause.INDEX
    yield from deliver(decoder.finish(), likely_cause)
    check_none_missing(likely_cause)


def _to_decode(
    index: VideoIndex,
    run: Run,
    data: Iterator[bytes],
    wanted: set[int],
    inspection: Inspection | None,
) -> Iterator[NumberedPacket]:
    """A run's packets, without those that their fetched bytes show to be unnecessary."""
    numbers = run.packets.tolist()
    fetched: Iterator[NumberedPacket] = zip(numbers, islice(data, len(numbers)), strict=True)
    if inspection:
        fetched = _inspected(index, fetched, wanted, inspection)
    if index.survey.stream.codec.name == "av1":
        starts = run.packets[index.packets.flags[run.packets] & START != 0]
        return closure(fetched, wanted, set(starts.tolist()))
    return fetched


def _inspected(
    index: VideoIndex, fetched: Iterator[NumberedPacket], wanted: set[int], inspection: Inspection
) -> Iterator[NumberedPacket]:
    """Make the checks on one run's packets that a survey of the header alone had to skip."""
    packets, inspector = index.packets, inspection.inspector
    is_hevc, last = index.survey.stream.codec.name == "hevc", max(wanted)
    previous: tuple[int, int] | None = None
    for place, (number, data) in enumerate(fetched):
        assumed = int(packets.flags[number])
        offset = int(packets.offset[number])
        found = inspection.flags_of(data, bool(assumed & KEY), offset)
        if found & ZERO_TAIL and inspection.zeros_follow(data, offset):
            raise IndexMismatch(number, "it ends in a blank")
        if inspector.sequential_reason or found & DAMAGED or assumed & ~found & START:
            raise IndexMismatch(
                number, inspector.sequential_reason or "it is not what the header says"
            )
        pts, order = int(packets.pts[number]), inspector.order
        if not place:
            start = pts, order
        is_leading = order < start[1]
        if is_leading != (pts < start[0]):
            raise IndexMismatch(number, "its timestamp is out of order")
        if not assumed & HIDDEN:
            if previous and (pts > previous[0]) != (order > previous[1]):
                raise IndexMismatch(number, "its timestamp is out of order")
            previous = pts, order
        is_needless = found & DISPOSABLE or (is_leading and is_hevc) or number > last
        if not is_needless or number in wanted or not place:
            yield number, data
