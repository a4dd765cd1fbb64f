"""Digests of Python values by their contents. They are stored, so they must stay the same."""

import argparse
import dataclasses
import datetime
import enum
import functools
import hashlib
import inspect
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

_PLAIN = (
    *(types.NoneType, numbers.Number, str, bytes, bytearray, range, slice),
    *(re.Pattern, datetime.date, datetime.timedelta, np.dtype),
)
RECORDS = (types.SimpleNamespace, argparse.Namespace, pydantic.BaseModel)


def short_digest(text: str, digits: int = 8) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


class Fingerprint:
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
                self._seen[id(value)] = value, short_digest(repr(self._contents(value)), 16)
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
            fields = fields_of(value.__self__) if self._with_state else {}
            return self.of(value.__func__), self._named(fields)
        if inspect.isfunction(value):
            parameters = inspect.signature(value).parameters.values()
            defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
            closure = closure_of(value) if self._with_state else {}
            return value.__qualname__, self._named(defaults), self._named(closure)
        if hasattr(value, "__qualname__"):
            return value.__qualname__
        fields = {}  # Other objects, such as loggers and clients, differ from run to run.
        if callable(value) or dataclasses.is_dataclass(value) or isinstance(value, RECORDS):
            fields = fields_of(value)
        if torch and isinstance(value, torch.nn.Module):
            fields = {name: each for name, each in fields.items() if name[:1] != "_"}
            fields |= dict(value.named_children()) | dict(value.named_buffers(recurse=False))
            fields |= dict(value.named_parameters(recurse=False))
        call = self.of(type(value).__call__) if callable(value) else None
        return type(value).__qualname__, call, self._named(fields)


def fields_of(instance: object) -> dict[str, object]:
    """Those in its ``__dict__`` and those in slots."""
    slots = inspect.getmembers_static(type(instance), inspect.ismemberdescriptor)
    filled = {name: getattr(instance, name) for name, _ in slots if hasattr(instance, name)}
    return {**getattr(instance, "__dict__", {}), **filled}


def closure_of(function: Any) -> dict[str, object]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    return variables
