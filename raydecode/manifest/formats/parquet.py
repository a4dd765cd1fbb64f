"""Parquet files. The scan reads only their footers."""

import itertools
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raydecode.errors import ManifestError
from raydecode.manifest.formats import (
    MAX_TABLE_ROWS,
    SHARD_TABLES,
    TABLE_BYTES,
    Format,
    Piece,
    Scan,
    cells_from,
)
from raydecode.manifest.inference import choose_type, possible_types
from raydecode.manifest.inputs import InputFile, errors_named, file_changed, map_files
from raydecode.manifest.row_sizes import row_bytes
from raydecode.manifest.schema import ColumnRoles, unify
from raydecode.storage.urls import escaped

# Limited, because a shard that starts inside a row group must decode the rows before it.
_SHARDS_PER_GROUP = 8
_SHARD_BYTES = 128 << 20
_BUFFER_BYTES = 4 << 20
_PAGE_BYTES = 200 << 20
"""The most that a page of videos may take. pyarrow holds about four copies as it reads."""
_GROUPS_SAMPLED = 8
_ROWS_SAMPLED = 16
_VALUE_BYTES = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8, "INT96": 8, "FIXED_LEN_BYTE_ARRAY": 16}
# In these encodings a string that repeats takes next to no room, whatever its length.
_COMPACT = frozenset({"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"})


class Parquet(Format):
    extensions = (".parq", ".parquet", ".pq")

    def recognises(self, head: bytes) -> bool:
        return head.startswith(b"PAR1")

    def scan(self, files: Sequence[InputFile], columns: ColumnRoles) -> Scan:
        schemas, pieces, cells = [], [], {}
        groups_of_all: list[tuple[_ParquetReader, int]] = []
        footers = map_files(_read_footer, files)
        for file, footer, folders in zip(files, footers, _partitions(files, columns), strict=True):
            schema, group_rows, group_bytes = footer
            stored = schema.names
            folders = {name: value for name, value in folders.items() if name not in stored}
            names = columns.rename([*stored, *folders], file)
            types = [*schema.types, *(value.type for value in folders.values())]
            schemas.append((file, pa.schema(zip(names, types, strict=True))))
            stored_names = dict(zip(names, stored, strict=False))
            partition = dict(zip(names[len(stored) :], folders.values(), strict=True))
            large = tuple(group for group, size in enumerate(group_bytes) if size > _PAGE_BYTES)
            reader = _ParquetReader(file, sum(group_rows), stored_names, partition, large)
            cells[file.location] = reader.cells
            measured = {k: v for k, v in stored_names.items() if k != columns.named.get("data")}
            sampler = replace(reader, stored_names=measured)
            groups_of_all += [(sampler, number) for number, rows in enumerate(group_rows) if rows]
            # Fewer rows where they are wide, as with embeddings.
            fitting = _SHARD_BYTES * sum(group_rows) // max(sum(group_bytes), 1)
            shard_rows, first_row = min(max(fitting, 1), SHARD_TABLES * MAX_TABLE_ROWS), 0
            for count, groups, skip in _cut(group_rows, shard_rows):
                read = partial(reader.read, groups, skip, skip + count)
                pieces.append(Piece(file, first_row, count, read))
                first_row += count
        total = sum(piece.num_rows for piece in pieces)
        estimate = partial(_estimate, groups_of_all, total)
        return Scan(unify(schemas), pieces, column_bytes=estimate, cells=cells)


