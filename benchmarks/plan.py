"""Choose the cases and contenders to run, and refuse a choice that can't work."""

from dataclasses import replace
from fnmatch import fnmatchcase
from importlib.util import find_spec

from benchmarks.case import Case
from benchmarks.errors import BenchmarkError


def select(cases: list[Case], *, only: list[str], skip: list[str]) -> list[Case]:
    """Keep the cases that match a pattern in ``only`` (all, with none), less ``skip``'s peers."""
    names = [case.name for case in cases]
    for pattern in only:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise BenchmarkError(f"--only {pattern}: the cases are {', '.join(names)}")
    peers = sorted({other.name for case in cases for other in case.others})
    for name in skip:
        if name not in peers:
            raise BenchmarkError(f"--skip {name}: the peers are {', '.join(peers)}")
    chosen = [
        replace(case, others=tuple(other for other in case.others if other.name not in skip))
        for case in cases
        if not only or any(fnmatchcase(case.name, pattern) for pattern in only)
    ]
    for other in (other for case in chosen for other in case.others):
        if other.needs and find_spec(other.needs) is None:
            raise BenchmarkError(
                f"{other.name} needs the {other.needs} package: "
                f"install raydecode's bench extra, or pass --skip {other.name}"
            )
    return chosen


def describe_plan(cases: list[Case], *, repeats: int, copies: int | None) -> str:
    lines = [f"Runs of each contender: {repeats}"]
    for case in cases:
        size = f"{copies} x the footage" if copies else f"about {case.seconds:g} s for raydecode"
        contenders = ", ".join(contender.name for contender in (case.ours, *case.others))
        lines += [f"{case.name}: {case.title}", f"  {size}; {contenders}"]
        lines += [
            f"  {other.name} {other.warning}; --skip {other.name} leaves it out"
            for other in case.others
            if other.warning
        ]
    return "\n".join(lines)
