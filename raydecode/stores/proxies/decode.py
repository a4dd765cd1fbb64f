"""Decodes a proxy's piece, with less ceremony than `OpenVideo`.

We encoded it, and each packet has a checksum. So there is no damage to look for in FFmpeg's log,
and no index to doubt.
"""

import itertools
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

import av
from av.video.codeccontext import VideoCodecContext

from raydecode import watchdog
from raydecode.errors import VideoError
from raydecode.stats import Stats
from raydecode.storage import ByteSource
from raydecode.video.container.fetch import RangeFetcher
from raydecode.video.decode.backends import pyav_decoder
from raydecode.video.decode.source import Decoded
from raydecode.video.index.model import Ints, VideoIndex
from raydecode.video.index.plan import plan
from raydecode.video.picture import PyavPicture

_PIXELS_AT_ONCE = 8 << 20
"""So many are decoded in one go: between two packets, Python finds the CPU's caches cold."""
_KEPT_DECODERS = 8
_idle = threading.local()


def pictures(index: VideoIndex, data: ByteSource, frames: Ints, stats: Stats) -> Iterator[Decoded]:
    """The pictures of these rising frames. Fetching starts at once."""
    numbers = plan(index, frames).packets
    shown = index.packet_frame[numbers].tolist()
    packets = zip(shown, RangeFetcher(data, index.survey).read(numbers), strict=True)
    return _decoded(index, packets, frames.tolist(), stats)


def _decoded(
    index: VideoIndex, packets: Iterator[tuple[int, bytes]], frames: list[int], stats: Stats
) -> Iterator[Decoded]:
    stream, wanted, due = index.survey.stream, set(frames), iter(frames)
    kept: dict[bytes, VideoCodecContext] = vars(_idle).setdefault("decoders", {})
    context = kept.pop(stream.codec.extradata, None) or pyav_decoder.open_context(stream)
    is_last, step = False, max(1, _PIXELS_AT_ONCE // math.prod(index.survey.picture_size))
    while not is_last:
        watchdog.beat()
        some = list(itertools.starmap(_packet, itertools.islice(packets, step)))
        is_last, began = len(some) < step, time.perf_counter()
        try:
            decoded = map(context.decode, [*some, None] if is_last else some)
            found = [frame for each in decoded for frame in each if frame.pts in wanted]
        except av.FFmpegError as error:
            raise VideoError("damaged", f"its proxy can't be decoded: {error}") from None
        stats.packets += len(some)
        stats.decode_seconds += time.perf_counter() - began
        if is_last:
            context.flush_buffers()
            kept[stream.codec.extradata] = context
            if len(kept) > _KEPT_DECODERS:
                del kept[next(iter(kept))]
        for frame in found:
            if frame.pts != (number := next(due, -1)):
                raise VideoError("damaged", f"its proxy lacks frame {number}")
            yield number, PyavPicture(frame)
    if (number := next(due, -1)) >= 0:
        raise VideoError("damaged", f"its proxy lacks frame {number}")


def _packet(frame: int, data: bytes) -> "av.Packet[Any]":
    packet = av.Packet(len(data))  # With the padding that decoders read.
    packet.update(data)
    packet.pts = frame
    return packet
