"""What a file tells a player beyond its pixels: crop, rotation, pixel aspect, HDR and its streams.

An index stores the crop and the rotation. The rest, an `Appearance`, is read only for HDR, for the
options that need it, and for `probe`.
"""

import itertools
import math
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from raydecode.storage.source import ByteSource
from raydecode.video.container import demux
from raydecode.video.index.model import NO_CROP, Crop, Survey
from raydecode.video.picture import IPT, TRANSFERS, UNSPECIFIED, YCGCO, Colors, PyavPicture

_PACKETS_TO_TRY = 300
_BT2020 = 9
_DOLBY_METADATA = re.compile(rb"\x7c\x01\x19\x08\x09|\xb5\x00\x3b\x00\x00\x08\x00")
"""How an RPU begins in HEVC, and in AV1."""


@dataclass(frozen=True)
class StreamInfo:
    """One stream of a file. ``index`` is what ``stream_index`` takes."""

    index: int
    type: str
    codec: str | None
    width: int | None = None
    height: int | None = None


@dataclass(frozen=True)
class Appearance:
    pixel_aspect: float = 1.0
    """A stored pixel's width over its height, before any rotation."""
    bit_depth: int = 8
    hdr_transfer: str | None = None
    has_wide_gamut: bool = False
    matrix: int = UNSPECIFIED
    peak_nits: float | None = None
    has_side_alpha: bool = False
    """VP8 and VP9 keep alpha in a second bitstream, beside the packets."""
    streams: tuple[StreamInfo, ...] = ()
    unsupported_colors: str | None = None
    """Why its colours can't be converted to RGB."""

    @property
    def is_hdr(self) -> bool:
        return bool(self.hdr_transfer or self.unsupported_colors)


def appearance_of(source: ByteSource, survey: Survey) -> Appearance:
    """Decodes the first keyframe, as some of this is only in the bitstream."""
    file = demux.SourceFile(source)
    with demux.capture_log():
        container, video = demux.open_container(file, survey.stream.number)
        with container:
            demux.ignore_other_streams(container, video)
            packets = itertools.islice(demux.video_packets(container, video), _PACKETS_TO_TRY)
            keyframes = (bytes(packet) for packet in packets if packet.is_keyframe)
            context = video.codec_context
            tags = context.color_trc, context.color_primaries  # The container's.
            dolby_only = requested(container, video).dolby_only
            first: list[bytes] = []
            try:
                first += itertools.islice(keyframes, 1)
                frame = first_picture(video, itertools.chain(first, keyframes))
            except av.FFmpegError:
                frame = None
            file.check()
            colors = PyavPicture(frame).colors if frame else Colors()
            unsupported = _unsupported_colors(b"".join(first), colors, dolby_only)
            transfer = colors.hdr_transfer(TRANSFERS.get(tags[0]))
            return Appearance(
                pixel_aspect=float(video.sample_aspect_ratio or context.sample_aspect_ratio or 1),
                bit_depth=colors.bit_depth,
                hdr_transfer=transfer
                or ("pq" if unsupported and colors.matrix not in YCGCO else None),
                has_wide_gamut=_BT2020 in (frame and frame.color_primaries, tags[1]),
                matrix=colors.matrix,
                peak_nits=_peak_nits(frame) if frame else None,
                has_side_alpha="1" in map(video.metadata.get, ("alpha_mode", "ALPHA_MODE")),
                streams=_streams(container),
                unsupported_colors=unsupported,
            )


def _unsupported_colors(keyframe: bytes, colors: Colors, dolby_only: str | None) -> str | None:
    """A remuxed file may have lost Dolby Vision's record, and kept each picture's metadata."""
    if dolby_only or (colors.may_be_dolby_vision and _DOLBY_METADATA.search(keyframe)):
        profile = f" profile {dolby_only}" if dolby_only else ""
        return f"it is Dolby Vision{profile} with no HDR10 or HLG layer, so can't be made RGB here"
    if colors.matrix in IPT:
        return "its colours are in ICtCp or IPT, so can't be made RGB here"
    if colors.matrix in YCGCO:
        return "its colours are in YCgCo, so can't be made RGB here"
    return None


