"""The table that every kind of manifest is turned into.

A row table holds the user's columns as they will be output, ``row_id``, and the request
columns below. The request columns are typed, resolved copies that never reach an output.
"""

from __future__ import annotations

import pyarrow as pa

ROW_ID = "row_id"

PREFIX = "__raydecode_"
URI = PREFIX + "uri"
OFFSET = PREFIX + "offset"
LENGTH = PREFIX + "length"
SIZE = PREFIX + "size"
FRAME_INDEX = PREFIX + "frame_index"
TIMESTAMP = PREFIX + "timestamp"
START = PREFIX + "start"
END = PREFIX + "end"
PROBLEM = PREFIX + "problem"

# Only in units: a row that has these gives the samples in this range. A null is an open end.
SAMPLE_START = PREFIX + "sample_start"
SAMPLE_STOP = PREFIX + "sample_stop"
# Only in units: if this is set, the row's file must have this `ByteSource.content_version`.
CONTENT_VERSION = PREFIX + "pin"

REQUEST_SCHEMA = pa.schema(
    [
        (URI, pa.string()),  # An absolute path or a URL. Null only where PROBLEM is set.
        (OFFSET, pa.int64()),  # Never null: 0 for a whole file.
        (LENGTH, pa.int64()),  # Null: to the end of the file.
        (SIZE, pa.int64()),  # The video's bytes, where a listing or `length` tells them.
        (FRAME_INDEX, pa.list_(pa.int64())),  # One entry for a frame, more for a clip, or null.
        (TIMESTAMP, pa.list_(pa.float64())),  # Likewise. At most one of the two is set.
        (START, pa.float64()),
        (END, pa.float64()),
        (PROBLEM, pa.string()),  # Why the row asks for nothing that can be delivered, or null.
    ]
)


def user_columns(schema: pa.Schema) -> list[str]:
    """The names of the user's own columns in a row table."""
    return [name for name in schema.names if name != ROW_ID and not name.startswith(PREFIX)]


def of_camera(name: str, camera: int) -> str:
    """A request column of one camera, in a row that names a video for each of several."""
    return f"{name}#{camera}" if camera else name


def with_samples(rows: pa.Table, start: pa.Array, stop: pa.Array) -> pa.Table:
    """The rows, each asking for only a range of its samples."""
    rows = rows.drop_columns([n for n in (SAMPLE_START, SAMPLE_STOP) if n in rows.schema.names])
    return rows.append_column(SAMPLE_START, start).append_column(SAMPLE_STOP, stop)


def content_versions_in(rows: pa.Table) -> pa.Array:
    if CONTENT_VERSION in rows.schema.names:
        return rows[CONTENT_VERSION].combine_chunks()
    return pa.nulls(len(rows), pa.string())


def with_content_versions(rows: pa.Table, pins: pa.Array) -> pa.Table:
    rows = rows.drop_columns([CONTENT_VERSION] if CONTENT_VERSION in rows.schema.names else [])
    return rows.append_column(CONTENT_VERSION, pins)


def no_rows(users: pa.Schema) -> pa.Table:
    """An empty row table. `Schema.empty_table` fails on some tensor types."""
    schema = pa.schema([*users, (ROW_ID, pa.int64()), *REQUEST_SCHEMA])
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)
