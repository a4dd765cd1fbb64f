"""Reads a manifest's boxes and points, and moves them by an affine.

A cell is a list of numbers, or lists of those at any depth, or the same as text.
"""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any

from raydecode.errors import VideoError
from raydecode.video.picture import Shape
from raydecode.video.pixels.geometry import Box

Affine = tuple[tuple[float, ...], ...]
"""Two rows of three. Ours only scale and shift."""

_FORMS = {"xyxy": "[x0, y0, x1, y1]", "xywh": "[x, y, width, height]", "xy": "[x, y]"}
_RESPELLINGS = (
    (r"(?<=\d)\.(?!\d)", ""),
    (r"(?<!\d)\.(?=\d)", "0."),
    (r"(?i)\bnan\b", "NaN"),
    (r"(?<=[\d\]N])\s+(?=[-\d\[N])", ","),
    (r",\s*\]", "]"),
    ("None", "null"),
)


def parsed(cell: Any) -> Any:
    """Text as nested lists, or None if it is blank. What can't be read stays as it is."""
    if not isinstance(cell, str):
        return cell.tolist() if hasattr(cell, "tolist") else cell
    text = cell.strip().translate(str.maketrans("()", "[]"))
    # Tuples, NumPy's own spelling and bare numbers all become JSON.
    text = text if text.startswith("[") else f"[{text}]"
    for pattern, spelling in _RESPELLINGS:
        text = re.sub(pattern, spelling, text)
    with suppress(ValueError, RecursionError):
        return json.loads(text) if cell.strip() else None
    return cell


def depth_of(value: Any) -> int | None:
    """How many lists lie around each number. None if it holds no number."""
    if not isinstance(value, list):
        return None if value is None else 0
    return next((depth + 1 for depth in map(depth_of, value) if depth is not None), None)


def _checked(value: Any, form: str, name: str) -> list[float]:
    """One box or point. A point may have a third number, such as whether it is visible."""
    is_list = isinstance(value, list) and len(value) in ((2, 3) if form == "xy" else (4,))
    if is_list and all(isinstance(each, Real) and not isinstance(each, bool) for each in value):
        if form == "xy":  # NaN is a usual mark for a point that isn't seen.
            return [*map(float, value)]
        x, y, right, bottom = map(float, value)
        right, bottom = (x + right, y + bottom) if form == "xywh" else (right, bottom)
        if all(map(math.isfinite, value)) and x <= right and y <= bottom:
            return [x, y, right, bottom]
    raise VideoError("invalid_row", f"{name} holds {value!r:.80}, which is no {_FORMS[form]}")


def region(cell: Any, name: str, shape: Shape) -> Box:
    """The rows and columns of a row's box, inside a frame of this shape. All, if it is empty."""
    if (value := parsed(cell)) in (None, []):
        return slice(0, shape[0]), slice(0, shape[1])
    corners = checked_box(value, name)
    left, top, right, bottom = (
        min(max(round(each), 0), side) for each, side in zip(corners, shape[::-1] * 2, strict=True)
    )
    if left == right or top == bottom:
        raise VideoError(
            "out_of_range", f"{name} is {value}, and holds no pixel of {shape[1]}x{shape[0]}"
        )
    return slice(top, bottom), slice(left, right)


def scaled(box: Box, old: Shape, new: Shape) -> Box:
    """A box of a frame, once that has another shape. It keeps a pixel at least."""
    spans = []
    for span, before, after in zip(box, old, new, strict=True):
        start = min(round(span.start * after / before), after - 1)
        spans.append(slice(start, max(round(span.stop * after / before), start + 1)))
    return tuple(spans)


def checked_box(value: Any, name: str) -> list[float]:
    corners = _checked(value, "xyxy", name)
    if max(corners) <= 1 or corners[0] == corners[2] or corners[1] == corners[3]:
        raise VideoError(
            "invalid_row", f"{name} is {value}, but must span some pixels of the source"
        )
    return corners


def each_item(value: Any, depth: int, name: str, change: Callable[[Any], Any]) -> Any:
    """A cell's value, with each box or point changed. Nulls and empty lists keep their places."""
    if value is None or value == []:
        return value
    if depth == 1:
        return change(value)
    if not isinstance(value, list):
        raise VideoError("invalid_row", f"{name} holds {value!r:.80}, where other rows have a list")
    return [each_item(item, depth - 1, name, change) for item in value]


def check_items(value: Any, depth: int, form: str, name: str) -> None:
    each_item(value, depth, name, lambda item: _checked(item, form, name))


def moved(value: Any, form: str, name: str, affine: Affine, shape: Shape) -> list[float]:
    """A box or a point in the output's pixels. A box is clipped to its ``shape``."""
    numbers, ((across, _, left), (_, down, top)) = _checked(value, form, name), affine
    if form == "xy":
        left -= (
            across < 0
        )  # torchvision mirrors a point as a pixel's index, and a box by its edges.
        return [across * numbers[0] + left, down * numbers[1] + top, *numbers[2:]]
    x0, x1 = sorted(min(max(across * x + left, 0), shape[1]) for x in numbers[::2])
    y0, y1 = sorted(min(max(down * y + top, 0), shape[0]) for y in numbers[1::2])
    return [x0, y0, x1 - x0, y1 - y0] if form == "xywh" else [x0, y0, x1, y1]
