"""Parses options as people type them, such as ``224x224`` and ``uniform:8``."""

import json
import numbers
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from raydecode import sampling
from raydecode.storage.urls import absolute
from raydecode.video import limits
from raydecode.video.limits import MAX_PACKETS, MAX_PIXELS
from raydecode.video.pixels.geometry import Buckets, PixelBudget, Size

_SAMPLERS = {kind.__name__.lower(): kind for kind in sampling.BUILT_IN}
_SAMPLER_FORMS = (
    "every:N, keyframes, fps:RATE, uniform:N, linspace:N, clips:LENGTH,stride=N,count=N,random, "
    "window:-1,0,1, scenes:N or MODULE:FUNCTION"
)
_WORDS = {"true": True, "false": False, "none": None, "all": None}
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def size(value: object) -> Size | None:
    if isinstance(value, str) and value.lower().startswith("pixelbudget:"):
        try:
            plain, named = _arguments(value.partition(":")[2])
            return PixelBudget(*plain, **named)
        except (TypeError, ZeroDivisionError):
            raise ValueError(
                f"{value!r} has wrong arguments; the form is pixelbudget:MAX_PIXELS,min_pixels=N,"
                "multiple_of=N,max_clip_pixels=N"
            ) from None
    if isinstance(value, str) and value.lower().startswith("buckets:"):
        if "=" not in (rest := value.partition(":")[2]):
            return Buckets(rest.split(","))
        try:
            plain, named = _arguments(rest)
            return Buckets.by_area(*plain, **named)
        except (TypeError, ZeroDivisionError):
            form = "buckets:pixels=N,ratios=N,multiple_of=N"
            raise ValueError(f"{value!r} has wrong arguments; the form is {form}") from None
    return value if isinstance(value, PixelBudget | Buckets) else _sides(value)


def _sides(value: object) -> int | tuple[int, int] | None:
    """A number is the shorter side, a pair is (height, width), a string is WIDTHxHEIGHT."""
    if value is None:
        return None
    sides: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if getattr(value, "ndim", 0) == 1:
        sides = np.asarray(value).tolist()
    if isinstance(value, str) and (typed := re.fullmatch(r"(\d+)(?:\s*[xX]\s*(\d+))?", value)):
        sides = [int(side) for side in reversed(typed.groups()) if side]
    whole = all(map(limits.is_whole, sides))
    if not whole or len(sides) not in (1, 2) or min(sides) < 1:
        raise ValueError(
            f"{value!r} is no size; give the shorter side (224), WIDTHxHEIGHT (320x240) or a "
            "pair (height, width), all above 0"
        )
    if int(sides[0]) * int(sides[-1]) > MAX_PIXELS:
        raise ValueError(f"{value!r} is over the limit of {MAX_PIXELS:,} pixels")
    return int(sides[0]) if len(sides) == 1 else (int(sides[0]), int(sides[1]))


def proxy_size(value: object) -> int | None:
    """A job's own ``size``, as in a YAML file that serves both, gives proxies that suit it."""
    sides = _sides(value)
    return max(sides) if isinstance(sides, tuple) else sides


def crop(value: object) -> tuple[int, int] | None:
    sides = _sides(value)
    return (sides, sides) if isinstance(sides, int) else sides


def bounds(value: object) -> object:
    """A pair, or LOW,HIGH, which may be fractions."""
    if isinstance(value, str):
        with suppress(TypeError, ZeroDivisionError):
            return [_literal(each.strip()) for each in value.split(",")]
    return value


def filters(value: object) -> object:
    """Names, or NAME=THRESHOLD, as a mapping in which None asks for the default threshold."""
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        pairs = (item.partition("=") for item in value.split(",") if item.strip())
        return {name.strip(): text.strip() or None for name, _, text in pairs} or None
    if isinstance(value, list | tuple | set):
        return dict.fromkeys(sorted(map(str, value))) or None
    return mapping(value) or None


def sampler(value: object) -> sampling.Sampler | None:
    if isinstance(value, type):
        raise ValueError(f"give a sampler, such as {value.__name__}(...), not its class")
    if value is None or callable(value):
        length = getattr(value, "clip_length", None)
        is_count = isinstance(length, numbers.Integral) and 0 < int(length) <= MAX_PACKETS
        if length is not None and not (is_count or sampling.has_variable_length(value)):
            raise ValueError(
                f"the sampler's clip_length must be above 0 and at most {MAX_PACKETS:,}, "
                f"not {length!r}"
            )
        return value
    name, _, rest = str(value).strip().partition(":")
    if name.lower() not in _SAMPLERS:
        if re.fullmatch(r"[\w.]+", name) and re.fullmatch(r"[A-Za-z_][\w.]*", rest):
            return sampler(function(value))
        raise ValueError(f"{value!r} is no sampler; the forms are {_SAMPLER_FORMS}")
    kind: Callable[..., sampling.Sampler] = _SAMPLERS[name.lower()]
    try:
        plain, named = _arguments(rest)
        return kind(*([plain] if name.lower() == "window" else plain), **named)
    except (TypeError, ZeroDivisionError):
        raise ValueError(f"{value!r} has wrong arguments; the forms are {_SAMPLER_FORMS}") from None


