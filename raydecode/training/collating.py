"""A PyTorch collate function for batches with strings, nulls or frames of mixed sizes."""

from typing import Any

import pyarrow as pa
import torch
from ray.data.collate_fn import ArrowBatchCollateFn

from raydecode.training.torch_dataset import values_of


class _Collate(ArrowBatchCollateFn):
    """Numbers and tensors as torch tensors; strings, nulls and anything else as lists.

    >>> dataset.iter_torch_batches(batch_size=32, collate_fn=collate)

    It also takes a DataLoader's samples of a `FrameDataset`. A tensor shares the batch's memory
    where it can, so treat it as read-only.
    """

    def __call__(self, batch: pa.Table | list[dict[str, Any]]) -> Any:
        if isinstance(batch, list):
            return {
                name: _stacked([row[name] for row in batch]) for row in batch[:1] for name in row
            }
        return {name: values_of(batch[name]) for name in batch.schema.names}


def _stacked(values: list[Any]) -> Any:
    is_even = all(isinstance(v, torch.Tensor) and v.shape == values[0].shape for v in values)
    are_numbers = all(isinstance(value, int | float) for value in values)
    return torch.utils.data.default_collate(values) if is_even or are_numbers else values


collate = _Collate()
