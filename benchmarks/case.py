"""A case is one piece of work and those who compete at it. Suites make cases; this runs them."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from benchmarks.errors import FramesDiffer
from benchmarks.report import number
from benchmarks.results import Figures, Result, Runs


@dataclass(frozen=True)
class Contender:
    """
    Attributes:
        name: What ``--skip`` and the table call it.
        run: Does the work that the case has set up, checks the frames, and returns its figures.
        needs: A module that it imports and raydecode doesn't.
        once: It is too slow, or matters too little, to be repeated.
    """

    name: str
    run: Callable[[Any], Figures]
    needs: str | None = None
    once: bool = False


@dataclass(frozen=True)
class Case:
    """
    Attributes:
        set_up: Makes the work, which says what it holds when it is made a string.
        contenders: Ours comes first.
    """

    name: str
    title: str
    set_up: Callable[[], AbstractContextManager[Any]]
    contenders: tuple[Contender, ...]


def measure(case: Case, *, repeats: int) -> Result:
    """Run every contender ``repeats`` times, in turn, so that a slow spell falls on all alike."""
    runs: dict[str, dict[str, Runs]] = {contender.name: {} for contender in case.contenders}
    with case.set_up() as work:
        print(f"  {work}", file=sys.stderr)
        for repeat in range(repeats):
            due = [contender for contender in case.contenders if not (contender.once and repeat)]
            first = repeat % max(1, len(due))  # Nobody always runs first.
            for contender in due[first:] + due[:first]:
                try:
                    figures = contender.run(work)
                except FramesDiffer as error:
                    raise FramesDiffer(f"wrong frames from {contender.name}: {error}") from None
                for name, value in figures.items():
                    runs[contender.name].setdefault(name, []).append(value)
                shown = ", ".join(f"{number(value)} {name}" for name, value in figures.items())
                print(f"  {repeat + 1}/{repeats} {contender.name}: {shown}", file=sys.stderr)
        return Result(case.name, case.title, str(work), runs)
