"""The data model of a video's index: its stream, packets and frames."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydecode.errors import ErrorKind, VideoError

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
SideData = Mapping[str, bytes]

NO_TIME = int(np.iinfo(np.int64).min)
MAX_REORDER = 16
"""The most pictures that a decoder holds back."""
FRAME_FILES, LOG = "images", "mcap"
"""The `Stream.container` of a folder of frames, and of a topic in an MCAP log.

A log's packet is a message. Its offset and size are those of the record that holds it, its dts is
its place in that chunk, and its pts is its ``log_time``.
"""

# A packet's flags. Plain integers, because `enum.IntFlag` costs microseconds an operation.
# Stored indexes hold these values, so they never change.
KEY = 1  # The container calls it a keyframe.
START = 2  # A start: the bitstream confirms that decoding may begin here.
OPEN = 4  # A start of an open GOP: later packets may refer to packets before it.
HIDDEN = 8  # Decoded, but no frame: an edit list cuts it, or its references were cut off.
DISPOSABLE = 16  # No other packet refers to it.
DAMAGED = 32  # Its bytes are not a valid picture.
CUT_OFF = 64  # Its bytes lie past the end of the file.
SHOWN = 128  # Its bitstream says that it gives exactly one picture.
ZERO_TAIL = 256  # It ends in zeros, which is padding or the start of a zeroed block of the file.
RESTARTS = 512  # Its new parameters restart the decoder, which drops the pictures that it holds.
PROVEN = 1024  # On the sequential path: a decoder that starts here gave the counted pictures.


@dataclass(frozen=True)
class CodecParameters:
    """What a decoder needs besides the packets. Names and numbers are FFmpeg's."""

    name: str
    decoder: str
    extradata: bytes
    tag: int
    width: int
    height: int
    bits_per_coded_sample: int
    pixel_format: str | None
    color_range: int
    color_space: int
    reorder_depth: int = 0


class Crop(NamedTuple):
    """The pixels to cut from each edge of a decoded picture, before it is turned."""

    left: int
    right: int
    top: int
    bottom: int


NO_CROP = Crop(0, 0, 0, 0)


@dataclass(frozen=True)
class Stream:
    """The video stream of a container."""

    container: str
    number: int
    codec: CodecParameters
    time_base: Fraction
    frame_seconds: float
    """The nominal length of a frame, for where timestamps are missing."""
    quarter_turns: int = 0
    """Counterclockwise turns that make a picture upright, after any mirroring."""
    mirrored: bool = False
    crop: Crop = NO_CROP
    """What the container asks for."""
    left_crops: tuple[tuple[int, ...], ...] = ()
    """The cropped height and width, and the columns cut, where the bitstream crops at the left."""
    tagged_hdr: bool | None = None
    """Whether the container names HLG, PQ or Dolby's own colours. Older indexes don't say."""
    schema: str | None = None
    """In a log, that of the topic's messages."""


@dataclass(frozen=True)
class Packets:
    """A stream's packets in file order, which is decoding order."""

    offset: Ints
    size: Ints
    pts: Ints
    dts: Ints
    flags: NDArray[np.uint16]
    last_duration: int
    """How long the frame with the latest timestamp lasts; 0 if unknown."""
    checksum: NDArray[np.uint32] | None = None
    """CRC-32s, if packets are not plain byte ranges and so must be demuxed again to be read."""
    side_data: Mapping[int, SideData] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.size)

    def having(self, flags: int) -> NDArray[np.bool_]:
        return (self.flags & flags).astype(np.bool_)


@dataclass(frozen=True)
class Loss:
    """The first packet that is lost or damaged, from which frames can't be numbered."""

    packet: int
    kind: ErrorKind
    cause: str
    missing_frames: int = 0
    """Roughly how many more frames the header declares than there are packets for."""

    def error(self, frame: int) -> VideoError:
        return VideoError(self.kind, f"frame {frame} is lost: {self.cause}")


@dataclass(frozen=True)
class Survey:
    """The result of `probe`: what the container and the bitstream headers say of a video."""

    stream: Stream
    packets: Packets
    picture_size: tuple[int, int]
    """The first picture's height and width, cropped but not turned. Never sizes a buffer."""
    setup: bytes
    """Headers from the first packet, which every decoder must see before it starts elsewhere."""
    inspected: bool
    """False if only the header was read. Packets are then inspected as they are fetched."""
    sequential_reason: str | None
    """Why the video takes the sequential path; None if seeking is safe."""
    loss: Loss | None = None


@dataclass(frozen=True)
class VideoIndex:
    """A survey, and the frames that its packets give, in presentation order."""

    survey: Survey
    frame_packet: Ints
    """The packet that gives each frame, or -1 if unknown."""
    times: Floats
    duration: float
    frame_checksum: NDArray[np.uint32] | None = None
    """On the sequential path, the checksum of each picture before the first loss."""
    counted_by: str | None = None
    """The decoder build that made the checksums. Another build may give other pixels."""

    @property
    def num_frames(self) -> int:
        return len(self.times)

    @property
    def packets(self) -> Packets:
        return self.survey.packets

    @property
    def origin(self) -> int:
        """In a log, the ``log_time`` of the first frame. Otherwise -1."""
        is_logged = self.survey.stream.container == LOG
        return int(self.packets.pts[self.frame_packet[0]]) if is_logged else -1

    @cached_property
    def packet_frame(self) -> Ints:
        """The frame that each packet gives, or -1."""
        frames = np.full(len(self.packets), -1, np.int64)
        known = np.flatnonzero(self.frame_packet >= 0)
        frames[self.frame_packet[known]] = known
        return frames

    @cached_property
    def keyframes(self) -> Ints:
        frames: Ints = np.sort(self.packet_frame[self.packets.having(KEY)])
        return frames[frames >= 0]

    @property
    def nbytes(self) -> int:
        return 48 * len(self.packets) + 20 * self.num_frames


def index_by_timestamp(survey: Survey) -> VideoIndex:
    """The index of a video whose timestamps can be trusted."""
    packets = survey.packets
    shown = np.flatnonzero(~packets.having(HIDDEN))
    frame_packet = shown[np.argsort(packets.pts[shown], kind="stable")]
    pts = packets.pts[frame_packet]
    times = to_seconds(survey, (pts - pts[0]).astype(np.float64))
    return VideoIndex(survey, frame_packet, times, duration(survey, times))


def duration(survey: Survey, times: Floats) -> float:
    """The time at which the last frame ends, in seconds."""
    last = float(survey.packets.last_duration * survey.stream.time_base)
    # An animation gives each frame's duration, and often rests on the last.
    is_guess = survey.sequential_reason and survey.stream.container not in ("apng", "gif", "webp")
    if len(times) > 1 and (last <= 0 or is_guess):
        last = float(np.median(np.diff(times[-9:])))
    return float(times[-1]) + (last if last > 0 else survey.stream.frame_seconds)


def to_seconds(survey: Survey, ticks: Floats) -> Floats:
    time_base = survey.stream.time_base
    return ticks * time_base.numerator / time_base.denominator
