"""Brings an extraction of version 0.1 up to date as it is opened. `stores.migrations` does indexes.

Nothing new is stored in the forms that are described here, and they can't change.
"""

import hashlib
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.errors import RunError, logger
from raydecode.manifest import Manifest
from raydecode.manifest.fingerprint import Cleaning, identify
from raydecode.manifest.rows import ROW_ID, URI, user_columns
from raydecode.manifest.schema import plain
from raydecode.manifest.secrets import (
    at_any_depth,
    changed_columns,
    replaced_urls,
    stored_rows,
    with_columns,
)
from raydecode.options.models import ExtractOptions
from raydecode.output import dataset_card, layout, ledger, receipts
from raydecode.output.plan import rows_with_ids, saved_units
from raydecode.output.record import RunRecord
from raydecode.output.writers import image_table
from raydecode.reader.requests import WorkUnit
from raydecode.sampling import Fps
from raydecode.storage import versioned
from raydecode.storage.folder import Folder
from raydecode.storage.secrets import without_secrets
from raydecode.video.limits import MAX_ROW_BYTES

_VERSION = "0.1.0"
_FORMER_DEFAULTS: dict[str, Any] = {"raw_audio": True, "tone_map": False}
"""A record that lacks one of these options was made with this value."""
_RELEASED_DIGEST = re.compile(r"\?[0-9a-f]{16}$")


def as_made(options: ExtractOptions, record: RunRecord) -> ExtractOptions:
    """The options, with the defaults that held when the folder was made."""
    known = options.model_fields_set | record.options.keys()
    former: dict[str, Any] = {k: v for k, v in _FORMER_DEFAULTS.items() if k not in known}
    if record.raydecode == _VERSION:
        former["max_row_bytes"] = options.max_row_bytes or MAX_ROW_BYTES
        if options.precision == "fast":
            former["backend"] = "pyav"  # With its own colours, and even where it is exact.
        if isinstance(options.sample, Fps) and options.sample.min_frames:
            former["sample"] = replace(options.sample, repeat=False)
    return options.model_copy(update=former)


def upgraded(record: RunRecord, requested: RunRecord) -> RunRecord:
    """The record with its options as they would be recorded today, by a call like ``requested``."""
    options = _FORMER_DEFAULTS | record.options
    if record.raydecode == _VERSION:
        if re.fullmatch(r"fps:.*min_frames=[\w=,]*\d", str(options["sample"])):
            options["sample"] += ",repeat=False"
        # It recorded no query. The fingerprint notices one that names other videos.
        for name in options.keys() & {"root", "proxies", "uri_template"}:
            if "://" in (now := requested.options.get(name) or "") and options[name]:
                is_same = now.partition("?")[0] == options[name].partition("?")[0]
                options[name] = now if is_same else options[name]
    return replace(record, options=options)


def has_planned(folder: Folder, record: RunRecord, manifest: Manifest) -> bool:
    """Whether version 0.1 planned this run from this manifest, though its fingerprint differs.

    That version took signatures into the fingerprint, rounded some cells, and left others padded.
    """
    is_candidate = record.raydecode == _VERSION and record.manifest["rows"] == manifest.num_rows
    if not (is_candidate and record.plan) or record.appended:
        return False
    if record.manifest["fingerprint"] in released_fingerprints(manifest):
        return True
    if manifest.table_videos:
        return False  # A plan doesn't say what bytes they had.
    names, restated, was_misread = [*manifest.schema.names, URI], as_stored_today(manifest), False
    for bucket in range(record.plan["buckets"]):
        if not (tables := [restated(unit) for unit in saved_units(folder, record.run, bucket)]):
            continue
        if user_columns(tables[0].schema) != manifest.schema.names:
            return False
        planned = pa.concat_tables(each.select([*names, ROW_ID]) for each in tables)
        row_ids, firsts = np.unique(planned[ROW_ID].to_numpy(), return_index=True)
        today = stored_rows(rows_with_ids(manifest.shards, row_ids, [*names, ROW_ID]))
        if len(today) < len(firsts):
            return False
        for old, new in zip(planned.take(firsts).columns, today.columns, strict=True):
            if not old.equals(new):
                pairs = zip(old.to_pylist(), new.to_pylist(), strict=True)
                misread = [(was, now) for was, now in pairs if repr(was) != repr(now)]
                if not all(itertools.starmap(_was_read_as, misread)):
                    return False
                was_misread |= bool(misread)
    if was_misread:
        logger.warning(
            "This run's plan holds cells of the manifest that raydecode 0.1 rounded, or left with "
            "their padding, and the rest of the run will have them too. --overwrite starts again "
            "with the right values"
        )
    return True


def _was_read_as(was: object, now: object) -> bool:
    """Whether version 0.1 could have made ``was`` of a cell that is ``now`` today."""
    if isinstance(was, str) and isinstance(now, str):
        return was.replace('"', "").strip() == now.replace('"', "").strip()
    with suppress(ValueError):  # Text that keeps every digit of a number, or of those in a list.
        if isinstance(now, str):
            return bool(
                was == (float(now.replace(",", ".")) if isinstance(was, float) else json.loads(now))
            )
    return False


