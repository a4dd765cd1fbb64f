"""The videos that a benchmark runs on."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import av

from benchmarks.errors import BenchmarkError

_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".ts", ".webm"}


@dataclass(frozen=True)
class Video:
    path: Path
    codec: str
    height: int
    num_frames: int
    rate: float
    loop_of: "Video | None" = None
    """The video whose packets this one repeats, and so also its frames."""


def find_videos(folder: Path) -> tuple[Video, ...]:
    """Describe every video under ``folder``, in order of path."""
    paths = sorted(p for p in folder.rglob("*") if p.suffix.lower() in _SUFFIXES and p.is_file())
    if not paths:
        raise BenchmarkError(f"{folder} holds no videos ({', '.join(sorted(_SUFFIXES))})")
    return tuple(probe(path.resolve()) for path in paths)


def lay_out(videos: Sequence[Video], folder: Path) -> dict[str, Video]:
    """Give each entry of ``videos`` a file of its own in ``folder``, and return them by name."""
    folder.mkdir(parents=True)
    names = {
        f"{number:06}{video.path.suffix.lower()}": video for number, video in enumerate(videos)
    }
    first: dict[Video, Path] = {}
    for name, video in names.items():
        if video in first:
            (folder / name).hardlink_to(first[video])
        else:
            # A true copy, as a hard link can't cross file systems.
            first[video] = shutil.copyfile(video.path, folder / name)
            with first[video].open("rb") as file:
                os.fsync(file)  # Or the kernel would write it while a contender is being timed.
    return names


def probe(path: Path) -> Video:
    try:
        with av.open(str(path)) as container:
            stream = container.streams.best("video")
            if stream is None:
                raise BenchmarkError(f"{path} has no video stream; take it out of the footage")
            packets = container.demux(stream)
            num_frames = sum(1 for packet in packets if packet.size and not packet.is_discard)
            codec = stream.codec_context
            rate = float(stream.average_rate or 25)
            return Video(path, codec.codec.canonical_name, codec.height, num_frames, rate)
    except av.FFmpegError as error:
        raise BenchmarkError(
            f"{path} can't be read ({error.strerror}); take it out of the footage"
        ) from None