@dataclass(frozen=True)
class _ParquetReader:
    file: InputFile
    file_rows: int
    stored_names: Mapping[str, str]  # By output name.
    partition: Mapping[str, pa.Scalar]
    large_groups: Sequence[int]
    """The row groups that could have a page over the limit."""

    def read(
        self, groups: range, start: int, stop: int, needed: Collection[str]
    ) -> Iterator[pa.Table]:
        """The rows from ``start`` to ``stop``, counted from the first of these row groups."""
        names = [name for name in self.stored_names if name in needed]
        stored = [self.stored_names[name] for name in names]
        with self.file.open() as stream:
            reader = self._opened(stream, stored)
            selection = None if len(stored) == len(self.stored_names) else stored
            # Neighbouring row groups are read as one where they allow as many rows at a time.
            batch_rows = partial(_batch_rows, stream, reader, stored)
            batches = (
                batch
                for rows, alike in itertools.groupby(groups, batch_rows)
                for batch in reader.iter_batches(rows, list(alike), selection, use_threads=False)
            )
            for batch in batches:
                if start < len(batch):
                    rows = batch[max(start, 0) : stop]
                    constants = [pa.repeat(value, len(rows)) for value in self.partition.values()]
                    arrays = [*(rows[name] for name in stored), *constants]
                    yield pa.Table.from_arrays(arrays, [*names, *self.partition])
                start, stop = start - len(batch), stop - len(batch)
                if stop <= 0:
                    return

    def cells(self, name: str, row: int) -> Generator[pa.Scalar]:
        """A column's values from this row on. Pages that are too large are refused at once."""
        if (stored := self.stored_names.get(name)) is None:
            raise ManifestError(f"{self.file} has no column {name!r}")
        if self.large_groups and (size := self._largest_page(stored)) > _PAGE_BYTES:
            raise ManifestError(
                f"{self.file} has {size >> 20:,} MiB of column {name!r} in one page, which must be "
                f"read whole, and the limit is {_PAGE_BYTES >> 20} MiB; write the table in row "
                "groups of about 100 MB (pyarrow's row_group_size), or store the videos as files"
            )
        return self._cells(stored, row)

    def _largest_page(self, stored: str) -> int:
        """Of the dictionaries and the first data pages in a column's large row groups."""
        with self.file.open() as stream:
            reader = self._opened(stream, [stored])
            return max(
                _page_bytes(stream, offset)
                for group in self.large_groups
                for number, (name, *_) in enumerate(reader.reader.column_paths)
                if name == stored
                for chunk in [reader.metadata.row_group(group).column(number)]
                for offset in (chunk.data_page_offset, chunk.dictionary_page_offset)
                if offset
            )

    def _cells(self, stored: str, row: int) -> Generator[pa.Scalar]:
        with self.file.open() as stream:
            reader = self._opened(stream, [stored])
            for group in range(reader.num_row_groups):
                if row < (count := reader.metadata.row_group(group).num_rows):
                    batches = reader.iter_batches(1, [group], [stored], use_threads=False)
                    yield from cells_from(batches, stored, row)
                row = max(row - count, 0)

    def measure(self, group: int) -> tuple[int, dict[str, float]]:
        """A row group's number of rows, and about what each column takes in memory."""
        stored = list(self.stored_names.values())
        with self.file.open() as stream:
            reader = self._opened(stream, stored)
            sizes = _column_bytes(stream, reader, stored, group, np.mean)
            rows = reader.metadata.row_group(group).num_rows
        return rows, {name: sizes[each] for name, each in self.stored_names.items()}

    def _opened(self, stream: IO[bytes], stored: Sequence[str]) -> pq.ParquetFile:
        reader = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        missing = set(stored).difference(reader.schema_arrow.names)
        if missing or reader.metadata.num_rows != self.file_rows:
            raise file_changed(self.file)
        return reader


def _page_bytes(stream: IO[bytes], offset: int) -> int:
    """A page's uncompressed size, which pyarrow doesn't tell.

    Its Thrift header begins with a field's tag and the page's type, a byte each. Then come another
    tag, and the size as a zigzag varint.
    """
    stream.seek(offset + 3)
    size = 0
    for place, byte in enumerate(stream.read(5)):
        size |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return size >> 1


