"""Receipts: a unit is done when its receipt exists, and its files are those that it lists.

The first receipt for an attempt wins, and is never changed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from raydecode import formats
from raydecode.errors import RunError
from raydecode.output import layout
from raydecode.storage.folder import Folder


@dataclass(frozen=True)
class Receipt:
    """All that a unit has given, its earlier attempts included."""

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

    @property
    def all_parts(self) -> dict[str, int]:
        return self.parts | self.null_parts

    @property
    def files(self) -> set[str]:
        return {*self.all_parts, *filter(None, [self.error_file])}


def commit(folder: Folder, run: str, receipt: Receipt) -> Receipt:
    """Gives the receipt that counts, which is another writer's if that came first."""
    name = layout.receipt_name(run, receipt.unit, receipt.attempt)
    stored = {**formats.header(layout.FORMAT), **asdict(receipt)}
    return receipt if folder.write_json(name, stored, only_if_new=True) else _read(folder, name)


def latest(folder: Folder, run: str, known: Iterable[Receipt] = ()) -> dict[str, Receipt]:
    """Each finished unit's last receipt. Those that are ``known`` are not read again."""
    attempts: dict[str, int] = {}
    for name in folder.sizes(layout.DONE):
        if (found := layout.RECEIPT.fullmatch(name)) and found["run"] == run:
            attempts[found["unit"]] = max(int(found["attempt"]), attempts.get(found["unit"], 0))
    current = [receipt for receipt in known if attempts.get(receipt.unit) == receipt.attempt]
    receipts = {receipt.unit: receipt for receipt in current}
    unread = [
        layout.receipt_name(run, *item) for item in attempts.items() if item[0] not in receipts
    ]
    return receipts | {r.unit: r for r in folder.each(lambda name: _read(folder, name), unread)}


def totals(receipts: Iterable[Receipt]) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    kinds: Counter[str] = Counter()
    first_error = None
    for receipt in sorted(receipts, key=lambda receipt: receipt.unit):
        counts.update(videos=receipt.videos, samples=receipt.samples, frames=receipt.frames)
        counts.update(parts=len(receipt.all_parts), bytes_written=sum(receipt.all_parts.values()))
        kinds.update(receipt.errors)
        first_error = first_error or receipt.first_error
    return {
        **{
            name: counts[name] for name in ("videos", "samples", "frames", "parts", "bytes_written")
        },
        "errors": kinds.total(),
        "errors_by_kind": dict(kinds.most_common()),
        "first_error": first_error,
    }


def _read(folder: Folder, name: str) -> Receipt:
    stored = folder.read_json(name)
    if stored is None:
        raise RunError(f"{folder}/{name} vanished; is another run overwriting this folder?")
    return formats.restored(Receipt, stored, layout.FORMAT, f"{folder}/{name}")
