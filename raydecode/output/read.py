"""Reads an extraction's parts back as tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from raydecode.errors import RunError, logger
from raydecode.manifest.rows import ROW_ID
from raydecode.output import layout, run
from raydecode.output.record import RunRecord
from raydecode.output.writers import Destination, Writer
from raydecode.reader.columns.arrow import (
    decoded,
    in_batches,
    size_columns,
    tensor_column,
    with_clips_sound,
)
from raydecode.storage import versioned
from raydecode.storage.folder import Folder


@dataclass(frozen=True)
class Part:
    name: str
    destination: Destination
    writer: type[Writer]
    pixel_formats: Mapping[str, str] = field(default_factory=dict)
    audio: tuple[int, int] | None = None
    """The rate and the channels of its sound."""

    def stored(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The tables as they were given to the writer."""
        where = f"{self.destination.folder}/{self.name}"
        try:
            with self.destination.folder.open(self.name) as file:
                for table in self.writer.read(file, where, columns, self.destination):
                    yield table.replace_schema_metadata()
        except FileNotFoundError:
            raise versioned.Damaged(f"{where} is missing") from None

    def tables(
        self, columns: Sequence[str] | None = None, *, may_shrink: bool = False
    ) -> Iterator[pa.Table]:
        """A batch of rows at a time. Only the bytes of ``columns`` are fetched and decoded."""
        stored, pixel_columns = columns, self.destination.pixel_columns
        audio = self.audio if columns is None or "audio" in columns else None
        is_in_clips = audio and self.destination.encoding == "mp4"
        if columns is not None:
            clips = pixel_columns if is_in_clips else ()
            pixel_columns = [name for name in pixel_columns if name in columns]
            sizes = (size for name in pixel_columns for size in size_columns(name))
            stored = list(dict.fromkeys([ROW_ID, *columns, *sizes, *clips]))
        encoding, groups = self.destination.encoding, self.stored(stored)
        for table in (t for group in groups for t in in_batches(group, pixel_columns, encoding)):
            if audio and (at := table.schema.get_field_index("audio")) >= 0:
                sounds = [
                    cell.values.flatten().to_numpy().reshape(len(cell), -1)
                    if cell.is_valid
                    else None
                    for cell in table[at]
                ]
                table = table.set_column(at, "audio", tensor_column(sounds, None))
            elif audio and is_in_clips:
                table = with_clips_sound(table, self.destination.pixel_columns[0], *audio)
            table = decoded(table, pixel_columns, encoding, self.pixel_formats, may_shrink)
            # Ray counts rows by asking for no column, but drops a table that has none.
            yield table if columns is None else table.select(columns or [ROW_ID])


def part_of(folder: Folder, record: RunRecord, name: str) -> Part:
    options = record.options
    return Part(
        name,
        record.destination_in(folder),
        layout.writer_for(options),
        record.pixel_formats,
        (options["audio"], options.get("audio_channels", 1)) if options.get("audio") else None,
    )


def parts_in(folder: Folder, *, allow_incomplete: bool) -> list[Part]:
    """The committed parts, in order."""
    record = run.existing(folder)
    if (names := run.complete_parts(folder, record)) is None:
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
            logger.warning("Reading what is there, but %s", problem)
        names = [name for receipt in done.values() for name in receipt.all_parts]
    return [part_of(folder, record, name) for name in sorted(names)]
