"""A case is one piece of work and those who compete at it. Suites make cases; this runs them."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.errors import FramesDiffer
from benchmarks.results import Result, Timing


@dataclass(frozen=True)
class Contender:
    """
    Attributes:
        name: What ``--skip`` and the table call it.
        run: Does a job of the given size, checks the frames, and returns the timed seconds.
        needs: A module that it imports and raydecode doesn't.
        warning: Shown in the plan.
    """

    name: str
    run: Callable[[int], float]
    needs: str | None = None
    warning: str | None = None


@dataclass(frozen=True)
class Case:
    """
    Attributes:
        describe: Says what a job of the given size holds, and how the peers were set.
        seconds: How long raydecode's job should last, unless ``--seconds`` says otherwise.
        size_by: Times a job to calibrate its size, where ``ours.run`` is unfit for that.
    """

    name: str
    title: str
    ours: Contender
    others: tuple[Contender, ...]
    describe: Callable[[int], str]
    seconds: float
    size_by: Callable[[int], float] | None = None


def calibrate(run: Callable[[int], float], seconds: float) -> int:
    """Return the size of job that ``run`` takes about ``seconds`` over, start-up included."""
    smallest = run(1)
    size, taken = 1, smallest
    # Start-up is noisy, so the slope is trusted only once the work stands well clear of it.
    while taken < seconds and taken - smallest < seconds / 5:
        size *= 3
        taken = run(size)
    if size == 1:
        return 1
    per_copy = (taken - smallest) / (size - 1)
    return 1 + math.ceil((seconds - smallest) / per_copy)


def measure(case: Case, *, size: int, repeats: int) -> Result:
    """Run every contender ``repeats`` times, in turn, so that a slow spell falls on all alike."""
    job = case.describe(size)
    print(f"  job: {job}", file=sys.stderr)
    contenders = [case.ours, *case.others]
    seconds: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for repeat in range(repeats):
        first = repeat % len(contenders)  # Nobody always runs first, or after the same rival.
        for contender in contenders[first:] + contenders[:first]:
            try:
                taken = contender.run(size)
            except FramesDiffer as error:
                raise FramesDiffer(
                    f"{case.name}: wrong frames from {contender.name}: {error}"
                ) from None
            seconds[contender.name].append(taken)
            print(f"  {repeat + 1}/{repeats} {contender.name}: {taken:.2f} s", file=sys.stderr)
    ours, *others = (Timing(name, tuple(times)) for name, times in seconds.items())
    return Result(case.name, case.title, job, size, ours, tuple(others))
