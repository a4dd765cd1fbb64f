"""Random draws as pure functions of the seed, the epoch and the row."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raydecode.video.index.model import Floats

# What a draw is for. Stored outputs depend on these numbers.
CROP_TOP, CROP_LEFT, FLIP = 1, 2, 3
ROW_ORDER, VIDEO_ORDER, SAMPLE_ORDER, UNIT_ORDER, BUCKET_ORDER = 4, 5, 6, 7, 8
CROP_AREA, CROP_RATIO, TRANSFORM, SEGMENT_ORDER = 9, 10, 11, 12
STEP_ORDER, SLOT_ORDER, WEIGHT_OFFSET, STAND_IN = 13, 14, 15, 16


def generator(seed: int, epoch: int, row_id: int, *more: int) -> np.random.Generator:
    """The generator that a row's sampler gets or, with ``more`` keys, one sample's transform."""
    sequence = np.random.SeedSequence(seed, spawn_key=(epoch, row_id, *more))
    return np.random.Generator(np.random.PCG64(sequence))


def draws(purpose: ArrayLike, seed: int, epoch: int, *keys: ArrayLike) -> Floats:
    """A number in ``[0, 1)`` for each entry of the purpose and keys, broadcast to one shape."""
    state = np.array(purpose, np.uint64, ndmin=1)
    for key in (seed, epoch, *keys):
        state = mixed(mixed(state) ^ np.asarray(key).astype(np.uint64))
    return (state >> np.uint64(11)) / float(1 << 53)


def mixed(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
