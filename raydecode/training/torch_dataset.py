"""`FrameDataset`, a map-style dataset for PyTorch's own DataLoader, and its values as tensors."""

import warnings
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
import torch

from raydecode.errors import OptionError, logger
from raydecode.manifest.rows import ROW_ID, with_samples
from raydecode.options.models import ReaderKeywords
from raydecode.reader.frame_reader import FrameReader, checked_epoch, is_random, opened
from raydecode.sampling import leaves_out_short


class FrameDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """A manifest's samples by position. Each is a dict with the columns of `read_frames`.

    >>> dataset = FrameDataset("train.csv", sample=Clips(16, random=True), size=(224, 224))
    >>> loader = DataLoader(dataset, batch_size=8, num_workers=4, persistent_workers=True)
    >>> for epoch in range(10):
    ...     dataset.set_epoch(epoch)
    ...     for batch in loader: ...

    Args:
        manifest: The videos, as in `read_frames`. Its rows are held in memory, in Arrow.
        **options: Those of `FrameReader`. With ``on_error="skip"``, a batch may come out short,
            or empty, which `collate` takes.

    Raises:
        OptionError: The number of samples can't be known without opening the videos.
        ManifestError: The manifest is missing or malformed.
    """

    def __init__(self, manifest: object, **options: Unpack[ReaderKeywords]) -> None:
        self._reader = FrameReader(**options)
        self._spec, rows = opened(manifest, self._reader._options)
        self._rows = rows.combine_chunks()
        own = self._spec.options
        if not self._spec.samples_per_row or own.drop or leaves_out_short(own.sample):
            raise OptionError(
                "a FrameDataset needs each row to give a known number of samples; use no drop, and "
                "Uniform, Linspace, padded Clips with a count, or Fps with stack=True; or use "
                "Loader or read_frames"
            )
        self._per_row = self._spec.samples_per_row
        self._epoch = torch.zeros(1, dtype=torch.int64)
        self._is_set, self._has_warned = torch.tensor(False), torch.tensor(False)
        self._was_read = torch.zeros(len(self), dtype=torch.bool)
        self._share()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._share()

    def _share(self) -> None:
        """A persistent worker's copy of this object sees a later change only in shared memory."""
        for tensor in (self._epoch, self._is_set, self._has_warned, self._was_read):
            tensor.share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int) -> None:
        """Call this before each pass. With the seed, the epoch decides every random choice."""
        self._epoch.numpy().view(np.uint64)[0] = checked_epoch(epoch)
        self._is_set.fill_(True)

    def __len__(self) -> int:
        return len(self._rows) * self._per_row

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not (found := self.__getitems__([index])):
            raise OptionError(f"sample {index} was left out, so it can be read only in a batch")
        return found[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """A DataLoader calls this with each batch. A video in it is decoded once."""
        places = np.array([range(len(self))[index] for index in indices], np.int64)
        self._warn_of_repeats(places)
        row, sample = np.divmod(np.unique(places), self._per_row)
        rows = self._rows.take(row)
        if self._per_row > 1:
            rows = with_samples(rows, pa.array(sample), pa.array(sample + 1))
        table = self._reader._read(self._spec, rows, int(self._epoch.numpy().view(np.uint64)[0]))
        columns = {name: values_of(table[name]) for name in table.schema.names}
        found = table[ROW_ID].to_numpy() * self._per_row + table["sample_index"].to_numpy()
        position = {place: at for at, place in enumerate(found.tolist())}
        chosen = (position[place] for place in places.tolist() if place in position)
        return [{name: values[at] for name, values in columns.items()} for at in chosen]

    def _warn_of_repeats(self, places: Any) -> None:
        if self._is_set or self._has_warned or not is_random(self._spec.options):
            return
        if self._was_read[places].any():
            self._has_warned.fill_(True)
            logger.warning(
                "A sample was read again with the same random choices. Call set_epoch on the "
                "FrameDataset before each epoch"
            )
        self._was_read[places] = True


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
