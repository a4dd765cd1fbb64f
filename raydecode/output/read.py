"""Reads an extraction's parts back as tensors."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from raydecode import formats
from raydecode.errors import RunError
from raydecode.options.models import Encoding
from raydecode.output import layout, receipts, run
from raydecode.output.encodings import decoded
from raydecode.output.run import RunRecord
from raydecode.storage.folder import Folder

_log = logging.getLogger("raydecode")


@dataclass(frozen=True)
class Part:
    folder: Folder
    name: str
    size: int
    pixel_columns: list[str]
    encoding: Encoding

    def tables(self) -> Iterator[pa.Table]:
        """One for each row group."""
        for table in formats.row_groups(self.folder.read(self.name), f"{self.folder}/{self.name}"):
            yield decoded(table.replace_schema_metadata(), self.pixel_columns, self.encoding)


def parts_in(folder: Folder, *, allow_incomplete: bool) -> list[Part]:
    """The parts that count, in order."""
    record = RunRecord.load(folder)
    if record is None or record.deleting:
        raise RunError(f"{folder} holds no extraction: it has no {layout.RECORD}")
    if record.complete and run.matches_totals(folder, record):
        sizes = {name: size for name, size in folder.sizes().items() if layout.PART.fullmatch(name)}
    else:
        done = run.intact(folder, receipts.latest(folder, record.run))
        units = record.plan["units"] if record.plan else None
        if len(done) != units:
            state = f"{len(done):,} of its {units:,} units are there" if units else "it has no plan"
            problem = f"the run in {folder} is incomplete: {state}"
            if not allow_incomplete:
                raise RunError(
                    f"{problem}. Run the same command again to finish it, or read what is there "
                    "with allow_incomplete=True"
                )
            _log.warning("Reading what is there, but %s", problem)
        sizes = {name: size for each in done.values() for name, size in each.all_parts.items()}
    encoding = record.options["encoding"]
    return [Part(folder, *part, record.pixel_columns, encoding) for part in sorted(sizes.items())]
