"""TorchCodec in a process pool, with no Ray."""

from functools import partial

from benchmarks.contenders.forked_writers import write_parts
from benchmarks.contenders.video_decoder import read_table
from benchmarks.job import Job

if __name__ == "__main__":
    job = Job.from_command_line()
    write_parts(
        job,
        partial(read_table, samples=job.samples, seek_mode=job.seek_mode, encoding=job.encoding),
    )
