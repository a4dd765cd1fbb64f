"""Names and fingerprints of a sampler or a transform, which tell if a resumed run is the same.

Both are stored in ``_run.json``, so they must stay the same in later versions.
"""

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raydecode.output.code.code_digest import code_digest
from raydecode.output.code.fingerprint import Fingerprint, closure_of, short_digest
from raydecode.sampling import BUILT_IN, Window
from raydecode.video.pixels.geometry import Buckets, PixelBudget

_LONGEST_SHOWN = 80


def name_of(function: Any) -> str:
    """Its qualified name, and what tells it from others of that name."""
    if type(function) in (*BUILT_IN, PixelBudget, Buckets):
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
    code = function.__code__
    if function.__name__ == "<lambda>":
        constants = _settings(dict(enumerate(code.co_consts)))
        name += " " + short_digest(f"{code.co_code.hex()} {' '.join(code.co_names)} {constants}")
    return name + _state(closure_of(function))


def without_state(name: object) -> object:
    """Less a closure's variables and the fields of a method's object."""
    return re.sub(r" \|[^|]*\|", "", name) if isinstance(name, str) else name


def without_code(name: object) -> object:
    """Less all that `code_digest` covers: its state, and a lambda's bytecode."""
    name = without_state(name)
    return re.sub(r"(?<=<lambda>) [0-9a-f]{8}", "", name) if isinstance(name, str) else name


def _state(values: Mapping[Any, object]) -> str:
    return f" |{shown[1:-1]}|" if (shown := _settings(values)) else ""


def _as_typed(sampler: Any) -> str:
    """The command line's text. Defaults are left out, so a new argument renames nothing."""
    if isinstance(sampler, Window):
        return f"window:{','.join(map(str, sampler.offsets))}"
    if isinstance(sampler, Buckets):
        return sampler.text
    given = []
    for place, field in enumerate(dataclasses.fields(sampler)):
        value = getattr(sampler, field.name)
        if not place:
            text = "+".join(map(str, value)) if isinstance(value, tuple) else str(value)
            given += [] if value is None else [text]
        elif value is None and field.default is not None:
            given.append(f"{field.name}={'all' if field.name == 'count' else 'none'}")
        elif value != field.default:
            given.append(field.name if value is True else f"{field.name}={value}")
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
            shown.append(f"{key}={short_digest(text) if is_hidden else text}")
    return f"({', '.join(shown)})" if shown else ""


def fingerprints_of(function: Any) -> dict[str, str] | None:
    """Digests of the values that `name_of` leaves out. None for a built-in sampler.

    ``settings`` covers arguments, defaults and public fields, and ``code`` is the `code_digest`.
    ``state`` adds closures and private fields to the first, for records that have no ``code``.
    """
    if (code := code_digest(function)) is None:
        return None
    return {
        "settings": Fingerprint(with_state=False).of(function),
        "state": Fingerprint(with_state=True).of(function),
        "code": code,
    }
