"""Real shots, spliced at known frames, with flashes and pans that are no cuts."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

Shot = tuple[Path, int, int]
"""A video, and the start and stop of some frames with no cut among them."""
_WIDTH, _HEIGHT = 640, 360


def splice(shots: Sequence[Shot], cuts: int, path: Path, seed: int = 0) -> list[int]:
    """Writes the video, and returns the frames that begin a new scene."""
    rng, footage = np.random.default_rng(seed), [_frames(*shot) for shot in shots]
    starts, count, chosen = [], 0, 0
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=25, width=_WIDTH, height=_HEIGHT)
        for _ in range(cuts + 1):
            starts.append(count)
            chosen = (chosen + int(rng.integers(1, len(shots)))) % len(shots)
            for picture in _scene(footage[chosen], rng):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
                count += 1
        container.mux(stream.encode())
    return starts[1:]


def _frames(path: Path, start: int, stop: int) -> list[Image.Image]:
    with av.open(path) as container:
        frames = islice(container.decode(video=0), start, stop)
        return [frame.to_image(width=_WIDTH, height=_HEIGHT) for frame in frames]


def _scene(shot: list[Image.Image], rng: np.random.Generator) -> Iterator[Any]:
    """A third have a pan across a whole frame's width in 6 to 15 frames, and a third a flash."""
    length = min(int(rng.integers(20, 80)), len(shot))
    first, kind = int(rng.integers(len(shot) - length + 1)), rng.choice(["plain", "pan", "flash"])
    begins, pan_frames, flash_frames = rng.integers([4, 6, 1], [length - 6, 16, 4])
    zoom = 0.5 if kind == "pan" else rng.uniform(0.6, 1)
    (left, top), gain = rng.uniform(0, 1 - zoom, 2), rng.uniform(1.3, 2.5)
    for at, image in enumerate(shot[first : first + length]):
        if kind == "pan":
            left = np.clip((at - begins) / pan_frames, 0, 1) / 2
        box = np.array([left, top, left + zoom, top + zoom]) * [*image.size, *image.size]
        picture = np.asarray(image.resize(image.size, Image.Resampling.BILINEAR, tuple(box)))
        if kind == "flash" and 0 <= at - begins < flash_frames:
            picture = np.minimum(picture * gain + 40, 255).astype(np.uint8)
        yield picture
