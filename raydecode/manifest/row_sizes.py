"""Measures an Arrow table's rows in bytes, and cuts tables by that measure.

A row's size goes by its values alone, so a cut falls in the same place however they are chunked.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Sizes = NDArray[np.int64]

_OFFSET_BYTES = 4
_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_VIEWS = (pa.string_view(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.FixedSizeListType)


def null_bytes(kind: pa.DataType) -> int:
    """What a value of this type takes at least, even if it is null."""
    kind = getattr(kind, "storage_type", kind)
    if isinstance(kind, pa.StructType):
        return sum(null_bytes(field.type) for field in kind)
    if isinstance(kind, pa.FixedSizeListType):
        return int(kind.list_size) * null_bytes(kind.value_type)
    try:
        return max(1, int(kind.bit_width) // 8)
    except ValueError:
        return _OFFSET_BYTES


def row_bytes(table: pa.Table) -> Sizes:
    """Each row's bytes. A dictionary's entry counts in every row that has it."""
    total = np.zeros(len(table), np.int64)
    for column in table.columns:
        start = 0
        for chunk in column.chunks:
            total[start : start + len(chunk)] += _value_bytes(chunk)
            start += len(chunk)
    return total


def _value_bytes(array: pa.Array) -> Any:
    """Each value's bytes, or one number if they are all alike."""
    array = getattr(array, "storage", array)
    kind, least = array.type, null_bytes(array.type)
    if array.null_count == len(array):
        return least
    if isinstance(kind, pa.DictionaryType):
        entries = np.broadcast_to(_value_bytes(array.dictionary), len(array.dictionary))
        return least + _or_zero(pa.array(entries).take(array.indices))
    if kind in _STRINGS:
        return least + _or_zero(pc.binary_length(array))
    if kind in _VIEWS:  # Each is 16 bytes, and begins with its length.
        lengths = np.frombuffer(array.buffers()[1], "<i4")[4 * array.offset :: 4][: len(array)]
        return least + np.where(array.is_valid(), lengths, 0)
    if isinstance(kind, pa.StructType):
        return sum(map(_value_bytes, array.flatten()))
    if isinstance(kind, pa.MapType):
        array = array.cast(pa.list_(kind.field(0)))
    if isinstance(array.type, _LISTS):
        lengths, items = _or_zero(pc.list_value_length(array)), _value_bytes(array.flatten())
        if np.ndim(items):
            ends = np.append(0, np.cumsum(items))[np.cumsum(lengths)]
            return np.maximum(least, np.diff(ends, prepend=0))
        return np.maximum(least, lengths * items)
    return least


def _or_zero(numbers: pa.Array) -> Sizes:
    return np.asarray(numbers.fill_null(0) if numbers.null_count else numbers, np.int64)


def runs(sizes: Sizes, nbytes: int) -> Iterator[slice]:
    """Runs of rows that take at most ``nbytes``. A larger row is a run of its own."""
    ends, start = np.cumsum(sizes), 0
    while start < len(sizes):
        most = ends[start] - sizes[start] + nbytes
        stop = max(start + 1, int(np.searchsorted(ends, most, side="right")))
        yield slice(start, stop)
        start = stop


def batches(tables: Iterable[pa.Table], nbytes: int) -> Iterator[tuple[pa.Table, bool]]:
    """The `runs` of a stream of tables, each in one chunk, and whether it is the last."""
    held: list[pa.Table] = []
    used = 0
    for table in filter(len, tables):
        # The rows that are held stand first, as one row.
        sizes = np.append(used, row_bytes(table))
        for run in runs(sizes, nbytes):
            if run.start and held:
                yield _emptied(held), False
            if run.stop > 1:
                held.append(table[max(run.start - 1, 0) : run.stop - 1])
            used = int(sizes[run].sum())
    if held:
        yield _emptied(held), True


def _emptied(held: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(held).combine_chunks()
    held.clear()
    return table
