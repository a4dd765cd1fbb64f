"""Peak memory of `extract` on manifests with long values, many columns or many rows."""

import json
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.case import Case, Contender
from benchmarks.contenders.commands import extract
from benchmarks.default_footage import thumbnail
from benchmarks.errors import BenchmarkError
from benchmarks.footage import lay_out
from benchmarks.launch import launch, scratch_folder
from benchmarks.memory import PeakMemory
from benchmarks.results import Figures
from benchmarks.settings import Settings

Write = Callable[[Path, pa.Table], Path]
"""Saves rows of ``uri`` and ``frame_index`` in a folder, with columns of its own."""

_SIZE = (16, 32)
_GROUP_ROWS = 20_000


def cases(settings: Settings) -> Iterator[Case]:
    jobs: list[tuple[str, str, Write, int, tuple[str, ...]]] = [
        ("unused", "with a 20 KB column left out", _long, 120_000, ("--keep-columns", "id")),
        ("kept", "with a 20 KB column that is kept", _long, 12_000, ()),
        ("wide", "of a CSV with 20,000 columns", _wide, 25, ()),
        ("sparse", "of JSON Lines, each with one of 2,000 keys", _sparse, 2000, ()),
    ]
    for name, what, write, full_size, flags in jobs:
        rows = settings.scaled(full_size)
        yield Case(
            f"memory-manifest-{name}",
            "Peak resident memory of `extract`",
            partial(nullcontext, f"{rows:,} frame rows {what}"),
            (
                Contender("raydecode", partial(_extract, write, rows, flags)),
                Contender("raydecode_ten_times", partial(_extract, write, 10 * rows, flags)),
            ),
        )
    rows = settings.scaled(10_000_000)
    yield Case(
        "memory-start",
        "`extract` of a shuffled manifest, until it has planned and finished 20 units",
        partial(nullcontext, f"{rows:,} frame rows"),
        (Contender("raydecode", partial(_start, rows), once=True),),
    )


def _frame_rows(folder: Path, count: int) -> pa.Table:
    video = thumbnail()
    names = lay_out([video] * -(-count // video.num_frames), folder / "videos")
    uris = pa.array([str(folder / "videos" / name) for name in names])
    which, frames = np.divmod(np.random.default_rng(0).permutation(count), video.num_frames)
    return pa.table({"uri": uris.take(which), "frame_index": frames})


def _long(folder: Path, rows: pa.Table) -> Path:
    """The values differ but compress well, so the file's size is no guide to the memory needed."""
    groups = (
        pa.table(batch)
        .append_column("id", pa.array(range(len(batch))))
        .append_column("notes", pa.array([f"{n:020000d}" for n in range(len(batch))]))
        for batch in rows.to_batches(_GROUP_ROWS)
    )
    first = next(groups)
    with pq.ParquetWriter(folder / "m.parquet", first.schema, compression="zstd") as file:
        file.write_table(first)
        for group in groups:
            file.write_table(group)
    return folder / "m.parquet"


def _wide(folder: Path, rows: pa.Table) -> Path:
    names, cells = (",".join(f"{prefix}{n}" for n in range(20_000)) for prefix in ("c", ""))
    lines = [f"{row['uri']},{row['frame_index']},{cells}\n" for row in rows.to_pylist()]
    (folder / "m.csv").write_text("".join([f"uri,frame_index,{names}\n", *lines]))
    return folder / "m.csv"


def _sparse(folder: Path, rows: pa.Table) -> Path:
    lines = [json.dumps(row | {f"key{n % 2000}": n}) for n, row in enumerate(rows.to_pylist())]
    (folder / "m.jsonl").write_text("\n".join(lines))
    return folder / "m.jsonl"


def _extract(write: Write, count: int, flags: tuple[str, ...], _: object) -> Figures:
    memory = PeakMemory()
    with scratch_folder() as scratch:
        manifest, output = write(scratch, _frame_rows(scratch, count)), scratch / "output"
        command = extract(str(manifest), str(output), "raw", *flags, size=_SIZE)
        seconds = launch(command, memory=memory).seconds
        written = sum(pq.read_metadata(part).num_rows for part in output.glob("*.parquet"))
    if written != count:
        raise BenchmarkError(f"the job gave {written:,} rows, not {count:,}")
    return {"driver MB": memory.driver, "largest worker MB": memory.worker, "seconds": seconds}


def _start(count: int, _: object) -> Figures:
    memory = PeakMemory()
    with scratch_folder() as scratch:
        manifest, output = scratch / "m.parquet", scratch / "output"
        pq.write_table(_frame_rows(scratch, count), manifest)
        seconds = launch(
            extract(str(manifest), str(output), "raw", size=_SIZE),
            memory=memory,
            until=lambda: len([*output.glob("_done/*")]) >= 20,
        ).seconds
    return {"driver MB": memory.driver, "largest worker MB": memory.worker, "seconds": seconds}