def _arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    plain: list[Any] = []
    named: dict[str, Any] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        key, equals, given = item.partition("=")
        if equals and key.strip() == "rule":
            named["rule"] = given.strip()
        elif equals:
            named[key.strip()] = _literal(given.strip())
        elif item.isalpha():
            named[item] = True
        else:
            plain.append(_literal(item))
    return plain, named


def _literal(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        if re.fullmatch(r"[+-]?\d+", text):
            return int(text)
        if re.fullmatch(r"\d+(\+\d+)+", text):
            return [*map(int, text.split("+"))]
        return float(Fraction(text) if "/" in text else text)
    except (ValueError, OverflowError):
        raise TypeError(text) from None


def function(value: object) -> Callable[..., Any] | None:
    """A callable, or the one that ``MODULE:FUNCTION`` names, looking in this folder too."""
    found = value
    if isinstance(value, str):
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            found = pkgutil.resolve_name(value)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"can't import {value!r} as MODULE:FUNCTION: {error}") from None
    if found is not None and not callable(found):
        raise ValueError(f"{value!r} is not a function")
    return found


def location(value: object) -> str | None:
    if not isinstance(value, str | os.PathLike | None) or value == "":
        raise ValueError(f"{value!r} is not a path or URL")
    return None if value is None else absolute(value)


def device(value: object) -> str:
    """A string or a ``torch.device``."""
    if not re.fullmatch(r"cpu(:0)?|cuda(:(0|[1-9][0-9]*))?", name := str(value)):
        raise ValueError(f"should be cpu, cuda or cuda:N, not {value!r}")
    return name if name.startswith("cuda") else "cpu"


def names(value: object) -> object:
    """A list, or names with commas between them."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value


def delimiter(value: object) -> str | None:
    """One character. A tab may also be typed as ``tab`` or ``\\t``."""
    value = "\t" if value in ("tab", "\\t") else value
    if value is None or (isinstance(value, str) and re.fullmatch(r'(?a)(?![\w"])[\t -~]', value)):
        return value
    raise ValueError(f"must be a tab, a space or one punctuation mark but a quote, not {value!r}")


def mapping(value: object) -> object:
    """A dict, a JSON object, or ``KEY=VALUE`` pairs with commas between them."""
    if not isinstance(value, str):
        return dict(value) if isinstance(value, Mapping) else value
    if value.lstrip().startswith("{"):
        try:
            return json.loads(value)
        except ValueError as error:
            raise ValueError(f"this is not valid JSON: {error}") from None
    pairs = [item.partition("=") for item in value.split(",")]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("give KEY=VALUE pairs with commas between them, or a JSON object")
    return {key.strip(): text.strip() or None for key, _, text in pairs}


def keywords(value: object) -> object:
    """A `mapping` in which typed numbers and booleans are such."""
    given = store_settings(value)
    if isinstance(value, str) and isinstance(given, dict) and "{" not in value:
        is_number = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?").fullmatch
        return {
            k: _literal(v) if isinstance(v, str) and is_number(v) else v for k, v in given.items()
        }
    return given


def resume_states(value: object) -> Any:
    """A list of states, or a function that gives one."""
    if value is None or callable(value):
        return value
    if isinstance(value, str | bytes | os.PathLike):
        raise ValueError("give the states themselves, or a function that loads them")
    return list(value) if isinstance(value, list | tuple) else [value]


def store_settings(value: object) -> object:
    """A `mapping` in which typed ``true`` and ``false`` are booleans."""
    settings = mapping(value)
    if isinstance(value, str) and isinstance(settings, dict) and "{" not in value:
        return {key: _WORDS.get(str(text).lower(), text) for key, text in settings.items()}
    return settings


def byte_count(value: object) -> object:
    if isinstance(value, str) and (
        typed := re.fullmatch(r"(?i)(\d+\.?\d*)\s*([kmg]?)(i?b)?", value)
    ):
        return int(Fraction(typed[1]) * _UNITS[typed[2].lower()])
    return value
