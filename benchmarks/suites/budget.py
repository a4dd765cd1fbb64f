"""Peak memory of jobs that would hold far more than their frames, and of ten times as much."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.case import Case, Contender
from benchmarks.contenders.budget import count_rows
from benchmarks.default_footage import numbered_square, still_with_sound
from benchmarks.errors import BenchmarkError
from benchmarks.launch import launch, scratch_folder
from benchmarks.memory import PeakMemory
from benchmarks.results import Figures
from benchmarks.settings import Settings

_TRANSCRIPT_BYTES = 1_500_000


@dataclass(frozen=True)
class _Job:
    """``samples`` is how many rows it must give. With none, it must be refused as too large."""

    manifest: dict[str, list[Any]]
    options: dict[str, Any]
    samples: int
    reads: int = 1


def cases(settings: Settings) -> Iterator[Case]:
    column = "A 1.5 MB column, and every frame of 1 minute"
    nulls = "Null rows of `clips:64` at 448x448, for 300 missing videos"
    jobs: list[tuple[str, str, str, Callable[[int], _Job]]] = [
        ("column-extract", "extract", column, _transcript),
        ("column-dataset", "read_frames", column, _transcript),
        ("column-reader", "FrameReader", column, _transcript),
        ("nulls", "extract", nulls, _missing),
        ("clips", "read_frames", "2,000 random clips of 16 at stride 60, from 1080p", _clips),
        ("spans", "extract", "16 frames from each of 40 overlapping spans of 1080p", _spans),
        ("crop-4k", "extract", "A clip of 64 frames of 4K, cropped to 224", _cropped),
        ("reader-4k", "FrameReader", "A read of a clip of 96 frames of 4K, at size 256", _resized),
        ("table", "extract", "300 videos of 0.5 MB in a Parquet column", _in_a_table),
        ("scenes", "extract", "A measured frame of each scene of 1 minute of 1080p", _scenes),
        (
            "long-scene",
            "extract",
            "Refusing all the pixels of a scene of 12 s of 720p",
            _long_scene,
        ),
        ("raw-scenes", "extract", "The largest raw clips: 1.5 s each of 12 s of 720p", _raw_scenes),
        ("mp4-spans", "extract", "MP4s of 20 overlapping spans of 0.8 s of 1080p", _mp4_spans),
        ("mp4-clips", "extract", "MP4s of two clips of 81 frames of 1080p", _mp4_clips),
        ("long-sound", "extract", "Refusing the samples of a scene's hour of sound", _long_sound),
        ("mp4-sound", "extract", "An MP4 of a scene of 10 minutes, with its sound", _mp4_sound),
        ("scenes-4k", "extract", "64 frames of a scene of 5 s of 4K, at size 224", _scene_frames),
    ]
    for name, way, what, make in jobs:
        yield Case(
            f"memory-budget-{name}",
            f"Peak resident memory of `{way}`",
            partial(nullcontext, what),
            (
                Contender("raydecode", partial(_run, way, partial(make, 1))),
                Contender("raydecode_ten_times", partial(_run, way, partial(make, 10))),
            ),
        )


def _transcript(times: int) -> _Job:
    video = numbered_square(64, 64, 60 * times)
    text = np.random.default_rng(0).bytes(_TRANSCRIPT_BYTES // 2).hex()
    return _Job(
        {"uri": [str(video.path)], "transcript": [text]}, {"size": "16x16"}, video.num_frames
    )


def _missing(times: int) -> _Job:
    """One video is there, because a job in which all fail is an error."""
    uris = [str(numbered_square(64, 64, 3).path), *(f"missing/{n}.mp4" for n in range(300 * times))]
    options = {"sample": "clips:64", "size": "448x448", "on_error": "keep"}
    return _Job({"uri": uris}, options, len(uris))


def _clips(times: int) -> _Job:
    options = {"sample": f"clips:16,stride=60,count={2000 * times},random", "crop": 224}
    return _Job({"uri": [str(numbered_square(1920, 1080, 120).path)]}, options, 2000 * times)


def _spans(times: int) -> _Job:
    starts = np.random.default_rng(0).uniform(0, 20, 40 * times)
    uris = [str(numbered_square(1920, 1080, 120).path)] * len(starts)
    manifest = {"uri": uris, "start": starts.tolist(), "end": (starts + 100).tolist()}
    return _Job(manifest, {"sample": "uniform:16,stack", "crop": 224}, len(starts))


def _cropped(times: int) -> _Job:
    options = {"sample": f"clips:64,count={times}", "crop": 224}
    return _Job({"uri": [str(numbered_square(3840, 2160, 22).path)]}, options, times)


def _resized(times: int) -> _Job:
    """Ten reads, as a reader holds all that one read gives."""
    job = replace(_cropped(1), options={"sample": "clips:96", "size": 256})
    return replace(job, samples=times, reads=times)


def _in_a_table(times: int) -> _Job:
    """Bytes after a video's end make each cell differ, so that Parquet stores them all."""
    video, rng = numbered_square(64, 64, 3).path.read_bytes(), np.random.default_rng(0)
    cells = [video + rng.bytes(500_000) for _ in range(300 * times)]
    options = {"columns": "data=video", "sample": "uniform:1", "size": "64x64"}
    return _Job({"video": cells}, options, len(cells))


