"""Gives a ledger to a folder of version 0.1, which kept none.

A file is taken as ours if a receipt or a part lists it, or if its contents prove it: the tag in the
name of a part or an error file is a digest of the run and of what the file holds.
"""

import hashlib
import re
import tempfile
from contextlib import suppress

import pyarrow as pa

from raydecode.errors import RunError
from raydecode.output import dataset_card, layout, ledger, receipts
from raydecode.output.record import RunRecord
from raydecode.output.writers import Destination, image_table
from raydecode.storage import versioned
from raydecode.storage.folder import Folder


def adopt(folder: Folder, record: RunRecord | None) -> None:
    """Does nothing if the folder has a ledger. With no record, only receipts tell."""
    if ledger.exists(folder):
        return
    sizes = folder.sizes() | folder.sizes(layout.ERRORS)
    listed: dict[str, int] = {}
    media: dict[str, int] = {}
    for found in filter(None, map(layout.RECEIPT.fullmatch, folder.sizes(layout.DONE))):
        with suppress(RunError):
            receipt = receipts.read(folder, found["run"], found["unit"], int(found["attempt"]))
            listed |= {name: sizes[name] for name in receipt.files & sizes.keys()}
            listed |= receipt.all_parts
            media |= receipt.media
    tables = []
    for name, size in sizes.items():
        match = layout.PART.fullmatch(name) or layout.ERROR_FILE.fullmatch(name)
        if match and (name in listed or (record and _is_tagged(folder, record, name))):
            files = {name: listed.get(name, size)}
            tables.append(ledger.entries(files, unit=match["unit"], attempt=int(match["attempt"])))
    if record:
        names = (name for table in tables for name in table["name"].to_pylist())
        parts = sorted(filter(layout.PART.fullmatch, names))
        tables += _of_the_whole_run(folder, record, parts, media)
    if any(tables):
        ledger.add(folder, pa.concat_tables(tables))


def _destination(folder: Folder, record: RunRecord) -> Destination:
    return Destination(folder, record.pixel_columns, record.options["encoding"])


def _is_tagged(folder: Folder, record: RunRecord, name: str) -> bool:
    content = hashlib.sha256()
    if name.startswith(layout.ERRORS):
        content.update(folder.read(name) or b"")
        return layout.tag(record.run, content.hexdigest()) in name
    columns, writer = ["row_id", "sample_index"], layout.writer_for(record.options)
    with suppress(RunError, KeyError, TypeError), folder.open(name) as file:
        for table in writer.read(file, name, columns, _destination(folder, record)):
            for column in columns:
                content.update(table[column].to_numpy().tobytes())
    contents = (f"{holds_nulls} {content.hexdigest()}" for holds_nulls in (False, True))
    return any(layout.tag(record.run, each) in name for each in contents)


def _of_the_whole_run(
    folder: Folder, record: RunRecord, parts: list[str], media: dict[str, int]
) -> list[pa.Table]:
    """The images, and the files that a run writes as it ends, if they are as it wrote them.

    ``media`` has the bytes of each part's images. If those differ, any one may have been edited.
    """
    writer, destination = layout.writer_for(record.options), _destination(folder, record)
    images: dict[str, list[str]] = {}
    for name in parts:
        with suppress(versioned.Damaged):
            images[name] = writer.media_of(name, destination)["name"].to_pylist()
    sizes = ledger.sizes_around(folder, (name for names in images.values() for name in names))
    tables = []
    for part, names in images.items():
        own = {name: sizes[name] for name in names if name in sizes}
        if part not in media or sum(own.values()) == media[part]:
            tables.append(ledger.entries(own))
    digests = {}
    if data := folder.read(layout.NO_ERRORS):
        with suppress(versioned.Damaged):
            if not len(versioned.from_parquet(data, layout.NO_ERRORS)):
                digests[layout.NO_ERRORS] = hashlib.sha256(data)
    if (card := folder.read(dataset_card.NAME)) and _is_released(card, folder, record, parts):
        digests[dataset_card.NAME] = hashlib.sha256(card)
    if writer.own_files and parts:
        with suppress(versioned.Damaged, ValueError), tempfile.TemporaryFile() as file:
            image_table.write(file, image_table.rows_of(folder, parts))
            file.seek(0)
            digests[image_table.NAME] = hashlib.file_digest(file, "sha256")
    for name, digest in digests.items():
        tables.append(ledger.entries({name: ledger.UNKNOWN_SIZE}, digest=digest.hexdigest()))
    return tables


def _is_released(card: bytes, folder: Folder, record: RunRecord, parts: list[str]) -> bool:
    """Whether it is the card that version 0.1 wrote, whatever its digest of the parts."""
    kind, schema = record.options.get("format"), None
    if parts and kind not in ("images", "webdataset"):
        with suppress(versioned.Damaged), folder.open(parts[0]) as file:
            schema = versioned.schema_of(file, parts[0])
    files: str | list[str] = [image_table.NAME, "images/**"] if kind == "images" else "part-*"
    cards = card, dataset_card.card_for(files, None, dataset_card.tensor_features(schema))
    return len({re.sub(rb"Extraction [0-9a-f]{12}", b"", each) for each in cards}) == 1
