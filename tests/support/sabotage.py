"""Samplers and transforms that do to a worker what a bad video or a bad day would."""

import ctypes
import os
import resource
import signal
import time
from dataclasses import dataclass
from pathlib import Path

SEGFAULTS, ABORTS, HANGS = "mjpeg_plain.avi", "h264_two_edits.mov", "h264_cut_copy.mp4"
_FRAME_COUNTS = {60: SEGFAULTS, 70: ABORTS, 85: HANGS}


def die(how):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if how == SEGFAULTS:
        ctypes.string_at(0)
    elif how == ABORTS:
        os.abort()
    elif how == HANGS:
        ctypes.PyDLL(None).sleep(3600)  # With the GIL held.


def poisoned(timeline, rng):
    """Frames 0 and 1, except that three videos kill or hang the process."""
    die(_FRAME_COUNTS.get(timeline.num_frames))
    return [0, 1]


def slow(timeline, rng):
    """Three frames, slowly enough for a test to interfere with the job."""
    time.sleep(0.05)
    return [0, 3, 5]


@dataclass(frozen=True)
class KilledOnce:
    """A sampler whose process is killed from outside, once, after some videos."""

    sampler: object
    folder: Path
    after: int = 6

    @property
    def clip_length(self):
        return getattr(self.sampler, "clip_length", None)

    @property
    def has_struck(self):
        return (self.folder / "killed").exists()

    def __call__(self, timeline, rng):
        with (self.folder / "calls").open("a") as calls:
            calls.write(".")
        if (self.folder / "calls").stat().st_size > self.after and not self.has_struck:
            (self.folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.sampler(timeline, rng)


@dataclass(frozen=True)
class DiskFills:
    """`slow`, but while ``flag`` exists, the process can write no large file after a few videos."""

    flag: Path

    def __call__(self, timeline, rng):
        if self.flag.exists():
            with self.flag.open("a") as calls:
                calls.write(".")
            if self.flag.stat().st_size > 8:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        return slow(timeline, rng)
