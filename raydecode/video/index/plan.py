"""Chooses the packets to decode for a set of frames, and estimates their cost. No I/O."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raydecode.storage.source import merge
from raydecode.video.index.model import (
    CUT_OFF,
    DAMAGED,
    DISPOSABLE,
    KEY,
    PROVEN,
    START,
    Ints,
    VideoIndex,
)

_USUAL_REORDER = 2
_LONGEST_LEAD_IN = 128


@dataclass(frozen=True)
class Run:
    """Packets to decode in order, starting at a keyframe, and the wanted frames among them."""

    packets: Ints
    frames: Ints


@dataclass(frozen=True)
class Plan:
    runs: list[Run]
    lost: dict[int, int]
    """For each frame that can't be decoded, the damaged packet that it needs."""

    @property
    def packets(self) -> Ints:
        return np.concatenate([np.empty(0, np.int64), *(run.packets for run in self.runs)])


def plan(index: VideoIndex, frames: Ints, *, joins: bool = True) -> Plan:
    """Plan frames in any order, with repeats. The runs are sorted and share no packet.

    ``joins`` makes one of runs that touch, which saves a flush but leaves threads less to share.
    """
    packets = index.packets
    frames = np.unique(frames)
    last = index.frame_packet[frames]
    first = starts_for(index, last)

    broken = packets.having(DAMAGED | CUT_OFF)
    blocking = np.append(np.flatnonzero(broken & ~packets.having(DISPOSABLE)), len(packets))
    first_damaged = blocking[np.searchsorted(blocking, first)]
    first_damaged = np.where(broken[last], np.minimum(first_damaged, last), first_damaged)
    is_lost = first_damaged <= last
    lost = dict(zip(frames[is_lost].tolist(), first_damaged[is_lost].tolist(), strict=True))
    frames, first, last = frames[~is_lost], first[~is_lost], last[~is_lost]
    if not len(frames):
        return Plan([], lost)

    # Sorted frames have sorted starts, so a run ends where the next start lies past its packets.
    reach = np.maximum.accumulate(last)
    is_hevc = index.survey.stream.codec.name == "hevc"
    # In HEVC, joining would cost leading pictures.
    apart = first[1:] > reach[:-1] + (joins and not is_hevc)
    bounds = [0, *(np.flatnonzero(apart) + 1).tolist(), len(frames)]
    needed = ~packets.having(DISPOSABLE)
    needed[last] = needed[first] = True
    runs = []
    for begin, end in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
        start, stop = int(first[begin]), int(reach[end - 1]) + 1
        if not index.survey.inspected and stop == start + 1 < len(packets):
            # Only the next packet can show whether a keyframe is rightly stamped after it.
            stop += int(packets.pts[stop] < packets.pts[start] and not broken[stop])
        chosen = needed[start:stop]
        if is_hevc and index.survey.inspected:
            # No picture shown after an HEVC keyframe refers to one shown before it.
            is_own = np.cumsum(packets.flags[start:stop] & START) <= START
            chosen = chosen & ~(is_own & (packets.pts[start:stop] < packets.pts[start]))
        runs.append(Run(start + np.flatnonzero(chosen), frames[begin:end]))
    return Plan(runs, lost)


def with_lead_in(index: VideoIndex, frames: Ints) -> Ints:
    """The frames, and enough others that no run ends soon after an open keyframe.

    FFmpeg 5 drops the H.264 pictures that it decoded before it gave out such a keyframe, if it
    still holds them when it is drained. Later pictures push them out.
    """
    packets = index.packets
    held = max(index.survey.stream.codec.reorder_depth, _USUAL_REORDER) + 1
    extra = [frames]
    for start in np.unique(starts_for(index, index.frame_packet[frames])).tolist():
        pts = packets.pts[start : start + _LONGEST_LEAD_IN]
        following = np.flatnonzero(pts >= pts[0])
        later = np.flatnonzero(pts > pts[following[:held]].max())
        if len(later) >= held:
            extra.append(index.packet_frame[start + following[following <= later[held - 1]]])
        elif start:
            # The video ends too soon, so come from the keyframe before.
            extra.append(index.packet_frame[start - 1 : start])
    every = np.unique(np.concatenate(extra))
    return every[every >= 0]


def starts_for(index: VideoIndex, targets: Ints) -> Ints:
    """For each packet, the last start that precedes it in both file and presentation order."""
    packets = index.packets
    starts = np.union1d(0, np.flatnonzero(packets.having(START)))
    chosen = np.searchsorted(starts, targets, side="right") - 1
    while (early := (packets.pts[starts[chosen]] > packets.pts[targets]) & (chosen > 0)).any():
        chosen[early] -= 1
    result: Ints = starts[chosen]
    return result


def checkpoints(index: VideoIndex) -> Ints:
    """The sequential path's restart keyframes: none, unless every picture's packet is known."""
    counted = 0 if index.frame_checksum is None else len(index.frame_checksum)
    origins = index.frame_packet[:counted]
    traceable = (origins >= 0).all() and len(np.unique(origins)) == len(origins)
    kind = PROVEN if index.packets.having(PROVEN).any() else KEY
    if kind == KEY and index.survey.stream.codec.name == "mpeg4":
        kind = START  # AVI calls the empty packets behind packed B-frames keyframes too.
    keys = np.flatnonzero(index.packets.having(kind) & (index.packet_frame > 0))
    return keys if traceable else keys[:0]


def starts_to_try(index: VideoIndex, keys: Ints, frame: int) -> list[int]:
    """The two nearest of ``keys`` before a frame, and then the first packet."""
    recent = keys[: np.searchsorted(keys, index.frame_packet[frame], side="right")][-3:]
    return [*recent[index.packet_frame[recent] <= frame][::-1][:2].tolist(), 0]


def decoding_seconds(shape: tuple[int, int]) -> float:
    """Roughly what one core takes to decode, or to convert, a picture of this shape."""
    return 2e-4 + 1.5e-9 * shape[0] * shape[1]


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
        numbers = _sequential_packets(index, np.unique(frames[frames < len(index.frame_checksum)]))
    starts, sizes = packets.offset[numbers], packets.size[numbers]
    # Where a container splits packets, their positions are rough, or missing.
    placed = starts >= 0
    ranges = zip(starts[placed].tolist(), (starts + sizes)[placed].tolist(), strict=True)
    spans = sum(stop - start for (start, stop), _ in merge(list(ranges)))
    return Cost(len(numbers), spans + int(sizes[~placed].sum()))


def _sequential_packets(index: VideoIndex, frames: Ints) -> Ints:
    keys, needed = checkpoints(index), np.zeros(len(index.packets), np.bool_)
    reach = 0
    for frame in map(int, frames):
        origin = int(index.frame_packet[frame])
        start = max(reach, starts_to_try(index, keys, frame)[0])
        reach = max(reach, (origin if origin >= 0 else frame) + 1)
        needed[start:reach] = True
    return np.flatnonzero(needed)
