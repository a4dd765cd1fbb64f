"""The row table: the one standard Arrow table of requests that every manifest becomes.

A row table holds the user's columns as they will be output, ``row_id``, and the request columns:
typed, resolved copies that say what to decode, and never reach an output.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.manifest.schema import FRAME_ROLES, is_list, plain
from raydecode.manifest.schema import PREFIX as PREFIX
from raydecode.manifest.schema import ROW_ID as ROW_ID
from raydecode.manifest.values import parse_descriptors, resolve_uris, role_numbers, shown

URI = PREFIX + "uri"
OFFSET = PREFIX + "offset"
LENGTH = PREFIX + "length"
SIZE = PREFIX + "size"
FRAME_INDEX = PREFIX + "frame_index"
TIMESTAMP = PREFIX + "timestamp"
START = PREFIX + "start"
END = PREFIX + "end"
PROBLEM = PREFIX + "problem"
# Only in rows with cameras: when each one's first frame lies on a clock that they share.
CLOCK = PREFIX + "clock"
# Only in an extraction's rows with cameras: the times of each one's frames in that extraction.
SOURCE_TIME = PREFIX + "source_time"

# Only in work units: the row gives just this range of its samples. A null is an open end.
SAMPLE_START = PREFIX + "sample_start"
SAMPLE_STOP = PREFIX + "sample_stop"
# Only in work units: the `ByteSource.content_version` that the row's file must have. The column's
# name is stored in output folders, so it keeps an older word.
CONTENT_VERSION = PREFIX + "pin"
# Likewise for each camera's file, under `of_camera`.
CAMERA_VERSION = PREFIX + "camera_version"
# Only in the work units of a resumed dataset: the indices of the samples to leave out.
CONSUMED = PREFIX + "consumed"
# Only in the work units of a Loader that has probed its videos itself: their `STORED_BYTES`.
PROBED_BYTES = PREFIX + "probed_bytes"

STORED_BYTES = "video_stored_bytes"
"""The column of a catalog by which a job tells that a video was replaced."""
STREAM_INDEX, IMAGE_FPS = "video_stream_index", "video_image_fps"
"""And those that hold the options with which it was made, as its facts depend on them."""
BARS = "video_box"

_Columns = dict[str, pa.Array]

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
        (PROBLEM, pa.string()),  # Why the row is invalid, or null.
    ]
)


def user_columns(schema: pa.Schema) -> list[str]:
    """The names of the user's own columns in a row table."""
    return [name for name in schema.names if name != ROW_ID and not name.startswith(PREFIX)]


def of_camera(name: str, camera: int) -> str:
    """The name of one camera's request column, in rows that have a video for each camera."""
    return f"{name}#{camera}" if camera else name


def camera_column(rows: pa.Table, name: str, camera: int) -> pa.ChunkedArray:
    """A camera's request column, or the first's if they share it."""
    own = of_camera(name, camera)
    return rows[own if own in rows.schema.names else name]


def with_samples(rows: pa.Table, start: pa.Array, stop: pa.Array) -> pa.Table:
    """The rows, each asking for only a range of its samples."""
    rows = rows.drop_columns([n for n in (SAMPLE_START, SAMPLE_STOP) if n in rows.schema.names])
    return rows.append_column(SAMPLE_START, start).append_column(SAMPLE_STOP, stop)


def content_versions_in(rows: pa.Table, camera: int | None = None) -> pa.Array:
    for name in (None if camera is None else of_camera(CAMERA_VERSION, camera), CONTENT_VERSION):
        if name in rows.schema.names:
            return rows[name].combine_chunks()
    return pa.nulls(len(rows), pa.string())


def with_content_versions(rows: pa.Table, versions: pa.Array) -> pa.Table:
    rows = rows.drop_columns([CONTENT_VERSION] if CONTENT_VERSION in rows.schema.names else [])
    return rows.append_column(CONTENT_VERSION, versions)


def no_rows(users: pa.Schema) -> pa.Table:
    """An empty row table. `Schema.empty_table` fails on some tensor types."""
    schema = pa.schema([*users, (ROW_ID, pa.int64()), *REQUEST_SCHEMA])
    return pa.Table.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)


