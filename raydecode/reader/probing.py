"""What `FrameReader.probe` tells about a video."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from raydecode.video.index import CUT_OFF, DAMAGED
from raydecode.video.open_video import OpenVideo
from raydecode.video.pixels import upright_shape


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


def describe(video: OpenVideo) -> VideoInfo:
    index = video.index
    survey = index.survey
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
    )
