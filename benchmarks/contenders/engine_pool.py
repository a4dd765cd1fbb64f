"""raydecode's engine in a process pool, with no Ray: the most that the actors could reach."""

from functools import cache, partial

import pyarrow as pa

from benchmarks.contenders.engine import open_reader, unpack
from benchmarks.contenders.forked_writers import write_parts
from benchmarks.contenders.tables import frame_table
from benchmarks.job import SIZE, Job
from raydecode.options.models import JobOptions
from raydecode.runtime.worker import prepare_process

_reader_of_this_process = cache(open_reader)


def _read_table(paths: list[str], samples: int | None, encoding: str) -> pa.Table:
    table = _reader_of_this_process(samples).read(paths)
    if encoding == "tensor":
        return table
    return frame_table(table["uri"].to_pylist(), *unpack(table), encoding)


if __name__ == "__main__":
    job = Job.from_command_line()
    prepare_process(JobOptions(size=SIZE))
    write_parts(job, partial(_read_table, samples=job.samples, encoding=job.encoding))
