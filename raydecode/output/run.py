"""Starts, resumes, overwrites and finishes a run in its folder."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from raydecode import formats
from raydecode.errors import RunError
from raydecode.output import dataset_card, layout, receipts
from raydecode.output.callables import without_code
from raydecode.output.code_digest import code_change
from raydecode.output.receipts import Receipt
from raydecode.output.record import FUNCTIONS, REVISION_FILE, RunRecord
from raydecode.storage.folder import Folder

_log = logging.getLogger("raydecode")


def start(
    folder: Folder, new_record: RunRecord, *, overwrite: bool, allow_changed_code: bool = False
) -> RunRecord:
    """The record of the run to carry on: the folder's if it is the same run, else a new one."""
    old_record = _record_to_replace(folder) if overwrite else RunRecord.load(folder)
    is_discarded = old_record and (
        old_record.deleting
        or (
            (old_record.changes_in(new_record) or _code_changes(old_record, new_record))
            and _is_empty(folder, old_record)
        )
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
    if (changes := _code_changes(old_record, new_record)) and not allow_changed_code:
        raise RunError(
            f"{folder} holds the results of other code: {'; '.join(changes)}. Use another folder, "
            "--overwrite to replace them, or --allow-changed-code to keep them and carry on"
        )
    record = replace(
        old_record,
        options=old_record.options | {name: new_record.options[name] for name in FUNCTIONS},
        functions=new_record.functions,
        invocation=new_record.invocation,
    )
    if changes:
        record.save(folder)
    return record


def _code_changes(old_record: RunRecord, new_record: RunRecord) -> list[str]:
    changes = []
    for name, new in new_record.functions.items():
        old, shown = old_record.functions.get(name, {}), new_record.options[name]
        if "code" in old:
            if change := code_change(old["code"], new["code"]):
                changes.append(f"{name} {without_code(shown)} {change}")
        elif old_record.options[name] != shown:
            changes.append(f"{name} was {old_record.options[name]} and is now {shown}")
        elif old.get("state", new["state"]) != new["state"]:
            changes.append(f"{name} {shown} now has other closure variables or private fields")
    return changes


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


def confirm(folder: Folder, run: str, revision: int = 0) -> None:
    """Raise unless the folder still belongs to this run, and has this revision of its plan."""
    old_record = RunRecord.load(folder)
    if old_record is None or old_record.deleting or old_record.run != run:
        raise RunError(f"{folder} was deleted or overwritten by another run while this one ran")
    if old_record.revision != revision:
        raise RunError(
            f"another append changed {folder} while this run was in it; when that has ended, run "
            "this again with --append"
        )


def update(folder: Folder, record: RunRecord) -> None:
    confirm(folder, record.run, record.revision)
    record.save(folder)


def finish(
    folder: Folder, record: RunRecord, done: Mapping[str, Receipt], no_errors: pa.Table
) -> None:
    """Delete what no receipt lists, and mark the run complete. Every unit must be done."""
    files = folder.sizes() | folder.sizes(layout.ERRORS)
    confirm(folder, record.run, record.revision)  # After listing: no later append's file is in it.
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
    """The units that still hold samples of a file that other units are to read anew, or rows
    that an append has changed."""
    revised = {unit for unit, each in done.items() if each.revision < record.revised.get(unit, 0)}
    return revised | {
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
        (layout.PLAN, REVISION_FILE),
    ):
        folder.delete(filter(pattern.fullmatch, folder.sizes(inside)))
    if record:
        layout.writer_for(record.options).delete(folder)
    if (folder.read(dataset_card.NAME) or b"").startswith(dataset_card.HEADING):
        folder.delete([dataset_card.NAME])
    folder.delete([layout.NO_ERRORS, layout.RECORD])
