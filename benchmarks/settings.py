"""What the command line says about the size of the work."""

import functools
import math
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.footage import Video
from benchmarks.launch import usable_cores


@dataclass(frozen=True)
class Settings:
    videos: tuple[Video, ...]
    seconds: float
    scale: float
    baselines: tuple[Path, ...] = ()

    def scaled(self, size: int, least: int = 1) -> int:
        return max(least, round(size * self.scale))

    def copies(
        self, videos: tuple[Video, ...], samples: int | None, *, one_core: bool, turns: int = 1
    ) -> int:
        """How often to repeat the videos, so that raydecode decodes for the wanted time."""
        cores = 1 if one_core else len(usable_cores())
        return math.ceil(self.seconds / turns * cores / _engine_seconds(videos, samples))

    def of_codec(self, codec: str) -> tuple[Video, ...]:
        if videos := tuple(video for video in self.videos if video.codec == codec):
            return videos
        raise BenchmarkError(f"this case needs {codec} footage, and there is none")


@functools.cache
def _engine_seconds(videos: tuple[Video, ...], samples: int | None) -> float:
    from benchmarks.contenders.engine import open_reader

    open_reader(1).read([str(videos[0].path)])
    reader, started = open_reader(samples), time.thread_time()
    for video in videos:
        reader.read([str(video.path)])
    return time.thread_time() - started
