"""What asking for some frames would fetch. Pure functions of an index."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from raydecode.storage.source import merge
from raydecode.video.index import Ints, VideoIndex
from raydecode.video.plan import plan
from raydecode.video.sequential import checkpoints, starts_to_try


class Cost(NamedTuple):
    packets: int
    bytes: int
    """The packets, and the short gaps between them that are read through."""


def cost(index: VideoIndex, frames: Ints) -> Cost:
    """Exact for byte ranges on the seeking path; elsewhere, a little low."""
    packets = index.packets
    if index.frame_checksum is None:
        numbers = plan(index, frames).packets
    else:
        numbers = _read_in_sequence(index, np.unique(frames[frames < len(index.frame_checksum)]))
    starts, sizes = packets.offset[numbers], packets.size[numbers]
    # Where a container splits packets, their positions are rough, or missing.
    placed = starts >= 0
    ranges = zip(starts[placed].tolist(), (starts + sizes)[placed].tolist(), strict=True)
    spans = sum(stop - start for (start, stop), _ in merge(list(ranges)))
    return Cost(len(numbers), spans + int(sizes[~placed].sum()))


def _read_in_sequence(index: VideoIndex, frames: Ints) -> Ints:
    keys, needed = checkpoints(index), np.zeros(len(index.packets), np.bool_)
    reach = 0
    for frame in map(int, frames):
        origin = int(index.frame_packet[frame])
        start = max(reach, starts_to_try(index, keys, frame)[0])
        reach = max(reach, (origin if origin >= 0 else frame) + 1)
        needed[start:reach] = True
    return np.flatnonzero(needed)
