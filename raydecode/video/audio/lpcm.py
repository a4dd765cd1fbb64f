"""Repacks the PCM of MPEG-PS and DVDs, whose packets may begin in the middle of a sample."""

from collections.abc import Iterator
from typing import Any

import av
import numpy as np

_HEADER_BYTES = 3
_RATES = 48_000, 96_000, 44_100, 32_000
_MOST_ROUNDING_SECONDS = 0.04
"""A timestamp is that of the first frame to begin in its packet, so it may be a frame late."""


class Lpcm:
    """Counts the bytes before each of a stream's packets, which alone show where samples lie."""

    def __init__(self, packets: Iterator[Any]) -> None:
        listed = ((each.pos, each.size - _HEADER_BYTES, each.pts or 0) for each in packets)
        self._places, sizes, stamps = np.fromiter(listed, np.dtype((np.int64, 3))).T
        self._before = np.cumsum(sizes) - sizes
        self._first_stamp = int(stamps[:1].sum())

    def whole_samples(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Cuts a run of packets between samples, and stamps them to match."""
        left = b""
        for packet in packets:
            data = bytes(packet)
            if len(data) <= _HEADER_BYTES:
                continue
            bits, channels = 16 + 4 * (data[1] >> 6), 1 + (data[1] & 7)
            block = channels * bits // 2  # Samples of over 16 bits are packed in fours.
            before = int(self._before[self._places.searchsorted(packet.pos)]) - len(left)
            body = (left + data[_HEADER_BYTES:])[-before % block :]
            size = len(body) - len(body) % block
            whole, left = av.Packet(data[:_HEADER_BYTES] + body[:size]), body[size:]
            whole.stream, whole.time_base, whole.pts = packet.stream, packet.time_base, packet.pts
            seconds = 4 * -(-before // block) / _RATES[data[1] >> 4 & 3]
            counted = self._first_stamp + round(seconds / packet.time_base)
            if packet.pts and abs(counted - packet.pts) * packet.time_base < _MOST_ROUNDING_SECONDS:
                whole.pts = counted
            yield whole
