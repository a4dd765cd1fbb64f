"""Choose the cases and contenders to run, and refuse a choice that can't work."""

from dataclasses import replace
from fnmatch import fnmatchcase
from importlib.util import find_spec

import click

from benchmarks.case import Case
from benchmarks.errors import BenchmarkError


def split_names(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",")]


def matches(name: str, patterns: list[str]) -> bool:
    return not patterns or any(fnmatchcase(name, pattern) for pattern in patterns)


def select(cases: list[Case], *, only: list[str], skip: list[str]) -> list[Case]:
    """Keep the cases that match a pattern in ``only`` (all, with none), less ``skip``'s peers."""
    names = [case.name for case in cases]
    for pattern in only:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise BenchmarkError(f"--only {pattern}: the cases are {', '.join(names)}")
    peers = sorted({other.name for case in cases for other in case.contenders[1:]})
    for name in skip:
        if name not in peers:
            raise BenchmarkError(f"--skip {name}: the peers are {', '.join(peers)}")
    chosen = [_without(case, skip) for case in cases if matches(case.name, only)]
    for contender in (contender for case in chosen for contender in case.contenders):
        if contender.needs and find_spec(contender.needs) is None:
            raise BenchmarkError(
                f"{contender.name} needs the {contender.needs} package: "
                f"install raydecode's bench extra, or pass --skip {contender.name}"
            )
    return chosen


def _without(case: Case, skip: list[str]) -> Case:
    ours, *others = case.contenders
    return replace(case, contenders=(ours, *(each for each in others if each.name not in skip)))


def describe(cases: list[Case]) -> str:
    lines = []
    for case in cases:
        names = (each.name + " (once)" * each.once for each in case.contenders)
        lines += [f"{case.name}: {case.title}", f"  {', '.join(names)}"]
    return "\n".join(lines)
