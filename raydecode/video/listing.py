"""Lists an MP4's packets from its header, without reading their bytes."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from raydecode.errors import VideoError
from raydecode.video import container as containers
from raydecode.video import limits, mp4
from raydecode.video.files import HollowFile
from raydecode.video.index import CUT_OFF, HIDDEN, KEY, Packets
from raydecode.video.scan import PacketTable

_PACKETS_TO_COMPARE = 8
_ENTRY = attrgetter("pos", "size", "timestamp", "flags")
_ENTRY_KEY, _ENTRY_DISCARD = 1, 2


def listed_packets(container: InputContainer, video: VideoStream, file: HollowFile) -> Packets:
    containers.ignore_other_streams(container, video)
    limits.check_count(len(video.index_entries), "packets")
    demuxed = containers.video_packets(container, video)
    try:
        first = list(islice(demuxed, _PACKETS_TO_COMPARE))
        packets = _from_tables(video, file, _as_demuxed(first, file))
        if packets is None:
            packets = _as_demuxed(chain(first, demuxed), file)
    except av.FFmpegError as error:
        file.check()
        raise VideoError("damaged", f"the table of packets is damaged: {error.strerror}") from None
    file.check()
    outside = (packets.offset + packets.size > file.source.size) | (packets.offset < 0)
    packets.flags[outside] |= CUT_OFF
    return packets


def _as_demuxed(packets: Iterable[av.Packet[Any]], file: HollowFile) -> Packets:
    table, total = PacketTable(), 0
    for packet in packets:
        table.add(packet, -1 if packet.pos is None else packet.pos)
        total += packet.size
        if total > (1 << 30) + 1000 * file.source.size:
            raise VideoError("truncated", "the header lists far more media than the file has")
    return table.finish()


def _from_tables(video: VideoStream, file: HollowFile, first: Packets) -> Packets | None:
    """What demuxing would give, several times sooner, if the track is a plain one.

    FFmpeg's own index has all but the presentation times. ``first`` are some demuxed packets.
    """
    entries, count = video.index_entries, len(video.index_entries)
    timing = mp4.sample_timing(file.header, video.id, count)
    if timing is None or first.side_data or not 0 < len(first) <= count:
        return None
    durations, delays = timing
    table = np.fromiter(chain.from_iterable(map(_ENTRY, entries)), np.int64, 4 * count)
    offset, size, dts, bits = table.reshape(count, 4).T.copy()
    if size.min() <= 0 or (np.diff(offset) <= 0).any():
        return None
    pts = dts + delays + (first.pts[0] - first.dts[0] - delays[0])
    flags = (KEY * (bits & _ENTRY_KEY != 0) | HIDDEN * (bits & _ENTRY_DISCARD != 0)).astype(
        np.uint16
    )
    ours = np.stack([column[: len(first)] for column in (offset, size, pts, dts, flags)])
    if (ours != np.stack([first.offset, first.size, first.pts, first.dts, first.flags])).any():
        return None
    latest = np.argmax(np.where(flags & HIDDEN, pts.min(), pts))
    return Packets(offset, size, pts, dts, flags, int(durations[latest]))
