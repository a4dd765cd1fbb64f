"""Memory at ten times the length and ten times the rows, and planning a large manifest."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.case import Case, Contender
from benchmarks.contenders.commands import extract
from benchmarks.default_footage import looped, robot_camera, thumbnail
from benchmarks.errors import BenchmarkError
from benchmarks.footage import Video, lay_out
from benchmarks.job import SIZE, Size
from benchmarks.launch import launch, scratch_folder
from benchmarks.memory import PeakMemory
from benchmarks.parts import check_parts
from benchmarks.results import Figures
from benchmarks.settings import Settings
from benchmarks.workload import evenly_spaced

_SHARDS = 10
_THUMBNAIL: Size = (16, 32)


@dataclass(frozen=True)
class _Input:
    """Every frame of ``videos``."""

    manifest: Path
    videos: dict[str, Video]
    size: Size

    @property
    def frames(self) -> int:
        return sum(video.num_frames for video in self.videos.values())


@dataclass(frozen=True)
class _Work:
    inputs: list[_Input]

    def __str__(self) -> str:
        return " against ".join(
            f"{each.frames:,} frames of {len(each.videos):,} videos" for each in self.inputs
        )


def cases(settings: Settings) -> Iterator[Case]:
    contenders = (
        Contender("raydecode", lambda work: _extract(work.inputs[0])),
        Contender("raydecode_a_tenth", lambda work: _extract(work.inputs[1])),
    )
    yield Case(
        "memory-length",
        "Peak resident memory over every frame of one AV1 video at 224x224",
        partial(_lengths, 600 * settings.scale),
        contenders,
    )
    yield Case(
        "memory-rows",
        "Peak resident memory over a shuffled manifest with a row for each frame of tiny videos",
        partial(_rows, settings.scaled(2000, least=20), settings.scaled(200, least=2)),
        contenders,
    )
    yield Case(
        "plan",
        "`raydecode plan` on a shuffled manifest with a row for each frame, the whole command",
        partial(_rows, settings.scaled(20_000)),
        (Contender("raydecode", lambda work: _plan(work.inputs[0]), once=True),),
    )


@contextmanager
def _lengths(seconds: float) -> Iterator[_Work]:
    with scratch_folder() as scratch:
        lengths = {scratch / "long": seconds, scratch / "short": seconds / 10}
        yield _Work(
            [
                _Input(folder, lay_out([looped(robot_camera(), length)], folder), SIZE)
                for folder, length in lengths.items()
            ]
        )


@contextmanager
def _rows(*counts: int) -> Iterator[_Work]:
    with scratch_folder() as scratch:
        yield _Work([_shuffled_rows(scratch / str(count), count) for count in counts])


def _shuffled_rows(folder: Path, count: int) -> _Input:
    """Each video's rows are scattered over all the shards, which is the hardest order."""
    video = thumbnail()
    videos = lay_out([video] * count, folder / "videos")
    uris = pa.array([str(folder / "videos" / name) for name in videos])
    rows = np.random.default_rng(0).permutation(count * video.num_frames)
    (folder / "manifest").mkdir()
    for number, shard in enumerate(np.array_split(rows, _SHARDS)):
        which, frames = np.divmod(shard, video.num_frames)
        table = pa.table({"uri": uris.take(which), "frame_index": frames})
        pq.write_table(table, folder / "manifest" / f"{number}.parquet")
    return _Input(folder / "manifest", videos, _THUMBNAIL)


def _extract(work: _Input) -> Figures:
    memory = PeakMemory()
    with scratch_folder() as scratch:
        command = extract(str(work.manifest), str(scratch / "output"), "raw", size=work.size)
        launch(command, memory=memory)
        check_parts(scratch / "output", "raw", evenly_spaced(work.videos, None, work.size))
    return {"driver MB": memory.driver, "largest worker MB": memory.worker}


def _plan(work: _Input) -> Figures:
    memory = PeakMemory()
    finished = launch(["raydecode", "plan", str(work.manifest), "--json"], memory=memory)
    if (frames := json.loads(finished.output)["frames"]) != work.frames:
        raise BenchmarkError(f"the plan has {frames:,} frames, not {work.frames:,}")
    return {"seconds": finished.seconds, "driver MB": memory.driver}
