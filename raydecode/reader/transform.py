"""Runs the user's transform on a batch of frames."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydecode.errors import OptionError, call_user_code
from raydecode.options.parsing import TORCHVISION
from raydecode.reader.arrow import shape_of, stack

if TYPE_CHECKING:
    from torch import Tensor


def as_torch(samples: Sequence[Any]) -> Tensor:
    """Samples of one shape as a new tensor, on the device where they lie."""
    import torch

    first = samples[0][0] if isinstance(samples[0], list) else samples[0]
    if not isinstance(first, torch.Tensor):
        return torch.from_numpy(stack(samples))
    return torch.stack([torch.stack(s) if isinstance(s, list) else s for s in samples])


def transformed(
    transform: Callable[..., Any], frames: Tensor, rows: pa.Table, video: object
) -> Sequence[Any]:
    """One result for each row, sharing no memory with what the transform may keep."""
    result = call_user_code("transform", video, transform, frames, rows)
    if isinstance(result, tuple) and any(item is rows for item in result):
        raise OptionError(
            f"the transform returned its rows too, as torchvision's do. {TORCHVISION}"
        )
    try:
        count = len(result)
    except TypeError:
        count = None
    if count != len(rows) or isinstance(result, dict | str | bytes):
        what = type(result).__name__ + ("" if count is None else f" of length {count}")
        raise OptionError(
            f"the transform must return an array with one result for each of its {len(rows)} "
            f"rows, but returned a {what}"
        )
    if isinstance(result, list | tuple):
        items = [_own(item) for item in result]
        if not all(isinstance(item, np.ndarray) for item in items):
            return items
        dtype = np.result_type(*{item.dtype for item in items})
        return [item.astype(dtype, copy=False) for item in items]
    own: Sequence[Any] = _own(result)
    return own


def _own(value: Any) -> Any:
    if hasattr(value, "detach"):
        if not value.is_cpu:
            return value.detach().clone()
        try:
            value = value.detach().numpy()
        except TypeError:
            raise OptionError(f"Arrow has no type for the transform's {value.dtype}") from None
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise OptionError(f"the transform must return numbers, not values of type {array.dtype}")
    return array


def on_host(samples: Sequence[Any]) -> Sequence[Any]:
    """Samples as arrays. Those on a GPU cross over in one copy, which also waits for them."""
    first = samples[0][0] if isinstance(samples[0], list) else samples[0]
    if not hasattr(first, "cpu"):
        return samples
    if len({shape_of(sample) for sample in samples}) > 1:
        return [sample.cpu().numpy() for sample in samples]
    return list(as_torch(samples).cpu().numpy())