def _scenes(times: int) -> _Job:
    options = {"sample": "scenes:1", "measure": "sharpness,phash", "size": "224x224"}
    return _Job({"uri": [str(numbered_square(1920, 1080, 60 * times).path)]}, options, 1)


def _long_scene(times: int) -> _Job:
    return _Job(
        {"uri": [str(numbered_square(1280, 720, 12 * times).path)]}, {"sample": "scenes"}, 0
    )


def _raw_scenes(times: int) -> _Job:
    video = numbered_square(1280, 720, 12 * times)
    options = {"sample": "scenes:max_seconds=1.5,min_seconds=0"}
    return _Job({"uri": [str(video.path)]}, options, math.ceil(video.num_frames / 45))


def _mp4_spans(times: int) -> _Job:
    starts = np.linspace(0, 0.7, 20 * times)
    uris = [str(numbered_square(1920, 1080, 3).path)] * len(starts)
    manifest = {"uri": uris, "start": starts.tolist(), "end": (starts + 0.8).tolist()}
    return _Job(manifest, {"encoding": "mp4"}, len(starts))


def _mp4_clips(times: int) -> _Job:
    options = {"sample": f"clips:81,fps=16,count={2 * times}", "encoding": "mp4"}
    return _Job({"uri": [str(numbered_square(1920, 1080, 12).path)]}, options, 2 * times)


def _long_sound(times: int) -> _Job:
    return _Job(
        {"uri": [str(still_with_sound(60 * times))]}, {"sample": "scenes", "audio": 44100}, 0
    )


def _mp4_sound(times: int) -> _Job:
    options = {"sample": "scenes", "audio": 44100, "encoding": "mp4"}
    return _Job({"uri": [str(still_with_sound(10 * times))]}, options, 1)


def _scene_frames(times: int) -> _Job:
    options = {"sample": "scenes:64", "size": "224x224"}
    return _Job({"uri": [str(numbered_square(3840, 2160, 5 * times).path)]}, options, 64)


def _run(way: str, make: Callable[[], _Job], _: object) -> Figures:
    job, memory = make(), PeakMemory()
    with scratch_folder() as scratch:
        manifest, output = str(scratch / "manifest.parquet"), scratch / "output"
        pq.write_table(pa.table(job.manifest), manifest, row_group_size=100)
        if way == "extract":
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in job.options.items()]
            try:
                launch(["raydecode", "extract", manifest, str(output), *flags], memory=memory)
            except BenchmarkError as error:
                if job.samples or "max_row_bytes" not in str(error):
                    raise
            count = _extracted_rows(output)
        else:
            order = json.dumps([way, manifest, job.reads, job.options])
            finished = launch(["benchmarks.contenders.budget", order], memory=memory)
            count = int(finished.output.split()[-1])
    if count != job.samples:
        raise BenchmarkError(f"the job gave {count:,} rows, not {job.samples:,}")
    figures = {"driver MB": memory.driver, "largest worker MB": memory.worker}
    return {name: value for name, value in figures.items() if value}


def _extracted_rows(output: Path) -> int:
    """Also checks the last row group of some parts. Reading all would take as long as the job."""
    parts = sorted(output.glob("*.parquet"))
    for part in parts[:4]:
        with pq.ParquetFile(part) as file:
            if "frame_height" not in file.schema_arrow.names:  # Only tensors are checked.
                count_rows([file.read_row_group(file.num_row_groups - 1)])
    return sum(pq.read_metadata(part).num_rows for part in parts)
