"""Eight frames a video on one core, for each codec: the engine against the decoding libraries."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.case import Case, Contender
from benchmarks.contenders.commands import DECORD_LACKS
from benchmarks.contenders.one_core import SAMPLES
from benchmarks.errors import FramesDiffer
from benchmarks.footage import Video, lay_out
from benchmarks.launch import scratch_folder
from benchmarks.reference import expected
from benchmarks.resident import Residents, residents
from benchmarks.results import Figures
from benchmarks.same_frames import check_same_frames
from benchmarks.settings import Settings
from benchmarks.workload import Workload, evenly_spaced

TOLERANCE = 1.0
_TURN_SECONDS = 6
"""A shared machine's speed drifts within a minute, so contenders alternate sooner."""


@dataclass(frozen=True)
class _Work:
    workload: Workload
    folder: Path
    videos: dict[str, Video]
    processes: Residents

    def __str__(self) -> str:
        return str(self.workload)


def cases(settings: Settings) -> Iterator[Case]:
    settings = replace(settings, seconds=settings.seconds / 2)  # There is no start-up to dwarf.
    turns = math.ceil(settings.seconds / _TURN_SECONDS)
    tolerant = partial(_run, "raydecode", tolerance=TOLERANCE)
    for codec in sorted({video.codec for video in settings.videos}):
        contenders = [
            Contender("raydecode", partial(_run, "raydecode")),
            Contender("torchcodec", lambda work: _run("torchcodec", work, work.workload.seek_mode)),
            Contender("decord", partial(_run, "decord"), needs="decord"),
            Contender("floor", partial(_run, "floor"), once=True),
            Contender("raydecode_tolerance", tolerant, once=True),
        ]
        yield Case(
            f"core-{codec}",
            "8 frames a video at 224x224 on one core, indexing included. The floor is libavcodec's "
            f"time on the needed packets; the tolerance is {TOLERANCE:g} s",
            partial(_set_up, settings, codec, turns),
            tuple(c for c in contenders if c.name != "decord" or codec not in DECORD_LACKS),
            turns,
        )


@contextmanager
def _set_up(settings: Settings, codec: str, turns: int) -> Iterator[_Work]:
    videos = settings.of_codec(codec)
    copies = settings.copies(videos, SAMPLES, one_core=True, turns=turns)
    workload = Workload(videos, SAMPLES, copies)
    with scratch_folder() as scratch, residents(one_core=True) as processes:
        folder = scratch / "videos"
        yield _Work(workload, folder, lay_out(videos * workload.copies, folder), processes)


def _run(library: str, work: _Work, *arguments: object, tolerance: float = 0) -> Figures:
    paths = [str(work.folder / name) for name in work.videos]
    arguments += (tolerance,) if tolerance else ()
    process = "raydecode" if library == "floor" else library
    figures, results = work.processes.call(process, f"one_core.{library}", paths, *arguments)
    wanted, rows = evenly_spaced(work.videos, SAMPLES, decord=library == "decord"), []
    for (name, video), (indices, frames) in zip(work.videos.items(), results, strict=True):
        if tolerance:
            _check_near(name, indices, wanted[name].indices, tolerance * video.rate)
            wanted[name] = expected(video, indices)
        rows += [(name, *pair) for pair in zip(indices, frames, strict=True)]
    check_same_frames(rows, wanted)
    return figures


def _check_near(name: str, taken: list[int], wanted: list[int], frames: float) -> None:
    near = (abs(one - other) <= frames + 0.5 for one, other in zip(taken, wanted, strict=False))
    if len(taken) != len(wanted) or not all(near):
        raise FramesDiffer(f"{name}: frames {taken} are not within the tolerance of {wanted}")
