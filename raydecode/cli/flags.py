"""Turns a group of options into flags, and merges those with a YAML file."""

import json
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from raydecode.errors import OptionError
from raydecode.options import Group, validated
from raydecode.options.models import (
    CatalogOptions,
    DatasetOptions,
    ExtractOptions,
    LoaderOptions,
    Options,
)

Function = TypeVar("Function", bound=Callable[..., Any])

_FIRST = ("sample", "size", "crop", "encoding")
_PLACES = ("manifest", "output")


def flags_for(group: type[Options], but: Sequence[str] = ()) -> Callable[[Function], Function]:
    """A flag for each option, and ``--config``. Flags that aren't given come as None."""

    def decorate(command: Function) -> Function:
        fields = group.model_fields
        names = dict.fromkeys([*(name for name in _FIRST if name in fields), *fields])
        config = click.option("--config", metavar="FILE", help="YAML options; flags override them.")
        for flag in reversed([config, *(_flag(group, name) for name in names if name not in but)]):
            command = flag(command)
        return command

    return decorate


def settings(
    group: type[Group], flags: Mapping[str, Any], places: Sequence[str]
) -> tuple[Group, list[str]]:
    """A command's options, and the values of its arguments ``places``, which YAML may give too."""
    given, values = given_values(group, flags, places), []
    for place in places:
        if (value := given.pop(place, None)) is None:
            raise OptionError(f"{place.upper()} is missing; give it as an argument or in --config")
        values.append(value)
    return validated(group, given), values


def given_values(
    group: type[Options], flags: Mapping[str, Any], places: Sequence[str]
) -> dict[str, Any]:
    """What the user typed, over what ``--config`` holds."""
    given = {name: value for name, value in flags.items() if value is not None}
    if (config := given.pop("config", None)) is None:
        return given
    # One file may serve several commands, so each takes what concerns it.
    others = {*ExtractOptions.model_fields, *DatasetOptions.model_fields, *_PLACES}
    others |= {*LoaderOptions.model_fields, *CatalogOptions.model_fields, "catalog"}
    others -= {*group.model_fields, *places}
    return {
        name: value for name, value in read_config(config).items() if name not in others
    } | given


def as_flags(recorded: Mapping[str, Any]) -> list[str]:
    """The arguments that give those of a run's recorded options that aren't defaults."""
    words = []
    for name, value in recorded.items():
        field, flag = ExtractOptions.model_fields.get(name), f"--{name.replace('_', '-')}"
        if value is None or (field and value == field.default):
            continue
        if value is False:
            words.append(f"--no-{flag[2:]}")
            continue
        if isinstance(value, list):
            is_size = name in ("size", "crop")
            value = "x".join(map(str, value[::-1])) if is_size else ",".join(map(str, value))
        words.append(flag)
        words += [] if value is True else [value if isinstance(value, str) else json.dumps(value)]
    return words


def read_config(path: str) -> dict[str, Any]:
    import yaml

    try:
        stored = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise OptionError(f"{path} can't be read: {error.strerror}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise OptionError(f"{where}: not valid YAML: {getattr(error, 'problem', error)}") from None
    if not isinstance(stored, dict | None):
        raise OptionError(f"{path} must map options to values, as in `size: 224x224`")
    return {str(name).replace("-", "_"): value for name, value in (stored or {}).items()}


def _flag(group: type[Options], name: str) -> Callable[[Function], Function]:
    field = group.model_fields[name]
    flag, text = name.replace("_", "-"), field.description or ""
    if field.annotation is bool:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=text)
    if field.default and "efault" not in text:
        default = f"{field.default >> 20}MB" if name == "max_cache_bytes" else field.default
        text = f"{text} Default: {default}."
    kinds = (field.annotation, *typing.get_args(field.annotation))
    choices = [each for each in kinds if typing.get_origin(each) is typing.Literal]
    metavar = "|".join(typing.get_args(choices[0])) if choices else group.declared(name)["metavar"]
    return click.option(f"--{flag}", metavar=metavar, help=text)
