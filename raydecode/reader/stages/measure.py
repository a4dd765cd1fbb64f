"""Measures of a sample's finished frames, and the filters that go by them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from raydecode import watchdog
from raydecode.options.models import FrameOptions
from raydecode.reader.samples import Batch

THRESHOLDS = {"black": 16.0, "blurred": 15.0, "duplicate": 4.0}
"""The least brightness and sharpness that stay, and the most bits that a duplicate differs in."""
_MEASURE_OF = {"black": "brightness", "blurred": "sharpness", "duplicate": "phash"}
_SIDE = 256
"""Frames shrink to about this before they are measured, so that a threshold suits any size."""
_DCT = np.cos(np.outer(np.arange(8), np.arange(32) + 0.5) * np.pi / 32)


class _Luma:
    """One frame's luma, from 0 to 255."""

    def __init__(self, image: Any) -> None:
        from PIL import Image

        watchdog.beat()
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
    """The measures of one sample, taken a frame at a time."""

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
        return [each.phash for each in (self.first, self.last) if each]

    def __getitem__(self, name: str) -> float:
        if name == "phash":
            return self.hashes[0]
        return float(np.mean(self._values[name] or [np.nan]))


class Meter:
    """Measures and filters one video's samples. It compares only those of one row and view."""

    def __init__(self, options: FrameOptions, has_clips: bool) -> None:
        self._options, self._has_clips = options, has_clips
        given = options.drop or {}
        self._limits = {
            n: usual if given[n] is None else given[n] or 0
            for n, usual in THRESHOLDS.items()
            if n in given
        }
        self.names = frozenset([*(options.measure or ()), *map(_MEASURE_OF.__getitem__, given)])
        self._before: dict[tuple[int, int], _Luma | None] = {}
        self._kept: dict[tuple[int, int], list[int]] = {}

    def __call__(self, batch: Batch) -> Iterator[Batch]:
        """A batch may bring its own `Tally` for each sample, as ``values["tally"]``."""
        if not self.names:
            yield batch
            return
        values, samples = dict(batch.values), batch.samples
        ready = values.pop("tally", [None] * len(samples))
        measured: dict[str, list[float]] = {name: [] for name in self._options.measure or ()}
        reasons = []
        keys = zip(
            samples.row.tolist(), (samples.index % self._options.views).tolist(), strict=True
        )
        for key, sample, tally in zip(keys, batch.pixels[0], ready, strict=True):
            tally = tally or self._tally(key, sample)
            for name, column in measured.items():
                column.append(tally[name])
            reasons.append(self._reason(key, tally))
        yield from replace(batch, values=values | measured).by_reason(reasons)

    def _tally(self, key: tuple[int, int], sample: Any) -> Tally:
        tally = Tally(self.names, self._before.get(key))
        for image in sample if self._has_clips else [sample]:
            tally.add(image)
        if "motion" in self.names and not self._has_clips:
            self._before[key] = tally.last
        return tally

    def _reason(self, key: tuple[int, int], tally: Tally) -> str | None:
        for name, limit in self._limits.items():
            if name != "duplicate":
                if tally[_MEASURE_OF[name]] < limit:
                    return name
            elif key in self._kept and _bits_apart(self._kept[key], tally.hashes) <= limit:
                return name
            else:
                self._kept[key] = tally.hashes
        return None


def _bits_apart(ours: list[int], theirs: list[int]) -> int:
    return max((one ^ other).bit_count() for one, other in zip(ours, theirs, strict=True))
