"""A process for each core, which reads batches of videos and writes its own parts."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.contenders.tables import writer_options
from benchmarks.job import Job
from raydecode.runtime.worker import keep_freed_memory

Read = Callable[[list[str]], pa.Table]


def write_parts(job: Job, read: Read) -> None:
    output = Path(job.output)
    output.mkdir()
    keep_freed_memory()
    # Forked, so that torch is imported once and not in every worker.
    with ProcessPoolExecutor(job.cores, multiprocessing.get_context("fork")) as pool:
        futures = [
            pool.submit(_write_part, read, paths, output / f"{number}.parquet", job.encoding)
            for number, paths in enumerate(job.batches())
        ]
        for future in futures:
            future.result()


def _write_part(read: Read, paths: list[str], part: Path, encoding: str) -> None:
    table = read(paths)
    if encoding == "tensor":  # A chunk for each frame stays in the cache.
        table = pa.Table.from_batches(table.to_batches(1))
    pq.write_table(table, part, **writer_options(encoding))
