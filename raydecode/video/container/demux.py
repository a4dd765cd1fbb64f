"""Opens a container with PyAV, without decoding, and reads its packets and FFmpeg's log."""

from __future__ import annotations

import logging
import os
import re
import threading
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from typing import Any

import av
import av.logging
import numpy as np
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from raydecode import watchdog
from raydecode.errors import RaydecodeError, VideoError
from raydecode.storage.source import ByteSource, Range
from raydecode.video import limits
from raydecode.video.index.model import HIDDEN, KEY, NO_TIME, CodecParameters, Packets, Stream

# Playlists, concat scripts and image sequences name other files, so only formats that hold
# their own media are allowed. Audio formats are listed so that they get a clearer error.
_FORMATS = (
    "mov,matroska,avi,flv,live_flv,mpegts,mpeg,asf,ogg,rm,mxf,gxf,nut,wtv,dv,dhav,swf,nsv,nuv,"
    "gif,apng,flic,bink,smk,yuv4mpegpipe,ivf,obu,av1,h261,h263,h264,hevc,vvc,m4v,mpegvideo,"
    "mjpeg,mpjpeg,png_pipe,vc1,dirac,dnxhd,mp3,wav,flac,aac,ac3,aiff"
)
_OPTIONS = {
    "format_whitelist": _FORMATS,
    "protocol_whitelist": "none",
    # Probing would decode a few frames, which is nearly all the cost of opening a file.
    "codec_whitelist": "none",
    # PyAV asks FFmpeg to invent missing timestamps, which hides that they can't be trusted.
    "fflags": "-genpts",
}
_FIRST_BOXES = b"ftyp moov mdat free skip wide pnot styp sidx moof emsg prft".split()
_MATROSKA_CLUSTER = b"\x1f\x43\xb6\x75"
_JPEG = b"\xff\xd8\xff"
# A photo's preview or gain map follows it in the file, and is listed in its first segments.
_PHOTO_WITH_EXTRAS = re.compile(rb"MPF\0(II\*\0|MM\0\*)")
_SELF_DESCRIBING = (b"\x1a\x45\xdf\xa3", b"RIFF", b"FLV")
_PLAYLIST = re.compile(rb"\s*(#EXTM3U|ffconcat|file\s|v=0|<\?xml[^>]*>\s*<MPD|<MPD)")
# The side data that changes what a decoder outputs.
_SIDE_DATA = ("new_extradata", "palette")
_FIRST_BLOCK = 128 << 10
_LARGEST_BLOCK = 8 << 20


class SourceFile:
    """A file object over a `ByteSource`, for FFmpeg. Its blocks grow while reads are sequential.

    A demuxer may take a failed read for the end of the file. So the error is saved, and
    `check` raises it.
    """

    def __init__(self, source: ByteSource, block: int | None = None) -> None:
        """``block`` is a size for every block, which keeps reads near to what is asked for."""
        self.source, self.block = source, block
        self._position = 0
        self._blocks: deque[tuple[int, bytes]] = deque(maxlen=3)
        self._failure: RaydecodeError | None = None

    def read(self, count: int) -> bytes:
        watchdog.beat()
        if self._failure is not None:
            return b""
        try:
            data = self._next(self._position, self._position + count)
        except RaydecodeError as error:
            self._failure = error
            return b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.source.size)[whence]
        if position < 0:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def peek(self, start: int, stop: int) -> bytes:
        """The real bytes of a range, without changing the position."""
        data = self._from_block(start, stop)
        while more := self._from_block(start + len(data), stop):
            data += more
        return data

    def _next(self, start: int, stop: int) -> bytes:
        return self._from_block(start, stop)

    def _from_block(self, start: int, stop: int) -> bytes:
        if start >= min(stop, self.source.size):
            return b""
        size = self.block or _FIRST_BLOCK
        for first, block in self._blocks:
            if first <= start < first + len(block):
                return block[start - first : stop - first]
            if start == first + len(block) and not self.block:
                size = min(2 * len(block), _LARGEST_BLOCK)
        block = self.source.read(start, start + max(size, stop - start))
        self._blocks.append((start, block))
        return block[: stop - start]


