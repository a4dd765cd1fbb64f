"""Decides, without decoding, whether a stream's timestamps and keyframes allow seeking."""

from __future__ import annotations

import numpy as np

from raydecode.video.index import (
    CUT_OFF,
    DAMAGED,
    HIDDEN,
    NO_TIME,
    OPEN,
    START,
    Ints,
    Packets,
)

MAX_REORDER = 16


def distrust(packets: Packets, order: Ints, extradata: bytes) -> str | None:
    """Why sorting by timestamp may not number the frames as a decoder does, or None.

    ``order`` is the bitstream's own order for the packets that were inspected, the first ones.
    """
    shown = ~packets.having(HIDDEN)
    pts = packets.pts[shown]
    if packets.pts[0] == NO_TIME or (pts == NO_TIME).any():
        return "some packets have no timestamp"
    if packets.checksum is not None and packets.having(DAMAGED).any():
        # Such packets are told apart by their start codes, which the damage may have wiped out.
        return "a damaged packet may hide others"
    if not packets.flags[0] & (START | DAMAGED | CUT_OFF):
        return "the first packet is no keyframe"
    if len(pts) and pts.min() < packets.pts[0]:
        return "frames are timed before the first keyframe"
    if not np.diff(np.sort(pts)).all():
        return "two frames have the same timestamp"
    if (np.diff(packets.pts[packets.having(START) & shown]) < 0).any():
        return "timestamps jump backwards"
    for number, extra in packets.side_data.items():
        if extra != {"new_extradata": extradata}:
            return f"new codec parameters arrive at packet {number}"
    known = np.flatnonzero((shown & ~packets.having(DAMAGED | CUT_OFF))[: len(order)])
    # Damage may hide a reset of the count, so only compare within each undamaged stretch.
    stretch = np.cumsum(packets.having(DAMAGED))[known]
    by_time = np.lexsort((packets.pts[known], stretch))
    if ((np.diff(order[known][by_time]) <= 0) & (np.diff(stretch[by_time]) == 0)).any():
        return "timestamps are not in the order that the pictures are shown"
    if has_inner_edits(packets) and packets.having(OPEN).any():
        return "an edit list joins parts at open keyframes"
    return None


def has_inner_edits(packets: Packets) -> bool:
    """Whether an edit list jumps between two shown frames."""
    shown = np.flatnonzero(~packets.having(HIDDEN))
    if not len(shown):
        return False
    starts = np.flatnonzero(packets.having(START))
    starts = starts[(starts > shown[0]) & (starts <= shown[-1])]
    around = packets.flags[starts] | packets.flags[starts - 1]
    return bool((around & HIDDEN).any() or (np.diff(packets.offset) < 0).any())


def reorder_depth(order: Ints) -> int:
    """The most pictures that are decoded before one picture and shown after it."""
    later = np.zeros(len(order), np.int64)
    for back in range(1, min(2 * MAX_REORDER, len(order))):
        later[back:] += order[:-back] > order[back:]
    return min(int(later.max(initial=0)), MAX_REORDER)
