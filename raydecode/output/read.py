"""Reads an extraction's parts back as tensors."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from raydecode import formats
from raydecode.errors import RunError
from raydecode.manifest.rows import ROW_ID
from raydecode.options.models import Encoding
from raydecode.output import layout, run
from raydecode.output.writers import Writer
from raydecode.reader.arrow import decoded, size_columns
from raydecode.storage.folder import Folder

_log = logging.getLogger("raydecode")


@dataclass(frozen=True)
class Part:
    folder: Folder
    name: str
    pixel_columns: list[str]
    encoding: Encoding
    writer: type[Writer]

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """One for each row group. Only the bytes of ``columns`` are fetched and decoded."""
        where, stored = f"{self.folder}/{self.name}", columns
        if columns is not None:
            pixels = [name for name in self.pixel_columns if name in columns]
            stored = [ROW_ID, *columns, *(size for name in pixels for size in size_columns(name))]
        try:
            with self.folder.open(self.name) as file:
                for table in self.writer.read(file, where, stored and list(dict.fromkeys(stored))):
                    bare = table.replace_schema_metadata()
                    table = decoded(bare, self.pixel_columns, self.encoding)
                    # Ray counts rows by asking for no column, but drops a table that has none.
                    yield table if columns is None else table.select(columns or [ROW_ID])
        except FileNotFoundError:
            raise formats.Damaged(f"{where} is missing") from None


def parts_in(folder: Folder, *, allow_incomplete: bool) -> list[Part]:
    """The committed parts, in order."""
    record = run.existing(folder)
    if record.complete and run.matches_totals(folder, record):
        names = list(filter(layout.PART.fullmatch, folder.sizes()))
    else:
        done = run.finished_units(folder, record)
        units = record.plan["units"] if record.plan else None
        if len(done) != units:
            state = f"{len(done):,} of its {units:,} units are there" if units else "it has no plan"
            problem = f"the run in {folder} is incomplete: {state}"
            if not allow_incomplete:
                raise RunError(
                    f"{problem}. `raydecode resume` or the same call finishes it, or read what is "
                    "there with allow_incomplete=True"
                )
            _log.warning("Reading what is there, but %s", problem)
        names = [name for receipt in done.values() for name in receipt.all_parts]
    encoding, writer = record.options["encoding"], layout.writer_for(record.options)
    return [Part(folder, name, record.pixel_columns, encoding, writer) for name in sorted(names)]
