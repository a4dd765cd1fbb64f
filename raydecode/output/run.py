"""Starts, resumes, overwrites and finishes a run in its folder."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pyarrow as pa

from raydecode.errors import RunError, logger
from raydecode.options.models import ExtractOptions
from raydecode.output import dataset_card, layout, ledger, receipts
from raydecode.output.code.callables import without_code
from raydecode.output.code.code_digest import code_change
from raydecode.output.ledger import Ledger
from raydecode.output.migrations import adopt, upgraded
from raydecode.output.receipts import Receipt
from raydecode.output.record import FUNCTIONS, REVISION_FILE, RunRecord
from raydecode.reader.columns.optional import MEDIA
from raydecode.storage import versioned
from raydecode.storage.folder import Folder


class Action(enum.Enum):
    """What a call must do with its folder."""

    START = enum.auto()
    REPLACE = enum.auto()
    """Delete the folder's run, and start."""
    RESUME = enum.auto()
    APPEND = enum.auto()
    """Fit the plan to another manifest, and resume."""


def decide(
    stored: RunRecord | None,
    requested: RunRecord,
    options: ExtractOptions,
    has_samples: Callable[[RunRecord], bool],
    folder: object,
) -> Action:
    """Whether a call starts, replaces, resumes or appends to a run. It changes nothing.

    ``stored`` is the folder's record, and ``requested`` is the one that this call would write. A
    different run that has no samples is replaced, as nothing is lost. ``folder`` is for messages.

    Raises:
        RunError: The folder holds samples of a different run, or of other code.
    """
    if options.overwrite or (stored and stored.deleting):
        return Action.REPLACE
    if stored is None:
        return Action.START
    stored = upgraded(stored, requested)
    with_its_manifest = replace(requested, manifest=stored.manifest)
    appends = options.append and stored.plan and not stored.changes_in(with_its_manifest)
    requested, edits = with_its_manifest if appends else requested, _code_changes(stored, requested)
    if (edits or stored.changes_in(requested)) and not has_samples(stored):
        return Action.REPLACE
    refuse_changes(folder, stored, requested)
    if edits and not options.allow_changed_code:
        raise RunError(
            f"{folder} holds the results of other code: {'; '.join(edits)}. Use another folder, "
            "--overwrite to replace them, or --allow-changed-code to keep them and carry on"
        )
    return Action.APPEND if appends else Action.RESUME


def start(
    folder: Folder, requested: RunRecord, options: ExtractOptions
) -> tuple[RunRecord, Action]:
    """Does what `decide` says. Gives the record to carry on with, old or new, and the action."""
    stored = _record_to_replace(folder) if options.overwrite else RunRecord.load(folder)
    action = decide(stored, requested, options, partial(has_samples, folder), folder)
    if stored is None or action is Action.REPLACE:
        if _begin(folder, stored, requested, action):
            return requested, action
        # Another run has just begun here, and is joined only if it is the same.
        stored, options = existing(folder), options.model_copy(update={"overwrite": False})
        action = decide(stored, requested, options, lambda _: True, folder)
    record = replace(
        stored,
        options=stored.options | {name: requested.options[name] for name in FUNCTIONS},
        functions=requested.functions,
        invocation=requested.invocation,
    )
    if _code_changes(stored, requested):
        record.save(folder)
    if not record.complete:
        adopt(folder, record)
    elif Ledger(folder).last_attempts or _lacks_card(folder, record):
        record.complete = False  # Finishing it again deletes leftovers, and writes the card.
    return record, action


def _begin(folder: Folder, stored: RunRecord | None, requested: RunRecord, action: Action) -> bool:
    """Makes room for a new run, and saves its record. False if another run's came first."""
    own_files = set(layout.writer_for(requested.options).own_files)
    if action is Action.REPLACE:
        adopt(folder, stored)
        if edited := list(filter(Ledger(folder).is_edited, own_files)):
            raise RunError(
                f"{folder} has a {edited[0]} with contents that aren't raydecode's, which this "
                "would replace; move it away, or use another folder"
            )
        _delete_run(folder, stored)
    elif parts := list(filter(layout.PART.fullmatch, folder.sizes())):
        if RunRecord.load(folder):
            return False
        raise RunError(
            f"{folder} holds parts of a run, such as {parts[0]}, but not its {layout.RECORD}; "
            "use another folder, or --overwrite to delete those that raydecode has a record of"
        )
    if own_files and (taken := own_files & folder.sizes().keys()):
        raise RunError(f"{folder} has a {min(taken)}, which this would replace; use another folder")
    if not requested.save(folder, only_if_new=True):
        return False
    if others := [name for name in folder.sizes() if not name.startswith(("_", "."))]:
        logger.warning(
            "%s also holds %s, which Parquet readers will take for a part", folder, others[0]
        )
    return True


