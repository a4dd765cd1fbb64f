"""The manifest as an extraction reads it: which columns, and the fingerprint in its record."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raydecode.manifest import Manifest
from raydecode.manifest.fingerprint import Identity, identify, released_fingerprints
from raydecode.output.plan import saved_units
from raydecode.output.record import RunRecord
from raydecode.output.signed_urls import has_rows_of
from raydecode.reader.spec import JobSpec
from raydecode.storage.folder import Folder

_ERROR_ROW_BYTES = 1024
"""What a row may carry, on average, that only the error files show."""

_log = logging.getLogger("raydecode")


@dataclass(frozen=True)
class RunManifest:
    manifest: Manifest
    identity: Identity
    left_out: list[str]
    """The columns that are never read."""

    @property
    def described(self) -> dict[str, Any]:
        """For the run record."""
        described = {"rows": self.manifest.num_rows, "fingerprint": self.identity.fingerprint}
        videos = self.manifest.table_videos
        optional = {"left_out": self.left_out, "tables": videos and videos.versions}
        return described | {name: value for name, value in optional.items() if value}


def for_new_run(whole: Manifest, spec: JobSpec) -> RunManifest:
    """The error files list whole rows, so a column that the parts lack is read if it is short."""
    needed = set(whole.select(spec.input_columns).schema.names)
    left_out, room = [], _ERROR_ROW_BYTES * whole.num_rows
    if unused := [name for name in whole.schema.names if name not in needed]:
        sizes = whole.column_bytes()
        for name in sorted(unused, key=sizes.__getitem__):
            if (room := room - sizes[name]) < 0:
                left_out.append(name)
    return _without(whole, left_out)


def as_planned(whole: Manifest, new: RunManifest, folder: Folder) -> RunManifest | None:
    """How the folder's run read these same files, if that is not how a new run reads them.

    Version 0.1 read every column, rounded some cells, and took signatures into the fingerprint.
    """
    record = RunRecord.load(folder)
    if not (record and record.plan) or record.deleting or record.manifest["rows"] != whole.num_rows:
        return None
    fingerprint, left_out = record.manifest["fingerprint"], record.manifest.get("left_out", [])
    if fingerprint == new.identity.fingerprint:
        return None
    found = new if left_out == new.left_out else _without(whole, left_out)
    plan = (saved_units(folder, record.plan_tag(n), n) for n in range(record.plan["buckets"]))
    if _has_fingerprint(found, fingerprint) or (
        found.identity.is_signed and has_rows_of(found.manifest, plan)
    ):
        return replace(found, identity=replace(found.identity, fingerprint=fingerprint))
    legacy = whole.reopen_as_legacy()
    if legacy and _has_fingerprint(found := _without(legacy, []), fingerprint):
        _log.warning(
            "This run's plan holds cells of the manifest that raydecode %s rounded, or left with "
            "their padding, and the rest of the run will have them too. --overwrite starts again "
            "with the right values",
            record.raydecode,
        )
        return replace(found, identity=replace(found.identity, fingerprint=fingerprint))
    return None


def for_appending(whole: Manifest, record: RunRecord) -> RunManifest:
    return _without(whole, record.manifest.get("left_out", []))


def _has_fingerprint(given: RunManifest, fingerprint: str) -> bool:
    return given.identity.fingerprint == fingerprint or (
        given.identity.is_signed and fingerprint in released_fingerprints(given.manifest)
    )


def _without(whole: Manifest, left_out: Sequence[str]) -> RunManifest:
    manifest = whole.select(set(whole.schema.names).difference(left_out))
    return RunManifest(manifest, identify(manifest), list(left_out))
