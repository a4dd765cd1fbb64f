"""The videos that a benchmark runs on."""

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


def find_videos(folder: Path) -> tuple[Video, ...]:
    """Describe every video under ``folder``, in order of path."""
    paths = sorted(p for p in folder.rglob("*") if p.suffix.lower() in _SUFFIXES and p.is_file())
    if not paths:
        raise BenchmarkError(f"{folder} holds no videos ({', '.join(sorted(_SUFFIXES))})")
    return tuple(_probe(path.resolve()) for path in paths)


def _probe(path: Path) -> Video:
    try:
        with av.open(str(path)) as container:
            stream = container.streams.best("video")
            if stream is None:
                raise BenchmarkError(f"{path} has no video stream; take it out of the footage")
            packets = container.demux(stream)
            num_frames = sum(1 for packet in packets if packet.size and not packet.is_discard)
            codec = stream.codec_context
            return Video(path, codec.codec.canonical_name, codec.height, num_frames)
    except av.FFmpegError as error:
        raise BenchmarkError(
            f"{path} can't be read ({error.strerror}); take it out of the footage"
        ) from None
