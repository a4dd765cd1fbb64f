"""raydecode's engine without Ray."""

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

import raydecode as rd
from benchmarks.job import SIZE

torch.set_num_threads(1)


def open_reader(samples: int | None, **options: object) -> rd.FrameReader:
    return rd.FrameReader(sample=rd.Uniform(samples) if samples else None, size=SIZE, **options)


def unpack(table: pa.Table) -> tuple[list[int], NDArray[np.uint8]]:
    """The indices and the frames, as ``[N, H, W, 3]``, of what ``FrameReader.read`` returned."""
    column = table["frame"]
    # combine_chunks copies even a lone chunk.
    frames = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return table["frame_index"].to_pylist(), frames.to_numpy_ndarray()
