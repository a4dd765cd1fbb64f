"""Run a training contender over a large and a small pass, and check the frames of both."""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.contenders.training import CLIP_LENGTH, CLIP_STRIDE, Training
from benchmarks.errors import FramesDiffer
from benchmarks.footage import Video
from benchmarks.launch import launch, scratch_folder
from benchmarks.reference import checksums
from benchmarks.workload import steady_seconds

LEROBOT_PYTHON = "RAYDECODE_BENCHMARK_LEROBOT"
"""Names a Python that has Ray and `lerobot[dataset]`, whose versions clash with ours."""

Checksums = Callable[[Video], Any]


def milliseconds_an_item(
    training: Training,
    videos: Sequence[Video],
    environment: Mapping[str, str] | None = None,
    reference: Checksums = checksums,
) -> list[float]:
    """One for each pair of a large pass and a small one. ``videos[k]`` is the ``k``-th of each."""
    # A process's first pass also pays for imports, so it is one more, and isn't timed.
    training = replace(training, passes=[training.passes[1], *training.passes])
    with scratch_folder() as scratch:
        path = training.save(scratch / "training.json")
        python = os.environ[LEROBOT_PYTHON] if training.loader == "read_lerobot" else sys.executable
        launch(["benchmarks.contenders.training", str(path)], environment, python=python)
        results = json.loads(path.with_suffix(".results").read_text())
    for work, result in zip(training.passes, results, strict=True):
        chosen = videos[: len(work.videos)]
        check_checksums(result["frames"], chosen, reference)
        if training.clips:
            check_clips(result["frames"], chosen, training.clips)
        else:
            check_rows(result["frames"], work.items or sum(video.num_frames for video in chosen))
    _, *timed = ((result["seconds"], result["items"]) for result in results)
    return [1000 * each for each in map(steady_seconds, timed[::2], timed[1::2])]


def check_checksums(
    frames: list[Any], videos: Sequence[Video], reference: Checksums = checksums
) -> None:
    for video, index, checksum in frames:
        if reference(videos[video])[index] != checksum:
            raise FramesDiffer(f"video {video}: frame {index} differs from a start-to-end decode")


def check_clips(frames: list[Any], videos: Sequence[Video], clips: int) -> None:
    numbers, indices, _ = np.reshape(frames, (-1, CLIP_LENGTH, 3)).transpose(2, 0, 1)
    if Counter(numbers[:, 0].tolist()) != dict.fromkeys(range(len(videos)), clips):
        raise FramesDiffer(f"not every video gave {clips} clips")
    last = np.array([video.num_frames - 1 for video in videos])[numbers]
    if (indices != np.minimum(indices[:, :1] + CLIP_STRIDE * np.arange(CLIP_LENGTH), last)).any():
        raise FramesDiffer(f"a clip's frames are not {CLIP_STRIDE} apart")


def check_rows(frames: list[Any], count: int) -> None:
    distinct = len({(video, index) for video, index, _ in frames})
    if not len(frames) == distinct == count:
        raise FramesDiffer(f"{len(frames):,} rows came, {distinct:,} distinct, not {count:,}")
