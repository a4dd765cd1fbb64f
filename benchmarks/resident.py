"""Processes that stay up between runs, for contenders that time themselves."""

import importlib
import multiprocessing
import os
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.errors import BenchmarkError
from benchmarks.launch import scratch_folder, usable_cores
from benchmarks.loopback import loopback_environment


class Residents:
    """A process for each contender, so that none profits or suffers from another's state."""

    def __init__(self, stack: ExitStack, home: Path, cores: list[int]) -> None:
        self._stack = stack
        self._start = (loopback_environment(home) | {"OMP_NUM_THREADS": "1"}, cores)
        self._pools: dict[str, ProcessPoolExecutor] = {}

    def call(self, contender: str, function: str, *arguments: object) -> Any:
        """Call ``module.function`` of `benchmarks.contenders` in the contender's process."""
        if contender not in self._pools:
            context = multiprocessing.get_context("spawn")
            pool = ProcessPoolExecutor(1, context, _settle, self._start)
            self._pools[contender] = self._stack.enter_context(pool)
        try:
            return self._pools[contender].submit(_call, function, *arguments).result()
        except Exception as error:
            cause = "".join(traceback.format_exception(error.__cause__ or error))
            raise BenchmarkError(f"{contender} failed:\n{cause}") from None


@contextmanager
def residents(*, one_core: bool = False) -> Iterator[Residents]:
    with scratch_folder() as home, ExitStack() as stack:
        yield Residents(stack, home, usable_cores()[-1:] if one_core else usable_cores())


def _settle(environment: dict[str, str], cores: list[int]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    os.sched_setaffinity(0, cores)


def _call(function: str, *arguments: object) -> Any:
    module, _, name = function.rpartition(".")
    return getattr(importlib.import_module(f"benchmarks.contenders.{module}"), name)(*arguments)
