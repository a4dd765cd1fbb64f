"""Many small byte ranges, read as a few large ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from raydecode.storage.source import ByteSource, Range

MAX_GAP = 48 << 10
"""Reading through a gap of this size costs less than another request."""
MAX_REQUEST = 4 << 20


def merge(ranges: Sequence[Range]) -> list[tuple[Range, int]]:
    """Join neighbours, keeping their order. Gives each request and how many ranges it serves."""
    requests: list[tuple[Range, int]] = []
    first = last = count = 0
    for start, stop in ranges:
        if count and last <= start <= last + MAX_GAP and stop - first <= MAX_REQUEST:
            last, count = stop, count + 1
            continue
        if count:
            requests.append(((first, last), count))
        first, last, count = start, stop, 1
    if count:
        requests.append(((first, last), count))
    return requests


def read_ranges(source: ByteSource, ranges: Sequence[Range]) -> Iterator[bytes]:
    """The bytes of each range in turn. Fetching starts now, not at the first `next`."""
    requests = merge(ranges)
    blocks = source.read_ahead([span for span, _ in requests])

    def cut() -> Iterator[bytes]:
        done = 0
        for ((first, _), count), block in zip(requests, blocks, strict=True):
            for start, stop in ranges[done : done + count]:
                yield block[start - first : stop - first]
            done += count

    return cut()