def _estimate(groups: Sequence[tuple[_ParquetReader, int]], num_rows: int) -> dict[str, int]:
    """Each column's bytes, going by a few row groups from all over the manifest."""
    total: Counter[str] = Counter()
    sampled = 0
    for reader, group in groups[:: -(-len(groups) // _GROUPS_SAMPLED)]:
        rows, sizes = reader.measure(group)
        total.update(sizes)
        sampled += rows
    return {name: int(size * num_rows / sampled) for name, size in total.items()}


def _batch_rows(stream: IO[bytes], reader: pq.ParquetFile, stored: list[str], group: int) -> int:
    """How many of a row group's rows to read at a time: a power of two."""
    most = sum(_column_bytes(stream, reader, stored, group, np.max).values())
    fitting = TABLE_BYTES * reader.metadata.row_group(group).num_rows // max(most, 1)
    return min(1 << max(int(fitting).bit_length() - 1, 0), MAX_TABLE_ROWS)


def _column_bytes(
    stream: IO[bytes], reader: pq.ParquetFile, stored: Sequence[str], group: int, typical: Any
) -> dict[str, float]:
    """What these columns of a row group take in memory, where strings have a ``typical`` length.

    The footer has only the encoded size, by which a transcript that fills a million rows is one.
    """
    chunks, sizes = reader.metadata.row_group(group), dict.fromkeys(stored, 0.0)
    for number, (name, *_) in enumerate(reader.reader.column_paths):
        if name not in sizes:
            continue
        chunk = chunks.column(number)
        encoded, width = chunk.total_uncompressed_size, _VALUE_BYTES.get(chunk.physical_type, 4)
        if chunk.physical_type == "BYTE_ARRAY" and _COMPACT.intersection(chunk.encodings):
            if encoded * chunk.num_values <= TABLE_BYTES // len(sizes) and typical is np.max:
                width = encoded  # No string can be longer, and that is small enough.
            elif chunk.num_values:
                width = typical(_string_lengths(stream, reader, group, number))
        sizes[name] += max(encoded, chunk.num_values * width)
    return sizes


def _string_lengths(stream: IO[bytes], reader: pq.ParquetFile, group: int, column: int) -> Any:
    """Those in a column chunk's dictionary, or without one those of its first rows."""
    chunk = reader.metadata.row_group(group).column(column)
    coded = None if "DELTA_BYTE_ARRAY" in chunk.encodings else [column]
    settings = {"buffer_size": 1 << 16, "pre_buffer": False, "read_dictionary": coded}
    sampler = pq.ParquetFile(stream, metadata=reader.metadata, **settings).reader
    values = next(sampler.iter_batches(_ROWS_SAMPLED, [group], [column], use_threads=False))[0]
    while pa.types.is_struct((values := getattr(values, "storage", values)).type) or hasattr(
        values, "values"
    ):
        values = values.field(0) if pa.types.is_struct(values.type) else values.values
    values = getattr(values, "dictionary", values)
    return row_bytes(pa.table([values], ["strings"])) if len(values) else [4]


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


def _read_footer(file: InputFile) -> tuple[pa.Schema, list[int], list[int]]:
    """The schema, and each row group's number of rows and uncompressed size in bytes."""
    with file.open() as stream:
        reader = pq.ParquetFile(stream)
        groups = [reader.metadata.row_group(number) for number in range(reader.num_row_groups)]
        sizes = [group.total_byte_size for group in groups]
        return reader.schema_arrow, [group.num_rows for group in groups], sizes


def _partitions(files: Sequence[InputFile], columns: ColumnRoles) -> list[dict[str, pa.Scalar]]:
    """The columns that a partitioned table keeps in its folders' names: ``label=cat/``.

    Only the innermost run of such folders counts, and only where the files' folders differ.
    """
    if len({file.folder for file in files}) == 1:
        return [{} for _ in files]
    found = [_partition_of(file) for file in files]
    typed = {}
    for key in dict.fromkeys(key for values in found for key in values):
        cells = pa.array([values.get(key) for values in found], pa.string())
        typed[key] = cells.cast(choose_type(possible_types(cells)))
    return [{key: cells[number] for key, cells in typed.items()} for number in range(len(files))]


def _partition_of(file: InputFile) -> dict[str, str | None]:
    inner = list(
        itertools.takewhile(lambda name: "=" in name, escaped(file.folder).split("/")[::-1])
    )
    if not inner:
        return {}
    import pyarrow.dataset as ds  # It takes half a second to load.

    keys = {unquote(name.partition("=")[0]): pa.string() for name in reversed(inner)}
    with errors_named(file.location):
        found = ds.get_partition_keys(
            ds.HivePartitioning(pa.schema(keys)).parse("/".join([*inner, ""]))
        )
    return {key: found.get(key) for key in keys}
