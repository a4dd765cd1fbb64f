"""A PyTorch collate function for batches with strings, nulls or frames of mixed sizes."""

from typing import Any

import pyarrow as pa
from ray.data.collate_fn import ArrowBatchCollateFn

from raydecode.torch_values import values_of


class _Collate(ArrowBatchCollateFn):
    """Numbers and tensors as torch tensors; strings, nulls and anything else as lists.

    >>> dataset.iter_torch_batches(batch_size=32, collate_fn=collate)

    A tensor shares the batch's memory where it can, so treat it as read-only.
    """

    def __call__(self, batch: pa.Table) -> Any:
        return {name: values_of(batch[name]) for name in batch.schema.names}


collate = _Collate()
