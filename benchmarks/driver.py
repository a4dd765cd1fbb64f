"""What a work unit costs the driver, in CPU and memory: ``python -m benchmarks.driver``.

Each unit is cut down to one tiny video, so that many pass in a second.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import click
import psutil

from benchmarks.launch import scratch_folder, usable_cores
from benchmarks.loopback import loopback_environment

Note = Callable[[], None]
"""Called as each unit's result reaches the driver."""
_OPTIONS = {"sample": "uniform:2", "size": (16, 16), "backend": "pyav", "precision": "fast"}


def _extract(paths: list[str], scratch: Path, note: Note) -> None:
    from raydecode.jobs import extract
    from raydecode.jobs.run import run_job
    from raydecode.options.models import ExtractOptions

    with mock.patch.object(extract, "UNIT_BYTES", 1):
        options = ExtractOptions(**_OPTIONS)
        run_job(extract.Extraction, paths, scratch / "out", options, lambda _: note(), quiet=True)


def _read_frames(paths: list[str], scratch: Path, note: Note) -> None:
    import raydecode as rd
    from benchmarks.proxy_folder import build_proxies
    from raydecode.jobs import dataset

    proxies = build_proxies(paths, str(scratch / "proxies"), size=16)
    with mock.patch.object(dataset, "Planner", partial(dataset.Planner, unit_bytes=1)):
        frames = rd.read_frames(paths, proxies=proxies, **_OPTIONS)
    for _ in frames.iter_internal_ref_bundles():  # As under Ray Train, others would fetch them.
        note()


@click.command()
@click.option("--units", type=click.IntRange(min=100), default=2000, show_default=True)
def main(units: int) -> None:
    """Prints the driver's cost of a unit of extract, and of read_frames by proxy."""
    with scratch_folder() as scratch:
        environment = loopback_environment(scratch)
        os.environ.clear()
        os.environ.update(environment)
        import ray

        from raydecode.video import synthetic

        video, process = synthetic.encoded("libx264", 4, (32, 32)), psutil.Process()
        paths = [scratch / f"{number}.mp4" for number in range(units)]
        for path in paths:
            path.write_bytes(video)
        ray.init(num_cpus=len(usable_cores()), include_dashboard=False, log_to_driver=False)
        for name, job in (("extract", _extract), ("read_frames", _read_frames)):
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
