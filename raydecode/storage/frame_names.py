"""Puts the names of a folder's frames in order, and finds the gaps in their numbers."""

import math
import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median_low

from raydecode.errors import VideoError, logger
from raydecode.storage.urls import redact

_DIGITS = re.compile(r"([0-9]+)")
_DATE_AND_TIME = re.compile(r"((?:19|20)[0-9]{12})([0-9]{0,9})")
_MOST_MISSING = 1_000_000
_warned: set[str] = set()


def in_order(files: Iterable[str], uri: str, counts_by_one: bool) -> list[str]:
    """The names in natural order. Each frame that the numbers skip gets a name that no file has."""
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
    numbers = _numbers(names, [parts[name] for name in names], varying)
    steps = [later - number for number, later in pairwise(numbers)]
    if 0 in steps:
        twins = names[steps.index(0) :][:2]
        raise VideoError("invalid_row", f"{' and '.join(twins)} have the same number")
    step = 1 if counts_by_one else min(steps)
    if is_uneven := math.gcd(*steps) % step:
        step = median_low(steps)
        _warn(uri, "are numbered at uneven steps. A step of 1.5 times the usual one is a gap")
    elif step > 1 or numbers[0] > 1:
        _warn(uri, "aren't numbered one by one from 0 or 1. Frames count from the first file")
    gaps = [max((2 * each + step) // (2 * step) - 1, 0) for each in steps]
    if sum(gaps) > _MOST_MISSING:
        raise VideoError("too_large", f"{sum(gaps):,} numbers are missing among its files")
    found, at = names[:1], varying[0]
    is_spelled = not is_uneven and len(varying) == 1 and numbers[0] == _number(first[at])
    for (name, later), number, gap in zip(pairwise(names), numbers, gaps, strict=False):
        for lost in range(number + step, number + step * (gap + 1), step):
            spelled = "".join([*first[:at], _spelled_like(first[at], lost), *first[at + 1 :]])
            found.append(spelled if is_spelled else f"file between {name} and {later}")
        found.append(later)
    return found


def _numbers(names: Sequence[str], parts: Sequence[list[str]], varying: list[int]) -> list[int]:
    """Each frame's place in the count or in time, from the parts of its name that vary.

    Of several, one must rise from file to file, or they must make a date or a decimal together.
    """
    columns = [[_number(each[at]) for each in parts] for at in varying]
    if len(parts[0]) > 3 and (times := _times(parts)):
        return times
    if len(columns) == 1:
        return columns[0]
    rising = [each for each in columns if all(a < b for a, b in pairwise(each))]
    if rising:
        return min(rising, key=lambda each: each[-1] - each[0])
    whole, fraction = varying[-2:]
    is_decimal = varying == [whole, whole + 2] and parts[0][whole + 1] == "."
    if is_decimal and len({len(each[fraction]) for each in parts}) == 1:
        return [int(each[whole] + each[fraction]) for each in parts]
    raise _several_series(names[0], names[columns[0].index(columns[0][-1])])


def _times(parts: Sequence[list[str]]) -> list[int] | None:
    """Reads names such as ``2024-05-17_12-00-59.250``, in units of their last place."""
    digits = ["".join(each[1::2]).replace(".", "") for each in parts]
    matches = [match for each in digits if (match := _DATE_AND_TIME.fullmatch(each))]
    if len(matches) < len(digits) or len({*map(len, digits)}) > 1:
        return None
    try:
        moments = [datetime.strptime(match[1], "%Y%m%d%H%M%S") for match in matches]
    except ValueError:
        return None
    seconds = ((moment - moments[0]) // timedelta(seconds=1) for moment in moments)
    return [int(f"{each}{match[2]}") for each, match in zip(seconds, matches, strict=True)]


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
