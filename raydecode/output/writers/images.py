"""A folder of image or video files, with a table that names them.

A part is the Parquet table of some files, and is published after them. No file is ever replaced:
where a sample's name is taken by other bytes, its file gets another. So the files that a committed
part names stay as they are until the receipt of a later attempt is there.
"""

import hashlib
import itertools
import posixpath
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest.rows import ROW_ID
from raydecode.output import dataset_card
from raydecode.output.ledger import Ledger
from raydecode.output.writers import Destination, files_in, image_table, with_files
from raydecode.output.writers.image_table import name_columns
from raydecode.output.writers.parquet import ParquetWriter
from raydecode.reader.columns import optional
from raydecode.reader.columns.arrow import SUFFIXES
from raydecode.reader.columns.optional import MEDIA, MEDIA_FILE
from raydecode.storage import versioned
from raydecode.storage.folder import Folder

_THREADS = 16
_LISTED_AGAIN_AFTER = 256
"""Files added to a folder, which other units may be filling too."""


class ImagesWriter(ParquetWriter):
    own_files = (image_table.NAME,)

    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, destination: Destination):
        self._destination, self._columns = destination, name_columns(schema, destination)
        super().__init__(
            sink, pa.schema(f for f in schema if f.name not in self._columns), destination
        )
        self._places = _Places(destination.folder)
        self._threads = ThreadPoolExecutor(_THREADS + 1)
        self._storing: Future[None] | None = None

    def write(self, table: pa.Table) -> None:
        """The files are written while the next are decoded. Rows without pixels keep theirs."""
        self._wait()
        self._storing = self._threads.submit(self._store, table)

    def _store(self, table: pa.Table) -> None:
        files: dict[str, pa.Buffer] = {}
        for pixels, column in self._columns.items():
            names = files_in(table[column]).to_pylist()
            self._places.look(names)
            if pixels in table.schema.names:
                contents = [file.as_buffer() for file in files_in(table[pixels])]
                names = list(map(self._places.take, names, contents))
                files |= dict(zip(names, contents, strict=True))
                placed = pa.array(names, pa.string())
                table = with_files(table.drop_columns(pixels), column, lambda _, new=placed: new)  # type: ignore[misc]
            self.media_bytes += sum(map(self._places.size_of, names))
        if files:
            self._destination.announce(
                {name: len(data) for name, data in files.items()},
                {name: zlib.crc32(data) for name, data in files.items()},
            )
            list(self._threads.map(self._destination.folder.write, files, files.values()))
        super().write(table)

    def close(self) -> None:
        with self._threads:
            try:
                self._wait()
            finally:
                super().close()

    def _wait(self) -> None:
        storing, self._storing = self._storing, None
        if storing:
            storing.result()

    @staticmethod
    def read(
        file: IO[bytes], where: str, columns: Sequence[str] | None, destination: Destination
    ) -> Iterator[pa.Table]:
        folder = destination.folder
        named = {
            pixels: names
            for pixels, names in name_columns(versioned.schema_of(file, where), destination).items()
            if destination.with_media and (columns is None or pixels in columns)
        }

        def contents(name: str) -> bytes:
            if not MEDIA_FILE.fullmatch(name) or not (data := folder.read(name)):
                raise versioned.Damaged(f"{folder}/{name} is missing")
            return data

        stored = columns and list(dict.fromkeys(named.get(name, name) for name in columns))
        for table in versioned.row_groups(file, where, stored):
            for pixels, names in named.items():
                table = table.add_column(
                    table.schema.get_field_index(names) + 1, pixels, table[names]
                )
                table = with_files(
                    table,
                    pixels,
                    lambda each: pa.array(
                        folder.each(contents, each.to_pylist()), pa.large_binary()
                    ),
                )
            yield table

    @classmethod
    def media_of(cls, part: str, destination: Destination) -> pa.Table:
        found, where = [super().media_of(part, destination)], f"{destination.folder}/{part}"
        with destination.folder.open(part) as file:
            columns = list(name_columns(versioned.schema_of(file, where), destination).values())
            for table in versioned.row_groups(file, where, [ROW_ID, "sample_index", *columns]):
                for cells in (table[name].combine_chunks() for name in columns):
                    is_list = pa.types.is_list(cells.type)
                    rows = pc.list_parent_indices(cells) if is_list else np.arange(len(cells))
                    names = cells.flatten() if is_list else cells
                    samples = table.select([ROW_ID, "sample_index"]).take(rows)
                    found.append(samples.append_column("name", names))
        return pa.concat_tables(found)

    @classmethod
    def card(
        cls, parts: Mapping[str, int | None], destination: Destination, contents: object
    ) -> bytes:
        """`datasets` goes by the commonest suffix, so the user's masks and labels are left out."""
        pattern = f"{MEDIA}/**/*{SUFFIXES[destination.encoding]}"
        return dataset_card.card_for([image_table.NAME, pattern], contents)

    @staticmethod
    def finish(destination: Destination, parts: Sequence[str], ledger: Ledger) -> None:
        image_table.update(destination, parts, ledger)


class _Places:
    """Finds each file a name that is free, in a folder that has room."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._sizes: dict[str, dict[str, int]] = {}
        self._added: Counter[str] = Counter()

    def look(self, names: Sequence[str]) -> None:
        """Lists these files' folders, many at a time."""
        for inside, count in list(self._added.items()):
            if count >= _LISTED_AGAIN_AFTER:
                del self._added[inside], self._sizes[inside]
        new = sorted(set(map(posixpath.dirname, names)) - self._sizes.keys())
        self._sizes |= dict(zip(new, self._folder.each(self._folder.sizes, new), strict=True))

    def size_of(self, name: str) -> int:
        return self._sizes[posixpath.dirname(name)].get(name, 0)

    def take(self, wanted: str, data: pa.Buffer) -> str:
        """``wanted``, or else with a digest of the data, or else in a subfolder ``more-N``."""
        first, _, base = wanted.rpartition("/")
        stem, suffix = posixpath.splitext(base)
        for inside in itertools.chain([first], (f"{first}/more-{n}" for n in itertools.count(1))):
            if inside not in self._sizes:
                self._sizes[inside] = self._folder.sizes(inside)
            sizes, name = self._sizes[inside], f"{inside}/{base}"
            if name in sizes and not self._holds(name, data):
                name = f"{inside}/{stem}_{hashlib.sha256(data).hexdigest()[:8]}{suffix}"
            if name not in sizes and len(sizes) < optional.FOLDER_FILES:
                sizes[name] = len(data)
                self._added[inside] += 1
                break
            if name in sizes and self._holds(name, data):
                break
        return name

    def _holds(self, name: str, data: pa.Buffer) -> bool:
        return self.size_of(name) == len(data) and self._folder.read(name) == data.to_pybytes()
