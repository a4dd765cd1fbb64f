"""Frames as Arrow tables, with no copy, and the Parquet settings that write them fastest."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def writer_options(encoding: str) -> dict[str, object]:
    """The settings that raydecode gives pixels, so that no ratio comes from a setting."""
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    if encoding != "tensor":
        return options
    split = {"frame.list.element": "BYTE_STREAM_SPLIT"}
    return options | {"compression": "lz4", "column_encoding": split, "write_batch_size": 1 << 16}


def frame_table(
    uris: Sequence[str], indices: Sequence[int], frames: NDArray[np.uint8], encoding: str
) -> pa.Table:
    """A row for each of ``frames``, which are ``[N, H, W, 3]``, as ``tensor`` or ``raw``."""
    count, height, width, channels = frames.shape
    pixels = np.ascontiguousarray(frames).reshape(-1)
    frame_bytes = height * width * channels
    columns = {"uri": pa.array(uris, pa.string()), "frame_index": pa.array(indices, pa.int64())}
    if encoding == "tensor":
        kind = pa.fixed_shape_tensor(pa.uint8(), (height, width, channels))
        storage = pa.FixedSizeListArray.from_arrays(pa.array(pixels), frame_bytes)
        columns["frame"] = pa.ExtensionArray.from_storage(kind, storage)
    else:
        buffers = [None, pa.py_buffer(pixels)]
        columns["frame"] = pa.Array.from_buffers(pa.binary(frame_bytes), count, buffers)
        columns["frame_height"] = pa.array(np.full(count, height, np.int32))
        columns["frame_width"] = pa.array(np.full(count, width, np.int32))
    return pa.table(columns)
