"""Validates a call's options, with one clear line for a mistake. `models` defines them."""

import difflib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from raydecode.errors import OptionError
from raydecode.options import rules
from raydecode.options.models import Options

Group = TypeVar("Group", bound=Options)


def validated(group: type[Group], given: Mapping[str, Any]) -> Group:
    """The given options as a group. Raises `OptionError` if one is unknown, or can't work."""
    for name in given:
        if name not in group.model_fields:
            close = difflib.get_close_matches(str(name), group.model_fields, n=1)
            hint = f"did you mean {close[0]}?" if close else f"try {', '.join(group.model_fields)}"
            raise OptionError(f"there is no option {name!r} here; {hint}")
    try:
        options = group(**given)
    except ValidationError as error:
        raise _first_of(error) from None
    rules.check(options)
    return options


def _first_of(error: ValidationError) -> OptionError:
    first = error.errors()[0]
    where = f"{first['loc'][0]}: " if first["loc"] else ""
    if first["type"] == "value_error":
        return OptionError(f"{where}{first['ctx']['error']}")
    rule = first["msg"].removeprefix("Input ")
    shown = "" if first["loc"][0] == "storage_options" else f", not {first['input']!r}"
    return OptionError(f"{where}{rule}{shown}")
