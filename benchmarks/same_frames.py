"""Hold a contender's frames to the expected ones: all of them, each once, and no others."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from benchmarks.errors import FramesDiffer

Pixels = NDArray[np.uint8]
Row = tuple[str, int, Pixels | None]
"""A video's file name, a frame's index, and the frame as ``[H, W, 3]`` if it was read."""

NEAR_TOLERANCE = 5.0
"""How far an inexact frame may be from the exact one: the mean, in levels of 255."""
_CLEARLY_NEARER = 0.7


@dataclass(frozen=True)
class Expected:
    """One video's wanted indices, which may repeat, and all its frames or one loop of them."""

    indices: list[int]
    frames: Pixels


def check_same_frames(
    rows: Iterable[Row], expected: Mapping[str, Expected], *, tolerance: float = 0
) -> None:
    """Raise ``FramesDiffer`` unless ``rows``, in any order, are the expected frames.

    ``tolerance`` bounds each frame's mean absolute difference, in levels of 255.
    """
    owed = Counter((name, index) for name, video in expected.items() for index in video.indices)
    for name, index, frame in rows:
        if (name, index) not in owed:
            raise FramesDiffer(f"{name}: frame {index} was not asked for")
        if not owed[name, index]:
            raise FramesDiffer(f"{name}: frame {index} came more often than it was asked for")
        owed[name, index] -= 1
        if frame is not None:
            frames = expected[name].frames
            _compare(frame, frames[index % len(frames)], tolerance, name, index)
    if missing := list(owed.elements()):
        name, index = missing[0]
        raise FramesDiffer(f"{name}: frame {index} is missing ({len(missing)} missing in all)")


def check_near_frames(rows: Iterable[Row], expected: Mapping[str, Expected]) -> list[float]:
    """For pixels that aren't exact. Gives each frame's PSNR, which it counts up to 60 dB.

    Neighbouring frames may be within any tolerance, so none of them may be clearly nearer.
    """
    scores = []

    def compared() -> Iterator[Row]:
        for name, index, frame in rows:
            if frame is not None and name in expected:
                frames = expected[name].frames
                near = frames[(index + np.array([0, -1, 1])) % len(frames)].astype(np.float32)
                spreads = (near - frame).reshape(3, -1).var(axis=1)
                if spreads.min() < _CLEARLY_NEARER * spreads[0] - 1:
                    raise FramesDiffer(f"{name}: a neighbour came in place of frame {index}")
                error = float(np.square(near[0] - frame).mean())
                scores.append(min(60, 10 * math.log10(255**2 / max(error, 1e-6))))
            yield name, index, frame

    check_same_frames(compared(), expected, tolerance=NEAR_TOLERANCE)
    return scores


def checksum(frame: Pixels) -> int:
    """Stands for a frame where keeping all of them would cost time and memory."""
    return zlib.crc32(np.ascontiguousarray(frame).data)


def _compare(frame: Pixels, expected: Pixels, tolerance: float, name: str, index: int) -> None:
    if (frame.shape, frame.dtype) != (expected.shape, expected.dtype):
        raise FramesDiffer(
            f"{name}: frame {index} is {frame.dtype} {frame.shape}, "
            f"not {expected.dtype} {expected.shape}"
        )
    if np.array_equal(frame, expected):
        return
    difference = np.abs(frame.astype(np.int16) - expected).mean()
    if difference > tolerance:
        raise FramesDiffer(
            f"{name}: frame {index} differs from a start-to-end decode by {difference:.3g} "
            f"levels on average, and {tolerance:g} are allowed"
        )
