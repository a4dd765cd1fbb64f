"""A ``ray.data.Dataset`` as a manifest. Its blocks stay in Ray's object store."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raydecode.manifest.columns import Columns
from raydecode.manifest.schemas import unify
from raydecode.manifest.shards import IN_MEMORY
from raydecode.manifest.survey import Survey


@dataclass(frozen=True)
class BlockPiece:
    block: Any  # An ObjectRef.
    names: list[str]
    first_row: int
    num_rows: int
    file = None

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        import ray

        table: pa.Table = ray.get(self.block)
        yield table.rename_columns(self.names)


def is_dataset(source: object) -> bool:
    # Whoever holds a Dataset has imported its module, so we need not.
    module = sys.modules.get("ray.data.dataset")
    return module is not None and isinstance(source, module.Dataset)


def survey_dataset(source: Any, columns: Columns) -> Survey:
    import ray.data

    # A deep copy has a context of its own. Without an order, row_id would differ between runs.
    dataset = ray.data.Dataset.copy(source, _deep_copy=True)
    dataset.context.execution_options.preserve_order = True
    blocks = dataset.materialize().to_arrow_refs()
    describe: Any = ray.remote(num_cpus=0.5)(lambda block: (block.num_rows, block.schema))
    schemas, pieces, first_row = [], [], 0
    described = ray.get([describe.remote(block) for block in blocks])
    for block, (count, schema) in zip(blocks, described, strict=True):
        if count:
            names = columns.rename(schema.names, IN_MEMORY)
            where = f"the block at row {first_row + 1}"
            schemas.append((where, pa.schema(zip(names, schema.types, strict=True))))
            pieces.append(BlockPiece(block, names, first_row, count))
            first_row += count
    return Survey(unify(schemas), pieces, unchecked_pieces=1)
