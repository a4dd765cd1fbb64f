"""A digest of the code of a sampler or a transform, which tells whether it was edited.

It covers the user's own functions and classes that the code names, and the values of the closure
variables, globals and fields that it reads. An installed library counts by its name alone, and a
variable that the code itself writes, such as a cache or a counter, doesn't count.
"""

import dataclasses
import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from raydecode.output.code import bytecode
from raydecode.output.code.fingerprint import RECORDS, Fingerprint, closure_of, fields_of
from raydecode.sampling import BUILT_IN

_PYTHON = "{}.{}".format(*sys.version_info)
_NO_SOURCE = "-"


def code_digest(function: Any) -> str | None:
    """``PYTHON:BYTECODE:SOURCE``, for `code_change`. None for a built-in sampler.

    Bytecode is what runs, even if the file has been edited since. Only the source can be compared
    between versions of Python.
    """
    if function is None or type(function) in BUILT_IN:
        return None
    compiled, written = _Code(function, by_source=False), _Code(function, by_source=True)
    source = written.of(function)
    return f"{_PYTHON}:{compiled.of(function)}:{source if written.is_whole else _NO_SOURCE}"


def code_change(old: str | None, new: str | None) -> str | None:
    """Why two digests are not of the same code, to follow a function's name. None if they are."""
    if not (old and new):
        return None
    (python, compiled, source), now = old.split(":"), new.split(":")
    if python != now[0] and _NO_SOURCE in (source, now[2]):
        return f"ran on Python {python}, and has no source file by which to compare it"
    is_same = compiled == now[1] if python == now[0] else source == now[2]
    return None if is_same else "was edited, or a function or a value that it uses was"


