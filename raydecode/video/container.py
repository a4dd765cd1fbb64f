"""Opens a container with PyAV, safely and without decoding, and describes its video stream."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from raydecode.errors import VideoError
from raydecode.video.files import HollowFile, SourceFile
from raydecode.video.index import CodecParameters, Stream
from raydecode.video.mp4 import is_mp4

# Playlists, concat scripts and image sequences name other files, so only formats that hold
# their own media are let in. The sound formats are here to earn a better message.
_FORMATS = (
    "mov,matroska,avi,flv,live_flv,mpegts,mpeg,asf,ogg,rm,mxf,gxf,nut,wtv,dv,dhav,swf,nsv,nuv,"
    "gif,apng,flic,bink,smk,yuv4mpegpipe,ivf,obu,av1,h261,h263,h264,hevc,vvc,m4v,mpegvideo,"
    "mjpeg,mpjpeg,vc1,dirac,dnxhd,mp3,wav,flac,aac,ac3,aiff"
)
_OPTIONS = {
    "format_whitelist": _FORMATS,
    "protocol_whitelist": "none",
    # Probing would decode a few frames, which is nearly all the cost of opening a file.
    "codec_whitelist": "none",
    # PyAV asks FFmpeg to invent missing timestamps, which hides that they can't be trusted.
    "fflags": "-genpts",
}
_SELF_DESCRIBING = (b"\x1a\x45\xdf\xa3", b"RIFF", b"FLV")
_PLAYLIST = re.compile(rb"\s*(#EXTM3U|ffconcat|file\s|v=0|<\?xml[^>]*>\s*<MPD|<MPD)")


def open_container(file: SourceFile) -> tuple[InputContainer, VideoStream]:
    """Open a video and choose its stream. The caller closes the container."""
    options = dict(_OPTIONS)
    head = file.peek(0, 256)
    if isinstance(file, HollowFile):
        # A parser would take the zeros for the packets, and overrule the header's keyframes.
        options["fflags"] += "+noparse+nofillin"
    # Packets that are read while probing come out later, too late to place a logged error.
    brief = is_mp4(head) or head.startswith(_SELF_DESCRIBING)
    for probe_bytes in (32, 1 << 16, 5_000_000) if brief else (5_000_000,):
        file.seek(0)
        try:
            container = av.open(
                file,
                "r",
                container_options={**options, "probesize": str(probe_bytes)},
                metadata_errors="replace",
            )
        except (av.FFmpegError, OSError, MemoryError):
            file.check()
            raise _refusal(head, brief) from None
        stream = _main_stream(container)
        if stream is not None:
            return container, stream
        kinds = {each.type for each in container.streams}
        container.close()
        file.check()
    holds = (
        "only cover art" if "video" in kinds else "sound only" if "audio" in kinds else "nothing"
    )
    raise VideoError("no_video_stream", f"the file has no video stream: it holds {holds}")


def _refusal(head: bytes, is_container: bool) -> VideoError:
    if is_container:
        return VideoError("damaged", "the container's header is damaged or missing")
    if _PLAYLIST.match(head.removeprefix(b"\xef\xbb\xbf")):
        what = "a playlist, and the files that it names are not opened"
    elif head.lstrip()[:1] == b"<":
        what = "an HTML or XML page"
    else:
        what = f"in no video format that is known here (it starts with {head[:12]!r})"
    return VideoError("not_a_video", f"the file is not a video: it is {what}")


def _main_stream(container: InputContainer) -> VideoStream | None:
    def rank(stream: VideoStream) -> tuple[bool, bool, int]:
        context = stream.codec_context
        pixels = context.width * context.height if context else 0
        return context is not None, bool(stream.disposition & Disposition.default), pixels

    moving = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    return max(moving, key=rank, default=None)


def ignore_other_streams(container: InputContainer, stream: VideoStream) -> None:
    for other in container.streams:
        if other.index != stream.index:
            other.discard = Discard.all


def video_packets(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet[Any]]:
    """The stream's packets, less the empty ones that stand for dropped frames or for the end."""
    return (packet for packet in demux(container, stream) if packet.size)


def demux(container: InputContainer, *streams: VideoStream) -> Iterator[av.Packet[Any]]:
    # At the end, PyAV trips over any stream that first appeared in mid-file.
    with suppress(IndexError):
        yield from container.demux(*streams)


def describe(container: InputContainer, stream: VideoStream) -> Stream:
    context = stream.codec_context
    if context is None:
        raise VideoError("unsupported_codec", "FFmpeg has no decoder for the video's codec")
    rate = stream.guessed_rate or stream.average_rate or 25
    return Stream(
        container=container.format.name.partition(",")[0],
        number=stream.index,
        codec=CodecParameters(
            name=context.codec.canonical_name,
            decoder=context.name,
            extradata=context.extradata or b"",
            tag=int.from_bytes(context.codec_tag.encode("latin-1"), "little"),
            width=context.width,
            height=context.height,
            bits_per_coded_sample=context.bits_per_coded_sample,
            pixel_format=context.pix_fmt,
            color_range=context.color_range,
            color_space=context.colorspace,
        ),
        time_base=Fraction(stream.time_base or Fraction(1, 90_000)),
        frame_seconds=1 / float(rate if rate <= 1000 else 25),
    )


def has_display_matrix(container: InputContainer) -> bool:
    """Call this while `ffmpeg_log.listening`. PyAV shows a stream's side data nowhere else."""
    description: str = container.dumps_format()  # type: ignore[attr-defined]
    return "displaymatrix" in description.lower().replace(" ", "")


def orientation(stream: VideoStream, packets: Iterable[bytes]) -> tuple[int, bool]:
    """Quarter turns and mirroring, from the display matrix on the first picture that decodes."""
    context = stream.codec_context
    context.thread_count = 1
    context.options = {"skip_loop_filter": "all"}
    for data in packets:
        packet = av.Packet(len(data))
        packet.update(data)
        try:
            frames = context.decode(packet) + context.decode(None)
        except av.FFmpegError:
            frames = []
        context.flush_buffers()
        for frame in frames:
            matrix = frame.side_data.get("DISPLAYMATRIX")
            if matrix is None:
                return 0, False
            a, b, _, c, d, *_ = struct.unpack("=9i", bytes(matrix))
            mirrored = a * d < b * c
            if mirrored:
                a, b = -a, -b
            return round(-math.atan2(b, a) / (math.pi / 2)) % 4, mirrored
    return 0, False
