"""The seeking path: decode planned runs, and check each picture against the index."""

from __future__ import annotations

import heapq
from collections.abc import Iterator

from raydecode.video.backends import DecodeError, Picture
from raydecode.video.feed import Feed
from raydecode.video.index import DAMAGED, DISPOSABLE, HIDDEN, KEY, START, VideoIndex
from raydecode.video.inspection import Inspection
from raydecode.video.plan import Run


class Surprise(Exception):
    """A packet, or what it decoded to, is not what the index says."""

    def __init__(self, packet: int, what: str) -> None:
        super().__init__(what)
        self.packet = packet
        self.what = what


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
    packets, packet_frame = index.packets, index.packet_frame
    wanted = set(run.frames.tolist())
    numbers = run.packets.tolist()
    frames = packet_frame[run.packets].tolist()
    # Pictures shown before the run's keyframe lack their references. They count for nothing.
    is_leading = (packets.pts[run.packets] < packets.pts[numbers[0]]).tolist()
    leading = {number for number, early in zip(numbers, is_leading, strict=True) if early}
    checker = _Checker(index, inspection) if inspection else None
    due: list[int] = []

    def deliver(pictures: list[Picture]) -> Iterator[tuple[int, Picture]]:
        for picture in pictures:
            number = picture.packet
            if number is None or not 0 <= number < len(packets):
                raise Surprise(numbers[0], "the decoder gave a picture that belongs to no packet")
            frame = int(packet_frame[number])
            if frame < 0 or number in leading:
                continue
            if not due or frame < due[0]:
                raise Surprise(number, "the decoder gave a picture twice")
            if frame > due[0]:
                raise missing()
            heapq.heappop(due)
            if frame in wanted:
                yield frame, picture

    def missing() -> Surprise:
        return Surprise(int(index.frame_packet[due[0]]), "the decoder gave no picture for it")

    for number, frame in zip(numbers, frames, strict=True):
        payload = next(data)
        if checker and checker.is_disposable(number, payload) and frame not in wanted:
            continue
        if frame >= 0 and number not in leading:
            heapq.heappush(due, frame)
        try:
            pictures = feed.send(number, payload)
        except DecodeError as error:
            if number in leading:
                continue
            raise Surprise(number, f"the decoder rejected it: {error}") from None
        yield from deliver(pictures)
    yield from deliver(feed.finish())
    if due:
        raise missing()


class _Checker:
    """Makes the checks on one run's packets that a survey of the header alone had to skip."""

    def __init__(self, index: VideoIndex, inspection: Inspection) -> None:
        self._packets = index.packets
        self._inspection = inspection
        self._previous: tuple[int, int] | None = None

    def is_disposable(self, number: int, data: bytes) -> bool:
        packets, inspector = self._packets, self._inspection.inspector
        assumed = int(packets.flags[number])
        found = self._inspection.examine(data, bool(assumed & KEY), int(packets.offset[number]))
        if inspector.distrust or found & DAMAGED or assumed & ~found & START:
            raise Surprise(number, inspector.distrust or "it is not what the header says")
        is_first = self._previous is None
        if not assumed & HIDDEN:
            pts, order = int(packets.pts[number]), inspector.order
            if self._previous and (pts > self._previous[0]) != (order > self._previous[1]):
                raise Surprise(number, "its timestamp is out of order")
            self._previous = pts, order
        return bool(found & DISPOSABLE) and not is_first
