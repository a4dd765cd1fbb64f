"""What a file tells a player beyond its pixels: pixel aspect, bit depth, HDR and its streams.

Indexes don't store this. It is read only for HDR, for the options that need it, and for `probe`.
"""

import itertools
import re
import struct
from dataclasses import dataclass

import av
from av.container import InputContainer

from raydecode.storage.source import ByteSource
from raydecode.video.container import demux, display
from raydecode.video.index.model import Survey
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
            dolby_only = display.requested(container, video).dolby_only
            first: list[bytes] = []
            try:
                first += itertools.islice(keyframes, 1)
                frame = display.first_picture(video, itertools.chain(first, keyframes))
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
