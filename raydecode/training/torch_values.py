"""Turns an Arrow column into torch tensors where it can, and into a list where it can't."""

import warnings
from typing import Any

import numpy as np
import pyarrow as pa
import torch


def values_of(chunks: pa.ChunkedArray) -> Any:
    column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    kind = column.type
    is_tensor = isinstance(kind, pa.FixedShapeTensorType)
    if is_tensor or (pa.types.is_fixed_size_list(kind) and _is_number(kind.value_type)):
        lists, shape = (column.storage, kind.shape) if is_tensor else (column, [kind.list_size])
        values = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, *shape)
        if not column.null_count:
            return _from_numpy(values)
        present = iter(values)
        return [_from_numpy(next(present)) if ok else None for ok in column.is_valid().to_pylist()]
    if _is_number(kind) and not column.null_count:
        return _from_numpy(column.to_numpy(zero_copy_only=False))
    items = column.to_pylist()
    return [_from_numpy(item) if isinstance(item, np.ndarray) else item for item in items]


def _from_numpy(values: np.ndarray) -> torch.Tensor:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # It is read-only.
        return torch.from_numpy(values)


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())
