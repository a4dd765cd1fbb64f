"""Numbers a stream's frames and gives each its time."""

from __future__ import annotations

import numpy as np

from raydecode.video.index import HIDDEN, NO_TIME, Floats, Ints, Survey, VideoIndex


def index_by_timestamp(survey: Survey) -> VideoIndex:
    """The index of a video whose timestamps can be trusted."""
    packets = survey.packets
    shown = np.flatnonzero(~packets.having(HIDDEN))
    frame_packet = shown[np.argsort(packets.pts[shown], kind="stable")]
    pts = packets.pts[frame_packet]
    times = _seconds(survey, (pts - pts[0]).astype(np.float64))
    return VideoIndex(survey, frame_packet, times, duration(survey, times))


def times_as_counted(survey: Survey, frame_packet: Ints, num_frames: int) -> Floats:
    """Times for frames in the order that a decoder gave them, and for lost ones after those.

    Where stamps are missing or jump back, time goes on by the usual length of a frame.
    """
    packets = survey.packets
    in_file_order = np.sort(frame_packet)
    candidates = [
        np.where(numbers >= 0, stamps[numbers], NO_TIME)
        for stamps, numbers in (
            (packets.pts, frame_packet),
            (packets.pts, in_file_order),
            (packets.dts, in_file_order),
        )
    ]
    steps = min(map(_steps, candidates), key=lambda each: int(np.isnan(each).sum()))
    rising = steps[steps > 0]
    nominal = survey.stream.frame_seconds / float(survey.stream.time_base)
    usual = float(np.median(rising)) if len(rising) else nominal
    all_steps = np.full(num_frames, usual)
    all_steps[1 : len(steps) + 1] = np.nan_to_num(steps, nan=usual)
    all_steps[0] = 0
    return _seconds(survey, np.cumsum(all_steps))


def duration(survey: Survey, times: Floats) -> float:
    """When the last frame leaves the screen."""
    last = float(survey.packets.last_duration * survey.stream.time_base)
    if len(times) > 1 and (last <= 0 or survey.distrust):
        last = float(np.median(np.diff(times[-9:])))
    return float(times[-1]) + (last if last > 0 else survey.stream.frame_seconds)


def _steps(stamps: Ints) -> Floats:
    """The ticks between stamps; NaN where one is missing or they go backwards."""
    steps = np.diff(np.where(stamps == NO_TIME, np.nan, stamps))
    return np.where(steps >= 0, steps, np.nan)


def _seconds(survey: Survey, ticks: Floats) -> Floats:
    time_base = survey.stream.time_base
    return ticks * time_base.numerator / time_base.denominator
