"""Videos that cost nothing to make or to extract, and a check of a folder against a fresh run."""

import functools
import io
import tempfile
from collections import Counter
from pathlib import Path

import av
import numpy as np

import raydecode as rd
from tests.support.tables import extracted

OPTIONS = {"sample": "every:2", "num_actors": 0, "backend": "pyav"}


@functools.cache
def video(number, frames=3):
    """An AVI file. Every number gives other pixels, and videos of as many frames have one size."""
    file = io.BytesIO()
    with av.open(file, "w", "avi") as container:
        stream = container.add_stream("rawvideo", 10, width=8, height=8, pix_fmt="yuv420p")
        for index in range(frames):
            planes = np.random.default_rng([number, index]).integers(16, 235, (12, 8), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")))
        container.mux(stream.encode())
    return file.getvalue()


def write(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
    return str(path)


def rows_in(folder, storage_options=None):
    rows = [row for table in extracted(folder, storage_options) for row in table.to_pylist()]
    return sorted(rows, key=lambda row: (row["row_id"], row["sample_index"]))


def counted(rows):
    """Without the columns that depend on a folder's history."""
    own = ("row_id", "file_name", "file_names")
    return Counter(repr(sorted((k, v) for k, v in row.items() if k not in own)) for row in rows)


def assert_as_fresh(out, manifest, **options):
    storage, options = options.get("storage_options"), OPTIONS | options
    with tempfile.TemporaryDirectory() as fresh:
        rd.extract(manifest, fresh, **options)
        assert counted(rows_in(out, storage)) == counted(rows_in(fresh))
