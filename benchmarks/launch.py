"""Run a contender in a fresh process that talks only to loopback, and time it."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.loopback import loopback_environment
from benchmarks.memory import PeakMemory

_ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Finished:
    seconds: float
    output: str


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(
        prefix="raydecode-benchmark-", ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder)


def launch(
    arguments: list[str],
    environment: Mapping[str, str] | None = None,
    memory: PeakMemory | None = None,
    checkout: Path | None = None,
    until: Callable[[], bool] = lambda: False,
    python: str = sys.executable,
) -> Finished:
    """Run ``python -m ARGUMENTS`` in this checkout or another, timed from start to exit.

    While its ``memory`` is watched, it is stopped as soon as ``until`` holds.
    """
    command = [python, "-m", *arguments]
    with scratch_folder() as scratch:
        output, log = scratch / "output", scratch / "log"
        with output.open("w") as stdout, log.open("w") as stderr:
            started = time.perf_counter()
            process = subprocess.Popen(
                command,
                cwd=checkout or _ROOT,
                env={**loopback_environment(scratch / "home"), **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            while memory and process.poll() is None:
                memory.look(process.pid)
                if until():
                    return Finished(time.perf_counter() - started, output.read_text())
                time.sleep(0.2)
            status = process.wait()
            seconds = time.perf_counter() - started
        finally:
            # Whatever it left running would take cores from the next contender.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if status:
            tail = "\n".join(log.read_text(errors="replace").splitlines()[-30:])
            raise BenchmarkError(f"{' '.join(command)} exited with status {status}:\n{tail}")
        return Finished(seconds, output.read_text())
