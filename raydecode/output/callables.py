"""Names and fingerprints of a sampler or a transform, which tell if a resumed run is the same.

Both are stored in ``_run.json``, so they must stay the same in later versions.
"""

import argparse
import dataclasses
import datetime
import enum
import functools
import hashlib
import inspect
import json
import numbers
import os
import re
import sys
import types
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pydantic

from raydecode.sampling import BUILT_IN, Window
from raydecode.sizing import PixelBudget

_LONGEST_SHOWN = 80
_PLAIN = (
    *(types.NoneType, numbers.Number, str, bytes, bytearray, range, slice),
    *(re.Pattern, datetime.date, datetime.timedelta, np.dtype),
)
_RECORDS = (types.SimpleNamespace, argparse.Namespace, pydantic.BaseModel)


def name_of(function: Any) -> str:
    """Its qualified name, and what tells it from others of that name."""
    if type(function) in (*BUILT_IN, PixelBudget):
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
        name += " " + _digest(f"{code.co_code.hex()} {' '.join(code.co_names)} {constants}")
    return name + _state(_closure(function))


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
            given += [] if value is None else [str(value)]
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
            shown.append(f"{key}={_digest(text) if is_hidden else text}")
    return f"({', '.join(shown)})" if shown else ""


def _digest(text: str, digits: int = 8) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


def fingerprints_of(function: Any) -> dict[str, str] | None:
    """Digests of the values that `name_of` leaves out. None for a built-in sampler.

    A change of ``settings`` (arguments, defaults and public fields) changes the result. A change
    of ``state`` (also closures, private fields and a method's object) may be incidental.
    """
    if function is None or type(function) in BUILT_IN:
        return None
    return {
        "settings": _Fingerprint(with_state=False).of(function),
        "state": _Fingerprint(with_state=True).of(function),
    }


class _Fingerprint:
    """Digests a value by its contents, so that an equal one has the same digest in any process."""

    def __init__(self, with_state: bool) -> None:
        self._with_state = with_state
        self._seen: dict[int, tuple[object, str]] = {}

    def of(self, value: object) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) not in self._seen:
            # Its type stands for a value that holds itself or has no data, like a meta tensor.
            self._seen[id(value)] = value, type(value).__qualname__
            with suppress(RuntimeError, TypeError, ValueError):
                self._seen[id(value)] = value, _digest(repr(self._contents(value)), 16)
        return self._seen[id(value)][1]

    def _named(self, values: Mapping[str, object]) -> str:
        return self.of({k: v for k, v in values.items() if self._with_state or k[:1] != "_"})

    def _contents(self, value: Any) -> object:
        torch = sys.modules.get("torch")
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, enum.Enum) or (torch and isinstance(value, torch.dtype)):
            return str(value)
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.hasobject:
                return self.of(value.tolist())
            return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if torch and isinstance(value, torch.Tensor):
            data = value.detach().cpu().reshape(-1).view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), self._contents(data)
        if isinstance(value, Mapping):
            return sorted((self.of(key), self.of(each)) for key, each in value.items())
        if isinstance(value, list | tuple | set | frozenset):
            items = [self.of(each) for each in value]
            return items if isinstance(value, list | tuple) else sorted(items)
        if isinstance(value, functools.partial):
            return self.of(value.func), self.of(value.args), self.of(value.keywords)
        if inspect.ismethod(value):
            fields = _fields(value.__self__) if self._with_state else {}
            return self.of(value.__func__), self._named(fields)
        if inspect.isfunction(value):
            parameters = inspect.signature(value).parameters.values()
            defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
            closure = _closure(value) if self._with_state else {}
            return value.__qualname__, self._named(defaults), self._named(closure)
        if hasattr(value, "__qualname__"):
            return value.__qualname__
        fields = {}  # Other objects, such as loggers and clients, differ from run to run.
        if callable(value) or dataclasses.is_dataclass(value) or isinstance(value, _RECORDS):
            fields = _fields(value)
        if torch and isinstance(value, torch.nn.Module):
            fields = {name: each for name, each in fields.items() if name[:1] != "_"}
            fields |= dict(value.named_children()) | dict(value.named_buffers(recurse=False))
            fields |= dict(value.named_parameters(recurse=False))
        call = self.of(type(value).__call__) if callable(value) else None
        return type(value).__qualname__, call, self._named(fields)


def _fields(instance: object) -> dict[str, object]:
    """Those in its ``__dict__`` and those in slots."""
    slots = inspect.getmembers_static(type(instance), inspect.ismemberdescriptor)
    filled = {name: getattr(instance, name) for name, _ in slots if hasattr(instance, name)}
    return {**getattr(instance, "__dict__", {}), **filled}


def _closure(function: Any) -> dict[str, object]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    return variables
