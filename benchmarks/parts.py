"""Read frames back from any contender's Parquet, without raydecode's help."""

import io
from collections.abc import Iterator
from pathlib import Path, PurePath

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.errors import FramesDiffer
from benchmarks.job import SIZE
from benchmarks.same_frames import Pixels, Row


def read_rows(folder: Path, encoding: str) -> Iterator[Row]:
    """Yield every row of the parts in ``folder``, holding only a few frames at a time."""
    for part in sorted(folder.glob("*.parquet")):
        with pq.ParquetFile(part) as file:
            for batch in file.iter_batches(64, columns=["uri", "frame_index", "frame"]):
                for uri, index, frame in zip(
                    batch["uri"].to_pylist(),
                    batch["frame_index"].to_pylist(),
                    _frames(batch["frame"], encoding),
                    strict=True,
                ):
                    yield PurePath(uri).name, index, frame


def _frames(column: pa.Array, encoding: str) -> Iterator[Pixels]:
    if encoding == "tensor":
        if not isinstance(column.type, pa.FixedShapeTensorType):
            raise FramesDiffer(f"the frames are stored as {column.type}, not as tensors")
        yield from column.to_numpy_ndarray()
    elif encoding == "raw":
        for data in column.to_pylist():
            if len(data) != SIZE[0] * SIZE[1] * 3:
                raise FramesDiffer(f"a frame has {len(data)} bytes, which is not RGB at {SIZE}")
            yield np.frombuffer(data, np.uint8).reshape(*SIZE, 3)
    else:
        for data in column.to_pylist():
            yield np.asarray(Image.open(io.BytesIO(data)))
