"""TorchCodec in a plain Ray Data actor pool, and then ``write_parquet``."""

from collections.abc import Iterator

import pyarrow as pa
import ray

from benchmarks.contenders.local_ray import start_ray
from benchmarks.contenders.tables import writer_options
from benchmarks.job import Job
from raydecode.runtime.worker import keep_freed_memory


class Decode:
    def __init__(self, samples: int | None, seek_mode: str, encoding: str) -> None:
        # Imported here, so that the driver and the write tasks don't wait for torch.
        from benchmarks.contenders.video_decoder import read_table

        keep_freed_memory()
        self._read = lambda paths: read_table(paths, samples, seek_mode, encoding)

    def __call__(self, batch: pa.Table) -> Iterator[pa.Table]:
        yield self._read(batch["uri"].to_pylist())


def main(job: Job) -> None:
    start_ray(job.cores)
    # Blocks made on the driver need no read tasks.
    paths = ray.data.from_arrow([pa.table({"uri": batch}) for batch in job.batches()])
    frames = paths.map_batches(
        Decode,
        fn_constructor_args=(job.samples, job.seek_mode, job.encoding),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=job.cores),
        # An actor for each core, each booking half of it: whole cores would starve the writes.
        num_cpus=0.5,
    )
    frames.write_parquet(job.output, **writer_options(job.encoding))


if __name__ == "__main__":
    main(Job.from_command_line())
