"""Works out from a catalog's columns how many samples each row gives, and in which `Form`."""

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import OptionError, VideoError
from raydecode.manifest import Manifest
from raydecode.manifest import rows as names
from raydecode.manifest.schema import plain
from raydecode.reader import boxes, rng
from raydecode.reader.requests import Form
from raydecode.reader.spec import JobSpec
from raydecode.sampling import (
    BUILT_IN,
    Every,
    Keyframes,
    Scenes,
    has_variable_length,
    leaves_out_short,
)
from raydecode.video import limits
from raydecode.video.index.model import Floats, Ints
from raydecode.video.index.timeline import Timeline, between
from raydecode.video.pixels.geometry import PixelBudget, resized_shape
from raydecode.video.pixels.placement import shape_of

_OF_TIME, _OF_SIZE = (
    ("video_frames", "video_fps", "video_duration"),
    ("video_height", "video_width"),
)
_ASPECT = "video_pixel_aspect"


class Census:
    """Counts a job's samples a table of rows at a time, without opening a video.

    A row's ``start`` and ``end`` are placed as if its video had a steady rate.

    Raises:
        OptionError: Only decoding tells which samples there are.
    """

    def __init__(self, spec: JobSpec) -> None:
        options, sampler = spec.options, spec.options.sample
        if isinstance(sampler, Scenes | Keyframes) or options.drop:
            what = "drop" if options.drop else type(sampler).__name__
            raise OptionError(
                f"with {what}, only reading the videos tells their samples; extract them first, "
                "and use that as the manifest, or use read_frames"
            )
        self._spec, self._per_row = spec, spec.samples_per_row
        if sampler and not isinstance(sampler, BUILT_IN):
            count = getattr(sampler, "count", None)
            if has_variable_length(sampler) or not (limits.is_whole(count) and count):
                raise OptionError(
                    "a sampler of your own needs the attribute count, the samples that it gives "
                    "of each row, and clips of one length; or use read_frames"
                )
            self._per_row = int(count) * options.views
        self._has_lengths = has_variable_length(sampler)
        self._needs_time = not self._per_row or self._has_lengths or leaves_out_short(sampler)
        self._needs_size = not (options.fixed_shape or spec.has_cameras)
        self.forms: dict[Form, int] = {}
        """Each that has been met, and its number."""
        self._sampled = lru_cache(1 << 17)(self._sample)

    @property
    def columns(self) -> list[str]:
        """The catalog's columns that it needs."""
        aspect = [_ASPECT] * (self._needs_size and self._spec.options.square_pixels)
        return [*_OF_TIME * self._needs_time, *_OF_SIZE * self._needs_size, *aspect]

    def total(self, manifest: Manifest) -> int | None:
        """The samples of an epoch in which nothing fails, if the options or a catalog tell."""
        if not self._needs_time:
            return manifest.num_rows * (self._per_row or 0)
        is_exact = not manifest.roles.keys() & {"start", "end"}
        if not (is_exact and set(_OF_TIME) <= set(manifest.schema.names)):
            return None
        tables = (rows for shard in manifest.select(_OF_TIME).shards for rows in shard.read())
        counts = np.concatenate([self._by_time(rows)[0] for rows in tables])
        return None if (counts < 0).any() else int(counts.sum())

    def of(self, rows: pa.Table) -> tuple[Ints, Ints]:
        """Each row's number of samples, or -1 if it is sure to fail; and its form's number."""
        counts = np.full(len(rows), self._per_row or 0)
        shapes = np.zeros((len(rows), 3))
        if self._needs_time:
            counts, shapes[:, 0] = self._by_time(rows)
        if self._needs_size:
            shapes[:, 1:] = self._regions(rows)
            counts[~(shapes[:, 1:] > 0).all(axis=1)] = -1
        shapes[counts < 1] = 0
        keys, places = _distinct(shapes)
        forms = (self._form(*map(int, key)) for key in keys)
        numbers = [self.forms.setdefault(form, len(self.forms)) for form in forms]
        return counts, np.array(numbers)[places]

    def _by_time(self, rows: pa.Table) -> tuple[Ints, Ints]:
        keys, places = _distinct(_numbers(rows, (*_OF_TIME, names.START, names.END)))
        found = [self._sampled(*(None if math.isnan(n) else n for n in key)) for key in keys]
        counts, lengths = np.array(found)[places].T
        return counts, lengths

    def _sample(
        self, frames: Any, fps: Any, duration: Any, start: Any, end: Any
    ) -> tuple[int, int]:
        """A row's number of samples, and their length if that varies."""
        if frames and fps and duration and 0 < frames <= limits.MAX_PACKETS:
            whole = Timeline(np.arange(int(frames)) / fps, np.zeros(1, np.int64), 0, duration)
            sampler = self._spec.options.sample or Every()
            with suppress(VideoError):
                chosen = np.asarray(sampler(between(whole, start, end), rng.generator(0, 0, 0)))
                return len(chosen) * self._spec.options.views, chosen.shape[-1] * self._has_lengths
        return -1, 0

    def _regions(self, rows: pa.Table) -> Floats:
        """The height and width of what is resized: each row's frame, or its box."""
        options, frames = self._spec.options, np.nan_to_num(_numbers(rows, _OF_SIZE))
        regions = frames.copy()
        if name := options.box_column:
            for at, cell in enumerate(rows[name].to_pylist()):
                try:
                    regions[at] = shape_of(boxes.region(cell, name, tuple(frames[at].astype(int))))
                except VideoError:
                    regions[at] = 0
        if options.square_pixels:
            regions[:, 1] = (regions[:, 1] * np.nan_to_num(_numbers(rows, [_ASPECT])[:, 0])).round()
        return regions

    def _form(self, length: int, height: int, width: int) -> Form:
        size = self._spec.options.size
        if isinstance(size, PixelBudget):
            size = size.for_clip(length or self._spec.pixel_columns[0].frames)
        return Form(length or None, resized_shape((height, width), size) if height else None)


def _numbers(rows: pa.Table, columns: Iterable[str]) -> Floats:
    """The columns side by side, with NaN for a null."""
    found = []
    for name in columns:
        try:
            found.append(pc.cast(plain(rows[name]), pa.float64()).to_numpy(zero_copy_only=False))
        except pa.ArrowException:
            raise OptionError(f"column {name!r} must hold numbers, as a catalog's does") from None
    return np.column_stack(found)


def _distinct(matrix: Floats) -> tuple[list[list[float]], Ints]:
    """The distinct rows of a matrix, and each row's place among them."""
    bits = np.ascontiguousarray(matrix)
    cells = pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(bits[0].nbytes), len(bits), [None, pa.py_buffer(bits)]
    )
    coded = cells.dictionary_encode()
    distinct = np.frombuffer(
        coded.dictionary.buffers()[1], np.float64, len(coded.dictionary) * bits.shape[1]
    )
    return distinct.reshape(-1, bits.shape[1]).tolist(), coded.indices.to_numpy()
