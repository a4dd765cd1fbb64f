"""``_run.json``: what a folder's run is, and whether a new command may continue it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from raydecode import __version__, formats
from raydecode.options import ExtractOptions
from raydecode.output import layout
from raydecode.output.function_names import name_of, without_state
from raydecode.storage.folder import Folder
from raydecode.storage.urls import redact

# The options that decide what is in the parts.
_RECORDED = (
    *("sample", "tolerance", "size", "crop", "random_crop", "random_flip", "transform", "seed"),
    *("columns", "keep_columns", "root", "on_error", "device", "encoding", "quality"),
    *("episodes", "cameras", "delta_timestamps"),
)
_FUNCTIONS = ("sample", "transform")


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
        return formats.restored(RunRecord, stored, layout.FORMAT, f"{folder}/{layout.RECORD}")

    def save(self, folder: Folder, *, only_if_new: bool = False) -> bool:
        stored = {**formats.header(layout.FORMAT), **asdict(self)}
        return folder.write_json(layout.RECORD, stored, only_if_new=only_if_new)

    def changes_in(self, wanted: RunRecord) -> list[str]:
        """What makes ``wanted`` a different run."""
        # An option that is newer than the record had its default.
        options = recorded_options(ExtractOptions()) | self.options
        changes = [
            f"{name} was {_shown(old)} and is now {_shown(new)}"
            for name, old in options.items()
            if old != (new := wanted.options.get(name))
            # Raising and skipping write the same, so one may finish what the other began.
            and not (name == "on_error" and "keep" not in (old, new))
            and not (name in _FUNCTIONS and without_state(old) == without_state(new))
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

    def doubts_about(self, wanted: RunRecord) -> list[str]:
        """What may make ``wanted`` a different run, given that nothing surely does."""
        return [
            f"{name} was {self.options[name]} and is now {wanted.options[name]}"
            for name in _FUNCTIONS
            if self.options[name] != wanted.options[name]
        ]


def recorded_options(options: ExtractOptions) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in _RECORDED}
    values["encoding"] = options.chosen_encoding
    values["quality"] = options.quality if options.chosen_encoding == "jpeg" else None
    values["root"] = options.root and redact(options.root)
    recorded: dict[str, Any] = json.loads(json.dumps(values, default=name_of))
    return recorded


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)
