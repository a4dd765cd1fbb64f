"""Samples' pixels, gathered into one buffer and wrapped as an Arrow column."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def shape_of(sample: Any) -> tuple[int, ...]:
    """A sample is an array, or a clip as a list of frames."""
    return (len(sample), *sample[0].shape) if isinstance(sample, list) else tuple(sample.shape)


def stack(samples: Sequence[Any]) -> NDArray[Any]:
    """Copy samples of one shape into a new array. A None leaves zeros."""
    first = next(sample for sample in samples if sample is not None)
    dtype = np.dtype((first[0] if isinstance(first, list) else first).dtype)
    shape = (len(samples), *shape_of(first))
    # Arrow's pool keeps freed memory, which spares the page faults of a fresh array.
    buffer = pa.allocate_buffer(math.prod(shape) * dtype.itemsize)
    stacked: NDArray[Any] = np.frombuffer(buffer, dtype).reshape(shape)
    for at, sample in enumerate(samples):
        if isinstance(sample, list):
            for frame, place in zip(sample, stacked[at], strict=True):
                _copy(frame, place)
        elif sample is None:
            stacked[at] = 0
        else:
            _copy(sample, stacked[at, ...])
    return stacked


def _copy(source: NDArray[Any], target: NDArray[Any]) -> None:
    if source.ndim == 3 and source.strides[1] < 0:
        # NumPy would copy a mirrored image three bytes at a time, which is several times slower.
        for channel in range(source.shape[2]):
            target[..., channel] = source[..., channel]
    else:
        target[...] = source


def tensor_column(samples: Sequence[Any], usual_shape: tuple[int, ...] | None) -> pa.Array:
    """``usual_shape`` gives the type to a column in which every sample is None."""
    shapes = {shape_of(sample) for sample in samples if sample is not None}
    if not shapes:
        if usual_shape is None:
            return pa.nulls(len(samples))
        kind = pa.fixed_shape_tensor(pa.uint8(), usual_shape)
        return pa.ExtensionArray.from_storage(kind, pa.nulls(len(samples), kind.storage_type))
    missing = np.array([sample is None for sample in samples])
    if len(shapes) > 1 or any(0 in shape for shape in shapes):
        return _ragged(samples, missing)
    shape, mask = shapes.pop(), missing if missing.any() else None
    flat = stack(samples).reshape(-1)
    if not shape:
        return pa.array(flat, mask=mask)
    values = pa.array(flat)
    storage = pa.FixedSizeListArray.from_arrays(
        values, math.prod(shape), mask=None if mask is None else pa.array(mask)
    )
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type, shape), storage)


def _ragged(samples: Sequence[Any], missing: NDArray[np.bool_]) -> pa.Array:
    from ray.data.extensions import ArrowVariableShapedTensorArray

    present = [np.ascontiguousarray(sample) for sample in samples if sample is not None]
    column = ArrowVariableShapedTensorArray.from_numpy(present)
    if missing.any():
        return column.take(pa.array(np.cumsum(~missing) - 1, mask=missing))
    return column
