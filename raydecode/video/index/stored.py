"""Serialises an index as one row of an Arrow table.

The format is permanent: add nullable fields, which older rows will lack, and never change what
one means. An array is binary: little-endian 64-bit integers, as differences from the one before
(wrapping around, the first from zero), with all their first bytes first, then all their second
bytes, and so on, compressed with zlib. The bits of ``packet_flags`` are those in
`raydecode.video.index.model`.
"""

import zlib
from collections.abc import Mapping
from dataclasses import asdict
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydecode.video import limits
from raydecode.video.index.model import (
    NO_CROP,
    CodecParameters,
    Crop,
    Ints,
    Loss,
    Packets,
    Stream,
    Survey,
    VideoIndex,
    index_by_timestamp,
)

REVISION = 1
"""Raised when `probe` reads some videos differently. `raydecode.stores.migrations` says which."""

_CODEC = pa.struct(
    [
        ("name", pa.string()),
        ("decoder", pa.string()),
        ("extradata", pa.binary()),
        ("tag", pa.int64()),
        ("width", pa.int64()),
        ("height", pa.int64()),
        ("bits_per_coded_sample", pa.int64()),
        ("pixel_format", pa.string()),
        ("color_range", pa.int64()),
        ("color_space", pa.int64()),
        ("reorder_depth", pa.int64()),
    ]
)
_LOSS = pa.struct(
    {"packet": pa.int64(), "kind": pa.string(), "cause": pa.string(), "missing_frames": pa.int64()}
)
_SIDE_DATA = pa.struct([("packet", pa.int64()), ("name", pa.string()), ("data", pa.binary())])

INDEX_FIELDS = pa.schema(
    [
        ("container", pa.string()),
        ("stream_number", pa.int64()),
        ("codec", _CODEC),
        ("time_base_numerator", pa.int64()),
        ("time_base_denominator", pa.int64()),
        ("frame_seconds", pa.float64()),
        ("quarter_turns", pa.int64()),
        ("mirrored", pa.bool_()),
        ("height", pa.int64()),
        ("width", pa.int64()),
        ("num_frames", pa.int64()),
        ("duration", pa.float64()),
        ("setup", pa.binary()),
        ("inspected", pa.bool_()),
        ("distrust", pa.string()),  # `Survey.sequential_reason`
        ("loss", _LOSS),
        ("num_packets", pa.int64()),
        ("last_duration", pa.int64()),
        ("packet_size", pa.binary()),
        ("packet_gap", pa.binary()),  # From the end of the packet before, or the file's start.
        ("packet_dts", pa.binary()),
        ("packet_delay", pa.binary()),  # The pts less the dts.
        ("packet_flags", pa.binary()),
        ("packet_checksum", pa.binary()),
        ("packet_side_data", pa.list_(_SIDE_DATA)),
        # These are null on the seeking path, where frames follow from timestamps.
        ("counted_by", pa.string()),
        ("frame_packet", pa.binary()),
        ("frame_time", pa.binary()),  # The bits of float64 seconds.
        ("frame_checksum", pa.binary()),
        # The first release's rows lack these.
        ("revision", pa.int64()),
        ("crop", pa.list_(pa.int64())),
        ("left_crops", pa.list_(pa.list_(pa.int64()))),
        # The second release's lack these too.
        ("tagged_hdr", pa.bool_()),
        ("message_schema", pa.string()),
    ]
)