@dataclass(frozen=True)
class RowLayout:
    """What all the shards of a manifest have in common."""

    schema: pa.Schema  # The user's columns, as they will be output.
    roles: Mapping[str, str]  # The column of each role that is present.
    wants_frames: bool  # Whether the rows name their frames.
    clip_length: int | None  # How many frames each row names, if it does so in a list.
    listed: bool  # These two are as in `Scan`.
    placed: bool = field(default=False, kw_only=True)
    # By name. In a LeRobot dataset, the value is the length of its window, if it has one.
    cameras: Mapping[str, int | None] = field(default_factory=dict, kw_only=True)
    has_topics: bool = field(default=False, kw_only=True)  # The cameras lie in one log.

    @property
    def num_videos(self) -> int:
        """How many a row has."""
        return len(self.cameras) or 1


class _Problems:
    """Collects the first problem found in each row."""

    def __init__(self) -> None:
        self.causes: dict[int, str] = {}

    def add(self, bad: pa.Array, cause: Callable[[int], str]) -> None:
        for row in pc.indices_nonzero(bad).to_pylist() if bad.true_count else ():
            if row not in self.causes:
                self.causes[row] = cause(row)


def request_columns(table: pa.Table, layout: RowLayout, base: str) -> list[pa.Array]:
    """Works out what each row asks to decode, as the columns of ``REQUEST_SCHEMA``, in order.

    Relative paths start from ``base``. An invalid row keeps only its URI, and gets a ``PROBLEM``.
    """
    count, roles, problems = len(table), layout.roles, _Problems()
    numbers = role_numbers(table, roles)
    request = _place(table, layout, base, numbers, problems)
    if layout.wants_frames:
        request.update(_frames(numbers, layout, problems))
    for role, column in (("start", START), ("end", END)):
        if role in numbers:
            request[column] = numbers[role]
            _check_finite(numbers[role], roles[role], problems)

    if problems.causes:
        causes = pa.array([problems.causes.get(row) for row in range(count)], pa.string())
        valid = pa.array(np.arange(count), mask=np.asarray(causes.is_valid()))
        request = {
            name: values if name == URI else values.take(valid) for name, values in request.items()
        }
        request[OFFSET] = request[OFFSET].fill_null(0)
        request[PROBLEM] = causes
    return [
        request[each.name] if each.name in request else pa.nulls(count, each.type)
        for each in REQUEST_SCHEMA
    ]


def _place(
    table: pa.Table, layout: RowLayout, base: str, numbers: _Columns, problems: _Problems
) -> _Columns:
    """Where each row's video lies."""
    roles = layout.roles
    if layout.placed:
        causes = plain(table[PROBLEM])
        problems.add(causes.is_valid(), lambda row: causes[row].as_py())
        return {name: plain(table[name]) for name in (URI, OFFSET, LENGTH)} | {
            SIZE: plain(table[LENGTH])
        }
    if "descriptor" in roles:
        uri = _unpack(plain(table[roles["descriptor"]]), layout, numbers, problems)
    else:
        uri = plain(table[roles.get("uri", URI)]).cast(pa.string())
    request = {URI: uri if layout.listed or "data" in roles else resolve_uris(uri, base)}
    if request[URI].null_count:
        name = roles.get("uri", "the descriptor's URI")
        problems.add(request[URI].is_null(), lambda _: f"{name} is empty")

    request[OFFSET] = pa.array(np.zeros(len(table), np.int64))
    if "data" in roles:  # As `VideoRef.table_row` explains.
        request |= {OFFSET: plain(table[OFFSET]), LENGTH: request[OFFSET]}
    elif "offset" in numbers:
        request.update(_byte_range(numbers["offset"], numbers.get("length"), problems))
    elif SIZE in table.schema.names:
        request[SIZE] = plain(table[SIZE])
    return request


