"""A folder of image or video files, with a table that names them.

A part is the Parquet table of some files, and is published after them. A file's name follows from
its sample, so a unit that is done again writes the same files. One that no part names is deleted
as the run ends.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raydecode import formats, row_sizes
from raydecode.output.writers import Destination, files_in, with_files, with_hex_phash
from raydecode.output.writers.parquet import ParquetWriter
from raydecode.reader.optional_columns import MEDIA, MEDIA_FILE, file_name_column
from raydecode.storage.folder import Folder

METADATA = "metadata.parquet"
_THREADS = 16
_GROUP_BYTES = 32 << 20


class ImagesWriter(ParquetWriter):
    data_files = [METADATA, f"{MEDIA}/**"]  # noqa: RUF012
    own_files = (METADATA,)

    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, destination: Destination):
        self._folder, self._columns = destination.folder, _name_columns(schema, destination)
        super().__init__(
            sink, pa.schema(f for f in schema if f.name not in self._columns), destination
        )
        self._threads = ThreadPoolExecutor(_THREADS)
        self._writes: list[Future[bool]] = []

    def write(self, table: pa.Table) -> None:
        """The files are written while the next are decoded."""
        self._wait()
        for pixels, names in self._columns.items():
            for name, file in zip(files_in(table[names]), files_in(table[pixels]), strict=True):
                self.media_bytes += len(data := file.as_buffer())
                self._writes.append(self._threads.submit(self._folder.write, name.as_py(), data))
        super().write(table.drop_columns(list(self._columns)))

    def close(self) -> None:
        with self._threads:
            super().close()
            self._wait()

    def _wait(self) -> None:
        writes, self._writes = self._writes, []
        for write in writes:
            write.result()

    @staticmethod
    def read(
        file: IO[bytes], where: str, columns: Sequence[str] | None, destination: Destination
    ) -> Iterator[pa.Table]:
        folder, named = (
            destination.folder,
            _name_columns(formats.schema_of(file, where), destination),
        )
        named = {
            pixels: names for pixels, names in named.items() if columns is None or pixels in columns
        }

        def contents(name: str) -> bytes:
            if not MEDIA_FILE.fullmatch(name) or (data := folder.read(name)) is None:
                raise formats.Damaged(f"{folder}/{name} is missing")
            return data

        stored = columns and list(dict.fromkeys(named.get(name, name) for name in columns))
        for table in formats.row_groups(file, where, stored):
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

    @staticmethod
    def finish(folder: Folder, parts: Sequence[str]) -> None:
        hashes, writer = [np.empty(0, np.int64)], None
        with folder.draft() as draft:
            with ExitStack() as stack:
                for table, _ in row_sizes.batches(_tables(folder, parts), _GROUP_BYTES):
                    writer = writer or stack.enter_context(
                        pq.ParquetWriter(draft.sink, table.schema)
                    )
                    writer.write_table(table)
                    for name in table.schema.names:
                        if name.endswith(("file_name", "file_names")):
                            hashes.append(
                                np.array(
                                    [hash(str(n.as_py())) for n in files_in(table[name])], np.int64
                                )
                            )
            if writer:
                draft.publish(METADATA)
        files = _media_files(folder)
        is_named = np.isin(np.array(list(map(hash, files)), np.int64), np.concatenate(hashes))
        folder.delete(files[at] for at in np.flatnonzero(~is_named))

    @staticmethod
    def delete(folder: Folder) -> None:
        folder.delete([METADATA, *_media_files(folder)])
        folder.prune(MEDIA)


def _name_columns(schema: pa.Schema, destination: Destination) -> dict[str, str]:
    """By pixel column."""
    is_list = destination.encoding != "mp4"
    return {
        pixels: name
        for pixels in destination.pixel_columns
        for name in (file_name_column(pixels, False), file_name_column(pixels, is_list))
        if name in schema.names
    }


def _tables(folder: Folder, parts: Sequence[str]) -> Iterator[pa.Table]:
    """With tensors as flat lists, which is all that Hugging Face's `datasets` takes."""
    for name in parts:
        with folder.open(name) as file:
            for table in formats.row_groups(file, f"{folder}/{name}"):
                table = with_hex_phash(table)
                fields = [
                    pa.field(f.name, getattr(f.type, "storage_type", f.type)) for f in table.schema
                ]
                yield table.cast(formats.stamped(pa.schema(fields), formats.RUN_FORMAT))


def _media_files(folder: Folder) -> list[str]:
    return list(filter(MEDIA_FILE.fullmatch, folder.files_under(MEDIA)))
