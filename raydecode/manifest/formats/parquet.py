"""Parquet manifests, surveyed by their footers."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from raydecode.manifest.formats import MAX_TABLE_ROWS, SHARD_TABLES, Survey
from raydecode.manifest.inputs import File, changed, map_files
from raydecode.manifest.schema import Columns, possible_types, settle, unify

# A shard that starts inside a row group decodes the rows before it, so a group gives only so many.
_SHARDS_PER_GROUP = 8
_TABLE_BYTES = 32 << 20
_BUFFER_BYTES = 4 << 20


@dataclass(frozen=True)
class ParquetPiece:
    file: File
    first_row: int
    num_rows: int
    row_groups: range
    skipped_rows: int  # Of the first row group.
    file_rows: int
    batch_rows: int
    stored_names: Mapping[str, str]  # By output name.
    partition: Mapping[str, pa.Scalar]

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        names = [name for name in self.stored_names if columns is None or name in columns]
        stored = [self.stored_names[name] for name in names]
        with self.file.open() as stream:
            reader = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            missing = set(stored).difference(reader.schema_arrow.names)
            if missing or reader.metadata.num_rows != self.file_rows:
                raise changed(self.file)
            batches = reader.iter_batches(
                self.batch_rows, self.row_groups, columns and stored, use_threads=False
            )
            for batch in _rows_between(
                batches, self.skipped_rows, self.skipped_rows + self.num_rows
            ):
                constants = [pa.repeat(value, len(batch)) for value in self.partition.values()]
                yield pa.Table.from_arrays(
                    [*(batch[name] for name in stored), *constants], [*names, *self.partition]
                )


def _rows_between(
    batches: Iterator[pa.RecordBatch], start: int, stop: int
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if start < len(batch):
            yield batch[max(start, 0) : stop]
        start, stop = start - len(batch), stop - len(batch)
        if stop <= 0:
            return


@dataclass(frozen=True)
class _Footer:
    schema: pa.Schema
    group_rows: list[int]
    num_bytes: int


def survey_parquet(files: Sequence[File], columns: Columns) -> Survey:
    schemas, pieces = [], []
    footers = map_files(_read_footer, files)
    for file, footer, folders in zip(files, footers, _partitions(files), strict=True):
        stored = footer.schema.names
        folders = {name: value for name, value in folders.items() if name not in stored}
        names = columns.rename([*stored, *folders], file)
        types = [*footer.schema.types, *(value.type for value in folders.values())]
        schemas.append((file, pa.schema(zip(names, types, strict=True))))
        stored_names = dict(zip(names, stored, strict=False))
        partition = dict(zip(names[len(stored) :], folders.values(), strict=True))
        # Fewer rows at a time where they are wide, as with embeddings.
        file_rows = sum(footer.group_rows)
        fitting = _TABLE_BYTES * file_rows // max(footer.num_bytes, 1)
        batch_rows = min(max(fitting, 1), MAX_TABLE_ROWS)
        first_row = 0
        for count, groups, skipped in _cut(footer.group_rows, SHARD_TABLES * batch_rows):
            pieces.append(
                ParquetPiece(
                    file,
                    first_row,
                    count,
                    groups,
                    skipped,
                    file_rows,
                    batch_rows,
                    stored_names,
                    partition,
                )
            )
            first_row += count
    return Survey(unify(schemas), pieces)


def _cut(group_rows: Sequence[int], shard_rows: int) -> Iterator[tuple[int, range, int]]:
    """Each shard's number of rows, its row groups, and the rows to skip in the first of them."""
    first = count = 0
    for group, rows in enumerate(group_rows):
        parts = min(rows // shard_rows, _SHARDS_PER_GROUP)
        if parts > 1:
            yield count, range(first, group), 0
            for start, stop in itertools.pairwise(
                rows * part // parts for part in range(parts + 1)
            ):
                yield stop - start, range(group, group + 1), start
        elif (count := count + rows) >= shard_rows:
            yield count, range(first, group + 1), 0
        else:
            continue
        first, count = group + 1, 0
    yield count, range(first, len(group_rows)), 0


def _read_footer(file: File) -> _Footer:
    with file.open() as stream:
        reader = pq.ParquetFile(stream)
        groups = [reader.metadata.row_group(number) for number in range(reader.num_row_groups)]
        return _Footer(
            reader.schema_arrow,
            [group.num_rows for group in groups],
            sum(group.total_byte_size for group in groups),
        )


def _partitions(files: Sequence[File]) -> list[dict[str, pa.Scalar]]:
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
        typed[key] = cells.cast(settle(possible_types(cells)))
    return [{key: cells[number] for key, cells in typed.items()} for number in range(len(files))]
