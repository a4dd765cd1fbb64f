"""The run record, ``_run.json``: starting, resuming, overwriting and finishing a run."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypedDict

import pyarrow as pa

from raydecode import __version__, formats
from raydecode.errors import RunError
from raydecode.options.models import ExtractOptions
from raydecode.output import dataset_card, layout, receipts
from raydecode.output.callables import fingerprints_of, name_of, without_state
from raydecode.output.receipts import Receipt
from raydecode.storage.folder import Folder
from raydecode.storage.urls import redact

_REQUIRED = (
    *("run", "options", "manifest", "pixel_columns", "backend", "plan", "totals", "complete"),
    *("deleting", "raydecode"),
)
FUNCTIONS = ("sample", "transform")
_ALWAYS_RECORDED = (
    *("columns", "root", "sample", "tolerance", "size", "crop", "random_crop", "random_flip"),
    *("transform", "seed", "keep_columns", "on_error", "device", "episodes", "cameras"),
    *("delta_timestamps", "encoding", "quality"),
)
"""Version 0.1's options. Later ones are recorded only if set, so that it can resume other runs."""

_log = logging.getLogger("raydecode")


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
    """What else `raydecode.output.resume` needs. Older runs have none."""
    video_counts: dict[str, Any] | None = None
    """The videos by outcome, beside ``totals``. Older runs have none."""
    replaced: list[Replacement] = field(default_factory=list)
    pixel_formats: dict[str, str] = field(default_factory=dict)
    """Of the pixel columns that aren't rgb24."""
    appended: dict[str, int] = field(default_factory=dict)
    """The ``rows_added``, ``rows_removed`` and ``rows_changed`` of the last append."""

    @staticmethod
    def load(folder: Folder) -> RunRecord | None:
        stored = folder.read_json(layout.RECORD)
        if stored is None:
            return None
        return formats.restored(RunRecord, stored, _REQUIRED, f"{folder}/{layout.RECORD}")

    def save(self, folder: Folder, *, only_if_new: bool = False) -> bool:
        stored = {**formats.header(formats.RUN_FORMAT), **asdict(self)}
        return folder.write_json(layout.RECORD, stored, only_if_new=only_if_new)

    def changes_in(self, new_record: RunRecord) -> list[str]:
        """What makes ``new_record`` a different run."""
        # An option that is newer than the record had its default.
        defaults = _as_json(ExtractOptions())
        options, new_options = defaults | self.options, defaults | new_record.options
        changes = [
            f"{name} was {_shown(old)} and is now {_shown(new)}"
            for name, old in options.items()
            if old != (new := new_options.get(name))
            # Raising and skipping write the same, so one may finish what the other began.
            and not (name == "on_error" and "keep" not in (old, new))
            and not (name in FUNCTIONS and without_state(old) == without_state(new))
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

    def possible_changes_in(self, new_record: RunRecord) -> list[str]:
        """What may make ``new_record`` a different run, given that nothing surely does."""
        return [
            f"{name} was {self.options[name]} and is now {new_record.options[name]}"
            for name in FUNCTIONS
            if self.options[name] != new_record.options[name]
        ] or self._changed_functions(new_record, "state", "closure variables or private fields")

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
    values["quality"] = options.quality if options.chosen_encoding == "jpeg" else None
    values["device"] = options.device.partition(":")[0]  # Any GPU may carry on.
    values["root"] = options.root and redact(options.root)
    values["proxies"] = options.proxies and redact(options.proxies)
    values["uri_template"] = options.uri_template and redact(options.uri_template)
    values["transform"] = options.bound_transform
    recorded: dict[str, Any] = json.loads(json.dumps(values, default=name_of))
    return recorded


def _shown(value: object) -> str:
    return "unset" if value is None else str(value)


def start(folder: Folder, new_record: RunRecord, *, overwrite: bool) -> RunRecord:
    """The record of the run to carry on: the folder's if it is the same run, else a new one."""
    old_record = _record_to_replace(folder) if overwrite else RunRecord.load(folder)
    is_discarded = old_record and (
        old_record.deleting or (old_record.changes_in(new_record) and _is_empty(folder, old_record))
    )
    if overwrite or is_discarded:
        _delete_run(folder, old_record)
        old_record = None
    elif old_record is None and any(map(layout.PART.fullmatch, folder.sizes())):
        old_record = RunRecord.load(folder)
        if old_record is None:
            raise RunError(
                f"{folder} holds parts of a run, but not its {layout.RECORD}; use another folder, "
                "or --overwrite to delete them"
            )
    own_files = set(layout.writer_for(new_record.options).own_files)
    if old_record is None and own_files and (taken := own_files & folder.sizes().keys()):
        raise RunError(f"{folder} has a {min(taken)}, which this would replace; use another folder")
    if old_record is None and new_record.save(folder, only_if_new=True):
        others = [name for name in folder.sizes() if not name.startswith(("_", "."))]
        if others := [name for name in others if not layout.PART.fullmatch(name)]:
            _log.warning(
                "%s also holds %s, which Parquet readers will take for a part", folder, others[0]
            )
        return new_record
    old_record = old_record or RunRecord.load(folder) or new_record
    refuse_changes(folder, old_record, new_record)
    for change in old_record.possible_changes_in(new_record):
        _log.warning("Carrying on in %s, but %s. If that matters, use --overwrite", folder, change)
    return replace(old_record, invocation=new_record.invocation)


def _is_empty(folder: Folder, record: RunRecord) -> bool:
    """Whether a run has no sample to lose."""
    if any(map(layout.PART.fullmatch, folder.sizes())):
        return False
    return not any(receipt.samples for receipt in receipts.latest(folder, record.run).values())


def existing(folder: Folder) -> RunRecord:
    record = RunRecord.load(folder)
    if record is None or record.deleting:
        raise RunError(f"{folder} holds no extraction: it has no {layout.RECORD}")
    return record


def refuse_changes(folder: Folder, old_record: RunRecord, new_record: RunRecord) -> None:
    if changes := old_record.changes_in(new_record):
        if old_record.manifest["fingerprint"] != new_record.manifest["fingerprint"]:
            _log.warning("To do just the manifest's new rows, and whatever is left, add --append")
        raise RunError(
            f"{folder} holds a different run: {'; '.join(changes)}. Use another folder, or "
            "--overwrite to replace it"
        )


def confirm(folder: Folder, run: str) -> None:
    """Raise unless the folder still belongs to this run."""
    old_record = RunRecord.load(folder)
    if old_record is None or old_record.deleting or old_record.run != run:
        raise RunError(f"{folder} was deleted or overwritten by another run while this one ran")


def update(folder: Folder, record: RunRecord) -> None:
    confirm(folder, record.run)
    record.save(folder)


def finish(
    folder: Folder, record: RunRecord, done: Mapping[str, Receipt], no_errors: pa.Table
) -> None:
    """Delete what no receipt lists, and mark the run complete. Every unit must be done."""
    confirm(folder, record.run)
    files = folder.sizes() | folder.sizes(layout.ERRORS)
    if not any(receipt.errors for receipt in done.values()):
        folder.write(layout.NO_ERRORS, formats.to_parquet(no_errors, formats.RUN_FORMAT))
    writer = layout.writer_for(record.options)
    parts = sorted(name for receipt in done.values() for name in receipt.parts)
    if (folder.read(dataset_card.NAME) or dataset_card.HEADING).startswith(dataset_card.HEADING):
        schema = None if writer.own_files else _schema_of(folder, done)
        card = dataset_card.card_for(schema, writer.data_files, (record.run, parts))
        folder.write(dataset_card.NAME, card)
    writer.finish(folder, parts)
    folder.delete(name for name in files if _is_superseded(name, done))
    record.replaced = [each | {"attempt": 0} for each in record.replaced]
    record.complete = True
    record.save(folder)


def _schema_of(folder: Folder, done: Mapping[str, Receipt]) -> pa.Schema | None:
    for name in (name for receipt in done.values() for name in receipt.parts):
        if name.endswith(".parquet"):
            with folder.open(name) as file:
                return formats.schema_of(file, f"{folder}/{name}")
    return None


def intact(folder: Folder, done: Mapping[str, Receipt]) -> dict[str, Receipt]:
    """The receipts whose files are all there and of the right size."""
    files = folder.sizes() | folder.sizes(layout.ERRORS)
    return {
        unit: receipt
        for unit, receipt in done.items()
        if receipt.all_parts.items() <= files.items() and receipt.files <= files.keys()
    }


def finished_units(folder: Folder, record: RunRecord) -> dict[str, Receipt]:
    """The receipts of the units whose files can be read."""
    done = intact(folder, receipts.latest(folder, record.run))
    stale = outdated(record, done)
    return {unit: receipt for unit, receipt in done.items() if unit not in stale}


def outdated(record: RunRecord, done: Mapping[str, Receipt]) -> set[str]:
    """The units that still hold samples of a file that other units are to read anew."""
    return {
        each["unit"]
        for each in record.replaced
        if each["unit"] in done and done[each["unit"]].attempt < each["attempt"]
    }


def matches_totals(folder: Folder, record: RunRecord) -> bool:
    """Whether a complete run's parts are as it left them, going by their number and size."""
    sizes = [size for name, size in folder.sizes().items() if layout.PART.fullmatch(name)]
    totals = record.totals or {}
    own_files = layout.writer_for(record.options).own_files
    if sizes and own_files and not folder.sizes().keys() >= set(own_files):
        return False
    error_files = folder.sizes(layout.ERRORS) if totals.get("errors") else None
    if error_files is not None and not any(map(layout.ERROR_FILE.fullmatch, error_files)):
        return False
    return (len(sizes), sum(sizes)) == (totals.get("parts"), totals.get("bytes_written"))


def half_retried(folder: Folder, done: Mapping[str, Receipt]) -> set[str]:
    """The units whose retry was cut off after it had published a file. They must be finished."""
    names = folder.sizes() | folder.sizes(layout.ERRORS)
    files = filter(
        None, (layout.PART.fullmatch(n) or layout.ERROR_FILE.fullmatch(n) for n in names)
    )
    return {
        file["unit"]
        for file in files
        if (receipt := done.get(file["unit"])) and int(file["attempt"]) > receipt.attempt
    }


def _record_to_replace(folder: Folder) -> RunRecord | None:
    try:
        return RunRecord.load(folder)
    except RunError:
        if any(map(layout.PLAN_FILE.fullmatch, folder.sizes(layout.PLAN))):
            return None  # It is ours, though damaged.
        raise


def _is_superseded(name: str, done: Mapping[str, Receipt]) -> bool:
    match = layout.PART.fullmatch(name) or layout.ERROR_FILE.fullmatch(name)
    if match is None:
        return False
    receipt = done.get(match["unit"])
    # A later attempt's file may be about to get its receipt from another run.
    return receipt is None or (
        name not in receipt.files and int(match["attempt"]) <= receipt.attempt
    )


def _delete_run(folder: Folder, record: RunRecord | None) -> None:
    if record:
        replace(record, complete=False, deleting=True).save(folder)
    for inside, pattern in (
        (layout.DONE, layout.RECEIPT),
        ("", layout.PART),
        (layout.ERRORS, layout.ERROR_FILE),
        (layout.PLAN, layout.PLAN_FILE),
    ):
        folder.delete(filter(pattern.fullmatch, folder.sizes(inside)))
    if record:
        layout.writer_for(record.options).delete(folder)
    if (folder.read(dataset_card.NAME) or b"").startswith(dataset_card.HEADING):
        folder.delete([dataset_card.NAME])
    folder.delete([layout.NO_ERRORS, layout.RECORD])
