"""Whether fast precision keeps its bound on hard clips: ``python -m benchmarks.fast_precision``.

Every frame is compared with that of the default, exact reader. It fails if a frame is under 32 dB,
or a clip's mean is under 38.
"""

import sys
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

import raydecode as rd
from benchmarks.hard_clips import HELD_OUT, TUNING, hard_clips
from tests.support.tables import pixels

LEAST_FRAME_DB, LEAST_CLIP_DB = 32, 38
RECIPES: list[dict[str, Any]] = [
    {"size": 64},
    {"size": 128},
    {"size": (224, 224)},
    {"size": 448},
    {"size": 224, "interpolation": "bicubic"},
    {"size": 224, "interpolation": "nearest"},
    {"size": 128, "crop": 112},
    {"crop": 224, "random_resized_crop": True},
]


def _read(clip: Path, options: dict[str, Any]) -> tuple[Any, float]:
    """A clip's frames, and the CPU seconds that they took."""
    with rd.FrameReader(**options) as reader:
        began = time.process_time()
        table = reader.read([clip])
        seconds = time.process_time() - began
    return pixels(table), seconds


def _psnrs(found: Any, exact: Any) -> Any:
    """Of each frame. Capped at 48 dB, so that flat frames can't make up for the others."""
    errors = [np.square(a.astype(np.float32) - b).mean() for a, b in zip(found, exact, strict=True)]
    return 10 * np.log10(255**2 / np.maximum(errors, 1))


@click.command(help=__doc__)
@click.option("--clips", "which", type=click.Choice([HELD_OUT, TUNING]), default=HELD_OUT)
@click.option("--count", type=click.IntRange(1), default=56)
def main(which: str, count: int) -> None:
    import torch

    torch.set_num_threads(1)
    clips, failures = hard_clips(which, count), 0
    _read(clips[0], {})  # Loads the decoder.
    print("| Options | Worst frame | Worst clip | Which | Clips out of bounds | CPU, of exact's |")
    print("|---|--:|--:|---|--:|--:|")
    for recipe in RECIPES:
        scores, seconds = [], np.zeros(2)
        for clip in clips:
            fast, exact = (_read(clip, recipe | {"precision": each}) for each in ("fast", "exact"))
            scores.append(_psnrs(fast[0], exact[0]))
            seconds += fast[1], exact[1]
        least, means = np.min(scores, axis=1), np.mean(scores, axis=1)
        failures += (out := int(((least < LEAST_FRAME_DB) | (means < LEAST_CLIP_DB)).sum()))
        print(
            f"| `{recipe}` | {least.min():.1f} | {means.min():.1f} | {clips[means.argmin()].stem} "
            f"| {out} of {count} | {seconds[0] / seconds[1]:.2f} |",
            flush=True,
        )
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
