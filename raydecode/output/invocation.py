"""What ``raydecode resume`` needs of a command, as a run record stores it and gives it back.

Secrets are never stored. Nor is a folder trusted: nothing in it can name code to import, or ask
for an overwrite.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raydecode.errors import OptionError
from raydecode.options import parsing, validated
from raydecode.options.models import ExtractOptions
from raydecode.output.record import FUNCTIONS, RunRecord
from raydecode.sampling import BUILT_IN, Sampler
from raydecode.storage.credentials import for_job
from raydecode.storage.urls import absolute, without_secrets

_OF_ONE_CALL = ("overwrite", "retry_errors", "append", "prune", "preset", "transform_kwargs")
_PUBLIC_STORAGE_OPTIONS = ("anon", "endpoint_url", "profile", "requester_pays", "account_name")


def invocation_of(source: object, options: ExtractOptions) -> dict[str, Any]:
    """The manifest, and the options that don't change the result and so aren't recorded."""
    values = {
        name: value
        for name, value in options
        if not options.declared(name)["recorded"]
        and name not in _OF_ONE_CALL
        and name in options.model_fields_set
        and value != ExtractOptions.model_fields[name].default
    }
    values["manifest"] = absolute(source) if isinstance(source, str | os.PathLike) else None
    storage = values.pop("storage_options", {})
    if public := {k: v for k, v in storage.items() if k in _PUBLIC_STORAGE_OPTIONS and _is_open(v)}:
        values["storage_options"] = public
    places = {
        "manifest": values["manifest"],
        "root": options.root or "",
        "index": options.index or "",
        "proxies": options.proxies or "",
        "uri_template": options.uri_template or "",
    }
    withheld = [name for name, place in places.items() if not _is_open(place)]
    withheld += ["transform_kwargs"] * bool(options.transform_kwargs)
    values = {name: value for name, value in values.items() if name not in withheld}
    return {"values": values, "withheld": withheld + ["storage_options"] * (public != storage)}


def _is_open(value: object) -> bool:
    return isinstance(value, bool) or (isinstance(value, str) and without_secrets(value) == value)


def resumed_call(record: RunRecord, given: Mapping[str, Any]) -> tuple[object, ExtractOptions]:
    """The manifest and the options that carry on a run. ``given`` overrides what is stored."""
    source = record.manifest["source"]
    invocation = record.invocation or {
        "values": {"manifest": source},
        "withheld": [] if source else ["manifest"],
    }
    stored = {
        name: value
        for name, value in (record.options | invocation["values"]).items()
        if value is not None and name not in _OF_ONE_CALL
    }
    # Even where TorchCodec would now be chosen. Fast precision chooses PyAV by itself.
    if record.backend == "pyav" and stored.get("precision") != "fast":
        stored["backend"] = "pyav"
    needed = dict.fromkeys(invocation["withheld"], "may hold secrets, or was in memory")
    if "storage_options" in needed:
        needed["storage_options"] = "may hold secrets; '{}' if the environment has them"
    for name in FUNCTIONS:
        if name in stored:
            text = str(stored.pop(name))
            if name == "sample" and (sampler := built_in_sampler(text)):
                stored[name] = sampler
            else:
                needed[name] = f"it was {text}, and code runs only if you name it"
    if missing := [name for name in needed if name not in given]:
        flags = " and ".join(f"--{name.replace('_', '-')} ({needed[name]})" for name in missing)
        raise OptionError(f"to resume this run, give {flags}")
    values = stored | dict(given)
    source = values.pop("manifest")
    options = validated(ExtractOptions, values | {"overwrite": False})
    if public := stored.get("storage_options"):
        merged = public | (options.storage_options or {})
        options = options.model_copy(update={"storage_options": for_job(merged)})
    return source, options


def built_in_sampler(text: str) -> Sampler | None:
    """The sampler that a record names, unless that is a user's function."""
    if text.partition(":")[0] in (kind.__name__.lower() for kind in BUILT_IN):
        with suppress(ValueError):
            return parsing.sampler(text)
    return None
