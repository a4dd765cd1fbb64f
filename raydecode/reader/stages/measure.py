"""The stage that measures each sample's finished frames: brightness, sharpness, motion, phash."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from raydecode import watchdog
from raydecode.reader.samples import Batch
from raydecode.reader.stages.stage import Events, VideoReading, map_batches
from raydecode.video.pixels.images import on_host

_SIDE = 256
"""Frames shrink to about this before they are measured, so that a threshold suits any size."""
_DCT = np.cos(np.outer(np.arange(8), np.arange(32) + 0.5) * np.pi / 32)


def measure(events: Events, reading: VideoReading, names: frozenset[str]) -> Events:
    """Adds the ``measure`` columns to each batch's values, and a `Tally` of each for the filters.

    ``names`` are the measures to take for both.
    A single frame's motion is measured against the sample before it, of the same row and view.
    """
    options = reading.options
    before: dict[tuple[int, int], _Luma | None] = {}

    def tally_of(series: tuple[int, int], sample: Any) -> Tally:
        tally = Tally(names, before.get(series))
        for image in sample if reading.column.clip_length else [sample]:
            tally.add(image)
        if "motion" in names and not reading.column.clip_length:
            before[series] = tally.last
        return tally

    def measured(batch: Batch) -> list[Batch]:
        values = dict(batch.values)
        tallies = values.pop("tally", None)  # A clip that is an MP4 already brings its own.
        tallies = tallies or [*map(tally_of, series_of(batch, options.views), batch.pixels[0])]
        values |= {name: [each[name] for each in tallies] for name in options.measure or ()}
        return [replace(batch, values=values | ({"tally": tallies} if options.drop else {}))]

    return map_batches(measured, events)


def series_of(batch: Batch, views: int) -> Iterator[tuple[int, int]]:
    """Each sample's row and view. Only samples that share both are ever compared."""
    return zip(batch.samples.row.tolist(), (batch.samples.index % views).tolist(), strict=True)


class _Luma:
    """One frame's luma, from 0 to 255."""

    def __init__(self, image: Any) -> None:
        from PIL import Image

        watchdog.beat()
        image = on_host(image)
        image = image if image.dtype == np.uint8 else (image >> 8).astype(np.uint8)
        plain = image[..., 0] if image.shape[2] == 1 else image
        gray = Image.fromarray(np.ascontiguousarray(plain)).convert("L")
        self._gray = gray.reduce(max(1, round(min(gray.size) / _SIDE)))
        self.levels = np.asarray(self._gray).astype(np.int16)

    @property
    def brightness(self) -> float:
        return float(self.levels.mean())

    @property
    def sharpness(self) -> float:
        """The variance of the Laplacian."""
        y = self.levels
        edges = y[:-2, 1:-1] + y[2:, 1:-1] + y[1:-1, :-2] + y[1:-1, 2:] - 4 * y[1:-1, 1:-1]
        return float(edges.var(dtype=np.float32)) if edges.size else 0.0

    @cached_property
    def phash(self) -> int:
        """Which of the 8x8 lowest frequencies of a 32x32 copy lie above their median."""
        from PIL import Image

        low = (
            _DCT @ np.asarray(self._gray.resize((32, 32), Image.Resampling.LANCZOS)) @ _DCT.T
        ).round(6)
        return int.from_bytes(np.packbits(low > np.median(low)).tobytes())


class Tally:
    """The measures of one sample, taken a frame at a time. ``tally["motion"]`` is the mean."""

    def __init__(self, names: frozenset[str], before: _Luma | None = None) -> None:
        self._names = names
        self._values: dict[str, list[float]] = defaultdict(list)
        self.first: _Luma | None = None
        self.last = before

    def add(self, image: Any) -> None:
        luma, before = _Luma(image), self.last
        for name in self._names & {"brightness", "sharpness"}:
            self._values[name].append(getattr(luma, name))
        if "motion" in self._names and before and before.levels.shape == luma.levels.shape:
            self._values["motion"].append(float(np.abs(luma.levels - before.levels).mean()))
        self.first, self.last = self.first or luma, luma

    @property
    def hashes(self) -> list[int]:
        """The perceptual hashes of the first frame and the last."""
        return [each.phash for each in (self.first, self.last) if each]

    def __getitem__(self, name: str) -> float:
        if name == "phash":
            return self.hashes[0]
        return float(np.mean(self._values[name] or [np.nan]))


class Filter:
    """Says whether to drop a sample. One instance sees one row's samples of one view, in order.

    A subclass names the ``measure`` that it goes by, and the threshold to use if none is given.
    """

    measure: ClassVar[str]
    usual_threshold: ClassVar[float]

    def __init__(self, threshold: float | None) -> None:
        self.threshold = self.usual_threshold if threshold is None else threshold

    def drops(self, tally: Tally) -> bool:
        """Whether to drop the sample with this tally. Default: if it is under the threshold."""
        return bool(tally[self.measure] < self.threshold)
