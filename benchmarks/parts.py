"""Check any contender's Parquet, without raydecode's help."""

import io
import itertools
import random
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.errors import FramesDiffer
from benchmarks.same_frames import Expected, Pixels, Row, check_near_frames, check_same_frames

JPEG_TOLERANCE = 5.0
"""How far a JPEG may be from its frame: the mean, in levels of 255."""
MOST_COMPARED = 2000
"""Reading every frame of a large output would take as long as making it."""


def check_parts(
    folder: Path, encoding: str, expected: Mapping[str, Expected], *, exact: bool = True
) -> None:
    """Every row must name a wanted frame. Pixels are compared in row groups taken at random."""
    shape = next(iter(expected.values())).frames.shape[1:]
    if not exact:
        check_near_frames(_rows(folder, encoding, shape), expected)
        return
    tolerance = JPEG_TOLERANCE if encoding == "jpeg" else 0
    check_same_frames(_rows(folder, encoding, shape), expected, tolerance=tolerance)


def _rows(folder: Path, encoding: str, shape: tuple[int, ...]) -> Iterator[Row]:
    parts = sorted(folder.glob("*.parquet"))
    groups = [(part, n) for part in parts for n in range(pq.read_metadata(part).num_row_groups)]
    random.shuffle(groups)
    compared = 0
    for part, group in groups:
        columns = ["uri", "frame_index"] + ["frame"] * (compared < MOST_COMPARED)
        with pq.ParquetFile(part) as file:
            for batch in file.iter_batches(256, [group], columns):
                names = [uri.rpartition("/")[2] for uri in batch["uri"].to_pylist()]
                frames = itertools.repeat(None, len(batch))
                if "frame" in columns:
                    frames = _frames(batch["frame"], encoding, shape)
                    compared += len(batch)
                yield from zip(names, batch["frame_index"].to_pylist(), frames, strict=True)


def _frames(column: pa.Array, encoding: str, shape: tuple[int, ...]) -> Iterator[Pixels]:
    if encoding == "tensor":
        if not isinstance(column.type, pa.FixedShapeTensorType):
            raise FramesDiffer(f"the frames are stored as {column.type}, not as tensors")
        yield from column.to_numpy_ndarray()
    elif encoding == "raw":
        for data in column.to_pylist():
            if len(data) != np.prod(shape):
                raise FramesDiffer(f"a frame has {len(data)} bytes, which is not {shape}")
            yield np.frombuffer(data, np.uint8).reshape(shape)
    else:
        for data in column.to_pylist():
            yield np.asarray(Image.open(io.BytesIO(data)))
