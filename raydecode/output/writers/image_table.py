"""``metadata.parquet``: the table of an image folder, joined from its parts as a run ends."""

import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raydecode.manifest import row_sizes
from raydecode.output.ledger import Ledger, keep_copy
from raydecode.output.writers import Destination, with_hex_phash
from raydecode.reader.columns.optional import file_name_column
from raydecode.storage import versioned
from raydecode.storage.folder import Folder

NAME = "metadata.parquet"
_GROUP_BYTES = 32 << 20
_NAMES_A_FILE = re.compile(r"(.*_)?file_names?", re.DOTALL)
"""Hugging Face's `datasets` opens such a field's values as images, at any depth."""


def name_columns(schema: pa.Schema, destination: Destination) -> dict[str, str]:
    """The columns of a part that name its files, by pixel column."""
    found = {}
    for pixels in destination.pixel_columns:
        names = (file_name_column(pixels, is_list) for is_list in (False, True))
        # Ours is the later one, if the manifest has the other.
        if places := [schema.names.index(name) for name in names if name in schema.names]:
            found[pixels] = schema.names[max(places)]
    return found


def rows_of(folder: Folder, parts: Sequence[str]) -> Iterator[pa.Table]:
    """With tensors as flat lists, which is all that Hugging Face's `datasets` takes."""
    for name in parts:
        with folder.open(name) as file:
            for table in versioned.row_groups(file, f"{folder}/{name}"):
                table = with_hex_phash(table)
                fields = [
                    pa.field(f.name, getattr(f.type, "storage_type", f.type)) for f in table.schema
                ]
                yield table.cast(versioned.stamped(pa.schema(fields), versioned.RUN_FORMAT))


def write(file: IO[bytes], tables: Iterable[pa.Table]) -> None:
    writer = None
    with ExitStack() as stack:
        for table, _ in row_sizes.batches(tables, _GROUP_BYTES):
            writer = writer or stack.enter_context(pq.ParquetWriter(file, table.schema))
            writer.write_table(table)


def update(destination: Destination, parts: Sequence[str], ledger: Ledger) -> None:
    """Writes it anew. Columns that the user has added stay with their files' rows.

    If anything else of the user's could be lost, the old table is kept in ``_edited/``.
    """
    folder, tables = destination.folder, rows_of(destination.folder, parts)
    is_edited = ledger.is_edited(NAME)
    if (first := next(tables, None)) is None:
        if is_edited:
            keep_copy(folder, NAME)
        folder.delete([NAME])
        return
    named = name_columns(first.schema, destination)
    schema = _for_datasets(first.schema, named, destination)
    key = next(iter(named.values()))
    keys = key, schema.names[first.schema.names.index(key)]
    old = _added_columns(folder, keys, {*first.schema.names, *schema.names}) if is_edited else None
    carried = 0

    def joined(table: pa.Table) -> pa.Table:
        nonlocal carried
        columns = [each.combine_chunks() for each in table.columns]
        columns = [
            each if each.type == kind else each.view(kind)
            for each, kind in zip(columns, schema.types, strict=True)
        ]
        new = pa.table(columns, schema=schema)
        if old is not None:
            places = pc.index_in(_first_names(table[key]), old[0])
            carried += len(places) - places.null_count
            for name, column in zip(old[1].schema.names, old[1].take(places), strict=True):
                new = new.append_column(name, column)
        return new

    with folder.writing(), tempfile.TemporaryFile() as file:
        batches = row_sizes.batches(itertools.chain([first], tables), _GROUP_BYTES)
        write(file, (joined(table) for table, _ in batches))
        is_whole = old is not None and carried == len(old[0])
        if is_edited and (not is_whole or ledger.is_edited(NAME, unless_shared=True)):
            keep_copy(folder, NAME)
        ledger.rewrite(NAME, file, is_shared=old is not None)


def _added_columns(
    folder: Folder, keys: Sequence[str], ours: set[str]
) -> tuple[pa.Array, pa.Table] | None:
    """The name of each row's first file, and the user's columns."""
    with suppress(versioned.Damaged, pa.ArrowException), folder.open(NAME) as file:
        names = versioned.schema_of(file, NAME).names
        added = [name for name in names if name not in ours and not name.startswith("__index_")]
        if added and (key := next(filter(names.__contains__, keys), None)):
            table = pq.ParquetFile(file).read([key, *added])
            return _first_names(table[key]), table.select(added)
    return None


def _first_names(column: pa.ChunkedArray) -> pa.Array:
    names = pc.list_element(column, 0) if column.type.num_fields else column
    return names.cast(pa.large_string()).combine_chunks()


def _for_datasets(schema: pa.Schema, named: dict[str, str], destination: Destination) -> pa.Schema:
    """With the names under which Hugging Face's `datasets` keeps every column.

    It opens ``file_name`` as ``image`` or ``video``, and ``X_file_name`` as ``X``. So ours takes
    the second form if the first would replace a column, and any other such name gains a ``_``.
    """
    opened_as = "video" if destination.encoding == "mp4" else "image"
    taken = {"file_name": opened_as, "file_names": f"{opened_as}s"}
    ours = {
        name: f"{pixels}_{name}" if taken.get(name) in schema.names else name
        for pixels, name in named.items()
    }
    fields = (
        field.with_name(ours[field.name]) if field.name in ours else _escaped(field, schema.names)
        for field in schema
    )
    return pa.schema(fields, schema.metadata)


def _escaped(field: pa.Field, siblings: Sequence[str]) -> pa.Field:
    name, kind = field.name, field.type
    if _NAMES_A_FILE.fullmatch(name):
        while name in siblings:
            name += "_"
    if pa.types.is_struct(kind):
        kind = pa.struct(_escaped(each, [f.name for f in kind]) for each in kind)
    elif pa.types.is_list(kind):
        kind = pa.list_(_escaped(kind.value_field, ()))
    return field.with_name(name).with_type(kind)