def to_record(index: VideoIndex) -> dict[str, Any]:
    """A row of plain Python values for ``pa.Table.from_pylist(rows, INDEX_FIELDS)``."""
    survey, packets = index.survey, index.packets
    stream, counted = survey.stream, index.frame_checksum is not None
    return {
        "container": stream.container,
        "stream_number": stream.number,
        "codec": asdict(stream.codec),
        "time_base_numerator": stream.time_base.numerator,
        "time_base_denominator": stream.time_base.denominator,
        "frame_seconds": stream.frame_seconds,
        "quarter_turns": stream.quarter_turns,
        "mirrored": stream.mirrored,
        "height": survey.picture_size[0],
        "width": survey.picture_size[1],
        "num_frames": index.num_frames,
        "duration": index.duration,
        "setup": survey.setup,
        "inspected": survey.inspected,
        "distrust": survey.sequential_reason,
        "loss": survey.loss and asdict(survey.loss),
        "num_packets": len(packets),
        "last_duration": packets.last_duration,
        "packet_size": _pack(packets.size),
        "packet_gap": _pack(np.diff(packets.offset + packets.size, prepend=0) - packets.size),
        "packet_dts": _pack(packets.dts),
        "packet_delay": _pack(packets.pts - packets.dts),
        "packet_flags": _pack(packets.flags),
        "packet_checksum": _pack(packets.checksum),
        "packet_side_data": [
            {"packet": packet, "name": name, "data": data}
            for packet, extra in packets.side_data.items()
            for name, data in extra.items()
        ],
        "counted_by": index.counted_by,
        "frame_packet": _pack(index.frame_packet if counted else None),
        "frame_time": _pack(index.times.view(np.int64) if counted else None),
        "frame_checksum": _pack(index.frame_checksum),
        "revision": REVISION,
        "crop": list(stream.crop),
        "left_crops": [list(each) for each in stream.left_crops],
        "tagged_hdr": stream.tagged_hdr,
        "message_schema": stream.schema,
    }


def from_record(record: Mapping[str, Any]) -> VideoIndex:
    """The index in a row, to pass as ``known=``. Raises `ValueError` if the row is damaged."""
    try:
        return _index(record)
    except (KeyError, TypeError, IndexError, ZeroDivisionError, zlib.error) as error:
        raise ValueError(f"the stored index is damaged: {error!r}") from None


def _index(record: Mapping[str, Any]) -> VideoIndex:
    stream = Stream(
        container=record["container"],
        number=record["stream_number"],
        codec=CodecParameters(**{name: record["codec"][name] for name in _CODEC.names}),
        time_base=Fraction(record["time_base_numerator"], record["time_base_denominator"]),
        frame_seconds=record["frame_seconds"],
        quarter_turns=record["quarter_turns"],
        mirrored=record["mirrored"],
        crop=Crop(*record.get("crop") or NO_CROP),
        left_crops=tuple(map(tuple, record.get("left_crops") or ())),
        tagged_hdr=record.get("tagged_hdr"),
        schema=record.get("message_schema"),
    )
    survey = Survey(
        stream=stream,
        packets=_packets(record),
        picture_size=(record["height"], record["width"]),
        setup=record["setup"],
        inspected=record["inspected"],
        sequential_reason=record["distrust"],
        loss=record["loss"] and Loss(**{name: record["loss"][name] for name in _LOSS.names}),
    )
    if survey.sequential_reason is None:
        return index_by_timestamp(survey)
    return VideoIndex(
        survey,
        frame_packet=_unpack(record["frame_packet"], record["num_frames"]),
        times=_unpack(record["frame_time"], record["num_frames"]).view(np.float64),
        duration=record["duration"],
        frame_checksum=_unpack(record["frame_checksum"]).astype(np.uint32),
        counted_by=record["counted_by"],
    )


def _packets(record: Mapping[str, Any]) -> Packets:
    def column(name: str) -> Ints:
        return _unpack(record[f"packet_{name}"], record["num_packets"])

    side_data: dict[int, dict[str, bytes]] = {}
    for extra in record["packet_side_data"]:
        side_data.setdefault(extra["packet"], {})[extra["name"]] = extra["data"]
    size, dts = column("size"), column("dts")
    return Packets(
        offset=np.cumsum(column("gap") + size) - size,
        size=size,
        pts=dts + column("delay"),
        dts=dts,
        flags=column("flags").astype(np.uint16),
        last_duration=record["last_duration"],
        checksum=column("checksum").astype(np.uint32) if record["packet_checksum"] else None,
        side_data=side_data,
    )


def _pack(values: NDArray[Any] | None) -> bytes | None:
    if values is None:
        return None
    steps = np.diff(values.astype(np.int64), prepend=0).astype("<i8")
    return zlib.compress(steps.view(np.uint8).reshape(-1, 8).T.tobytes())


def _unpack(data: bytes, count: int | None = None) -> Ints:
    inflater = zlib.decompressobj()
    planes = inflater.decompress(data, 16 * limits.MAX_PACKETS)
    if not inflater.eof or len(planes) % 8 or count not in (None, len(planes) // 8):
        raise ValueError("the stored index is damaged: an array has the wrong length")
    steps = np.frombuffer(planes, np.uint8).reshape(8, -1).T.copy().view("<i8")
    return np.cumsum(steps.ravel(), dtype=np.int64)
