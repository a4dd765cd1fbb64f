"""What each kind of source tells about itself before its rows are read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import pyarrow as pa

from raydecode.manifest.inputs import File

MAX_TABLE_ROWS = 65_536
SHARD_TABLES = 4


class Piece(Protocol):
    """Consecutive rows of one source, which can be pickled and read in another process."""

    @property
    def file(self) -> File | None:
        """The file that holds the rows, or None if they are in memory."""

    @property
    def first_row(self) -> int:
        """How many rows of the same file or table come before these."""

    @property
    def num_rows(self) -> int: ...

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The rows under their output names. ``columns`` says that the others aren't needed."""


@dataclass(frozen=True)
class Survey:
    schema: pa.Schema
    pieces: Sequence[Piece]
    # Only the first so many pieces still have cells to check on the driver; None for all.
    unchecked_pieces: int | None = None
    # The URIs were listed, not typed, so they are used letter for letter.
    listed: bool = False
    # By URI, the pin of each file in which the rows' byte ranges were found.
    content_versions: Mapping[str, str] = field(default_factory=dict)
