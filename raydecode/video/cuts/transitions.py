"""Finds fades and dissolves among consecutive thumbnails. Each is given as a range of them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from raydecode.video.cuts.thumbnail import BLACK, WHITE, Thumbnail
from raydecode.video.index.model import Floats

LONGEST = 120
"""In frames."""
LONGEST_FLASH = 5
_LEAST_AREA = 0.08
"""A change in less of the picture, such as a spinner on black, is no transition."""
_HALF_LENGTHS = 2, 3, 4, 6, 8, 10, 12, 15, 18, 22, 28, 36, 46, LONGEST // 2

_LEAST_NEW_EDGES, _LEAST_NEW_PATTERN = 0.45, 0.35
"""The squared distance between a dissolve's ends, over what it is between unrelated pictures."""
# These are shares of that distance.
_LEAST_DIP = 0.6
_MOST_DETAIL_ERROR = 0.04
_MOST_PROGRESS_ERROR = 0.075
_MOST_RESIDUE = 0.33
_MOST_STEP = 0.5
_DETAIL_NOISE = 100
"""What compression may add to a dark picture's detail, or take from it."""
_LEFT_BY_PAN = 0.6
"""The most of a change that the best shift leaves, if it is a pan."""

_FADED = 0.2
_FLATTENED = 0.3
_MOST_FADE_STEP = 0.55
_PAUSE = 6
_BLANK_LEVELS = 8


def dissolves(frames: Sequence[Thumbnail], threshold: float) -> Iterator[tuple[float, range]]:
    """The dissolves that end by the last frame, each with how well it fits.

    Half way through one, the picture is the mean of two unrelated ones. It then has half of their
    detail, however they move, which tells it from motion.
    """
    least = _LEAST_NEW_EDGES * threshold
    for half in _HALF_LENGTHS:
        if (first := len(frames) - 1 - 2 * half) < 0:
            return
        ends = frames[first].detail + frames[-1].detail
        dip = 2 * ends - 4 * frames[first + half].detail
        if dip > _LEAST_DIP * least * ends and (found := _dissolve(frames[first:], dip, least)):
            fit, start, stop = found
            yield fit, range(first + start, first + stop)


def _dissolve(
    frames: Sequence[Thumbnail], dip: float, least: float
) -> tuple[float, int, int] | None:
    """Its fit, start and stop, if the first of these frames turns evenly into the last."""
    old, new = frames[0], frames[-1]
    apart = _square(new.edges - old.edges)
    if not least * (old.detail + new.detail + old.edges.size) < apart < dip / _LEAST_DIP:
        return None
    shares = np.arange(len(frames)) / (len(frames) - 1)
    blended = old.detail + shares * (new.detail - old.detail - (1 - shares) * apart)
    allowed = _MOST_DETAIL_ERROR * apart + _DETAIL_NOISE
    if np.abs(blended - [each.detail for each in frames]).mean() > allowed:
        return None
    moved = np.array([each.pattern for each in frames]) - old.pattern
    ends = _square(old.pattern) + _square(new.pattern)
    if (length := _square(moved[-1])) <= _LEAST_NEW_PATTERN * ends:
        return None
    progress = moved @ moved[-1] / length
    residue = _square(moved[len(frames) // 2] - moved[-1] / 2)
    if (
        residue > _MOST_RESIDUE * min(len(frames) / 12, 1) * length
        or np.abs(progress - shares).mean() > _MOST_PROGRESS_ERROR
        or max(map(_square, np.diff(moved, axis=0))) > _MOST_STEP * length
        or new.changed_share(old) < _LEAST_AREA
        or _is_pan(old, new)
        or _is_pan(frames[len(frames) // 4], frames[-1 - len(frames) // 4])
    ):
        return None
    # Its bounds are found from its middle 80%, as its faint ends are lost in motion.
    first, stop = np.flatnonzero(progress < 0.1)[-1] + 1, np.flatnonzero(progress > 0.9)[0]
    margin = (stop - first + 4) // 8
    return length - residue, int(max(first - margin, 1)), int(min(stop + margin, len(frames) - 1))


def _is_pan(old: Thumbnail, new: Thumbnail) -> bool:
    return new.distance(old) < _LEFT_BY_PAN * new.change_from(old)


def fade(frames: Sequence[Thumbnail], at: int, direction: int) -> range:
    """The frames over which a picture rises from the black or the white of ``frames[at]``.

    ``direction`` is 1 for a fade in, and -1 for a fade out. With no fade, the range is empty.
    """
    bottom = frames[at]
    if min(bottom.brightness - BLACK, WHITE - bottom.brightness, 2 * bottom.contrast) > 45:
        return range(0)
    side = frames[at::direction]
    if len(side) < 4 or _level(side[1], bottom) <= _level(bottom, bottom):
        return range(0)
    if bottom.contrast > _FLATTENED * max(each.contrast for each in side):
        return range(0)
    levels = np.array([_level(each, bottom) for each in side])
    count = _rising_frames(levels)
    top, steps = side[count], np.diff(levels[: count + 1])
    rise = steps.sum()
    is_fade = (
        count > 2
        and rise > 4
        and levels[0] < _FADED * levels[count]
        and bottom.contrast < _FLATTENED * top.contrast
        and steps[0] > rise / count / 4
        and steps.max() < _MOST_FADE_STEP * rise
        and steps.clip(max=0).sum() > -0.1 * rise
        and top.changed_share(bottom) > _LEAST_AREA
    )
    beyond = at - direction * (LONGEST_FLASH + 1)
    if is_fade and count <= LONGEST_FLASH and 0 <= beyond < len(frames):
        is_fade = top.likeness(frames[beyond]) < 0.7  # Or else it is a flash that dies away.
    if not is_fade:
        return range(0)
    return range(at, at + count) if direction > 0 else range(at - count + 1, at + 1)


def _rising_frames(levels: Floats) -> int:
    """For how many frames the levels rise steadily. A pause for a held picture doesn't end that."""
    counts = np.arange(1, len(levels))
    rises = levels[1:] - levels[0]
    next_rises = rises[_PAUSE:] - rises[:-_PAUSE]
    stalls = np.flatnonzero(next_rises < 0.3 * _PAUSE * (rises / counts)[:-_PAUSE])
    # A straight rise outgrows the square root for just as long as it lasts.
    return 1 + int(np.argmax((rises / np.sqrt(counts))[: stalls[0] + 3 if len(stalls) else None]))


def is_blank(frame: Thumbnail) -> bool:
    """Whether it is all black or all white."""
    return max(float(np.ptp(frame.yuv[0][frame.box])), _level(frame, frame)) < _BLANK_LEVELS


def _level(frame: Thumbnail, bottom: Thumbnail) -> float:
    """Its distance from black, or from white if ``bottom`` is nearer to that. A fade scales it."""
    away = frame.brightness - BLACK if bottom.brightness < 128 else WHITE - frame.brightness
    return math.hypot(max(away, 0), frame.contrast)


def _square(vector: np.typing.NDArray[np.float32]) -> float:
    return float(vector @ vector)
