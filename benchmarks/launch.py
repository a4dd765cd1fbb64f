"""Run a contender in a fresh process that talks only to loopback, and time it."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.loopback import loopback_environment

_ROOT = Path(__file__).resolve().parent.parent


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def launch(arguments: list[str], scratch: Path, *, one_core: bool = False) -> float:
    """Run ``python -m ARGUMENTS`` and return the seconds from its start to its exit."""
    command = [sys.executable, "-m", *arguments]
    environment = loopback_environment(scratch / "home")
    if one_core:
        environment["OMP_NUM_THREADS"] = "1"
    log = scratch / "contender.log"
    with log.open("w") as file:
        started = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=_ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            if one_core:
                os.sched_setaffinity(process.pid, usable_cores()[-1:])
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
    return seconds
