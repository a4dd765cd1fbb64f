"""Parquet parts with settings that suit pixels, plain or as Hugging Face's `datasets` has them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from raydecode.errors import ManifestError
from raydecode.output import dataset_card
from raydecode.output.writers import Destination, Writer, with_files
from raydecode.storage import versioned

_PAGE_BYTES = 1 << 20
_CHUNK_BYTES = 256 << 10
_HUGE_ROW = 16 << 20
_DICTIONARY_BYTES = 64 << 20
"""Room for a large value, such as a transcript, to be stored once in a row group."""


class ParquetWriter(Writer):
    """Each table becomes a row group."""

    suffix = ".parquet"

    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, destination: Destination):
        stamped = versioned.stamped(schema, versioned.RUN_FORMAT)
        pixel_columns = [name for name in destination.pixel_columns if name in schema.names]
        self._writer = pq.ParquetWriter(sink, stamped, **_settings(schema, pixel_columns))

    def write(self, table: pa.Table) -> None:
        if any(isinstance(kind, pa.FixedShapeTensorType) for kind in table.schema.types):
            # Arrow spends 8 bytes on each value of a chunk at once. Small chunks stay in the cache.
            rows = max(1, len(table) * _CHUNK_BYTES // table.nbytes)
            table = pa.Table.from_batches(table.to_batches(rows))
        self._writer.write_table(table, row_group_size=len(table))

    def close(self) -> None:
        try:
            self._writer.close()
        finally:
            self._writer.is_open = False  # Or its finalizer fails again on a full disk.

    @staticmethod
    def read(
        file: IO[bytes], where: str, columns: Sequence[str] | None, destination: Destination
    ) -> Iterator[pa.Table]:
        return versioned.row_groups(file, where, columns)

    @classmethod
    def card(
        cls, parts: Mapping[str, int | None], destination: Destination, contents: object
    ) -> bytes:
        folder, schema = destination.folder, None
        if name := next(iter(parts), None):
            with folder.open(name) as file:
                schema = versioned.schema_of(file, f"{folder}/{name}")
        return dataset_card.card_for("part-*", contents, dataset_card.tensor_features(schema))


def check_columns(schema: pa.Schema) -> None:
    """Of a manifest. Every format has its error files in Parquet."""
    for field in schema:
        if getattr(field.type, "extension_name", None) == "ray.data.arrow_pickled_object":
            raise ManifestError(
                f"the manifest's column {field.name!r} holds Python objects, which Parquet "
                "could store only as pickles; drop it, or turn it into plain values"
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
        paths = (f"{name}{inner}{end}" for inner in ("", ".list.element") for end in ("", ".bytes"))
        path = next(filter(leaves.__contains__, paths), name)
        is_tensor = isinstance(kind, pa.FixedShapeTensorType)
        # Parquet widens a byte to 32 bits. Split by byte, the zeros vanish at once.
        compression[path] = "lz4" if is_tensor else "none"
        if is_tensor and kind.value_type != pa.bool_():
            # A row is encoded whole, in 20 bytes a value, or in 15 by the slower deltas.
            is_huge = kind.storage_type.list_size > _HUGE_ROW and kind.value_type == pa.uint8()
            encodings[path] = "DELTA_BINARY_PACKED" if is_huge else "BYTE_STREAM_SPLIT"
        # A page can end only between two batches of values, and must stay under 2 GB.
        values_at_once = 1 << 16 if is_tensor else 1
    return {
        "use_dictionary": plain,
        "write_statistics": plain,
        "compression": compression,
        "column_encoding": encodings or None,
        "data_page_size": _PAGE_BYTES,
        "dictionary_pagesize_limit": _DICTIONARY_BYTES,
        "write_batch_size": values_at_once,
    }


def _leaves(schema: pa.Schema) -> list[str]:
    """The paths of the Parquet columns, which is what the writer's settings go by."""
    sink = pa.BufferOutputStream()
    pq.write_metadata(schema, sink)
    columns = pq.read_metadata(pa.BufferReader(sink.getvalue())).schema
    return [columns.column(number).path for number in range(len(columns))]


class HuggingFaceWriter(ParquetWriter):
    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, destination: Destination):
        self._names = [name for name in destination.pixel_columns if name in schema.names]
        feature = {"_type": "Video" if destination.encoding == "mp4" else "Image"}
        features = {}
        for name in self._names:
            field, kind = schema.field(name), _as_cells(pa.array([], pa.binary())).type
            is_list = pa.types.is_list(field.type)
            schema = schema.set(
                schema.get_field_index(name), field.with_type(pa.list_(kind) if is_list else kind)
            )
            features[name] = [feature] if is_list else feature
        schema = schema.with_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        super().__init__(sink, schema, destination)

    def write(self, table: pa.Table) -> None:
        for name in self._names:
            table = with_files(table, name, _as_cells)
        super().write(table)

    @staticmethod
    def read(
        file: IO[bytes], where: str, columns: Sequence[str] | None, destination: Destination
    ) -> Iterator[pa.Table]:
        for table in ParquetWriter.read(file, where, columns, destination):
            for name in filter(table.schema.names.__contains__, destination.pixel_columns):
                table = with_files(
                    table, name, lambda cells: cells.flatten()[0].cast(pa.large_binary())
                )
            yield table


def _as_cells(files: pa.Array) -> pa.Array:
    fields = [files.cast(pa.binary()), pa.nulls(len(files), pa.string())]
    return pa.StructArray.from_arrays(fields, ["bytes", "path"], mask=files.is_null())