def _peak_nits(frame: av.VideoFrame) -> float | None:
    """The content's brightest pixel, or else the mastering display's, as FFmpeg takes them."""
    light = frame.side_data.get("CONTENT_LIGHT_LEVEL")
    if light is not None and (most := struct.unpack_from("=I", bytes(light))[0]):
        return float(most)
    if (mastering := frame.side_data.get("MASTERING_DISPLAY_METADATA")) is not None:
        *_, numerator, denominator, _, has_luminance = struct.unpack_from("=22i", bytes(mastering))
        if has_luminance and numerator > 0 and denominator > 0:
            return float(numerator / denominator)
    return None


def _streams(container: InputContainer) -> tuple[StreamInfo, ...]:
    found = []
    for stream in container.streams:
        context = stream.codec_context
        codec = context.codec.canonical_name if context else None
        size = (getattr(context, side, None) or None for side in ("width", "height"))
        found.append(StreamInfo(stream.index, stream.type, codec, *size))
    return tuple(found)


_CROP = re.compile(r"^ +Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)", re.IGNORECASE | re.MULTILINE)
_MATRIX = re.compile("display ?matrix", re.IGNORECASE)
_ROTATION = re.compile(r"(?i)display ?matrix: rotation of (-?[\d.]+) degrees")
_DOLBY_VISION = re.compile(
    r"^ +DOVI configuration record: .*profile: (\d+),.* compatibility id: (\d+)", re.MULTILINE
)


class Requested(NamedTuple):
    crop: Crop
    has_matrix: bool
    dolby_only: str | None
    """The Dolby Vision profile, if the pictures are in Dolby's own colours, not HDR10 or HLG."""


def requested(container: InputContainer, stream: VideoStream) -> Requested:
    """What the container asks for. Call this inside `capture_log`.

    PyAV shows a stream's side data nowhere but in FFmpeg's description of the file.
    """
    text, own = _descriptions(container, stream)
    crop = own and _CROP.search(own[0])
    dolby = own and _DOLBY_VISION.search(own[0])
    profile, compatibility = dolby.groups() if dolby else (None, None)
    is_own = profile == "5" or (profile in ("10", "20") and compatibility == "0")
    return Requested(
        Crop(*map(int, crop.groups())) if crop else NO_CROP,
        bool(_MATRIX.search(text)),
        profile if is_own else None,
    )


def from_header(container: InputContainer, stream: VideoStream) -> tuple[int, Appearance]:
    """The quarter turns, the pixel aspect and the streams, without decoding. As in `requested`."""
    _, own = _descriptions(container, stream)
    rotation = own and _ROTATION.search(own[0])
    aspect = float(stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1)
    turns = round(float(rotation[1]) / 90) % 4 if rotation else 0
    return turns, Appearance(pixel_aspect=aspect, streams=_streams(container))


def _descriptions(
    container: InputContainer, stream: VideoStream
) -> tuple[str, re.Match[str] | None]:
    """FFmpeg's description of the file, and of the stream within that."""
    text: str = container.dumps_format()  # type: ignore[attr-defined]
    return text, re.search(rf"(?ms)^ *Stream #0:{stream.index}\b.*?(?=^ *Stream #|\Z)", text)


def first_picture(stream: VideoStream, keyframes: Iterable[bytes]) -> av.VideoFrame | None:
    """The first of the keyframes that decodes."""
    context = stream.codec_context
    context.thread_count = 1
    context.options = {"skip_loop_filter": "all"}
    for data in keyframes:
        packet = av.Packet(len(data))
        packet.update(data)
        try:
            frames = context.decode(packet) + context.decode(None)
        except av.FFmpegError:
            frames = []
        context.flush_buffers()
        if frames:
            return frames[0]
    return None


def orientation(frame: av.VideoFrame) -> tuple[int, bool]:
    """Quarter turns and mirroring, from a picture's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 0, False
    a, b, _, c, d, *_ = struct.unpack("=9i", bytes(matrix))
    mirrored = a * d < b * c
    if mirrored:
        a, b = -a, -b
    return round(-math.atan2(b, a) / (math.pi / 2)) % 4, mirrored