class _Code(Fingerprint):
    def __init__(self, root: Any, by_source: bool) -> None:
        super().__init__(with_state=False)
        while isinstance(root, functools.partial):
            root = root.func
        self._home = getattr(root, "__module__", None)
        self._by_source = by_source
        self._written_fields = functools.cache(_written_fields)
        self.is_whole = True
        """False once some code had no source."""

    def _contents(self, value: Any) -> object:
        kind = type(value)
        if isinstance(value, CodeType):
            if not self._by_source:
                return self.of(bytecode.steps(value))
            self.is_whole &= (tree := bytecode.syntax(value)) is not None
            return tree
        if isinstance(value, FunctionType) and self._is_own(value.__globals__.get("__name__")):
            return self._function(value)
        if inspect.isclass(value):
            own = [each for each in value.__mro__ if self._is_own(each.__module__)]
            return value.__qualname__, [self.of(dict(_members(each))) for each in own]
        if inspect.ismodule(value):
            return value.__name__
        if inspect.ismethod(value):
            return self.of(value.__func__), self._instance(value.__self__, value.__name__)
        if isinstance(value, property):
            return self.of(value.fget)
        if isinstance(value, functools.cached_property):
            return self.of(value.func)
        if inspect.getattr_static(value, "__wrapped__", None) is not None:  # By a decorator.
            return self.of(value.__wrapped__)
        if isinstance(value, FunctionType) or value is os.environ:
            return getattr(value, "__qualname__", None)
        if isinstance(value, np.memmap):
            return value.filename, value.shape
        if kind.__module__.partition(".")[0] in ("pandas", "pyarrow") and hasattr(value, "shape"):
            return self.of(np.asarray(value))
        if self._is_own(kind.__module__):
            return self._instance(value, "__call__")
        # Of a library's other objects only arrays count, such as a fitted model's.
        fields = getattr(value, "__dict__", {}).items()
        arrays = {name: each for name, each in fields if isinstance(each, np.ndarray)}
        return super()._contents(value), self._named(arrays) if arrays else None

    def _function(self, function: FunctionType) -> object:
        code, values = function.__code__, {}
        scope = function.__globals__ | closure_of(function)
        uses = [use for use in bytecode.uses(code) if not use.is_local and use.path[0] in scope]
        written = {use.path for use in uses if use.is_written} | _written_globals(function)
        written -= {(name,) for name, value in scope.items() if inspect.ismodule(value)}
        for path in {use.path for use in uses if not use.path[0].startswith("__")}:
            value, depth = scope[path[0]], 1
            while depth < len(path) and path[depth] in self._namespace(value):
                value, depth = self._namespace(value)[path[depth]], depth + 1
            if not any(path[:end] in written for end in range(1, len(path) + 1)):
                values[path[:depth]] = value
        package = function.__globals__.get("__package__")
        modules = [self._module_code(name, package) for name in bytecode.imports(code)]
        return self.of([code, function.__defaults__, function.__kwdefaults__, values, modules])

    def _namespace(self, value: Any) -> dict[str, Any]:
        """The attributes that count one by one, so that ``args.gain`` leaves out other flags."""
        if inspect.ismodule(value):
            return vars(value) if self._is_own(value.__name__) else {}
        is_record = isinstance(value, RECORDS) or dataclasses.is_dataclass(value)
        return fields_of(value) if is_record and not inspect.isclass(value) else {}

    def _module_code(self, name: str, package: str | None) -> CodeType | None:
        """Of a module of the user's that may not have been imported yet."""
        with suppress(ImportError, AttributeError, SyntaxError, ValueError):
            name = importlib.util.resolve_name(name, package)
            if self._is_own(name):
                code: CodeType = importlib.util.find_spec(name).loader.get_code(name)  # type: ignore[union-attr]
                return code
        return None

    def _instance(self, value: Any, method: str) -> object:
        """Its class, and its fields less those that calling ``method`` writes."""
        if inspect.isclass(value):
            return self.of(value)
        kind: Any = type(value)
        fields = fields_of(value)
        if not self._is_own(kind.__module__):
            return self.of(value)
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.nn.Module):
            internal = vars(torch.nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
            fields = {name: each for name, each in fields.items() if name not in internal}
        for name in self._written_fields(kind, method):
            fields.pop(name, None)
        items = super()._contents(value) if isinstance(value, dict | list | tuple | set) else None
        return self.of(kind), self.of(fields), items

    def _is_own(self, module: str | None) -> bool:
        """Whether it is the user's. The function's own module is, even if it is installed."""
        if module in (None, "__main__", self._home):
            return True
        return not _is_library(str(module).partition(".")[0])


@functools.cache
def _is_library(package: str) -> bool:
    if package in sys.stdlib_module_names or package == "raydecode":
        return True
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:
        return False
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    folders = {folder for place in places for folder in str(place).split(os.sep)}
    return not folders.isdisjoint(("site-packages", "dist-packages"))


def _members(kind: type) -> Iterator[tuple[str, object]]:
    """Those that its author wrote, and not Python, `dataclasses` or `enum`."""
    for name, member in vars(kind).items():
        code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
        is_special = name.startswith("_") and name.endswith("_") and name != "__call__"
        if not is_special or (code and code.co_qualname.endswith(f"{kind.__name__}.{name}")):
            yield name, member


def _written_globals(function: FunctionType) -> set[tuple[str, ...]]:
    """Those that it writes, or the functions of its module that it goes on to."""
    written, functions, scope = set[tuple[str, ...]](), [function], function.__globals__
    for each in functions:
        for use in bytecode.uses(each.__code__):
            if not use.is_local and use.path[0] in scope:
                written.update([use.path] if use.is_written else [])
                named = scope[use.path[0]]
                if isinstance(named, FunctionType) and named.__globals__ is scope:
                    functions += {named}.difference(functions)
    return written


def _written_fields(kind: type, method: str) -> set[str]:
    """Those that a method writes, or the methods and properties that it goes on to."""
    written: set[str] = set()
    names = [method, "forward"]
    for name in names:
        member = inspect.getattr_static(kind, name, None)
        if isinstance(member, functools.cached_property):
            written.add(name)
        function = inspect.unwrap(getattr(member, "fget", member))
        if isinstance(function, FunctionType):
            for use in bytecode.uses(code := function.__code__):
                if use.path[:1] == code.co_varnames[:1] and len(use.path) > 1:
                    written.update(use.path[1:] if use.is_written and len(use.path) == 2 else ())
                    names += {use.path[1]}.difference(names)
    return written
