"""The run record, ``_run.json``: what a run is, and what makes another one differ from it."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

from raydecode.options.models import USUAL_QUALITY, ExtractOptions
from raydecode.output import layout
from raydecode.output.code.callables import fingerprints_of, name_of, without_code
from raydecode.output.writers import Destination
from raydecode.storage import versioned
from raydecode.storage.folder import Folder
from raydecode.storage.urls import redact
from raydecode.version import __version__

_REQUIRED = (
    *("run", "options", "manifest", "pixel_columns", "backend", "plan", "totals", "complete"),
    *("deleting", "raydecode"),
)
FUNCTIONS = ("sample", "transform")
_ALWAYS_RECORDED = (
    *("columns", "root", "sample", "tolerance", "size", "crop", "random_crop", "random_flip"),
    *("transform", "seed", "keep_columns", "on_error", "device", "episodes", "cameras"),
    *("delta_timestamps", "encoding", "quality", "raw_audio", "tone_map"),
)
"""Other options are recorded only if set. One whose default changes must be listed here."""
REVISION_FILE = re.compile(rf"{layout.PLAN}/[0-9a-f]{{8}}-append-\d+\.json")


class Replacement(TypedDict):
    """One unit's share of a spread video whose file a retry found replaced."""

    unit: str
    row_id: int
    """Of the video's first row in the unit."""
    version: str
    """The content version that takes the place of the plan's."""
    attempt: int
    """The unit's attempt that redoes the video. Until then, it holds samples of the old file."""


@dataclass
class RunRecord:
    """What ``_run.json`` holds. A new field needs a default."""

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
    functions: dict[str, dict[str, str]] = field(default_factory=dict)
    """The `fingerprints_of` the sampler and the transform. Older runs have none."""
    invocation: dict[str, Any] | None = None
    """What else `raydecode.output.invocation` needs. Older runs have none."""
    video_counts: dict[str, Any] | None = None
    """The videos by outcome, beside ``totals``. Older runs have none."""
    replaced: list[Replacement] = field(default_factory=list)
    pixel_formats: dict[str, str] = field(default_factory=dict)
    """Of the pixel columns that aren't rgb24."""
    appended: dict[str, int] = field(default_factory=dict)
    """The fields of a `Report` that count what the last append found."""
    revision: int = 0
    """How many appends have changed the plan."""
    revised: dict[str, int] = field(default_factory=dict)
    """By unit, the revision that last changed its rows. An older receipt is outdated."""
    plan_tags: dict[str, str] = field(default_factory=dict)
    """By bucket, what stands for ``run`` in the name of a plan file that an append wrote."""
    next_row_id: int = 0
    """Once an append has deleted rows: their IDs are not given out again."""

    @staticmethod
    def load(folder: Folder) -> RunRecord | None:
        """The latest revision counts, even if its append died or a slower run saved after it."""
        record, name = None, layout.RECORD
        while (stored := folder.read_json(name)) is not None:
            record = versioned.restored(RunRecord, stored, _REQUIRED, f"{folder}/{name}")
            if record.deleting:
                break
            name = record._revision_name(record.revision + 1)
        return record

    def save(self, folder: Folder, *, only_if_new: bool = False) -> bool:
        return folder.write_json(layout.RECORD, self._stored(), only_if_new=only_if_new)

    def save_revision(self, folder: Folder) -> bool:
        """Commits an append. False if another append took this revision first."""
        name = self._revision_name(self.revision)
        return folder.write_json(name, self._stored(), only_if_new=True)

    def _revision_name(self, revision: int) -> str:
        return f"{layout.PLAN}/{self.run}-append-{revision}.json"

    def _stored(self) -> dict[str, Any]:
        version = {"version": versioned.APPENDED_VERSION} if self.appended else {}
        return {**versioned.header(versioned.RUN_FORMAT), **version, **asdict(self)}

    def destination_in(self, folder: Folder) -> Destination:
        return Destination(folder, self.pixel_columns, self.options["encoding"])

    def plan_tag(self, bucket: int) -> str:
        """The tag in the name of a bucket's plan file."""
        return self.plan_tags.get(str(bucket), self.run)

    def changes_in(self, new_record: RunRecord) -> list[str]:
        """What makes ``new_record`` a different run."""
        # An option that is newer than the record had its default.
        defaults = _as_json(ExtractOptions())
        options, new_options = defaults | self.options, defaults | new_record.options
        if not (options["audio"] and options["encoding"] == "mp4"):
            del options["raw_audio"]  # It changes nothing.
        changes = [
            f"{name} was {_shown(old)} and is now {_shown(new)}"
            for name, old in options.items()
            if old != (new := new_options.get(name))
            # Raising and skipping write the same, so one may finish what the other began.
            and not (name == "on_error" and "keep" not in (old, new))
            and not (name in FUNCTIONS and without_code(old) == without_code(new))
        ] or self._changed_functions(new_record, "settings", "arguments, defaults or fields")
        if self.pixel_formats != new_record.pixel_formats and not changes:
            changes.append("its depth cameras were stored as 8-bit RGB, and are now metres")
        if self.manifest["fingerprint"] != new_record.manifest["fingerprint"]:
            before, now = self.manifest["rows"], new_record.manifest["rows"]
            counts = f"it had {before:,} rows and now has {now:,}"
            changes.append(
                f"the manifest changed ({'its rows differ' if before == now else counts})"
            )
        if self.backend and new_record.backend and self.backend != new_record.backend:
            changes.append(f"backend was {self.backend} and is now {new_record.backend}")
        return changes

    def _changed_functions(self, new_record: RunRecord, digest: str, what: str) -> list[str]:
        return [
            f"{name} {self.options[name]} now has other {what}"
            for name, old in self.functions.items()
            if name in new_record.functions and old[digest] != new_record.functions[name][digest]
        ]


def recorded_functions(options: ExtractOptions) -> dict[str, dict[str, str]]:
    functions = options.sample, options.bound_transform
    found = dict(zip(FUNCTIONS, map(fingerprints_of, functions), strict=True))
    return {name: digests for name, digests in found.items() if digests}


def recorded_options(options: ExtractOptions) -> dict[str, Any]:
    """The options that change the result, as JSON."""
    values, defaults = _as_json(options), _as_json(ExtractOptions())
    return {k: v for k, v in values.items() if k in _ALWAYS_RECORDED or v != defaults[k]}


def _as_json(options: ExtractOptions) -> dict[str, Any]:
    values = {name: value for name, value in options if options.declared(name)["recorded"]}
    values["encoding"] = options.chosen_encoding
    is_usual = options.quality == USUAL_QUALITY
    values["quality"] = None if is_usual and options.chosen_encoding != "jpeg" else options.quality
    values["device"] = options.device.partition(":")[0]  # Any GPU may carry on.
    values["root"] = options.root and redact(options.root)
    values["proxies"] = options.proxies and redact(options.proxies)
    values["uri_template"] = options.uri_template and redact(options.uri_template)
    values["transform"] = options.bound_transform
    recorded: dict[str, Any] = json.loads(json.dumps(values, default=name_of))
    return recorded


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)
