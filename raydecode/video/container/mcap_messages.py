"""Takes the format and the picture's bytes out of Foxglove's and ROS's messages of cameras."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from raydecode.errors import VideoError

MAGIC = b"\x89MCAP0\r\n"


class _Kind(NamedTuple):
    """How a message is laid out: its encoding, and which of its fields hold the two."""

    encoding: str
    data: int
    format: int


# Protobuf numbers its fields. In ROS, they are counted from the first that has a length.
_KINDS = {
    "foxglove.CompressedVideo": _Kind("protobuf", 3, 4),
    "foxglove.CompressedImage": _Kind("protobuf", 2, 3),
    "foxglove_msgs/msg/CompressedVideo": _Kind("cdr", 1, 2),
    "foxglove_msgs/msg/CompressedImage": _Kind("cdr", 1, 2),
    "sensor_msgs/msg/CompressedImage": _Kind("cdr", 2, 1),
    "sensor_msgs/CompressedImage": _Kind("ros1", 2, 1),
}
_DEPTH_HEADER = 12
_ROS_PREFIX = 12
"""A time, after CDR's header or ROS 1's sequence number."""


def camera_schema(schema: str, encoding: str) -> str | None:
    """The schema's usual name, or None if its messages are not a camera's."""
    names = (name for name in (schema, schema.replace("/", "/msg/", 1)) if name in _KINDS)
    return next((name for name in names if _KINDS[name].encoding == encoding), None)


def contents(message: memoryview, schema: str) -> tuple[str, bytes]:
    """A message's format, in lower case, and its packet or image."""
    kind = _KINDS[schema]
    try:
        fields = dict(_protobuf(message) if kind.encoding == "protobuf" else _ros(message, kind))
    except (IndexError, KeyError, struct.error):
        raise VideoError("damaged", "its message is malformed") from None
    name = bytes(fields.get(kind.format, b"")).strip(b"\0 ").decode(errors="replace")
    name, data = name.lower(), bytes(fields.get(kind.data, b""))
    if "compresseddepth" not in name:
        return name, data
    if not name.startswith(("16uc1", "mono16")) or "rvl" in name:
        raise VideoError("unsupported_codec", f"it is depth as {name!r:.60}, not as 16UC1 in PNG")
    return name, data[_DEPTH_HEADER:]


def _ros(message: memoryview, kind: _Kind) -> Iterator[tuple[int, memoryview]]:
    is_cdr = kind.encoding == "cdr"
    at, order = _ROS_PREFIX, ">" if is_cdr and not message[1] & 1 else "<"
    for number in range(3):
        at += -at % 4 if is_cdr else 0
        (length,) = struct.unpack_from(f"{order}I", message, at)
        yield number, _exactly(message, at + 4, length)
        at += 4 + length


def _protobuf(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    at = 0

    def varint() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            value, at = value | (message[at] & 0x7F) << shift, at + 1
            if message[at - 1] < 0x80:
                break
        return value

    while at < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            varint()
            continue
        length = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        yield number, _exactly(message, at, length)
        at += length


def _exactly(message: memoryview, start: int, length: int) -> memoryview:
    if start + length > len(message):
        raise IndexError
    return message[start : start + length]
