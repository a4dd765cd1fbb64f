"""How a sampler or a transform is named in ``_run.json``.

A resume compares these names, so a name must stay the same in later versions.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raydecode.sampling import BUILT_IN, Window

_LONGEST_SHOWN = 80


def name_of(function: Any) -> str:
    """Its qualified name, and what tells it from others of that name."""
    if type(function) in BUILT_IN:
        return _as_typed(function)
    if isinstance(function, functools.partial):
        given = dict(enumerate(function.args)) | function.keywords
        return name_of(function.func) + _settings(given)
    if not hasattr(function, "__qualname__"):
        return name_of(type(function)) + _settings(getattr(function, "__dict__", {}))
    name = f"{getattr(function, '__module__', None)}:{function.__qualname__}"
    if inspect.ismethod(function):
        return name + _state(getattr(function.__self__, "__dict__", {}))
    if not inspect.isfunction(function):
        return name
    code, enclosed = function.__code__, {}
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            enclosed[variable] = cell.cell_contents
    if function.__name__ == "<lambda>":
        constants = _settings(dict(enumerate(code.co_consts)))
        name += " " + _digest(f"{code.co_code.hex()} {' '.join(code.co_names)} {constants}")
    return name + _state(enclosed)


def without_state(name: object) -> object:
    """Less a closure's variables and the fields of a method's object, which may be incidental."""
    return re.sub(r" \|[^|]*\|", "", name) if isinstance(name, str) else name


def _state(values: Mapping[Any, object]) -> str:
    return f" |{shown[1:-1]}|" if (shown := _settings(values)) else ""


def _as_typed(sampler: Any) -> str:
    """The command line's text. Defaults are left out, so a new argument renames nothing."""
    if isinstance(sampler, Window):
        return f"window:{','.join(map(str, sampler.offsets))}"
    given = []
    for place, field in enumerate(dataclasses.fields(sampler)):
        value = getattr(sampler, field.name)
        if not place:
            given.append(str(value))
        elif value != field.default:
            given.append(field.name if value is True else f"{field.name}={value or 'all'}")
    return f"{type(sampler).__name__.lower()}:{','.join(given)}".rstrip(":")


def _settings(values: Mapping[Any, object]) -> str:
    """Numbers as they are; text, which may be secret, as a digest; and only what JSON can hold."""
    shown = []
    for key, value in values.items():
        if str(key).startswith("_"):
            continue
        with suppress(TypeError, ValueError):
            text = json.dumps(value, sort_keys=True)
            is_hidden = '"' in text or len(text) > _LONGEST_SHOWN
            shown.append(f"{key}={_digest(text) if is_hidden else text}")
    return f"({', '.join(shown)})" if shown else ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
