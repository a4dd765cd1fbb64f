"""Receipts, the commit records in ``_done/``: a work unit is done once its receipt exists.

A unit's files are those that its receipt lists. The first receipt for an attempt wins, and is
never changed.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from raydecode.errors import RunError
from raydecode.output import layout
from raydecode.storage import versioned
from raydecode.storage.folder import Folder

_REQUIRED = (
    *("unit", "attempt", "videos", "samples", "frames", "parts", "null_parts", "error_file"),
    *("errors", "first_error", "pixel_types"),
)


@dataclass(frozen=True)
class Receipt:
    """All that a unit has given, its earlier attempts included. A new field needs a default."""

    unit: str
    attempt: int
    videos: int
    samples: int = 0
    frames: int = 0
    parts: dict[str, int] = field(default_factory=dict)
    """Their sizes by name."""
    null_parts: dict[str, int] = field(default_factory=dict)
    """Likewise, the parts that hold failed samples as nulls. A retry replaces them."""
    error_file: str | None = None
    errors: dict[str, int] = field(default_factory=dict)
    """How many samples failed, by kind."""
    first_error: str | None = None
    pixel_types: str | None = None
    """The values and shape of each tensor column, as in ``uint8[224, 224, 3]``."""
    media: dict[str, int] = field(default_factory=dict)
    """By part, the bytes of the files that it refers to."""
    dropped: dict[str, dict[str, int]] = field(default_factory=dict)
    """How many samples were left out, by reason and ``row_id``: a retry may redo a row."""
    versions: list[dict[str, str]] = field(default_factory=list)
    """For each camera, by each `Version` that was read, a bitmap of the IDs of its rows."""
    revision: int = 0
    """That of the plan which this attempt followed."""
    longest_clip: int | None = None
    """No sample has more frames. Older receipts lack it."""
    crcs: dict[str, int] = field(default_factory=dict)
    """The CRC-32 of each of its files, by which an edit is noticed. Older receipts lack them."""

    @property
    def all_parts(self) -> dict[str, int]:
        return self.parts | self.null_parts

    @property
    def files(self) -> set[str]:
        return {*self.all_parts, *filter(None, [self.error_file])}


def commit(folder: Folder, run: str, receipt: Receipt) -> Receipt:
    """Gives the receipt that counts, which is another writer's if that came first."""
    name = layout.receipt_name(run, receipt.unit, receipt.attempt)
    stored = {**versioned.header(versioned.RUN_FORMAT), **asdict(receipt)}
    stored = {key: value for key, value in stored.items() if value or key in _REQUIRED}
    is_first = folder.write_json(name, stored, only_if_new=True)
    return receipt if is_first else read(folder, run, receipt.unit, receipt.attempt)


def latest(folder: Folder, run: str, known: Iterable[Receipt] = ()) -> dict[str, Receipt]:
    """Each finished unit's last receipt. Those that are ``known`` are not read again."""
    attempts: dict[str, int] = {}
    for name in folder.sizes(layout.DONE):
        if (match := layout.RECEIPT.fullmatch(name)) and match["run"] == run:
            attempts[match["unit"]] = max(int(match["attempt"]), attempts.get(match["unit"], 0))
    current = [receipt for receipt in known if attempts.get(receipt.unit) == receipt.attempt]
    receipts = {receipt.unit: receipt for receipt in current}
    unread = [unit for unit in attempts if unit not in receipts]
    found = folder.each(lambda unit: read(folder, run, unit, attempts[unit]), unread)
    return receipts | dict(zip(unread, found, strict=True))


def totals(receipts: Iterable[Receipt]) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    kinds: Counter[str] = Counter()
    dropped: Counter[str] = Counter()
    first_error = None
    for receipt in sorted(receipts, key=lambda receipt: receipt.unit):
        counts.update(videos=receipt.videos, samples=receipt.samples, frames=receipt.frames)
        counts.update(parts=len(receipt.all_parts), bytes_written=sum(receipt.all_parts.values()))
        counts.update(media_bytes=sum(receipt.media.values()))
        kinds.update(receipt.errors)
        dropped.update({reason: sum(rows.values()) for reason, rows in receipt.dropped.items()})
        first_error = first_error or receipt.first_error
    names = ("videos", "samples", "frames", "parts", "bytes_written")
    optional = {"media_bytes": counts["media_bytes"], "dropped": dict(+dropped)}
    return {name: counts[name] for name in names} | {
        **{name: value for name, value in optional.items() if value},
        "errors": kinds.total(),
        "errors_by_kind": dict(kinds.most_common()),
        "first_error": first_error,
    }


def read(folder: Folder, run: str, unit: str, attempt: int) -> Receipt:
    name = layout.receipt_name(run, unit, attempt)
    if (stored := folder.read_json(name)) is None:
        raise RunError(f"{folder}/{name} vanished; is another run overwriting this folder?")
    return versioned.restored(Receipt, stored, _REQUIRED, f"{folder}/{name}")
