"""Looking into tables of frames."""

import numpy as np
import pyarrow as pa

from raydecode.output.read import parts_in
from raydecode.storage.folder import Folder
from tests.support import oracle
from tests.support.awkward import read_number


def pixels(table, column="frame"):
    """A list of arrays, with None for a null."""
    cells = table[column]
    if not isinstance(cells.type, pa.FixedShapeTensorType):
        return [cell.as_py() if cell.is_valid else None for cell in cells]
    return [cell.to_numpy() if cell.is_valid else None for cell in cells]


def numbers(table, column="frame"):
    """The number that each frame shows; for clips, a list for each."""
    return [
        None if item is None else read_number(item) if item.ndim == 3 else [*map(read_number, item)]
        for item in pixels(table, column)
    ]


def collected(dataset):
    """One pass over a Ray dataset, in the order that it came."""
    batches = dataset.iter_batches(batch_size=None, batch_format="pyarrow")
    return pa.concat_tables([batch for batch in batches if len(batch)], promote_options="default")


def in_order(table):
    keys = [name for name in ("epoch", "row_id", "sample_index") if name in table.schema.names]
    return table.sort_by([(name, "ascending") for name in keys])


def keys_of(table):
    return sorted(zip(table["row_id"].to_pylist(), table["sample_index"].to_pylist(), strict=True))


def assert_true_frames(table, backend):
    """Each row's frame is the one that a start-to-end decode of its ``uri`` gives."""
    assert len(table)
    rows = zip(table["uri"].to_pylist(), table["frame_index"].to_pylist(), strict=True)
    for (uri, index), frame in zip(rows, pixels(table), strict=True):
        np.testing.assert_array_equal(frame, oracle.decode_all(uri, backend)[index])


def assert_same_but_pixels(found, right):
    """Rows, shapes, times, frame numbers and errors."""
    assert found.schema == right.schema
    for name in found.schema.names:
        if isinstance(found[name].type, pa.ExtensionType | pa.FixedShapeTensorType):
            shapes = [[*map(np.shape, pixels(table, name))] for table in (found, right)]
            assert shapes[0] == shapes[1]
        else:
            assert found[name].equals(right[name]), name


def psnrs(found, right, column="frame"):
    pairs = zip(pixels(found, column), pixels(right, column), strict=True)
    errors = [np.square(a.astype(float) - b).mean() for a, b in pairs if a is not None]
    return [10 * np.log10(255**2 / max(error, 1)) for error in errors]


def extracted(folder, storage_options=None):
    """The tables that `read_extracted` would give, without Ray."""
    parts = parts_in(Folder(folder, storage_options), allow_incomplete=False)
    return [table for part in parts for table in part.tables()]


def extracted_rows(folder, storage_options=None):
    """Likewise as dicts, in which tensors are arrays."""
    rows = [row for table in extracted(folder, storage_options) for row in rows_of(table)]
    return sorted(rows, key=lambda row: (row["row_id"], row["sample_index"]))


def rows_of(table):
    columns = {name: pixels(table, name) for name in table.schema.names}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
