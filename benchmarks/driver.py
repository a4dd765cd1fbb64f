"""What a work unit costs the driver, in CPU and memory: ``python -m benchmarks.driver``.

Each unit or block is cut down to one tiny video, and there are more actors than cores. So, as on a
large cluster, many results await each round of Ray Data's scheduler.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import click
import psutil

from benchmarks.launch import scratch_folder
from benchmarks.loopback import loopback_environment

Note = Callable[[], None]
"""Called as each receipt or block reaches the driver."""
_ACTORS = 16
_OPTIONS = {"sample": "clips:4", "size": (32, 32), "backend": "pyav", "precision": "fast"}
_OPTIONS |= {"num_actors": _ACTORS}
_ROW_BYTES = 4 * 32 * 32 * 3


def _extract(paths: list[str], scratch: Path, note: Note) -> None:
    from raydecode.jobs import extract
    from raydecode.jobs.run import run_job
    from raydecode.options.models import ExtractOptions

    with mock.patch.object(extract, "UNIT_BYTES", 1):
        options = ExtractOptions(**_OPTIONS)
        run_job(extract.Extraction, paths, scratch / "out", options, lambda _: note(), quiet=True)


def _read_frames(paths: list[str], scratch: Path, note: Note, blocks: int) -> None:
    import raydecode as rd
    from raydecode.jobs import dataset

    sized = partial(dataset.Planner, unit_bytes=blocks * _ROW_BYTES)
    with mock.patch.object(dataset, "Planner", sized):
        frames = rd.read_frames(paths, proxies=str(scratch / "proxies"), **_OPTIONS)
    frames.context.target_max_block_size = _ROW_BYTES // 4
    for _ in frames.iter_internal_ref_bundles():  # As under Ray Train, others would fetch them.
        note()


def _shrink_blocks() -> None:
    from raydecode.reader import budget

    budget.BLOCK_BYTES = 1


@click.command()
@click.option("--units", type=click.IntRange(min=100), default=3000, show_default=True)
def main(units: int) -> None:
    """Prints the driver's cost of a unit of extract, and of a block of read_frames by proxy."""
    with scratch_folder() as scratch:
        environment = loopback_environment(scratch)
        os.environ.clear()
        os.environ.update(environment)
        import ray

        from benchmarks.proxy_folder import build_proxies
        from raydecode.video import synthetic

        video, process = synthetic.encoded("libx264", 4, (32, 32)), psutil.Process()
        paths = [scratch / f"{number}.mp4" for number in range(units)]
        for path in paths:
            path.write_bytes(video)
        build_proxies(list(map(str, paths)), str(scratch / "proxies"), size=32)
        hook = {"worker_process_setup_hook": _shrink_blocks}
        ray.init(num_cpus=_ACTORS, include_dashboard=False, log_to_driver=False, runtime_env=hook)
        jobs: dict[str, Callable[[list[str], Path, Note], None]] = {
            "extract": _extract,
            "read_frames, a block to a unit": partial(_read_frames, blocks=1),
            "read_frames, 8 blocks to a unit": partial(_read_frames, blocks=8),
        }
        for name, job in jobs.items():
            marks: list[tuple[float, float, int]] = []

            def note(marks: list[tuple[float, float, int]] = marks) -> None:
                marks.append((time.perf_counter(), time.process_time(), process.memory_info().rss))

            job(list(map(str, paths)), scratch, note)
            steady = marks[len(marks) // 5 :]
            ends = zip(steady[0], steady[-1], strict=True)
            seconds, cpu, nbytes = ((last - first) / (len(steady) - 1) for first, last in ends)
            click.echo(
                f"{name}: {len(marks):,} results at {1 / seconds:.0f} a second; the driver took "
                f"{1000 * cpu:.2f} ms of CPU and grew by {nbytes / 1000:.1f} kB for each"
            )
        ray.shutdown()


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.driver")
