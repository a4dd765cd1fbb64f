"""Apache Paimon's blob and video-frame descriptors.

Both are little-endian and unpadded: a header, the URI's length in 4 bytes, the URI, and then
int64 fields, of which the first three are the offset, the length and a frame's index.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view

_FRAME = b"\x01MRFOEDIV"
_BLOB = b"\x02CSEDBOLB"
_OLD_BLOB = b"\x01"  # It has no magic, so only its exact size vouches for it.
_PADDING = 32


@dataclass(frozen=True)
class Descriptors:
    uri: pa.Array  # Null where the descriptor is null or malformed.
    offset: pa.Array
    length: pa.Array  # Null: to the end of the file.
    frame_index: pa.Array  # Null for a blob.


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or (
        pa.types.is_fixed_size_binary(kind)
    )


def parse_descriptors(cells: pa.Array) -> Descriptors:
    cells = cells.cast(pa.large_binary()).fill_null(b"")
    _, offsets, values = cells.buffers()
    bounds = np.frombuffer(offsets, np.int64)[cells.offset : cells.offset + len(cells) + 1]
    # Padding lets every row's fields be gathered before we know which rows are sound.
    data = np.concatenate(
        [np.frombuffer(values, np.uint8)[bounds[0] : bounds[-1]], np.zeros(_PADDING, np.uint8)]
    )
    starts, stops = bounds[:-1] - bounds[0], bounds[1:] - bounds[0]

    def begins(header: bytes) -> npt.NDArray[np.bool_]:
        return np.asarray(pc.starts_with(cells, header))

    is_frame, is_blob = begins(_FRAME), begins(_BLOB)
    uri_starts = starts + np.where(is_frame | is_blob, len(_FRAME), len(_OLD_BLOB)) + 4
    uri_stops = uri_starts + sliding_window_view(data, 4)[uri_starts - 4].view("<u4")[:, 0]
    sound = (is_blob | begins(_OLD_BLOB)) & (uri_stops + np.where(is_frame, 40, 16) == stops)
    uri_starts, uri_stops = np.where(sound, uri_starts, starts), np.where(sound, uri_stops, starts)
    offset, length, frame_index = sliding_window_view(data, 24)[uri_stops].view("<i8").T

    # Every second string of this array is a URI; the others are the bytes in between.
    edges = np.append(np.column_stack([uri_starts, uri_stops]), len(data))
    strings = pa.Array.from_buffers(
        pa.large_binary(), len(edges) - 1, [None, pa.py_buffer(edges), pa.py_buffer(data)]
    )
    uri = _decode(strings.take(pa.array(np.arange(0, len(edges) - 1, 2), mask=~sound)))
    return Descriptors(
        uri,
        pa.array(offset, mask=~sound),
        pa.array(length, mask=~sound | (length < 0)),
        pa.array(frame_index, mask=~(sound & is_frame)),
    )


def _decode(uris: pa.Array) -> pa.Array:
    try:
        return uris.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([_text(uri) for uri in uris.to_pylist()], pa.string())


def _text(uri: bytes | None) -> str | None:
    try:
        return None if uri is None else uri.decode()
    except UnicodeDecodeError:
        return None
