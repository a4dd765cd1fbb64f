"""The sequential path: frames of a counted video, each proven by its checksum."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from raydecode.errors import VideoError
from raydecode.video.backends import DecodeError, Picture
from raydecode.video.counting import origin_of
from raydecode.video.feed import Feed
from raydecode.video.fetch import Fetcher
from raydecode.video.index import KEY, Ints, VideoIndex

_FIRST_FETCH = 64


def checkpoints(index: VideoIndex) -> Ints:
    """The keyframes worth starting at: none, unless every picture can be traced to its packet."""
    counted = 0 if index.frame_checksum is None else len(index.frame_checksum)
    origins = index.frame_packet[:counted]
    traceable = (origins >= 0).all() and len(np.unique(origins)) == len(origins)
    keys = np.flatnonzero(index.packets.having(KEY) & (index.packet_frame > 0))
    return keys if traceable else keys[:0]


def starts_to_try(index: VideoIndex, keys: Ints, frame: int) -> list[int]:
    """The two nearest of ``keys`` before a frame, and then the first packet."""
    recent = keys[: np.searchsorted(keys, index.frame_packet[frame], side="right")][-3:]
    return [*recent[index.packet_frame[recent] <= frame][::-1][:2].tolist(), 0]


class SequentialReader:
    """Reads on from where it stopped, and goes back only as far as it must.

    It tries the nearest keyframes before the start of the video. That needs no trust in them:
    a picture is accepted only if its checksum is the one that the count recorded.
    """

    def __init__(self, index: VideoIndex, fetcher: Fetcher, new_feed: Callable[[], Feed]) -> None:
        if index.frame_checksum is None:
            raise ValueError("the video has not been counted")
        self._index = index
        self._checksums = index.frame_checksum
        self._fetcher = fetcher
        self._new_feed = new_feed
        self._pictures: Iterator[tuple[int, Picture]] | None = None
        self._last_frame = -1
        self._next_packet = 0
        self._keys = checkpoints(index)

    def picture(self, frame: int) -> Picture:
        """The picture of a frame before the video's first loss."""
        starts = starts_to_try(self._index, self._keys, frame)
        reads_on = self._last_frame < frame and starts[0] <= self._next_packet
        if reads_on and (picture := self._read_to(frame)):
            return picture
        for start in starts:
            self._pictures = self._decode_from(start)
            if picture := self._read_to(frame):
                return picture
        raise VideoError("damaged", f"frame {frame} decodes to a different picture each time")

    def _read_to(self, wanted: int) -> Picture | None:
        pictures, self._pictures = self._pictures, None
        for frame, picture in pictures or ():
            if frame == wanted and picture.checksum() == self._checksums[wanted]:
                self._pictures, self._last_frame = pictures, frame
                return picture
            if frame >= wanted:
                break
        return None

    def _packets_from(self, start: int, stop: int) -> Iterator[bytes]:
        """Fetch a little at first, as a jump may be for one frame, and more as reading goes on."""
        count = _FIRST_FETCH
        while start < stop:
            yield from self._fetcher.read(np.arange(start, min(stop, start + count)))
            start, count = start + count, 2 * count

    def _decode_from(self, start: int) -> Iterator[tuple[int, Picture]]:
        survey, feed = self._index.survey, self._new_feed()
        stop = survey.loss.packet if survey.loss else len(survey.packets)
        data = self._packets_from(start, stop)
        ready: deque[Picture] = deque()
        count = 0
        for number in range(start, stop + 1):
            try:
                ready.extend(feed.send(number, next(data)) if number < stop else feed.finish())
            except DecodeError as error:
                ready.extend(error.pictures)
            self._next_packet = number + 1
            while ready:
                picture = ready.popleft()
                origin = origin_of(picture, survey)
                if origin is None:
                    continue
                yield int(self._index.packet_frame[origin]) if start else count, picture
                count += 1
