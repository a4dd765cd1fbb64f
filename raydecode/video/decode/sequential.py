"""Indexes and decodes a video from its start, if its timestamps or keyframes are unreliable.

The video is decoded once to count its frames and checksum each. Later reads are verified against
those checksums, so they are right whatever the timestamps say.
"""

import math
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from raydecode.errors import VideoError
from raydecode.video.container.fetch import Fetcher
from raydecode.video.decode.backends import StreamDecoder
from raydecode.video.decode.backends.errors import DecodeError
from raydecode.video.index.model import (
    CUT_OFF,
    DAMAGED,
    HIDDEN,
    KEY,
    MAX_REORDER,
    NO_TIME,
    PROVEN,
    RESTARTS,
    SHOWN,
    START,
    Floats,
    Ints,
    Loss,
    Survey,
    VideoIndex,
    duration,
    to_seconds,
)
from raydecode.video.index.plan import checkpoints, starts_to_try
from raydecode.video.picture import Picture

KEPT_PIXELS = 32 << 20
"""The most that counting keeps: 17 seconds of 320x240."""
_LEAST_PIXELS = 128 * 128


def index_by_counting(
    survey: Survey, fetcher: Fetcher, decoder: StreamDecoder
) -> tuple[VideoIndex, list[Picture]]:
    """Count pictures up to the first loss, keeping a checksum of each. ``decoder`` must be new.

    Also gives the first pictures, so that a short video is decoded only once.
    """
    kept: list[Picture] = []
    room = KEPT_PIXELS
    packets = survey.packets
    loss = _known_loss(survey)
    origins, checksums, sent_by_then = array("q"), array("I"), array("q")

    rejected: list[int] = []
    size = survey.picture_size

    def count(pictures: list[Picture], sent: int) -> None:
        nonlocal size, room
        for picture in pictures:
            origin = origin_of(picture, survey)
            if origin is not None:
                size = size if origins else picture.shape
                origins.append(origin)
                checksums.append(picture.checksum())
                sent_by_then.append(sent)
                if (room := room - max(math.prod(picture.shape), _LEAST_PIXELS)) >= 0:
                    kept.append(picture)

    starts = np.flatnonzero(packets.having(START))
    first_start = int(starts[0]) if len(starts) else len(packets)
    stop = loss.packet if loss else len(packets)
    for number, data in enumerate(fetcher.read(np.arange(stop))):
        try:
            count(decoder.send(number, data), number)
        except DecodeError as error:
            # A recording that was joined late starts with packets that no decoder can use.
            must_decode = packets.flags[number] & SHOWN or (
                origins and _must_decode(survey, number)
            )
            if must_decode and not _is_sent_again(survey, number):
                loss = Loss(number, "damaged", f"the decoder rejected packet {number}: {error}")
            rejected.append(number)
            count(error.pictures, number)
            if loss and loss.packet == number:
                break
    else:
        number = stop
    count(decoder.finish(), number)

    frame_packet = np.array(origins, np.int64)
    expected = packets.having(SHOWN) & ~packets.having(HIDDEN)
    expected[: max(first_start, int(frame_packet[0]) if len(origins) else 0)] = False
    expected[frame_packet[frame_packet >= 0]] = False
    for restart in np.flatnonzero(packets.having(RESTARTS)).tolist():
        expected[max(0, restart - MAX_REORDER) : restart + MAX_REORDER] = False
    dropped = np.flatnonzero(expected[:number])
    # With packed B-frames, MPEG-4's pictures come out under the numbers of other packets.
    is_packed = survey.stream.codec.name == "mpeg4" and not packets.having(SHOWN).all()
    if len(dropped) and not (frame_packet < 0).any() and not is_packed:
        number = int(dropped[0])
        loss = Loss(number, "damaged", f"the decoder gave no picture for packet {number}")
    concealed = np.intersect1d(rejected, frame_packet)
    if len(concealed) and (loss is None or concealed[0] < loss.packet):
        loss = Loss(
            int(concealed[0]), "damaged", f"parts of packet {concealed[0]} can't be decoded"
        )

    num_frames = good = len(origins)
    if loss:
        # A picture still held back at the loss may have had lost ones before it.
        good = int(np.searchsorted(np.array(sent_by_then, np.int64), loss.packet))
        before = int(((frame_packet >= 0) & (frame_packet < loss.packet)).sum())
        after = int((~packets.having(HIDDEN))[loss.packet :].sum())
        num_frames = max(before, good) + after + loss.missing_frames
    if not good:
        if loss:
            raise VideoError(loss.kind, f"no frame can be decoded: {loss.cause}")
        raise VideoError("damaged", f"none of the {len(packets)} packets decodes to a picture")
    survey = replace(survey, loss=loss, picture_size=size)
    delay = decoder_delay(frame_packet[:good], np.array(sent_by_then[:good], np.int64))
    times = times_as_counted(survey, frame_packet[:good], num_frames, delay)
    index = VideoIndex(
        survey,
        np.pad(frame_packet[:good], (0, num_frames - good), constant_values=-1),
        times,
        duration(survey, times),
        np.array(checksums[:good], np.uint32),
        decoder.build,
    )
    return index, kept[:good]


def origin_of(picture: Picture, survey: Survey) -> int | None:
    """The packet that a picture came from: -1 if unknown, None if the picture is hidden."""
    number = picture.packet
    if number is None or not 0 <= number < len(survey.packets):
        return -1
    return None if survey.packets.flags[number] & HIDDEN else number


def _is_sent_again(survey: Survey, number: int) -> bool:
    """Where an edit list jumps, a hidden packet may come twice, and HEVC's decoder refuses it."""
    offsets = survey.packets.offset
    is_repeat = offsets[number] >= 0 and offsets[number] in offsets[:number]
    return bool(survey.packets.flags[number] & HIDDEN and is_repeat)


