"""A unit of work: some rows, which one actor reads in one go."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass

import pyarrow as pa

from raydecode import formats

SCHEMA = pa.schema(
    [
        ("name", pa.string()),
        ("videos", pa.int64()),
        ("epoch", pa.int64()),
        ("rows", pa.large_binary()),
        ("entry", pa.large_binary()),
    ]
)


@dataclass(frozen=True)
class WorkUnit:
    name: str
    videos: int
    """A video that is spread over several units counts in the first."""
    epoch: int
    rows: bytes
    """A row table as an Arrow IPC stream."""
    entry: bytes | None = None
    """For a share of one large video: the index entry by which it was split."""

    @property
    def table(self) -> pa.Table:
        return formats.from_stream(self.rows)


def to_table(units: Iterable[WorkUnit]) -> pa.Table:
    return pa.Table.from_pylist([asdict(unit) for unit in units], SCHEMA)


def from_table(table: pa.Table) -> list[WorkUnit]:
    return [WorkUnit(**row) for row in table.select(SCHEMA.names).to_pylist()]
