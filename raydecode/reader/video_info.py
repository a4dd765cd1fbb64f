"""`VideoInfo`, the result of `FrameReader.probe`."""

from dataclasses import dataclass, field
from typing import Literal

from raydecode.video.container.appearance import StreamInfo
from raydecode.video.decode.source import FrameSource
from raydecode.video.index.model import CUT_OFF, DAMAGED
from raydecode.video.pixels.images import upright_shape


@dataclass(frozen=True)
class VideoInfo:
    """A video as its index sees it. The size is that of the first frame, upright."""

    num_frames: int
    num_keyframes: int
    duration: float
    fps: float
    height: int
    width: int
    codec: str
    container: str
    decode_path: Literal["seeking", "sequential"]
    reason: str
    """Why the video takes that path."""
    damage: str | None
    """Damage that shows without decoding."""
    frame_times: tuple[float, ...] = field(default=(), repr=False)
    """Of every frame, in seconds from the first."""
    pixel_aspect: float = 1.0
    """An upright pixel's width over its height. ``square_pixels`` undoes it."""
    bit_depth: int = 8
    hdr_transfer: str | None = None
    """``"hlg"`` or ``"pq"``, which ``tone_map`` undoes."""
    stream_index: int = 0
    """Which of the file's ``streams`` this describes."""
    streams: tuple[StreamInfo, ...] = ()
    unsupported_colors: str | None = None
    """Why its frames fail, if their colours can't be converted, as with Dolby Vision profile 5."""


def describe(video: FrameSource) -> VideoInfo:
    video.find_keyframes()
    index = video.index
    survey, look = index.survey, video.appearance
    height, width = upright_shape(survey.picture_size, survey.stream)
    counts = {
        "lie past the end of the file": int(index.packets.having(CUT_OFF).sum()),
        "are damaged": int(index.packets.having(DAMAGED).sum()),
    }
    broken = [f"{count} of its packets {state}" for state, count in counts.items() if count]
    return VideoInfo(
        num_frames=index.num_frames,
        num_keyframes=len(index.keyframes),
        duration=index.duration,
        fps=video.timeline.fps,
        height=height,
        width=width,
        codec=survey.stream.codec.name,
        container=survey.stream.container,
        decode_path="sequential" if survey.sequential_reason else "seeking",
        reason=survey.sequential_reason or "its timestamps and keyframes can be trusted",
        damage=survey.loss.cause if survey.loss else ", and ".join(broken) or None,
        frame_times=tuple(index.times.tolist()),
        pixel_aspect=look.pixel_aspect ** (-1 if survey.stream.quarter_turns % 2 else 1),
        bit_depth=look.bit_depth,
        hdr_transfer=look.hdr_transfer,
        stream_index=survey.stream.number,
        streams=look.streams,
        unsupported_colors=look.unsupported_colors,
    )
