"""Opens a topic of an MCAP log: as a `LoggedVideo`, or as `ImageFrames` if it holds images."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice, takewhile

import numpy as np

from raydecode.errors import VideoError
from raydecode.stats import Stats
from raydecode.storage.source import ByteSource
from raydecode.video.bitstream import av1, inspector_for
from raydecode.video.container.appearance import Appearance, StreamInfo
from raydecode.video.container.mcap_log import Places
from raydecode.video.decode import threads
from raydecode.video.decode.backends import BackendName, StreamDecoder, open_decoder
from raydecode.video.decode.backends.errors import DecodeError
from raydecode.video.decode.images import ImageFrames
from raydecode.video.decode.log_index import (
    KEYFRAME,
    REORDERED,
    Pictures,
    check_order,
    despite_damage,
    first_picture,
    index_topic,
    of_its_frame,
)
from raydecode.video.decode.seek import IndexMismatch
from raydecode.video.decode.source import Cuts, Decoded, Framed, FrameSource
from raydecode.video.index.model import (
    DAMAGED,
    SHOWN,
    START,
    Ints,
    VideoIndex,
    index_by_timestamp,
)
from raydecode.video.index.plan import Cost, Run, plan
from raydecode.video.picture import BT2020, Picture
from raydecode.video.pixels.spec import PixelSpec

_PAUSE = 1.25
"""In frame periods. A lost message makes 2, give or take the jitter."""
_HINT_REACH = 8
"""In messages. One that shows an earlier, hidden frame has no order hint."""
_DECODER_BYTES_PER_PIXEL = 12


def open_topic(
    source: ByteSource,
    topic: str | None,
    number: int | None,
    known: VideoIndex | None,
    backend: BackendName,
    takes_quickest: bool,
    num_threads: int,
    stats: Stats,
) -> FrameSource:
    """Opens the topic of this name or number. ``known`` is its index, if one is stored."""
    if known and (topic or number in (None, known.survey.stream.number)):
        index, packets = known, known.packets
        places = Places(packets.offset, packets.size, packets.dts, packets.pts)
        pictures = Pictures(source, places, known.survey.stream.schema or "")
    else:
        index, pictures = index_topic(source, topic, number)
    if index.survey.stream.codec.decoder == "pillow":
        return _LoggedImages(source, index, pictures, stats)
    return LoggedVideo(source, index, pictures, backend, takes_quickest, num_threads, stats)


class _LoggedImages(ImageFrames):
    def __init__(self, source: ByteSource, index: VideoIndex, pictures: Pictures, stats: Stats):
        super().__init__(source, index, pictures.files, stats)
        self._pictures = pictures

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._pictures.nbytes

    def cost(self, indices: Ints, spec: PixelSpec, cuts: Cuts | None = None) -> Cost:
        return _cost(self.index, indices)


class LoggedVideo(FrameSource):
    """Finds a frame's keyframe by looking back from its message, through the chunks that it needs.

    So until `find_keyframes`, its index marks only the first.
    """

    def __init__(
        self,
        source: ByteSource,
        index: VideoIndex,
        pictures: Pictures,
        backend: BackendName,
        takes_quickest: bool,
        num_threads: int,
        stats: Stats,
    ) -> None:
        self.source, self._pictures, self._stats = source, pictures, stats
        self._backend, self._takes_quickest, self._threads = backend, takes_quickest, num_threads
        self.use_index(index)
        self._inspector = inspector_for(index.survey.stream.codec)
        self._follower = inspector_for(index.survey.stream.codec)
        """It sees a run's messages in order, whereas the other looks back."""
        for inspector in (self._inspector, self._follower):
            inspector.prime(index.survey.setup)
        self._flags = index.packets.flags.copy()
        """Of the messages that have been looked at, and 0 for the others."""
        self._broken: dict[int, VideoError] = {}
        self._run: Iterator[Picture] | None = None
        self._last = -1
        """The message whose picture the run gave last."""

    @property
    def nbytes(self) -> int:
        height, width = self.index.survey.picture_size
        return super().nbytes + self._pictures.nbytes + _DECODER_BYTES_PER_PIXEL * height * width

    @cached_property
    def appearance(self) -> Appearance:
        survey, first = self.index.survey, int(self.index.frame_packet[0])
        codec = survey.stream.codec
        colors = first_picture(codec, survey.setup + self._pictures.data(first)).colors
        return Appearance(
            bit_depth=colors.bit_depth,
            hdr_transfer=colors.hdr_transfer(None),
            has_wide_gamut=colors.matrix in BT2020,
            matrix=colors.matrix,
            streams=(
                StreamInfo(survey.stream.number, "video", codec.name, codec.width, codec.height),
            ),
        )

    def decode(self, indices: Ints) -> Iterator[Decoded]:
        self._expect(frames := np.unique(indices))
        return map(self._decoded, frames.tolist())

    def frames(self, indices: Ints, spec: PixelSpec, cuts: Cuts | None = None) -> Iterator[Framed]:
        if self._threads == 1:
            return super().frames(indices, spec)
        self._expect(frames := np.unique(indices))
        return self._on_threads(frames, spec)

    def find_keyframes(self) -> None:
        survey = self.index.survey
        if survey.inspected:
            return
        self._pictures.expect(numbers := self.index.frame_packet.tolist())
        for number in numbers:
            with despite_damage():
                self._flags_of(number)
        packets = replace(survey.packets, flags=self._flags & ~np.uint16(DAMAGED))
        self.use_index(index_by_timestamp(replace(survey, packets=packets, inspected=True)))

    def cost(self, indices: Ints, spec: PixelSpec, cuts: Cuts | None = None) -> Cost:
        self.find_keyframes()
        return _cost(self.index, indices)

    def close(self) -> None:
        self._run = None
        vars(self).pop("_decoder", None)
        super().close()

    @cached_property
    def _decoder(self) -> StreamDecoder:
        return self._new_decoder(self._stats)[0]

    def _new_decoder(self, stats: Stats) -> tuple[StreamDecoder, None]:
        survey = self.index.survey
        decoder = open_decoder(self._backend, survey.stream, quickest=self._takes_quickest)
        return StreamDecoder(self._backend, survey, stats, decoder), None

    def _expect(self, frames: Ints) -> None:
        index = self.index
        numbers = (
            plan(index, frames).packets if index.survey.inspected else index.frame_packet[frames]
        )
        self._pictures.expect(numbers.tolist())

    def _on_threads(self, frames: Ints, spec: PixelSpec) -> Iterator[Framed]:
        """Shares out the runs. From a fault on, or a run too large to hold, one thread decodes."""
        done = 0
        if self.stream.codec.pixel_format != "yuv420p" or self.stream.codec.color_space in BT2020:
            _ = self.appearance  # HDR needs it, and threads may not fetch.
        with despite_damage(), suppress(IndexMismatch):
            later = takewhile(partial(threads.fits, self, spec), self._runs(frames))
            if len(first := list(islice(later, 2))) > 1:
                runs, count = chain(first, later), self._threads
                for framed in threads.decode_runs(
                    self, runs, self._packets_of, self._new_decoder, spec, count, self._stats
                ):
                    yield framed
                    done += 1
        yield from self._as_frames(map(self._decoded, frames[done:].tolist()), spec)

    def _runs(self, frames: Ints) -> Iterator[Run]:
        """The runs of these frames, each from the keyframe before it."""
        numbers, first = self.index.frame_packet, int(self.index.frame_packet[0])
        keyframe, reached, own = -1, -1, list[int]()
        for frame in map(int, frames):
            start = int(numbers[frame])
            while start > max(reached, first) and not self._flags_of(start) & START:
                start -= 1
            if start != reached:
                if own:
                    yield Run(np.arange(keyframe, reached + 1), np.array(own))
                keyframe, own = start, []
            own.append(frame)
            reached = int(numbers[frame])
        if own:
            yield Run(np.arange(keyframe, reached + 1), np.array(own))

    def _packets_of(self, run: Run) -> list[bytes]:
        first, last = run.packets[[0, -1]].tolist()
        # A run is drained at its end, which would hide a B-frame that follows it.
        self._inspector.inspect(self._pictures.data(first), False)
        check_order(self._pictures, self._inspector, first, last + 2)
        return [self._packet(number, first) for number in range(first, last + 1)]

    def _decoded(self, frame: int) -> Decoded:
        number = int(self.index.frame_packet[frame])
        try:
            if not self._flags_of(number) & SHOWN:
                return frame, VideoError("damaged", f"frame {frame}: its message holds no picture")
            return frame, self._picture(number)
        except VideoError as error:
            self._run, lost = None, of_its_frame(error, frame)
            self._broken[number] = VideoError(error.kind, error.cause)
            return frame, lost

    def _picture(self, number: int) -> Picture:
        start, first = number, int(self.index.frame_packet[0])
        while not (self._run and start == self._last + 1):
            if start == first or self._flags_of(start) & START:
                self._run, self._last = self._pictures_from(start), start - 1
            elif (start := start - 1) in self._broken:
                raise VideoError(self._broken[start].kind, self._broken[start].cause)
        for picture in self._run:
            found = -1 if picture.packet is None else picture.packet
            if found <= self._last or any(
                self._flags_of(n) & SHOWN for n in range(self._last + 1, found)
            ):
                raise VideoError("damaged", f"its picture came out of turn; perhaps {REORDERED}")
            self._last = found
            if found == number:
                return picture
        raise VideoError("damaged", f"the decoder gave no picture for message {number}")

    def _pictures_from(self, start: int) -> Iterator[Picture]:
        decoder = self._decoder
        if not decoder.is_idle:
            decoder.finish()
        for number in range(start, self._pictures.count):
            try:
                yield from decoder.send(number, self._packet(number, start))
            except (DecodeError, VideoError) as error:
                if isinstance(error, VideoError) or self._flags_of(number) & (SHOWN | DAMAGED):
                    yield from (each for each in decoder.finish() if each.packet != number)
                    if isinstance(error, VideoError):
                        raise
                    cause = f"the decoder rejected message {number}: {error}"
                    raise VideoError("damaged", cause) from None
        yield from decoder.finish()

    def _packet(self, number: int, start: int) -> bytes:
        """The next of a run from ``start``. Raises if the log lacks a message that it refers to.

        HEVC's decoder refuses such a packet, but the others would make a picture up.
        """
        data, codec = self._pictures.data(number), self.stream.codec.name
        if codec == "h264":
            flags = self._follower.inspect(data, False)
            follows_gap = self._follower.follows_gap and flags & SHOWN and not flags & START
        else:
            follows_gap = codec != "hevc" and number > start and self._follows_gap(number, start)
        if follows_gap and number > start:
            raise VideoError("damaged", f"a message was lost before message {number}")
        return data

    def _follows_gap(self, number: int, start: int) -> bool:
        """Whether a message of VP9 or AV1 comes near a pause, and a count leaps to it.

        Neither sign is enough alone: a camera may pause, and a count may skip.
        """
        times = self.index.packets.pts[max(number - 2, 0) : number + 2]
        is_prompt = np.diff(times).max() / 1e9 < _PAUSE * self.stream.frame_seconds
        if is_prompt or self._flags_of(number) & START:
            return False
        with despite_damage():
            if self.stream.codec.name == "av1":
                later = range(number, min(number + _HINT_REACH, self._pictures.count))
                after = self._hint_lead(takewhile(self._is_predicted, later), start)
                before = self._hint_lead(range(number - 1, start - 1, -1)[:_HINT_REACH], start)
                if before is not None and after is not None:
                    return before != after
            return self._pictures.skips_a_number(number)
        return False

    def _is_predicted(self, number: int) -> bool:
        return not self._flags_of(number) & START

    def _hint_lead(self, numbers: Iterable[int], start: int) -> int | None:
        """How far AV1's order hint is ahead of the message's number, in the first that has one."""
        keyframe = self.index.survey.setup + self._pictures.data(start)
        for number in numbers:
            if found := av1.order_hint(keyframe, self._pictures.data(number)):
                hint, period = found
                return (hint - number) % period
        return None

    def _flags_of(self, number: int) -> int:
        if flags := int(self._flags[number]):
            return flags
        found = self._inspector.inspect(self._pictures.data(number), False)
        flags = KEYFRAME if found & START and found & SHOWN else found & (SHOWN | DAMAGED)
        self._flags[number] = flags
        return flags


def _cost(index: VideoIndex, frames: Ints) -> Cost:
    numbers = plan(index, frames).packets
    chunks = np.unique(index.packets.offset[numbers], return_index=True)[1]
    return Cost(len(numbers), int(index.packets.size[numbers[chunks]].sum()))
