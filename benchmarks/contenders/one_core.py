"""Time one library over a job's videos, from a path to resized frames in memory."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from benchmarks.contenders.tables import WRITER_OPTIONS, frame_table
from benchmarks.job import SIZE, Job, wanted_indices

Read = Callable[[str], tuple[list[int], NDArray[np.uint8]]]


def _raydecode(job: Job) -> Read:
    from benchmarks.contenders.engine import open_reader, unpack

    reader = open_reader(job.samples)
    return lambda path: unpack(reader.read([path]))


def _torchcodec(job: Job) -> Read:
    from benchmarks.contenders.video_decoder import read_frames

    return lambda path: read_frames(path, job.samples, job.seek_mode)


def _decord(job: Job) -> Read:
    from decord import VideoReader

    def read(path: str) -> tuple[list[int], NDArray[np.uint8]]:
        reader = VideoReader(path, height=SIZE[0], width=SIZE[1], num_threads=1)
        indices = wanted_indices(len(reader), job.samples)
        return indices, reader.get_batch(indices).asnumpy()

    return read


def main(job: Job, library: str) -> None:
    start = {"raydecode": _raydecode, "torchcodec": _torchcodec, "decord": _decord}[library]
    # The first call pays for lazy imports. Its reader is dropped, and any index with it.
    start(job)(job.paths[0])
    read, seconds = start(job), 0.0
    Path(job.output).mkdir()
    for number, path in enumerate(job.paths):
        started = time.perf_counter()
        indices, frames = read(path)
        seconds += time.perf_counter() - started
        table = frame_table([path] * len(indices), indices, frames, job.encoding)
        pq.write_table(table, Path(job.output, f"{number}.parquet"), **WRITER_OPTIONS)
    job.stopwatch_file.write_text(repr(seconds))


if __name__ == "__main__":
    main(Job.from_command_line(), sys.argv[2])
