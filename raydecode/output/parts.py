"""Buffers a work unit's samples into row groups, and writes those to parts."""

from __future__ import annotations

import hashlib
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from raydecode.errors import OptionError, StorageError
from raydecode.manifest import rows as names
from raydecode.options.models import ExtractOptions
from raydecode.output import layout, ledger
from raydecode.output.writers import Destination
from raydecode.reader.requests import WorkUnit
from raydecode.reader.samples import Batch, Outcome
from raydecode.reader.spec import JobSpec
from raydecode.reader.table import OutcomeBuffer, to_table
from raydecode.stats import Stats
from raydecode.storage.folder import Folder

GROUP_BYTES = 8 << 20
PART_BYTES = 256 << 20


@dataclass
class PartSeries:
    """Writes a unit's outcomes to parts, and begins another part whenever one is full.

    One series holds the good samples. Another may hold the failed ones, as nulls.
    """

    folder: Folder
    run: str
    spec: JobSpec
    unit: WorkUnit
    stats: Stats
    pixel_types: str | None
    revision: int = 0
    """The plan's. The same samples may have other columns in another."""
    holds_nulls: bool = False

    def __post_init__(self) -> None:
        self.published: dict[str, int] = {}
        self.crcs: dict[str, int] = {}
        self.media: dict[str, int] = {}
        self._buffer = OutcomeBuffer(self.spec, self.unit, GROUP_BYTES)
        self._part: _OpenPart | None = None
        announce = partial(ledger.announce, self.folder, self.unit.name, self.unit.attempt)
        self._destination = replace(destination_of(self.folder, self.spec), announce=announce)

    def add(self, outcome: Outcome) -> None:
        """Buffers an outcome. Writes each row group that fills, and publishes a full part."""
        for group in self._buffer.add(outcome):
            self._write(group)
            if self._part and self._part.nbytes >= PART_BYTES:
                began = time.perf_counter()
                self.publish()
                self.stats.write_seconds += time.perf_counter() - began

    def flush(self) -> None:
        """Encodes what is buffered, which leaves `publish` little to do but wait for storage."""
        if group := self._buffer.take():
            self._write(group)

    def _write(self, group: list[Outcome]) -> None:
        """Makes a table of the outcomes, checks its types against earlier ones, and writes it."""
        began, columns = time.perf_counter(), self.spec.pixel_columns
        table = to_table(self.spec, self.unit, group)
        fields, pixels = list(table.schema), {column.name for column in columns}
        is_tensor = columns[0].encoder and columns[0].encoder.encoding == "tensor"
        types = [_tensor_type(each.type) for each in fields if is_tensor and each.name in pixels]
        if isinstance(first := group[0], Batch):
            types += [
                f"{each.name}: {_result_type(each.type)}"
                for each in fields
                if each.name in first.results
            ]
        self.pixel_types = same_types(self.pixel_types, ", ".join(types) or None)
        self.write(table)
        self.stats.write_seconds += time.perf_counter() - began

    def write(self, table: pa.Table) -> None:
        self._part = self._part or _OpenPart(self._destination, self.spec, table.schema)
        self._part.write(table)

    def publish(self) -> None:
        """Completes the open part, if there is one, and makes it visible under its name."""
        if part := self._part:
            unit, content = self.unit, f"{self.holds_nulls} {part.content.hexdigest()}"
            content += f" {self.revision}" if self.revision else ""
            name = layout.part_name(self.run, unit.name, unit.attempt, content, part.suffix)
            self.published[name], self.crcs[name] = part.publish(name)
            self.media |= {name: part.media_bytes} if part.media_bytes else {}
            self._part = None

    def discard(self) -> None:
        if self._part:
            self._part.discard()


class _OpenPart:
    """A part that is being written. Nobody sees it until it is published."""

    def __init__(self, destination: Destination, spec: JobSpec, schema: pa.Schema) -> None:
        folder, kind = destination.folder, layout.writer_for(dict(spec.options))
        self.suffix = kind.suffix
        self.content = hashlib.sha256()
        """A digest of which samples it holds."""
        self._folder, self._announce = folder, destination.announce
        self._drafting, self._writing = ExitStack(), ExitStack()
        self._draft = self._drafting.enter_context(folder.draft())
        with folder.writing():
            writer = kind(self._draft.sink, schema, destination)
        self._writer = self._writing.enter_context(closing(writer))

    @property
    def nbytes(self) -> int:
        return int(self._draft.sink.tell())

    @property
    def media_bytes(self) -> int:
        return self._writer.media_bytes

    def write(self, table: pa.Table) -> None:
        for name in (names.ROW_ID, "sample_index"):
            self.content.update(table[name].to_numpy().tobytes())
        with self._folder.writing():
            self._writer.write(table)

    def publish(self, name: str) -> tuple[int, int]:
        """Closes the part, lists it in the ledger and publishes it. Gives its size and CRC-32."""
        with self._drafting:
            with self._folder.writing():
                self._writing.close()
            size, crc = self.nbytes, self._draft.crc32()
            self._announce({name: size}, {name: crc})
            self._draft.publish(name)
        return size, crc

    def discard(self) -> None:
        with self._drafting, suppress(OSError, StorageError):
            self._writing.close()


def destination_of(folder: Folder, spec: JobSpec) -> Destination:
    assert isinstance(spec.options, ExtractOptions)
    return Destination(
        folder, [each.name for each in spec.pixel_columns], spec.options.chosen_encoding
    )


def _result_type(kind: pa.DataType) -> str:
    return _tensor_type(kind) if isinstance(kind, pa.FixedShapeTensorType) else str(kind)


def _tensor_type(kind: pa.DataType) -> str:
    """Receipts store this, so it doesn't go by Arrow's spelling."""
    is_tensor = isinstance(kind, pa.FixedShapeTensorType)
    values, shape = (kind.value_type, kind.shape) if is_tensor else (kind, [])
    if not pa.types.is_primitive(values):
        return "ragged"
    return f"{np.dtype(values.to_pandas_dtype())}{shape}"


def same_types(known: str | None, found: str | None) -> str | None:
    """Whichever description of types is set. Raises `OptionError` if both are, and differ."""
    if known and found and known != found:
        raise OptionError(
            f"a folder needs the transform's results to have one shape and type, but it "
            f"gave {known} and {found}; mend it, and start over with --overwrite"
        )
    return known or found
