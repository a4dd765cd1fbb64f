"""`Writer`, the interface of the formats in which `extract` lays samples out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, ClassVar

import pyarrow as pa

from raydecode.options.models import Encoding
from raydecode.output import dataset_card
from raydecode.output.ledger import Ledger
from raydecode.storage import versioned
from raydecode.storage.folder import Folder


def _read_only(*_: object) -> None:
    raise AssertionError("this destination is for reading")


@dataclass(frozen=True)
class Destination:
    """What all the parts of a run have in common."""

    folder: Folder
    pixel_columns: Sequence[str]
    encoding: Encoding
    announce: Callable[..., None] = _read_only
    """`ledger.announce` for the attempt at hand. A writer calls it before it writes any file."""
    with_media: bool = True
    """Whether reading a part fetches the files that it refers to."""


class Writer(ABC):
    """Writes one part: a file of samples, whose pixels are already in the job's ``encoding``.

    Naming the part, publishing it atomically and committing it are `raydecode.output.commit`'s
    job. To add a format, subclass this and list it in `raydecode.output.layout.WRITERS`.
    """

    suffix: ClassVar[str]
    own_files: ClassVar[tuple[str, ...]] = ()
    """What `finish` writes at the top of the folder."""
    media_bytes = 0
    """Of the files that the part refers to."""

    @abstractmethod
    def __init__(self, sink: pa.NativeFile, schema: pa.Schema, destination: Destination): ...

    @abstractmethod
    def write(self, table: pa.Table) -> None:
        """Appends a few megabytes of rows."""

    @abstractmethod
    def close(self) -> None:
        """Completes the file and leaves the sink open. It is called once, even after an error."""

    @staticmethod
    @abstractmethod
    def read(
        file: IO[bytes], where: str, columns: Sequence[str] | None, destination: Destination
    ) -> Iterator[pa.Table]:
        """The tables that were written. It may leave out whatever ``columns`` doesn't name."""

    @staticmethod
    def names_in(file: IO[bytes], where: str) -> list[str]:
        """A part's columns, without reading a pixel. This is for a Parquet file."""
        return list(versioned.schema_of(file, where).names)

    @classmethod
    def media_of(cls, part: str, destination: Destination) -> pa.Table:
        """The ``row_id``, ``sample_index`` and ``name`` of each file that a part refers to."""
        fields = {"row_id": pa.int64(), "sample_index": pa.int64(), "name": pa.string()}
        return pa.schema(fields).empty_table()

    @classmethod
    def card(
        cls, parts: Mapping[str, int | None], destination: Destination, contents: object
    ) -> bytes:
        """The `dataset_card`. ``parts`` has the frames of each one's longest clip, if known."""
        return dataset_card.card_for("part-*", contents)

    @staticmethod  # noqa: B027
    def finish(destination: Destination, parts: Sequence[str], ledger: Ledger) -> None:
        """Called with all the parts, each time that a run is about to be complete."""


def files_in(column: pa.ChunkedArray) -> pa.Array:
    """A pixel column's cells, or for clips those of all their frames."""
    cells = column.combine_chunks()
    return cells.flatten() if pa.types.is_list(cells.type) else cells


def with_files(table: pa.Table, name: str, change: Callable[[pa.Array], Any]) -> pa.Table:
    """The table, with what ``change`` makes of `files_in` a column in their place."""
    old, new = table[name].combine_chunks(), change(files_in(table[name]))
    if pa.types.is_list(old.type):
        offsets = old.offsets.to_numpy()
        new = pa.ListArray.from_arrays(offsets - offsets[0], new, mask=old.is_null())
    return table.set_column(table.schema.get_field_index(name), name, new)


def with_hex_phash(table: pa.Table) -> pa.Table:
    """For other programs: JSON's readers round such a number, and image folders' overflow."""
    at = table.schema.get_field_index("phash")
    if at < 0 or table.schema.types[at] != pa.uint64():
        return table
    texts = [None if each is None else f"{each:016x}" for each in table["phash"].to_pylist()]
    return table.set_column(at, "phash", pa.array(texts, pa.string()))