def _unpack(cells: pa.Array, layout: RowLayout, numbers: _Columns, problems: _Problems) -> pa.Array:
    """Returns the descriptors' URIs, and adds their other fields to ``numbers``."""
    name, found = layout.roles["descriptor"], parse_descriptors(cells)
    problems.add(cells.is_null(), lambda _: f"{name} is empty")
    problems.add(
        found.uri.is_null(),
        lambda row: (
            f"{name} is not a Paimon descriptor: {len(cells[row].as_py())} bytes "
            f"that begin {cells[row].as_py()[:12].hex()}"
        ),
    )
    if layout.wants_frames and not any(role in numbers for role in FRAME_ROLES):
        numbers["frame_index"] = found.frame_index
        problems.add(found.frame_index.is_null(), lambda _: f"{name} is a blob among video frames")
    else:
        problems.add(found.frame_index.is_valid(), lambda _: f"{name} is a video frame among blobs")
    numbers.update(offset=found.offset, length=found.length)
    return found.uri


def _byte_range(offset: pa.Array, length: pa.Array | None, problems: _Problems) -> _Columns:
    filled = offset.fill_null(0) if offset.null_count else offset
    problems.add(pa.array(filled.to_numpy() < 0), lambda row: f"offset is {offset[row]}, below 0")
    if length is None:
        return {OFFSET: filled}
    problems.add(
        pa.array((length.fill_null(1) if length.null_count else length).to_numpy() <= 0),
        lambda row: f"length is {length[row]}, but a video has at least 1 byte",
    )
    if offset.null_count:
        problems.add(
            pc.and_(offset.is_null(), length.is_valid()),
            lambda row: f"length is {length[row]}, but offset is empty",
        )
    return {OFFSET: filled, LENGTH: length, SIZE: length}


def _frames(numbers: _Columns, layout: RowLayout, problems: _Problems) -> _Columns:
    given = {role: numbers[role] for role in FRAME_ROLES if role in numbers}
    if len(given) == 2:  # Beside an index, NaN can only mean that there is no time.
        given["timestamp"] = pc.if_else(given["frame_index"].is_valid(), None, given["timestamp"])
    if all(values.null_count for values in given.values()):
        names = " and ".join(layout.roles.get(role, role) for role in given)
        empty = np.logical_and.reduce([np.asarray(values.is_null()) for values in given.values()])
        cause = f"{names} {'are' if len(given) == 2 else 'is'} empty"
        problems.add(pa.array(empty), lambda _: cause)
    columns = {"frame_index": FRAME_INDEX, "timestamp": TIMESTAMP}
    return {
        columns[role]: _as_lists(values, layout.roles.get(role, role), layout.clip_length, problems)
        for role, values in given.items()
    }


def _as_lists(
    values: pa.Array, name: str, clip_length: int | None, problems: _Problems
) -> pa.Array:
    if not is_list(values.type):
        if pa.types.is_floating(values.type):
            _check_finite(values, name, problems)
        if clip_length not in (None, 1):
            problems.add(
                values.is_valid(),
                lambda _: f"{name} names 1 frame, but the first clip has {clip_length}",
            )
        if not values.null_count:
            return pa.ListArray.from_arrays(np.arange(len(values) + 1, dtype=np.int32), values)
        offsets = np.append(0, np.cumsum(np.asarray(values.is_valid()))).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, values.drop_null(), mask=values.is_null())

    lengths = pc.list_value_length(values)
    problems.add(pc.equal(lengths, 0), lambda _: f"{name} is an empty list")
    problems.add(
        pc.not_equal(lengths, clip_length or 0),
        lambda row: (
            f"{name} has length {lengths[row]}, but the first clip has {clip_length} frames"
        ),
    )
    usable = pc.is_finite(values.flatten()).fill_null(False)
    if usable.false_count:
        invalid = np.zeros(len(values), bool)
        invalid[pc.list_parent_indices(values).filter(pc.invert(usable)).to_numpy()] = True
        problems.add(
            pa.array(invalid),
            lambda row: f"{name} is {shown(values[row].as_py())}, with an entry that is no number",
        )
    return values


def _check_finite(times: pa.Array, name: str, problems: _Problems) -> None:
    problems.add(pc.invert(pc.is_finite(times)), lambda row: f"{name} is {times[row]}, not a time")
