"""How a file asks for its pictures to be shown: cropped, rotated and mirrored."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterable
from typing import NamedTuple

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from raydecode.video.index.model import NO_CROP, Crop

_CROP = re.compile(r"^ +Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)", re.IGNORECASE | re.MULTILINE)
_MATRIX = re.compile("display ?matrix", re.IGNORECASE)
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
    text: str = container.dumps_format()  # type: ignore[attr-defined]
    own = re.search(rf"(?ms)^ *Stream #0:{stream.index}\b.*?(?=^ *Stream #|\Z)", text)
    crop = own and _CROP.search(own[0])
    dolby = own and _DOLBY_VISION.search(own[0])
    profile, compatibility = dolby.groups() if dolby else (None, None)
    is_own = profile == "5" or (profile in ("10", "20") and compatibility == "0")
    return Requested(
        Crop(*map(int, crop.groups())) if crop else NO_CROP,
        bool(_MATRIX.search(text)),
        profile if is_own else None,
    )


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
