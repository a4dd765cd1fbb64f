"""The columns of ``geometry`` and ``annotations``: where a sample's pixels came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from raydecode.errors import ManifestError, OptionError
from raydecode.manifest import Manifest
from raydecode.manifest.schema import is_list, is_text
from raydecode.options.models import FrameOptions
from raydecode.reader import boxes
from raydecode.reader.columns.arrow import tensor_column
from raydecode.reader.columns.base import OutputColumn, OutputRows


class Affine(OutputColumn):
    names = ("source_size", "affine")
    given_to_transform = True

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        return [cls()] if options.geometry else []

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        return {
            name: tensor_column(
                [each and np.array(each, dtype) for each in rows.value(name)], shape, dtype=dtype
            )
            for name, shape, dtype in (
                ("source_size", (2,), "int64"),
                ("affine", (2, 3), "float32"),
            )
        }


@dataclass(frozen=True)
class Annotations(OutputColumn):
    """A manifest's column of boxes or points, moved. It takes that column's place."""

    name: str
    form: str
    depth: int
    """How many lists lie around each number: 1 for a single box, 2 for a list of them."""
    names = ()
    given_to_transform = True

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        columns = []
        for name, form in (options.annotations or {}).items():
            if name not in manifest.schema.names:
                known = ", ".join(manifest.schema.names)
                raise OptionError(f"annotations names {name!r}, but the manifest has only {known}")
            columns.append(cls(name, form, _depth_of(manifest, name)))
        return columns

    @property
    def key(self) -> str:
        """In a batch's values."""
        return f"annotations {self.name}"

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        kind = pa.float32()
        for _ in range(self.depth):
            kind = pa.list_(kind)
        return {self.name: pa.array(rows.value(self.key), kind)}


def _depth_of(manifest: Manifest, name: str) -> int:
    """By the column's type, or for text by its first cell that holds a number."""
    kind, depth = manifest.schema.field(name).type, 0
    while is_list(kind):
        kind, depth = kind.value_type, depth + 1
    if depth and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return depth
    if isinstance(kind, pa.FixedShapeTensorType):
        raise ManifestError(f"column {name!r} holds tensors; give boxes and points as lists")
    if not (pa.types.is_null(kind) or is_text(getattr(kind, "value_type", kind))):
        raise ManifestError(f"column {name!r} is {kind}, but must hold lists of numbers")
    tables = (table for shard in manifest.select([name]).shards for table in shard.read())
    depths = (
        boxes.depth_of(boxes.parsed(cell.as_py())) for table in tables for cell in table[name]
    )
    return next(filter(None, depths), max(depth + 1, 2))
