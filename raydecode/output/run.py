"""Starts, continues and finishes the run in a folder."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from raydecode import formats
from raydecode.errors import RunError
from raydecode.output import layout, receipts
from raydecode.output.receipts import Receipt
from raydecode.output.record import RunRecord
from raydecode.storage.folder import Folder

_log = logging.getLogger("raydecode")


def start(folder: Folder, wanted: RunRecord, *, overwrite: bool) -> RunRecord:
    """The record of the run to carry on: the folder's if it is the same run, else a new one."""
    found = _record_to_replace(folder) if overwrite else RunRecord.load(folder)
    # A run that never got as far as a plan has nothing to lose.
    is_void = found and (found.deleting or (not found.plan and found.changes_in(wanted)))
    if overwrite or is_void:
        _delete_run(folder, found)
        found = None
    elif found is None and any(map(layout.PART.fullmatch, folder.sizes())):
        found = RunRecord.load(folder)
        if found is None:
            raise RunError(
                f"{folder} holds parts of a run, but not its {layout.RECORD}; use another folder, "
                "or --overwrite to delete them"
            )
    if found is None and wanted.save(folder, only_if_new=True):
        others = [name for name in folder.sizes() if not name.startswith(("_", "."))]
        if others := [name for name in others if not layout.PART.fullmatch(name)]:
            _log.warning(
                "%s also holds %s, which Parquet readers will take for a part", folder, others[0]
            )
        return wanted
    found = found or RunRecord.load(folder) or wanted
    refuse_changes(folder, found, wanted)
    for doubt in found.doubts_about(wanted):
        _log.warning("Carrying on in %s, but %s. If that matters, use --overwrite", folder, doubt)
    return found


def refuse_changes(folder: Folder, found: RunRecord, wanted: RunRecord) -> None:
    if changes := found.changes_in(wanted):
        raise RunError(
            f"{folder} holds a different run: {'; '.join(changes)}. Use another folder, or "
            "--overwrite to replace it"
        )


def confirm(folder: Folder, run: str) -> None:
    """Raise unless the folder still belongs to this run."""
    found = RunRecord.load(folder)
    if found is None or found.deleting or found.run != run:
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
    record.totals = receipts.totals(done.values())
    if not record.totals["errors"]:
        folder.write(layout.NO_ERRORS, formats.to_parquet(no_errors, layout.FORMAT))
    folder.delete(name for name in files if _is_superseded(name, done))
    record.complete = True
    record.save(folder)


def intact(folder: Folder, done: Mapping[str, Receipt]) -> dict[str, Receipt]:
    """The receipts whose files are all there and of the right size."""
    files = folder.sizes() | folder.sizes(layout.ERRORS)
    return {
        unit: receipt
        for unit, receipt in done.items()
        if receipt.all_parts.items() <= files.items() and receipt.files <= files.keys()
    }


def matches_totals(folder: Folder, record: RunRecord) -> bool:
    """Whether a complete run's parts are as it left them, going by their number and size."""
    sizes = [size for name, size in folder.sizes().items() if layout.PART.fullmatch(name)]
    totals = record.totals or {}
    if totals.get("errors") and not any(
        map(layout.ERROR_FILE.fullmatch, folder.sizes(layout.ERRORS))
    ):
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
    found = layout.PART.fullmatch(name) or layout.ERROR_FILE.fullmatch(name)
    if found is None:
        return False
    receipt = done.get(found["unit"])
    # A later attempt's file may be about to get its receipt from another run.
    return receipt is None or (
        name not in receipt.files and int(found["attempt"]) <= receipt.attempt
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
    folder.delete([layout.NO_ERRORS, layout.RECORD])