def _lacks_card(folder: Folder, record: RunRecord) -> bool:
    return "format" in record.options and dataset_card.NAME not in folder.sizes()


def _code_changes(old_record: RunRecord, new_record: RunRecord) -> list[str]:
    """How the sampler's or the transform's code differs between the records, in words."""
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


def has_samples(folder: Folder, record: RunRecord) -> bool:
    """Whether the folder holds any part, or a receipt of this run that counts a sample."""
    if any(map(layout.PART.fullmatch, folder.sizes())):
        return True
    return any(receipt.samples for receipt in receipts.latest(folder, record.run).values())


def existing(folder: Folder) -> RunRecord:
    record = RunRecord.load(folder)
    if record is None or record.deleting:
        raise RunError(f"{folder} holds no extraction: it has no {layout.RECORD}")
    return record


def refuse_changes(folder: object, old_record: RunRecord, new_record: RunRecord) -> None:
    """Raises `RunError` if the records are of different runs, and says how they differ."""
    if changes := old_record.changes_in(new_record):
        if old_record.manifest["fingerprint"] != new_record.manifest["fingerprint"]:
            logger.warning("To do just the manifest's new rows, and whatever is left, add --append")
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
    """Saves the record, or raises if another run took the folder. It precedes any part."""
    confirm(folder, record.run, record.revision)
    adopt(folder, record)
    record.save(folder)


def finish(
    folder: Folder, record: RunRecord, done: Mapping[str, Receipt], no_errors: pa.Table
) -> None:
    """Ends a run whose units are all done, and marks its record complete.

    It writes the dataset card and the format's own files, and deletes those of our files that no
    receipt needs. ``no_errors`` is the empty table that is stored if nothing failed.
    """
    adopt(folder, record)
    written = Ledger(folder)
    confirm(folder, record.run, record.revision)  # After reading: it has no later append's file.
    writer, destination = layout.writer_for(record.options), record.destination_in(folder)
    longest = {name: receipt.longest_clip for receipt in done.values() for name in receipt.parts}
    parts = sorted(longest)
    if not any(receipt.errors for receipt in done.values()):
        if written.is_edited(layout.NO_ERRORS):
            ledger.keep_copy(folder, layout.NO_ERRORS)
        written.rewrite(
            layout.NO_ERRORS, bytes(versioned.to_parquet(no_errors, versioned.RUN_FORMAT))
        )
    if written.is_edited(dataset_card.NAME):
        logger.warning(
            "%s/%s is yours, and stays as it is. Hugging Face's datasets reads the folder anew "
            "only if that file changes",
            *(folder, dataset_card.NAME),
        )
    else:
        written.rewrite(dataset_card.NAME, writer.card(longest, destination, (record.run, parts)))
    writer.finish(destination, parts, written)
    live = {name: ledger.UNKNOWN_SIZE for receipt in done.values() for name in receipt.files}
    for media in _media(folder, record, parts):
        live |= dict.fromkeys(media["name"].to_pylist(), ledger.UNKNOWN_SIZE)
    live |= {name: size for receipt in done.values() for name, size in receipt.all_parts.items()}
    written.sweep(live, {unit: receipt.attempt for unit, receipt in done.items()})
    record.replaced = [each | {"attempt": 0} for each in record.replaced]
    record.complete = True
    record.save(folder)


def _media(folder: Folder, record: RunRecord, parts: list[str]) -> list[pa.Table]:
    writer, destination = layout.writer_for(record.options), record.destination_in(folder)
    return folder.each(lambda name: writer.media_of(name, destination), parts)


def intact(folder: Folder, done: Mapping[str, Receipt]) -> dict[str, Receipt]:
    """The receipts whose files are all there and of the right size."""
    files = folder.sizes() | folder.sizes(layout.ERRORS)
    return {
        unit: receipt
        for unit, receipt in done.items()
        if receipt.all_parts.items() <= files.items() and receipt.files <= files.keys()
    }


def forget(folder: Folder, record: RunRecord, lost: Iterable[Receipt]) -> None:
    """Deletes the receipts and parts of units that aren't `intact`, so that they start again."""
    if not (lost := list(lost)):
        return
    adopt(folder, record)
    Ledger(folder).restart([receipt.unit for receipt in lost])
    sizes = folder.sizes() | folder.sizes(layout.ERRORS)
    for receipt in lost:
        for name, size in receipt.all_parts.items():
            if name not in receipt.crcs and sizes.get(name, size) != size:
                ledger.keep_copy(folder, name)
        attempts = range(receipt.attempt + 1)
        folder.delete(layout.receipt_name(record.run, receipt.unit, n) for n in attempts)
        ledger.delete_committed(folder, receipt.files & sizes.keys(), receipt.crcs)


