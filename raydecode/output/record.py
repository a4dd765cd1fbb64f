"""``_run.json``: what a folder's run is, and whether a new command may continue it."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from raydecode import __version__, formats
from raydecode.errors import RunError
from raydecode.options import ExtractOptions
from raydecode.output import layout
from raydecode.sampling import BUILT_IN
from raydecode.storage.folder import Folder
from raydecode.storage.locations import redact

# The options that decide what is in the parts.
_RECORDED = (
    *("sample", "tolerance", "size", "crop", "random_crop", "random_flip", "transform", "seed"),
    *("columns", "keep_columns", "root", "on_error", "device", "encoding", "quality"),
    *("episodes", "cameras", "delta_timestamps"),
)


@dataclass
class RunRecord:
    run: str
    """Tells this run's files from those of one that was overwritten."""
    options: dict[str, Any]
    manifest: dict[str, Any]
    """Its ``source``, ``rows`` and ``fingerprint``."""
    pixel_columns: list[str]
    backend: str | None = None
    plan: dict[str, int] | None = None
    """Its ``buckets``, ``units`` and ``videos``, once all of it is saved."""
    totals: dict[str, Any] | None = None
    complete: bool = False
    deleting: bool = False
    """An overwrite has begun, so whatever is left is to be deleted."""
    raydecode: str = __version__

    @staticmethod
    def load(folder: Folder) -> RunRecord | None:
        stored = folder.read_json(layout.RECORD)
        if stored is None:
            return None
        where = f"{folder}/{layout.RECORD}"
        formats.check_header(stored, layout.FORMAT, where)
        try:
            return RunRecord(**{each.name: stored[each.name] for each in fields(RunRecord)})
        except KeyError as missing:
            raise RunError(f"{where} is damaged: it lacks {missing}") from None

    def save(self, folder: Folder, *, only_if_new: bool = False) -> bool:
        stored = {**formats.header(layout.FORMAT), **asdict(self)}
        return folder.write_json(layout.RECORD, stored, only_if_new=only_if_new)

    def changes_in(self, wanted: RunRecord) -> list[str]:
        """What makes ``wanted`` a different run."""
        changes = [
            f"{name} was {_shown(old)} and is now {_shown(new)}"
            for name, old in self.options.items()
            if old != (new := wanted.options.get(name))
            # Raising and skipping write the same, so one may finish what the other began.
            and not (name == "on_error" and "keep" not in (old, new))
        ]
        if self.manifest["fingerprint"] != wanted.manifest["fingerprint"]:
            before, now = self.manifest["rows"], wanted.manifest["rows"]
            counts = f"it had {before:,} rows and now has {now:,}"
            changes.append(
                f"the manifest changed ({'its rows differ' if before == now else counts})"
            )
        if self.backend and wanted.backend and self.backend != wanted.backend:
            changes.append(f"backend was {self.backend} and is now {wanted.backend}")
        return changes


def recorded_options(options: ExtractOptions) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in _RECORDED}
    values["encoding"] = options.chosen_encoding
    values["quality"] = options.quality if options.chosen_encoding == "jpeg" else None
    values["root"] = options.root and redact(options.root)
    recorded: dict[str, Any] = json.loads(json.dumps(values, default=_name_of))
    return recorded


def _name_of(function: Any) -> str:
    """Its qualified name, and what tells it from others of that name."""
    if isinstance(function, BUILT_IN):
        return repr(function)
    if isinstance(function, functools.partial):
        return _name_of(function.func) + _settings(
            dict(enumerate(function.args)) | function.keywords
        )
    if not hasattr(function, "__qualname__"):
        return _name_of(type(function)) + _settings(getattr(function, "__dict__", {}))
    name = f"{function.__module__}:{function.__qualname__}"
    if function.__name__ == "<lambda>":
        code = function.__code__
        constants = _settings(dict(enumerate(code.co_consts)))
        return f"{name} {_digest((code.co_code, code.co_names, constants))}"
    return name


def _settings(values: Mapping[Any, object]) -> str:
    """Numbers as they are; text, which may be secret, as a digest; and nothing else."""

    def is_plain(value: object) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_plain, value))
        return isinstance(value, int | float | None)

    shown = [
        f"{key}={_digest(value) if isinstance(value, str) else value}"
        for key, value in values.items()
        if (isinstance(value, str) or is_plain(value)) and not str(key).startswith("_")
    ]
    return f"({', '.join(shown)})"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)
