"""Puts the names of a folder's frames in order, and finds the gaps in their numbers."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from raydecode.errors import VideoError, logger
from raydecode.storage.urls import redact

_DIGITS = re.compile(r"([0-9]+)")
_DATE = "(19|20)[0-9]{2}[01][0-9][0-3][0-9]"
_ENDS_IN_CLOCK = re.compile(rf"(?<![0-9]){_DATE}([0-9]{{4,9}}|[-_T ](?!00)[0-9]{{6}})?$")
_LABEL = re.compile(r"(?i:[a-z]{2}|cam(era)?[-_])$")
_MOST_MISSING = 1_000_000
_warned: set[str] = set()


def in_order(files: Iterable[str], uri: str, counts_by_one: bool) -> list[str]:
    """The names in natural order, with those that a regular numbering lacks.

    Times are no numbering: a camera may pause or jitter, so their files are consecutive frames.
    """
    parts = _with_decimals({name: _DIGITS.split(name) for name in files})
    names = sorted(
        parts, key=lambda n: [_number(p) if at % 2 else p for at, p in enumerate(parts[n])]
    )
    series = {tuple(each.lower() for each in parts[name][::2]): name for name in names}
    if len(series) > 1 and (len(series) < len(names) or any(map(_DIGITS.search, names))):
        raise _several_series(*series.values())
    counts = range(1, len(first := parts[names[0]]), 2)
    varying = [at for at in counts if any(each[at] != first[at] for each in parts.values())]
    if not varying:
        return names
    columns = {at: [_number(parts[name][at]) for name in names] for at in varying}
    if (at := varying[0] if len(varying) == 1 else _counter(names, first, columns)) is None:
        _warn(uri, "have several numbers in their names, so a missing one can't be noticed")
        return names
    numbers = columns[at]
    steps = [later - number for number, later in pairwise(numbers)]
    if 0 in steps:
        twins = names[steps.index(0) :][:2]
        raise VideoError("invalid_row", f"{' and '.join(twins)} have the same number")
    step = 1 if counts_by_one else min(steps)
    is_clock = not counts_by_one and _ENDS_IN_CLOCK.search("".join(first[: at + 1]))
    if math.gcd(*steps) % step or (is_clock and max(steps) > step):
        _warn(uri, "are numbered at uneven steps, and are taken as evenly spaced frames")
        return names
    if step > 1 or numbers[0] > 1:
        _warn(uri, "aren't numbered one by one from 0 or 1. Frames count from the first file")
    if (missing := sum(steps) // step + 1 - len(names)) > _MOST_MISSING:
        raise VideoError("too_large", f"{missing:,} numbers are missing among its files")

    def lacking(number: int) -> str:
        digits = _spelled_like(first[at], number)
        is_known = len(varying) == 1
        return "".join([*first[:at], digits, *first[at + 1 :]]) if is_known else f"file {digits}"

    known = dict(zip(numbers, names, strict=True))
    return [known.get(n) or lacking(n) for n in range(numbers[0], numbers[-1] + 1, step)]


def _counter(names: Sequence[str], first: list[str], columns: dict[int, list[int]]) -> int | None:
    """Which of the numbers that vary counts the frames: the slowest that rises from file to file.

    Raises if another tells series apart, as a short one after a word does in ``cam2_0001``.
    """
    rising = [at for at, each in columns.items() if all(a < b for a, b in pairwise(each))]
    for at, numbers in columns.items():
        is_label = _LABEL.search(first[at - 1]) and len(first[at]) <= 3 and first[at + 1] != "."
        if is_label and at not in rising:
            other = next(name for name, n in zip(names, numbers, strict=True) if n != numbers[0])
            raise _several_series(names[0], other)
    return min(rising, key=lambda at: columns[at][-1] - columns[at][0], default=None)


def _several_series(one: str, other: str, *_: str) -> VideoError:
    return VideoError(
        "invalid_row",
        f"the folder holds several series of images, such as {one} and {other}; name one with "
        "a pattern, as in %06d.jpg",
    )


def _number(digits: str) -> int:
    """A decimal counts in units of its last place."""
    return int(digits.replace(".", ""))


def _spelled_like(digits: str, number: int) -> str:
    whole, _, fraction = digits.partition(".")
    text = f"{number:0{len(whole + fraction)}d}"
    return f"{text[: -len(fraction)]}.{text[-len(fraction) :]}" if fraction else text


def _with_decimals(parts: dict[str, list[str]]) -> dict[str, list[str]]:
    """Makes one number of a time such as ``1.05``, which would otherwise sort after ``1.1``.

    Fractions of one width sort well as they are. One that ends in 0, as in ``1.10``, is a count.
    """
    if not all(each[-3:-2] == ["."] and len(each) >= 5 for each in parts.values()):
        return parts
    fractions = {each[-2] for each in parts.values()}
    widths = {*map(len, fractions)}
    if len(widths) == 1 or any(each.endswith("0") for each in fractions - {"0"}):
        return parts
    return {
        name: [*each[:-4], f"{each[-4]}.{each[-2]:0<{max(widths)}}", each[-1]]
        for name, each in parts.items()
    }


def _warn(uri: str, what: str) -> None:
    if what not in _warned:
        _warned.add(what)
        logger.warning("The images of %s, and perhaps of others, %s", redact(uri), what)
