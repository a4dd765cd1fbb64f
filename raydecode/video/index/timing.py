"""Times for the frames of the sequential path, whose timestamps may be missing or out of order."""

import numpy as np

from raydecode.video.index.model import MAX_REORDER, NO_TIME, Floats, Ints, Survey, to_seconds


def decoder_delay(frame_packet: Ints, sent_by_then: Ints) -> int:
    """How many pictures a decoder held back, given the last packet sent as each came out."""
    decoded = np.searchsorted(np.sort(frame_packet), sent_by_then)
    return min(int((decoded - np.arange(len(decoded))).max(initial=0)), MAX_REORDER)


def times_as_counted(survey: Survey, frame_packet: Ints, num_frames: int, delay: int) -> Floats:
    """Times for frames in the order that a decoder gave them, and for lost ones after those.

    Where stamps are missing or jump back, time goes on by the usual length of a frame.
    """
    stamps = _best_stamps(survey, frame_packet, delay)
    known = np.flatnonzero(~np.isnan(stamps))
    spans, counts = np.diff(stamps[known]), np.diff(known)
    each = spans / counts
    nominal = survey.stream.frame_seconds / float(survey.stream.time_base)
    usual = float(np.median(each[each > 0])) if (each > 0).any() else nominal
    steps = np.full(num_frames, usual)
    if len(spans):
        # Frames without a stamp follow the one before, as far as the next stamp leaves room.
        each = np.where(spans < 0, usual, np.minimum(each, usual))
        steps[known[0] + 1 : known[-1] + 1] = np.repeat(each, counts)
        steps[known[1:]] = np.where(spans < 0, usual, spans - each * (counts - 1))
    steps[0] = 0
    return to_seconds(survey, np.cumsum(steps))


def _best_stamps(survey: Survey, frame_packet: Ints, delay: int) -> Floats:
    """Each frame's stamp or NaN, read in the way that leaves the fewest missing or backwards."""

    def of(stamps: Ints, numbers: Ints) -> Floats:
        return np.where((numbers < 0) | (stamps[numbers] == NO_TIME), np.nan, stamps[numbers])

    def in_decoding_order(stamps: Ints) -> Floats:
        # As in AVI: a picture is shown at the stamp of the packet that pushes it out.
        return np.append(of(stamps, np.sort(frame_packet)), np.full(delay, np.nan))[delay:]

    def faults(stamps: Floats) -> int:
        missing = np.isnan(stamps)
        backwards = np.diff(stamps[~missing]) < 0
        return int(missing[: max(0, len(stamps) - delay)].sum() + backwards.sum())

    pts, dts = of(survey.packets.pts, frame_packet), in_decoding_order(survey.packets.dts)
    readings = [pts, np.where(np.isnan(pts), dts, pts), in_decoding_order(survey.packets.pts)]
    # Stamps that only changed places are sorted. A clock that starts again is not.
    order = np.argsort(pts)
    if (np.diff(pts[order]) > 0).all() and abs(order - np.arange(len(pts))).max() <= MAX_REORDER:
        readings.append(pts[order])
    return min([*readings, dts], key=faults)