def rows_with_lost_images(
    folder: Folder, record: RunRecord, done: Mapping[str, Receipt]
) -> dict[str, dict[int, set[int]]]:
    """By `intact` unit and ``row_id``, the samples that name a file which is missing or empty."""
    units = {name: unit for unit, receipt in done.items() for name in receipt.media}
    sizes = folder.files_under(MEDIA) if units else {}
    lost: dict[str, dict[int, set[int]]] = {}
    for unit, media in zip(units.values(), _media(folder, record, list(units)), strict=True):
        for row_id, index, name in zip(*media.to_pydict().values(), strict=True):
            if not sizes.get(name):
                lost.setdefault(unit, {}).setdefault(row_id, set()).add(index)
    return lost


def finished_units(folder: Folder, record: RunRecord) -> dict[str, Receipt]:
    """The receipts of the units whose files can be read."""
    done = intact(folder, receipts.latest(folder, record.run))
    stale = outdated(record, done) | rows_with_lost_images(folder, record, done).keys()
    return {unit: receipt for unit, receipt in done.items() if unit not in stale}


def outdated(record: RunRecord, done: Mapping[str, Receipt]) -> set[str]:
    """The finished units that must run again, as an append changed their rows or a retry found
    one of their videos replaced."""
    revised = {unit for unit, each in done.items() if each.revision < record.revised.get(unit, 0)}
    return revised | {
        each["unit"]
        for each in record.replaced
        if each["unit"] in done and done[each["unit"]].attempt < each["attempt"]
    }


def complete_parts(folder: Folder, record: RunRecord) -> list[str] | None:
    """The parts of a complete run. None if it isn't complete, or has lost a file."""
    if not (record.complete and record.plan and record.totals):
        return None
    if record.totals["samples"]:
        own_files = layout.writer_for(record.options).own_files
        if own_files and not folder.sizes().keys() >= set(own_files):
            return None
    written = Ledger(folder)
    listed = written.sizes
    parts = {name: size for name, size in listed.items() if layout.PART.fullmatch(name)}
    totals = record.totals["parts"], record.totals["bytes_written"]
    if listed and not written.last_attempts and (len(parts), sum(parts.values())) == totals:
        sizes = ledger.sizes_around(folder, listed)
        if parts.items() <= sizes.items() and all(map(sizes.get, listed)):
            return list(parts)
    # The ledger only saves reading every receipt.
    done = finished_units(folder, record)
    if len(done) < record.plan["units"]:
        return None
    return [name for receipt in done.values() for name in receipt.all_parts]


def half_retried(folder: Folder, done: Mapping[str, Receipt]) -> set[str]:
    """The units whose retry was cut off after it had listed a file. They must be finished."""
    begun = Ledger(folder).last_attempts
    return {unit for unit, receipt in done.items() if begun.get(unit, 0) > receipt.attempt}


def _record_to_replace(folder: Folder) -> RunRecord | None:
    try:
        return RunRecord.load(folder)
    except RunError:
        if any(map(layout.PLAN_FILE.fullmatch, folder.sizes(layout.PLAN))):
            return None  # It is ours, though damaged.
        raise


def _delete_run(folder: Folder, record: RunRecord | None) -> None:
    if record:
        replace(record, complete=False, deleting=True).save(folder)
    names = [
        name
        for name in folder.sizes(layout.DONE) | folder.sizes(layout.PLAN)
        if any(kind.fullmatch(name) for kind in (layout.RECEIPT, layout.PLAN_FILE, REVISION_FILE))
    ]
    delete_bookkeeping(folder, record, names)
    Ledger(folder).clear()
    folder.delete([layout.RECORD])


def delete_bookkeeping(folder: Folder, record: RunRecord | None, names: list[str]) -> None:
    """Deletes those of these receipts and plan files that raydecode wrote."""
    ours = folder.each(lambda name: _is_bookkeeping(folder, record, name), names)
    folder.delete(itertools.compress(names, ours))


def _is_bookkeeping(folder: Folder, record: RunRecord | None, name: str) -> bool:
    """Whether a receipt or a plan file has the record's run in its name, or else our stamp."""
    if record and f"/{record.run}-" in name:
        return True
    with suppress(RunError, FileNotFoundError):
        if name.endswith(".json"):
            return (folder.read_json(name) or {}).get("format") == versioned.RUN_FORMAT
        with folder.open(name) as file:
            return b"raydecode.format" in versioned.key_values(file, name)
    return False
