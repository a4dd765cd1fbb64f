"""A case is one piece of work and those who compete at it. Suites make cases; this runs them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from statistics import mean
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
        turns: A run does the work this often, and its seconds are the total. Contenders alternate
            at each turn.
    """

    name: str
    title: str
    set_up: Callable[[], AbstractContextManager[Any]]
    contenders: tuple[Contender, ...]
    turns: int = 1


def measure(case: Case, *, repeats: int) -> Result:
    """Run every contender ``repeats`` times, in turn, so that a slow spell falls on all alike."""
    runs: dict[str, dict[str, Runs]] = {contender.name: {} for contender in case.contenders}
    with case.set_up() as work:
        print(f"  {work}", file=sys.stderr)
        for repeat in range(repeats):
            due = [contender for contender in case.contenders if not (contender.once and repeat)]
            for who, figures in _run_each(due, work, case.turns, repeat):
                for name, value in figures.items():
                    runs[who].setdefault(name, []).append(value)
                shown = ", ".join(f"{number(value)} {name}" for name, value in figures.items())
                print(f"  {repeat + 1}/{repeats} {who}: {shown}", file=sys.stderr)
        turns = f"; {case.turns} such turns make a run" if case.turns > 1 else ""
        return Result(case.name, case.title, f"{work}{turns}", runs)


def _run_each(
    contenders: list[Contender], work: Any, turns: int, repeat: int
) -> Iterator[tuple[str, Figures]]:
    taken: dict[str, list[Figures]] = {contender.name: [] for contender in contenders}
    for turn in range(turns):
        first = (repeat + turn) % max(1, len(contenders))  # Nobody always runs first.
        for contender in contenders[first:] + contenders[:first]:
            so_far = taken[contender.name]
            try:
                so_far.append(contender.run(work))
            except FramesDiffer as error:
                raise FramesDiffer(f"wrong frames from {contender.name}: {error}") from None
            if len(so_far) == turns:
                yield contender.name, _combined(so_far)


def _combined(turns: list[Figures]) -> Figures:
    return {
        name: (sum if name == "seconds" else mean)(figures[name] for figures in turns)
        for name in turns[0]
    }