def released_fingerprints(manifest: Manifest) -> Iterator[str]:
    """The fingerprints that version 0.1 gave, which left out fewer secrets, and at first none."""

    def unsigned(cells: pa.Array) -> pa.Array:
        texts = plain(cells)
        clean = replaced_urls(_url_in_fingerprint, texts)
        return cells if clean is texts else clean.cast(cells.type)

    cleanings: list[Cleaning] = [partial(changed_columns, clean=unsigned), lambda _: {}]
    for cleaning in cleanings:
        yield identify(manifest, cleaning, _url_in_record).fingerprint


def as_stored_today(manifest: Manifest) -> Callable[[WorkUnit], pa.Table]:
    """Gives a stored unit's rows as `redacted` would store them now, whichever version did.

    Version 0.1 stored a digest in place of a query, so the manifest must tell what that stood for.
    The digest covers a token. If that has changed, a URL is known only if its query is all secret.
    """

    @cache
    def known() -> dict[str, str]:
        found: dict[str, str] = {}

        def note(url: str) -> str:
            stored = found[_url_in_plan(url)] = without_secrets(url)
            if "?" in url and "?" not in stored:
                found[stored] = stored
            return url

        for table in (table for shard in manifest.shards for table in shard.read()):
            changed_columns(table, partial(at_any_depth, partial(replaced_urls, note)))
        return found

    def restated(url: str) -> str:
        if (bare := _RELEASED_DIGEST.sub("", url)) == url:
            return url
        return known().get(url) or known().get(bare, url)

    def rows_of(unit: WorkUnit) -> pa.Table:
        clean = partial(at_any_depth, partial(replaced_urls, restated))
        return stored_rows(with_columns(unit.rows, changed_columns(unit.rows, clean)))

    return rows_of


def adopt(folder: Folder, record: RunRecord | None) -> None:
    """Gives a ledger to a folder that has none. With no record, only its receipts tell its files.

    A file is taken as ours if a receipt or a part lists it, or if its contents prove it: the tag in
    the name of a part or an error file is a digest of the run and of what the file holds.
    """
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


def _is_tagged(folder: Folder, record: RunRecord, name: str) -> bool:
    content = hashlib.sha256()
    if name.startswith(layout.ERRORS):
        content.update(folder.read(name) or b"")
        return layout.tag(record.run, content.hexdigest()) in name
    columns, writer = ["row_id", "sample_index"], layout.writer_for(record.options)
    with suppress(RunError, KeyError, TypeError), folder.open(name) as file:
        for table in writer.read(file, name, columns, record.destination_in(folder)):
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
    writer, destination = layout.writer_for(record.options), record.destination_in(folder)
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


# How version 0.1 took secrets out of URLs.
_USER_INFO = re.compile(
    r"(https?://)[^/\s?]*@|(?<=://)[^/\s@]*:[^/\s]*@|(?<=://)[^/\s@:?\[]*:(?![0-9]*[/?]|:)[^\s@]*@",
    re.IGNORECASE,
)
_QUERY = re.compile(
    r"(https?://[^?\"\n]*?|://[^\s?'\"]*(?=\?\S*(?:sig|token|key|credential)\w*=))"
    r"\?(?=\S)(?:[^\s'\":]|[:'](?=[^\s,)]))*",
    re.IGNORECASE,
)
_URL = re.compile(r"\s*([a-z]+::)*[A-Za-z][A-Za-z0-9+.-]+://")
_SIGNATURE = re.compile(r"(?i)(x-[a-z]+-signature|signature|sig)=")
_SIGNING = re.compile(
    r"(?i)x-(amz|goog|oss)-|(signature|expires|awsaccesskeyid|googleaccessid|ossaccesskeyid"
    r"|security-token|policy|key-pair-id|hash-algorithm|sig|sv|ss|srt|sr|sp|st|se|si|sip|spr|sdd"
    r"|ses|scid|saoid|suoid|sduoid|skoid|sktid|skdutid|skt|ske|sks|skv)="
)


def _url_in_fingerprint(url: str) -> str:
    if not _URL.match(url):
        return url
    head, mark, query = url.partition("?")
    pairs = query.split("&")
    if any(map(_SIGNATURE.match, pairs)):
        query = "&".join(pair for pair in pairs if not _SIGNING.match(pair))
        mark = mark if query else ""
    return _USER_INFO.sub(r"\1", head + mark + query, count=1)


def _url_in_record(url: str) -> str:
    return _QUERY.sub(r"\1", _USER_INFO.sub(r"\1", url))


def _url_in_plan(url: str) -> str:
    if (bare := _url_in_record(url)) == url or "?" not in url:
        return bare
    return f"{bare}?{hashlib.sha256(_url_in_fingerprint(url).encode()).hexdigest()[:16]}"