class HeaderOnlyFile(SourceFile):
    """An MP4 whose media reads as zeros, even past the end of a truncated file.

    The demuxer takes packets' offsets and timestamps from the header, so no media is fetched.
    """

    def __init__(self, file: SourceFile, header: tuple[int, bytes], media: Sequence[Range]):
        super().__init__(file.source, file.block)
        self._header = header
        self._media = media

    @property
    def header(self) -> bytes:
        """The moov box."""
        return self._header[1]

    def _next(self, start: int, stop: int) -> bytes:
        at, header = self._header
        if at <= start < at + len(header):
            return header[start - at : stop - at]
        for first, last in self._media:
            if first <= start < last:
                return bytes(min(stop, last) - start)
            if start < first:
                stop = min(stop, first)
        return self._from_block(start, stop)


def open_container(
    file: SourceFile, number: int | None = None, *, find_all: bool = False
) -> tuple[InputContainer, VideoStream]:
    """Open a video's main stream, or the one of that number. The caller closes the container.

    ``find_all`` reads on for streams that no header describes, such as the sound of an FLV.
    """
    options = dict(_OPTIONS)
    head = file.peek(0, 256)
    is_jpeg = head.startswith(_JPEG)
    if is_jpeg and _PHOTO_WITH_EXTRAS.search(file.peek(0, _FIRST_BLOCK)):
        raise still_picture()
    if isinstance(file, HeaderOnlyFile):
        # A parser would take the zeros for the packets, and overrule the header's keyframes.
        options["fflags"] += "+noparse+nofillin"
    # Probe as little as possible: FFmpeg buffers the packets that it reads while probing, so an
    # error that it logs then can't be matched to its packet.
    is_container = is_mp4(head) or head.startswith(_SELF_DESCRIBING)
    for probe_bytes in (32, 1 << 16, 5_000_000) if is_container and not find_all else (5_000_000,):
        file.seek(0)
        try:
            container = av.open(
                file,
                "r",
                # FFmpeg tells Motion JPEG from one picture by the file's name, and has none.
                format="mjpeg" if is_jpeg else None,
                container_options={**options, "probesize": str(probe_bytes)},
                metadata_errors="replace",
            )
        except (av.FFmpegError, OSError, MemoryError):
            file.check()
            raise _open_error(head, is_container) from None
        stream = next((s for s in ranked_streams(container) if number in (None, s.index)), None)
        if stream is not None:
            if refusal := _refusal(stream):
                container.close()
                raise refusal
            return container, stream
        kinds = {each.type for each in container.streams}
        numbers = sorted(each.index for each in ranked_streams(container))
        container.close()
        file.check()
    if numbers and number is not None:
        raise no_such_stream(number, numbers)
    holds = (
        "only cover art" if "video" in kinds else "sound only" if "audio" in kinds else "nothing"
    )
    raise VideoError("no_video_stream", f"the file has no video stream: it holds {holds}")


def no_such_stream(number: int, videos: Sequence[int]) -> VideoError:
    listed = ", ".join(map(str, videos))
    return VideoError("no_video_stream", f"stream {number} is no video; the file's are {listed}")


def still_picture() -> VideoError:
    return VideoError("not_a_video", "the file is not a video: it is a still picture")


def lone_segment() -> VideoError:
    return VideoError(
        "not_a_video",
        "the file is a media segment of a stream, with no header; "
        "put the stream's initialization segment before it, in one file",
    )


def encrypted() -> VideoError:
    return VideoError("unsupported_codec", "the video is encrypted (DRM), so it can't be decoded")


def _refusal(stream: VideoStream) -> VideoError | None:
    if "enc_key_id" in stream.metadata:  # Matroska. In MP4, the packets say so.
        return encrypted()
    is_tile = stream.frames == 1 and stream.disposition & Disposition.dependent
    return still_picture() if is_tile else None


def _open_error(head: bytes, is_container: bool) -> VideoError:
    if head.startswith(_MATROSKA_CLUSTER):
        return lone_segment()
    if is_container:
        return VideoError("damaged", "the container's header is damaged or missing")
    if _PLAYLIST.match(head.removeprefix(b"\xef\xbb\xbf")):
        what = "a playlist, and the files that it names are not opened"
    elif head.lstrip()[:1] == b"<":
        what = "an HTML or XML page"
    elif head.startswith(b"PK\3\4"):
        what = "a zip archive, which can be the manifest itself, or its root"
    else:
        what = f"in no video format that is known here (it starts with {head[:12]!r})"
    return VideoError("not_a_video", f"the file is not a video: it is {what}")


