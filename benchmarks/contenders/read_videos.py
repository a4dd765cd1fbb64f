"""``ray.data.read_videos``, and then ``write_parquet``, fused into one task for each few videos."""

from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from numpy.typing import NDArray

from benchmarks.contenders.local_ray import start_ray
from benchmarks.contenders.tables import frame_table, writer_options
from benchmarks.job import SIZE, Job, wanted_indices
from raydecode.runtime.worker import keep_freed_memory


def _keep_wanted(batch: dict[str, NDArray[Any]], job: Job) -> pa.Table:
    keep_freed_memory()
    paths, indices, frames = batch["path"], batch["frame_index"], batch["frame"]
    if job.samples:
        # read_videos samples only by a frame rate, and doesn't say how long a video is. It is
        # given the lengths for nothing.
        wanted = {
            path: wanted_indices(job.frame_counts[PurePath(path).name], job.samples)
            for path in set(paths)
        }
        counts = [wanted[path].count(index) for path, index in zip(paths, indices, strict=True)]
        rows = np.repeat(np.arange(len(paths)), counts)
        paths, indices, frames = paths[rows], indices[rows], frames[rows]
    return frame_table(paths, indices, frames, job.encoding)


def main(job: Job) -> None:
    start_ray(job.cores)
    frames = ray.data.read_videos(
        job.folder, resize=SIZE, include_paths=True, override_num_blocks=len(job.batches())
    )
    frames = frames.map_batches(_keep_wanted, fn_args=(job,), batch_size=None)
    frames.write_parquet(job.output, **writer_options(job.encoding))


if __name__ == "__main__":
    main(Job.from_command_line())
