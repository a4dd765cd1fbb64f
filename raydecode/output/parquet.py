"""Writes one Parquet part."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raydecode import formats
from raydecode.errors import ManifestError
from raydecode.manifest.rows import ROW_ID
from raydecode.output.layout import FORMAT
from raydecode.storage.folder import Folder

_PAGE_BYTES = 1 << 20
_CHUNK_BYTES = 256 << 10


class PartWriter:
    """Each table becomes a row group. Nobody sees the part until it is published."""

    def __init__(self, folder: Folder, schema: pa.Schema, pixel_columns: Sequence[str]) -> None:
        self._folder = folder
        self._schema = schema
        self._content = hashlib.sha256()
        self._cleanup = ExitStack()
        self._draft = self._cleanup.enter_context(folder.draft())
        with folder.writing():
            self._writer = pq.ParquetWriter(
                self._draft.sink,
                formats.stamped(schema, FORMAT),
                **_settings(schema, pixel_columns),
            )

    @property
    def nbytes(self) -> int:
        return int(self._draft.sink.tell())

    @property
    def content(self) -> str:
        """A digest of which samples it holds."""
        return self._content.hexdigest()

    def write(self, table: pa.Table) -> None:
        for name in (ROW_ID, "sample_index"):
            self._content.update(table[name].to_numpy().tobytes())
        if any(isinstance(kind, pa.FixedShapeTensorType) for kind in table.schema.types):
            # Arrow spends 8 bytes on each value of a chunk at once. Small chunks stay in the cache.
            rows = max(1, len(table) * _CHUNK_BYTES // table.nbytes)
            table = pa.Table.from_batches(table.to_batches(rows))
        with self._folder.writing():
            self._writer.write_table(table, row_group_size=len(table))

    def publish(self, name: str) -> int:
        """Gives the part's size."""
        with self._folder.writing():
            self._writer.close()
        size = self.nbytes
        self._draft.publish(name)
        return size

    def close(self) -> None:
        with suppress(OSError):
            self._writer.close()
        self._writer.is_open = False
        self._cleanup.close()


def check_storable(schema: pa.Schema) -> None:
    for field in schema:
        if getattr(field.type, "extension_name", None) == "ray.data.arrow_pickled_object":
            raise ManifestError(
                f"the manifest's column {field.name!r} holds Python objects, which Parquet could "
                "store only as pickles; drop it, or turn it into plain values"
            )
        try:
            _leaves(pa.schema([field]))
        except pa.ArrowException as error:
            raise ManifestError(
                f"Parquet can't store the manifest's column {field.name!r}: {error}"
            ) from None


def _settings(schema: pa.Schema, pixel_columns: Sequence[str]) -> dict[str, Any]:
    """Dictionaries and statistics cost most of the time on pixels, and gain nothing."""
    plain = [f.name for f in schema if f.name not in pixel_columns and not f.type.num_fields]
    leaves = _leaves(schema)
    compression = dict.fromkeys(leaves, "zstd")
    encodings = {}
    values_at_once = 1024
    for name in pixel_columns:
        kind = schema.field(name).type
        path = name if name in leaves else f"{name}.list.element"
        is_tensor = isinstance(kind, pa.FixedShapeTensorType)
        # Parquet widens a byte to 32 bits. Split by byte, the zeros vanish at once.
        compression[path] = "lz4" if is_tensor else "none"
        if is_tensor and kind.value_type != pa.bool_():
            encodings[path] = "BYTE_STREAM_SPLIT"
        # A page can end only between two batches of values, and must stay under 2 GB.
        values_at_once = 1 << 16 if is_tensor else 1
    return {
        "use_dictionary": plain,
        "write_statistics": plain,
        "compression": compression,
        "column_encoding": encodings or None,
        "data_page_size": _PAGE_BYTES,
        "write_batch_size": values_at_once,
    }


def _leaves(schema: pa.Schema) -> list[str]:
    """The paths of the Parquet columns, which is what the writer's settings go by."""
    sink = pa.BufferOutputStream()
    pq.write_metadata(schema, sink)
    columns = pq.read_metadata(pa.BufferReader(sink.getvalue())).schema
    return [columns.column(number).path for number in range(len(columns))]