def _must_decode(survey: Survey, number: int) -> bool:
    """Whether it means damage if the decoder rejects this packet, which is not `SHOWN`."""
    # H.264 and HEVC packets without that flag lack references, parameters or a picture.
    return survey.stream.codec.name not in ("h264", "hevc") and survey.packets.size[number] > 12


def _known_loss(survey: Survey) -> Loss | None:
    """The first loss that shows without decoding. A recording may start in mid-packet."""
    packets = survey.packets
    broken = packets.having(DAMAGED | CUT_OFF)
    if survey.stream.container in ("mpegts", "mpeg") and not packets.flags[0] & KEY:
        broken[0] = False
    number = int(np.argmax(broken))
    if not broken[number] or (survey.loss and survey.loss.packet <= number):
        return survey.loss
    missing = survey.loss.missing_frames if survey.loss else 0
    if packets.flags[number] & CUT_OFF:
        return Loss(number, "truncated", f"the file ends before packet {number}", missing)
    return Loss(number, "damaged", f"packet {number} is damaged", missing)


_FIRST_FETCH = 64
_FRAMES_TO_PROVE = 3


class SequentialReader:
    """Continues from the last frame read, or else restarts at a nearby keyframe.

    The keyframes need not be reliable: a picture is accepted only if its checksum matches the
    index, and the last resort is the start of the video.
    """

    def __init__(
        self, index: VideoIndex, fetcher: Fetcher, new_decoder: Callable[[], StreamDecoder]
    ) -> None:
        if index.frame_checksum is None:
            raise ValueError("the video has not been counted")
        self._index = index
        self._checksums = index.frame_checksum
        self._fetcher = fetcher
        self._new_decoder = new_decoder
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

    def proven_index(self) -> VideoIndex:
        """The index, with a mark on each keyframe from which the next frames come out right."""
        index, flags = self._index, self._index.packets.flags.copy()
        for key in self._keys.tolist():
            first = int(index.packet_frame[key])
            wanted = range(first, min(first + _FRAMES_TO_PROVE, len(self._checksums)))
            self._pictures = self._decode_from(key)
            if wanted and all(map(self._read_to, wanted)):
                flags[key] |= PROVEN
        self._pictures = None
        survey = replace(index.survey, packets=replace(index.packets, flags=flags))
        return replace(index, survey=survey)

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
        survey, decoder = self._index.survey, self._new_decoder()
        stop = survey.loss.packet if survey.loss else len(survey.packets)
        data = self._packets_from(start, stop)
        ready: deque[Picture] = deque()
        count = 0
        for number in range(start, stop + 1):
            try:
                ready.extend(
                    decoder.send(number, next(data)) if number < stop else decoder.finish()
                )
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


def decoder_delay(frame_packet: Ints, sent_by_then: Ints) -> int:
    """How many pictures a decoder held back, given the last packet sent as each came out."""
    decoded = np.searchsorted(np.sort(frame_packet), sent_by_then)
    return min(int((decoded - np.arange(len(decoded))).max(initial=0)), MAX_REORDER)


def times_as_counted(survey: Survey, frame_packet: Ints, num_frames: int, delay: int) -> Floats:
    """Times for frames in the order that a decoder gave them, and for lost ones after those.

    Where stamps are missing or jump back, time goes on by the usual length of a frame.
    """
    stamps = _best_stamps(survey, frame_packet, delay)
    known = np.flatnonzero(~np.isnan(stamps))
    spans, counts = np.diff(stamps[known]), np.diff(known)
    each = spans / counts
    nominal = survey.stream.frame_seconds / float(survey.stream.time_base)
    usual = float(np.median(each[each > 0])) if (each > 0).any() else nominal
    steps = np.full(num_frames, usual)
    if len(spans):
        # Frames without a stamp follow the one before, as far as the next stamp leaves room.
        each = np.where(spans < 0, usual, np.minimum(each, usual))
        steps[known[0] + 1 : known[-1] + 1] = np.repeat(each, counts)
        steps[known[1:]] = np.where(spans < 0, usual, spans - each * (counts - 1))
    steps[0] = 0
    return to_seconds(survey, np.cumsum(steps))


def _best_stamps(survey: Survey, frame_packet: Ints, delay: int) -> Floats:
    """Each frame's stamp or NaN, read in the way that leaves the fewest missing or backwards."""

    def of(stamps: Ints, numbers: Ints) -> Floats:
        return np.where((numbers < 0) | (stamps[numbers] == NO_TIME), np.nan, stamps[numbers])

    def in_decoding_order(stamps: Ints) -> Floats:
        # As in AVI: a picture is shown at the stamp of the packet that pushes it out.
        return np.append(of(stamps, np.sort(frame_packet)), np.full(delay, np.nan))[delay:]

    def faults(stamps: Floats) -> int:
        missing = np.isnan(stamps)
        backwards = np.diff(stamps[~missing]) < 0
        return int(missing[: max(0, len(stamps) - delay)].sum() + backwards.sum())

    pts, dts = of(survey.packets.pts, frame_packet), in_decoding_order(survey.packets.dts)
    readings = [pts, np.where(np.isnan(pts), dts, pts), in_decoding_order(survey.packets.pts)]
    # Stamps that only changed places are sorted. A clock that starts again is not.
    order = np.argsort(pts)
    if (np.diff(pts[order]) > 0).all() and abs(order - np.arange(len(pts))).max() <= MAX_REORDER:
        readings.append(pts[order])
    return min([*readings, dts], key=faults)
