"""The seeking path: decode planned runs, and check each picture against the index."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice

from raydecode.video.backends import DecodeError, Feed, Picture
from raydecode.video.bitstream import Inspection
from raydecode.video.bitstream.av1 import Numbered, closure
from raydecode.video.index import (
    DAMAGED,
    DISPOSABLE,
    HIDDEN,
    KEY,
    OPEN,
    START,
    ZERO_TAIL,
    VideoIndex,
)
from raydecode.video.plan import Run


class Suspect(Enum):
    """What is likely at fault."""

    INDEX = auto()
    PACKET = auto()
    """The decoder refused it, though it had everything from a closed keyframe on."""
    DRAINING = auto()
    """A picture was lost at the end of a run from an open keyframe."""


class Surprise(Exception):
    """A packet, or what it decoded to, is not what the index says."""

    def __init__(self, packet: int, what: str, suspect: Suspect = Suspect.INDEX) -> None:
        super().__init__(what)
        self.packet = packet
        self.what = what
        self.suspect = suspect


def decode_run(
    index: VideoIndex,
    run: Run,
    data: Iterator[bytes],
    feed: Feed,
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
    # Pictures shown before the run's keyframe lack their references. They count for nothing.
    leading = set(run.packets[packets.pts[run.packets] < packets.pts[start]].tolist())
    wanted = set(index.frame_packet[run.frames].tolist())
    last_frame = int(run.frames[-1])
    due: list[int] = []

    def deliver(pictures: list[Picture], suspect: Suspect) -> Iterator[tuple[int, Picture]]:
        for picture in pictures:
            number = picture.packet
            if number is None or number not in frame_of:
                raise Surprise(start, "the decoder gave a picture that belongs to no packet")
            frame = frame_of[number]
            if frame < 0 or number in leading:
                continue
            if not due or frame < due[0]:
                raise Surprise(number, "the decoder gave a picture twice")
            if frame > due[0]:
                check_none_missing(suspect)
                return
            heapq.heappop(due)
            if number in wanted:
                yield frame, picture

    def check_none_missing(suspect: Suspect) -> None:
        if due and due[0] <= last_frame:
            number = int(index.frame_packet[due[0]])
            raise Surprise(number, "the decoder gave no picture for it", suspect)

    for number, payload in _to_decode(index, run, data, wanted, inspection):
        if frame_of[number] >= 0 and number not in leading:
            heapq.heappush(due, frame_of[number])
        try:
            pictures = feed.send(number, payload)
        except DecodeError as error:
            if number not in leading:
                suspect = Suspect.INDEX if is_open else Suspect.PACKET
                raise Surprise(number, f"the decoder rejected it: {error}", suspect) from None
            pictures = error.pictures
        if pictures:
            yield from deliver(pictures, Suspect.INDEX)
    suspect = Suspect.DRAINING if is_open else Suspect.INDEX
    yield from deliver(feed.finish(), suspect)
    check_none_missing(suspect)


def _to_decode(
    index: VideoIndex,
    run: Run,
    data: Iterator[bytes],
    wanted: set[int],
    inspection: Inspection | None,
) -> Iterator[Numbered]:
    """A run's packets, less what only their bytes show to be needless."""
    numbers = run.packets.tolist()
    fetched: Iterator[Numbered] = zip(numbers, islice(data, len(numbers)), strict=True)
    if inspection:
        fetched = _inspected(index, fetched, wanted, inspection)
    if index.survey.stream.codec.name == "av1":
        starts = run.packets[index.packets.flags[run.packets] & START != 0]
        return closure(fetched, wanted, set(starts.tolist()))
    return fetched


def _inspected(
    index: VideoIndex, fetched: Iterator[Numbered], wanted: set[int], inspection: Inspection
) -> Iterator[Numbered]:
    """Make the checks on one run's packets that a survey of the header alone had to skip."""
    packets, inspector = index.packets, inspection.inspector
    previous: tuple[int, int] | None = None
    for place, (number, data) in enumerate(fetched):
        assumed = int(packets.flags[number])
        offset = int(packets.offset[number])
        found = inspection.examine(data, bool(assumed & KEY), offset)
        if found & ZERO_TAIL and inspection.blank_follows(data, offset):
            raise Surprise(number, "it ends in a blank")
        if inspector.distrust or found & DAMAGED or assumed & ~found & START:
            raise Surprise(number, inspector.distrust or "it is not what the header says")
        if not assumed & HIDDEN:
            pts, order = int(packets.pts[number]), inspector.order
            if previous and (pts > previous[0]) != (order > previous[1]):
                raise Surprise(number, "its timestamp is out of order")
            previous = pts, order
        if not found & DISPOSABLE or number in wanted or not place:
            yield number, data
