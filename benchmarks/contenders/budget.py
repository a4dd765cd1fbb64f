"""Jobs that press on the memory budget. Each consumes its frames, and prints how many rows came.

The footage is black, but for a square in the middle whose grey tells the frame's number.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

import raydecode as rd
from benchmarks.default_footage import PERIOD, STEP
from benchmarks.errors import FramesDiffer


def count_rows(tables: Iterable[pa.Table]) -> int:
    """Also checks the frames of each table's last row."""
    count = 0
    for table in tables:
        count += len(table)
        is_clip = "clip" in table.schema.names
        if not (cell := table["clip" if is_clip else "frame"][-1]).is_valid:
            continue
        pixels = cell.to_numpy()
        grey = pixels[..., pixels.shape[-3] // 2, pixels.shape[-2] // 2, 1]
        shown = np.round(grey * (219 / 255 / STEP))
        wanted = np.array(table["clip_frame_index" if is_clip else "frame_index"][-1].as_py())
        if not np.array_equal(shown, wanted % PERIOD):
            raise FramesDiffer(f"frames {wanted} show {shown}, in a loop of {PERIOD}")
    return count


def _tables(way: str, manifest: str, reads: int, options: dict[str, Any]) -> Iterator[pa.Table]:
    if way == "read_frames":
        dataset = rd.read_frames(manifest, **options)
        yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow")
        return
    with rd.FrameReader(**options) as reader:
        for _ in range(reads):
            yield reader.read(manifest)


if __name__ == "__main__":
    print(count_rows(_tables(*json.loads(sys.argv[1]))))
