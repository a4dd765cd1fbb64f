"""Parquet files. The scan reads only their footers."""

import itertools
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from raydecode.manifest.formats import MAX_TABLE_ROWS, SHARD_TABLES, Format, Piece, Scan
from raydecode.manifest.inputs import InputFile, file_changed, map_files
from raydecode.manifest.schema import ColumnRoles, choose_type, possible_types, unify

# Limited, because a shard that starts inside a row group must decode the rows before it.
_SHARDS_PER_GROUP = 8
_TABLE_BYTES = 32 << 20
_BUFFER_BYTES = 4 << 20


class Parquet(Format):
    extensions = (".parq", ".parquet", ".pq")

    def recognises(self, head: bytes) -> bool:
        return head.startswith(b"PAR1")

    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        schemas, pieces = [], []
        footers = map_files(_read_footer, files)
        for file, footer, folders in zip(files, footers, _partitions(files), strict=True):
            schema, group_rows, num_bytes = footer
            stored = schema.names
            folders = {name: value for name, value in folders.items() if name not in stored}
            names = columns.rename([*stored, *folders], file)
            types = [*schema.types, *(value.type for value in folders.values())]
            schemas.append((file, pa.schema(zip(names, types, strict=True))))
            stored_names = dict(zip(names, stored, strict=False))
            partition = dict(zip(names[len(stored) :], folders.values(), strict=True))
            # Fewer rows at a time where they are wide, as with embeddings.
            fitting = _TABLE_BYTES * sum(group_rows) // max(num_bytes, 1)
            batch_rows = min(max(fitting, 1), MAX_TABLE_ROWS)
            reader = _ParquetReader(file, sum(group_rows), batch_rows, stored_names, partition)
            first_row = 0
            for count, groups, skip in _cut(group_rows, SHARD_TABLES * batch_rows):
                read = partial(reader.read, groups, skip, skip + count)
                pieces.append(Piece(file, first_row, count, read))
                first_row += count
        return Scan(unify(schemas), pieces)


@dataclass(frozen=True)
class _ParquetReader:
    file: InputFile
    file_rows: int
    batch_rows: int
    stored_names: Mapping[str, str]  # By output name.
    partition: Mapping[str, pa.Scalar]

    def read(
        self, groups: range, start: int, stop: int, needed: Sequence[str] | None
    ) -> Iterator[pa.Table]:
        """The rows from ``start`` to ``stop``, counted from the first of these row groups."""
        names = [name for name in self.stored_names if needed is None or name in needed]
        stored = [self.stored_names[name] for name in names]
        with self.file.open() as stream:
            reader = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            missing = set(stored).difference(reader.schema_arrow.names)
            if missing or reader.metadata.num_rows != self.file_rows:
                raise file_changed(self.file)
            selection = needed and stored
            for batch in reader.iter_batches(self.batch_rows, groups, selection, use_threads=False):
                if start < len(batch):
                    rows = batch[max(start, 0) : stop]
                    constants = [pa.repeat(value, len(rows)) for value in self.partition.values()]
                    arrays = [*(rows[name] for name in stored), *constants]
                    yield pa.Table.from_arrays(arrays, [*names, *self.partition])
                start, stop = start - len(batch), stop - len(batch)
                if stop <= 0:
                    return


def _cut(group_rows: Sequence[int], shard_rows: int) -> Iterator[tuple[int, range, int]]:
    """Each shard's number of rows, its row groups, and the rows to skip in the first of them."""
    first = count = 0
    for group, rows in enumerate(group_rows):
        parts = min(rows // shard_rows, _SHARDS_PER_GROUP)
        if parts > 1:
            yield count, range(first, group), 0
            bounds = (rows * part // parts for part in range(parts + 1))
            for start, stop in itertools.pairwise(bounds):
                yield stop - start, range(group, group + 1), start
        elif (count := count + rows) >= shard_rows:
            yield count, range(first, group + 1), 0
        else:
            continue
        first, count = group + 1, 0
    yield count, range(first, len(group_rows)), 0


def _read_footer(file: InputFile) -> tuple[pa.Schema, list[int], int]:
    """The schema, each row group's number of rows, and the uncompressed size in bytes."""
    with file.open() as stream:
        reader = pq.ParquetFile(stream)
        groups = [reader.metadata.row_group(number) for number in range(reader.num_row_groups)]
        num_bytes = sum(group.total_byte_size for group in groups)
        return reader.schema_arrow, [group.num_rows for group in groups], num_bytes


def _partitions(files: Sequence[InputFile]) -> list[dict[str, pa.Scalar]]:
    """The columns that a partitioned table keeps in its folders' names: ``label=cat/``.

    Only the innermost run of such folders counts, and only where the files' folders differ.
    """
    if len({file.folder for file in files}) == 1:
        return [{} for _ in files]
    found: list[dict[str, str | None]] = []
    for file in files:
        folder = file.folder
        values: dict[str, str | None] = {}
        while "=" in (name := posixpath.basename(folder)):
            key, _, value = name.partition("=")
            missing = value == "__HIVE_DEFAULT_PARTITION__"
            values = {unquote(key): None if missing else unquote(value), **values}
            folder = posixpath.dirname(folder)
        found.append(values)
    typed = {}
    for key in dict.fromkeys(key for values in found for key in values):
        cells = pa.array([values.get(key) for values in found], pa.string())
        typed[key] = cells.cast(choose_type(possible_types(cells)))
    return [{key: cells[number] for key, cells in typed.items()} for number in range(len(files))]