def ranked_streams(container: InputContainer) -> list[VideoStream]:
    """The video streams, best first. In AVIF and HEIF, the default one is the cover."""

    def rank(stream: VideoStream) -> tuple[bool, bool, bool, int]:
        context = stream.codec_context
        pixels = context.width * context.height if context else 0
        is_default = bool(stream.disposition & Disposition.default)
        return stream.frames != 1, context is not None, is_default, pixels

    moving = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    return sorted(moving, key=rank, reverse=True)


def ignore_other_streams(container: InputContainer, stream: VideoStream) -> None:
    for other in container.streams:
        if other.index != stream.index:
            other.discard = Discard.all


def video_packets(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet[Any]]:
    """The stream's packets, less the empty ones that stand for dropped frames or for the end."""
    return (packet for packet in all_packets(container, stream) if packet.size)


def all_packets(container: InputContainer, *streams: VideoStream) -> Iterator[av.Packet[Any]]:
    # At the end of the file, PyAV raises IndexError if a stream first appeared in mid-file.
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


def is_mp4(head: bytes) -> bool:
    return head[4:8] in _FIRST_BOXES


class PacketTable:
    """Builds `Packets` from a demuxer's output."""

    def __init__(self) -> None:
        self._numbers = array("q")
        self._flags = array("H")
        self._side_data: dict[int, dict[str, bytes]] = {}
        self._latest = NO_TIME
        self._last_duration = 0

    def __len__(self) -> int:
        return len(self._flags)

    def add(self, packet: av.Packet[Any], offset: int) -> None:
        pts, dts = packet.pts, packet.dts
        pts, dts = NO_TIME if pts is None else pts, NO_TIME if dts is None else dts
        for extra in packet.iter_sidedata():
            if extra.data_type in _SIDE_DATA:
                self._side_data.setdefault(len(self), {})[extra.data_type] = bytes(extra)
            elif extra.data_type == "encryption_info":
                raise encrypted()
        hidden = packet.is_discard
        if pts >= self._latest and not hidden:
            self._latest, self._last_duration = pts, packet.duration or 0
        self._numbers.extend((offset, packet.size, pts, dts))
        self._flags.append(KEY * packet.is_keyframe | HIDDEN * hidden)
        if len(self._flags) > limits.MAX_PACKETS:
            limits.check_count(len(self), "packets")

    def finish(self, checksum: array[int] | None = None) -> Packets:
        offset, size, pts, dts = np.array(self._numbers, np.int64).reshape(-1, 4).T.copy()
        return Packets(
            offset,
            size,
            pts,
            dts,
            np.array(self._flags, np.uint16),
            self._last_duration,
            None if checksum is None else np.array(checksum, np.uint32),
            self._side_data,
        )


LogMessage = tuple[int, str, str]
"""A level, the FFmpeg component that logged it, and the text."""

# During a capture, other threads' messages go to this logger, and would be printed.
logging.getLogger("libav").addHandler(logging.NullHandler())

_lock = threading.Lock()
_captures = 0
_saved: tuple[int | None, bool] = (None, True)


@contextmanager
def capture_log() -> Iterator[list[LogMessage]]:
    """Collect this thread's FFmpeg log, the only place where skipped damage is reported.

    PyAV's log settings are global, so they are restored when the last capture ends.
    """
    global _captures, _saved
    with _lock:
        if not _captures:
            _saved = av.logging.get_level(), av.logging.get_skip_repeated()
            av.logging.set_level(av.logging.INFO)
            av.logging.set_skip_repeated(False)
        _captures += 1
    try:
        with av.logging.Capture() as messages:
            yield messages
    finally:
        with _lock:
            _captures -= 1
            if not _captures:
                av.logging.set_level(_saved[0])
                av.logging.set_skip_repeated(_saved[1])


def first_error(messages: list[LogMessage], component: str) -> str | None:
    """Empty the list, and give the component's first error in it."""
    errors = [
        text for level, name, text in messages if level <= av.logging.ERROR and name == component
    ]
    messages.clear()
    return errors[0].strip() if errors else None


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
