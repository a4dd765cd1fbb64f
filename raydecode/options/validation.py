"""Checks keyword arguments against a group of options, with one clear line for a mistake."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from raydecode.errors import OptionError

Group = TypeVar("Group", bound=BaseModel)
Function = TypeVar("Function", bound=Callable[..., Any])


def validated(group: type[Group], given: Mapping[str, Any]) -> Group:
    for name in given:
        if name not in group.model_fields:
            close = difflib.get_close_matches(str(name), group.model_fields, n=1)
            hint = f"did you mean {close[0]}?" if close else f"try {', '.join(group.model_fields)}"
            raise OptionError(f"there is no option {name!r} here; {hint}")
    try:
        return group(**given)
    except ValidationError as error:
        first = error.errors()[0]
    where = f"{first['loc'][0]}: " if first["loc"] else ""
    if first["type"] == "value_error":
        raise OptionError(f"{where}{first['ctx']['error']}")
    rule = first["msg"].removeprefix("Input ")
    shown = "" if first["loc"][0] == "storage_options" else f", not {first['input']!r}"
    raise OptionError(f"{where}{rule}{shown}")


def takes(group: type[BaseModel]) -> Callable[[Function], Function]:
    """Spell out a function's ``**options`` for `help` and for editors' completion."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        options = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
            for name, field in group.model_fields.items()
            if name not in signature.parameters
        ]
        function.__dict__["__signature__"] = signature.replace(parameters=own + options)
        return function

    return decorate
