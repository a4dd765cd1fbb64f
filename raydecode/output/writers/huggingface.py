"""Parquet parts whose pixels Hugging Face's `datasets` opens as images or videos."""

import json
from collections.abc import Iterator, Sequence
from typing import IO

import pyarrow as pa

from raydecode.output.writers import Destination, with_files
from raydecode.output.writers.parquet import ParquetWriter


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
