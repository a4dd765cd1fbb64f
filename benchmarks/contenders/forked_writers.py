"""A process for each core, which reads batches of videos and writes its own parts."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.contenders.tables import WRITER_OPTIONS
from benchmarks.job import Job

Read = Callable[[list[str]], pa.Table]


def write_parts(job: Job, read: Read) -> None:
    output = Path(job.output)
    output.mkdir()
    # Forked, so that torch is imported once and not in every worker.
    with ProcessPoolExecutor(job.cores, multiprocessing.get_context("fork")) as pool:
        futures = [
            pool.submit(_write_part, read, paths, output / f"{number}.parquet")
            for number, paths in enumerate(job.batches())
        ]
        for future in futures:
            future.result()


def _write_part(read: Read, paths: list[str], part: Path) -> None:
    pq.write_table(read(paths), part, **WRITER_OPTIONS)
