"""Real shots, joined at known frames, with flashes and pans that are no cuts."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

Shot = tuple[Path, int, int]
"""A video, and the start and stop of some frames with no cut among them."""
Join = tuple[int, int]
"""The start and stop of the frames that are of neither shot. At a cut they are equal."""
_WIDTH, _HEIGHT = 640, 360
_SMALL = 320, 180
LOOKS = ("plain", "held", "plain", "plain", "dark", "pillarboxed", "plain", "grainy", "plain")
_SCENES_A_LOOK = 5


def splice(shots: Sequence[Shot], cuts: int, path: Path, seed: int = 0) -> list[Join]:
    """Writes a video with hard cuts only."""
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
    return [(start, start) for start in starts[1:]]


def edit(shots: Sequence[Shot], count: int, path: Path, seed: int = 0) -> list[Join]:
    """Writes a video whose joins are half cuts, a quarter dissolves and a quarter fades.

    Its scenes take each of the `LOOKS` in turn, several in a row, so both sides of a join have it.
    """
    rng, footage = np.random.default_rng(seed), [_frames(*shot, _SMALL) for shot in shots]
    joins, written, chosen, tail = [], 0, 0, []
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=25, width=_SMALL[0], height=_SMALL[1])
        stream.options = {"preset": "veryfast", "threads": "1"}
        for number in range(count + 1):
            look = LOOKS[number // _SCENES_A_LOOK % len(LOOKS)]
            chosen = (chosen + int(rng.integers(1, len(shots)))) % len(shots)
            overlap = int(rng.choice([0, rng.integers(6, 37)])) * (number < count)
            there_and_back = footage[chosen] + footage[chosen][-2:0:-1]
            kinds = ["plain"] * 4 + ["pan", "flash"]
            scene = _scene(there_and_back * 8, rng, kinds, (len(tail), overlap))
            pictures = _styled(list(scene), look, rng)
            pictures[: len(tail)] = _blended(tail, pictures, rng)
            joins.append((written, written + len(tail)))
            pictures, tail = (
                pictures[: len(pictures) - overlap],
                pictures[len(pictures) - overlap :],
            )
            grain = rng.uniform(10, 25) if look == "grainy" else 2 * (look == "dark")
            for picture in pictures:
                noise = grain and grain * rng.standard_normal((*_SMALL[::-1], 1), np.float32)
                pixels = np.clip(picture + noise, 0, 255).astype(np.uint8)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
            written += len(pictures)
        container.mux(stream.encode())
    return joins[1:]


def score(joins: Sequence[Join], found: Sequence[int]) -> dict[str, float]:
    """A join is found by a frame in it or next to it. A second such frame is a false cut."""
    hits = sum(any(start - 1 <= at <= stop + 1 for at in found) for start, stop in joins)
    return {
        "missed": len(joins) - hits,
        "false": len(found) - hits,
        "F1": 2 * hits / (len(joins) + len(found)),
    }


def _frames(
    path: Path, start: int, stop: int, size: tuple[int, int] = (_WIDTH, _HEIGHT)
) -> list[Image.Image]:
    with av.open(path) as container:
        frames = islice(container.decode(video=0), start, stop)
        return [frame.to_image(width=size[0], height=size[1]) for frame in frames]


def _scene(
    shot: list[Image.Image],
    rng: np.random.Generator,
    kinds: Sequence[str] = ("plain", "pan", "flash"),
    margins: tuple[int, int] = (0, 0),
) -> Iterator[Any]:
    """A part of the shot, with that many more frames at each end to blend with other scenes.

    A pan crosses a whole frame's width in 6 to 15 frames, and a flash lasts 1 to 3.
    """
    length = min(int(rng.integers(20, 80)), len(shot))
    total = length + sum(margins)
    first, kind = int(rng.integers(len(shot) - total + 1)), rng.choice(kinds)
    begins, pan_frames, flash_frames = rng.integers([4, 6, 1], [length - 6, 16, 4])
    zoom = 0.5 if kind == "pan" else rng.uniform(0.6, 1)
    (left, top), gain = rng.uniform(0, 1 - zoom, 2), rng.uniform(1.3, 2.5)
    for at, image in enumerate(shot[first : first + total], -margins[0]):
        if kind == "pan":
            left = np.clip((at - begins) / pan_frames, 0, 1) / 2
        box = np.array([left, top, left + zoom, top + zoom]) * [*image.size, *image.size]
        picture = np.asarray(image.resize(image.size, Image.Resampling.BILINEAR, tuple(box)))
        if kind == "flash" and 0 <= at - begins < flash_frames:
            picture = np.minimum(picture * gain + 40, 255).astype(np.uint8)
        yield picture


def _styled(pictures: list[Any], look: str, rng: np.random.Generator) -> list[Any]:
    """Held pictures last 2 to 4 frames, dark ones keep 10 to 25% of their levels, and
    pillarboxed ones are upright 9:16."""
    if look == "held":
        hold = int(rng.integers(2, 5))
        return [pictures[at - at % hold] for at in range(len(pictures))]
    if look == "dark":
        gain = np.float32(rng.uniform(0.1, 0.25))
        return [picture * gain for picture in pictures]
    if look == "pillarboxed":
        is_shown = abs(np.arange(_SMALL[0]) - _SMALL[0] / 2) < _SMALL[1] * 9 / 32
        return [picture * is_shown[:, None] for picture in pictures]
    return pictures


def _blended(old: list[Any], new: list[Any], rng: np.random.Generator) -> list[Any]:
    """A dissolve as long as ``old``, or a fade through black or, less often, white."""
    through = rng.choice([np.nan, 0, 255], p=[0.5, 0.4, 0.1])
    shares = np.linspace(0, 1, len(old) + 2, dtype=np.float32)[1:-1]
    parts = zip(old, new, shares, strict=False)
    if np.isnan(through):
        return [(1 - share) * one + share * other for one, other, share in parts]
    return [
        through + abs(2 * share - 1) * ((one if share < 0.5 else other) - through)
        for one, other, share in parts
    ]
