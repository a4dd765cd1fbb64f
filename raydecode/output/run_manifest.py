"""The manifest as an extraction reads it: which columns, and the fingerprint in its record."""

from dataclasses import dataclass
from typing import Any

from raydecode.manifest import Manifest
from raydecode.manifest.fingerprint import Identity, identify
from raydecode.output.record import RunRecord
from raydecode.reader.spec import JobSpec

_ERROR_ROW_BYTES = 1024
"""What a row may carry, on average, that only the error files show."""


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


def for_run(whole: Manifest, spec: JobSpec, stored: RunRecord | None) -> RunManifest:
    """The manifest without the long columns that no part needs, or those that ``stored`` left out.

    The error files list whole rows, so a column that the parts lack is read if it is short.
    """
    needed = set(whole.select(spec.input_columns).schema.names)
    unused = [name for name in whole.schema.names if name not in needed]
    left_out, room = [], _ERROR_ROW_BYTES * whole.num_rows
    if stored and stored.plan:
        left_out = [name for name in stored.manifest.get("left_out", []) if name not in needed]
    elif unused:
        sizes = whole.column_bytes()
        for name in sorted(unused, key=sizes.__getitem__):
            if (room := room - sizes[name]) < 0:
                left_out.append(name)
    manifest = whole.select(set(whole.schema.names).difference(left_out))
    return RunManifest(manifest, identify(manifest), left_out)
