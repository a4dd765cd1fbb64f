"""Arrow IPC files and streams, such as Feather and what Hugging Face's ``save_to_disk`` writes."""

from collections import Counter
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import pyarrow as pa

from raydecode.manifest.formats import Format, Piece, Scan, bytes_by_column, cells_from
from raydecode.manifest.inputs import InputFile, map_files
from raydecode.manifest.schema import ColumnRoles, unify
from raydecode.storage.urls import is_local


class Arrow(Format):
    generic_extensions = (".arrow", ".feather")

    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        def scan_file(file: InputFile) -> tuple[pa.Schema, int, Counter[str]]:
            schema, count, sizes = pa.schema([]), 0, Counter[str]()
            for table in _tables(file, columns):
                schema, count = table.schema, count + len(table)
                sizes.update(bytes_by_column(table))
            return schema, count, sizes

        schemas, counts, sizes = zip(*map_files(scan_file, files), strict=True)
        return Scan(
            unify(zip(files, schemas, strict=True)),
            [
                Piece(f, 0, n, partial(_tables, f, columns))
                for f, n in zip(files, counts, strict=True)
            ],
            column_bytes=sum(sizes, Counter[str]()).copy,
            cells={file.location: partial(_cells, file, columns) for file in files},
        )


def _tables(
    file: InputFile, columns: ColumnRoles, _needed: Collection[str] = ()
) -> Iterator[pa.Table]:
    with ExitStack() as stack:
        source = stack.enter_context(file.open())
        is_file = source.read(6) == b"ARROW1"
        source.seek(0)
        if is_local(file.location):  # So columns that nobody touches are never read.
            source = stack.enter_context(pa.memory_map(file.location))
        reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
        names = columns.rename(reader.schema.names, file)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            yield pa.Table.from_arrays(batch.columns, names)


def _cells(file: InputFile, columns: ColumnRoles, name: str, row: int) -> Generator[pa.Scalar]:
    return cells_from(_tables(file, columns), name, row)
