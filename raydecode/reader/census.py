"""Works out from a catalog's columns how many samples each row gives, and in which `Form`."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raydecode.errors import OptionError, VideoError
from raydecode.manifest import Manifest
from raydecode.manifest import rows as names
from raydecode.manifest.schema import plain
from raydecode.options.models import FrameOptions
from raydecode.reader import boxes, rng
from raydecode.reader.requests import Form, rows_by_video
from raydecode.reader.spec import JobSpec
from raydecode.sampling import (
    BUILT_IN,
    Every,
    Keyframes,
    Scenes,
    has_variable_length,
    leaves_out_short,
)
from raydecode.storage import VideoRef
from raydecode.video import limits
from raydecode.video.decode.source import FrameSource
from raydecode.video.index.model import Floats, Ints
from raydecode.video.index.timeline import SLACK_SECONDS, Timeline, between, slack_at
from raydecode.video.pixels.geometry import PixelBudget, resized_shape
from raydecode.video.pixels.placement import shape_of

_OF_TIME, _OF_SIZE = (
    ("video_frames", "video_fps", "video_duration"),
    ("video_height", "video_width"),
)
_ASPECT, _JITTER, _FPS = "video_pixel_aspect", "video_jitter", "video_fps"
_TO_COUNT = (*_OF_TIME, names.STORED_BYTES, names.STREAM_INDEX, names.IMAGE_FPS)
_SAME_RATE = 1e-4
_THREADS = 8

TimelineOf = Callable[[VideoRef], Timeline | None]
"""Opens a video for its frames' times. None if it can't be read."""


class Census:
    """Counts a job's samples a table of rows at a time.

    It opens a video only if a row has a span of it, and its frames come too unevenly for the
    catalog to tell which of them lie in that.

    Raises:
        OptionError: Only decoding tells which samples there are.
    """

    def __init__(self, spec: JobSpec, manifest: Manifest) -> None:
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
        self._manifest = manifest
        self._places_spans = self._needs_time and bool(manifest.roles.keys() & {"start", "end"})
        self._needs_size = not (options.fixed_shape or spec.has_cameras)
        self.forms: dict[Form, int] = {}
        """Each that has been met, and its number."""
        self._sampled = lru_cache(1 << 17)(self._as_if_steady)

    @property
    def columns(self) -> list[str]:
        """The catalog's columns that it needs."""
        aspect = [_ASPECT] * (self._needs_size and self._spec.options.square_pixels)
        jitter = [_JITTER] * self._places_spans
        facts = [*_OF_TIME * self._needs_time, *jitter, *_OF_SIZE * self._needs_size, *aspect]
        made_with = [names.STREAM_INDEX, *[names.IMAGE_FPS] * self._needs_time]
        return facts and [*facts, names.STORED_BYTES, *made_with]

    @property
    def counts_by_catalog(self) -> bool:
        """Whether `total` comes from the manifest's own facts."""
        has_facts = set(_TO_COUNT) <= set(self._manifest.schema.names)
        is_enough = not (self._places_spans or self._manifest.has_topics)
        return self._needs_time and has_facts and is_enough

    def total(self) -> int | None:
        """The samples of an epoch in which nothing fails, if the options or a catalog tell."""
        manifest = self._manifest
        if not self._needs_time:
            return manifest.num_rows * (self._per_row or 0)
        if not self.counts_by_catalog:
            return None
        tables = (rows for shard in manifest.select(_TO_COUNT).shards for rows in shard.read())
        total = 0
        for rows in tables:
            self._check_options(rows)
            if ((counts := self._by_time(rows)[0]) < 0).any():
                return None
            total += int(counts.sum())
        return total

    def of(self, rows: pa.Table, timeline_of: TimelineOf) -> tuple[Ints, Ints]:
        """Each row's number of samples, or -1 if it is sure to fail; and its form's number."""
        self._check_options(rows)
        counts = np.full(len(rows), self._per_row or 0)
        shapes = np.zeros((len(rows), 3))
        if self._needs_time:
            counts, shapes[:, 0] = self._by_time(rows)
        if self._places_spans:
            for at, found in self._uneven_spans(rows, timeline_of):
                counts[at], shapes[at, 0] = found
        if self._needs_size:
            shapes[:, 1:] = self._regions(rows)
            counts[~(shapes[:, 1:] > 0).all(axis=1)] = -1
        shapes[counts < 1] = 0
        keys, places = _distinct(shapes)
        forms = (self._form(*map(int, key)) for key in keys)
        numbers = [self.forms.setdefault(form, len(self.forms)) for form in forms]
        return counts, np.array(numbers)[places]

    def _check_options(self, rows: pa.Table) -> None:
        """Refuses facts that were found with other options, before they leave a row out."""
        for name in (names.STREAM_INDEX, names.IMAGE_FPS):
            if name in self.columns and (cause := _other_option(rows, name, self._spec.options)):
                raise OptionError(cause)

    def _by_time(self, rows: pa.Table) -> tuple[Ints, Ints]:
        keys, places = _distinct(_numbers(rows, (*_OF_TIME, names.START, names.END)))
        found = [self._sampled(*(None if math.isnan(n) else n for n in key)) for key in keys]
        counts, lengths = np.array(found)[places].T
        return counts, lengths

    def _as_if_steady(
        self, frames: Any, fps: Any, duration: Any, start: Any, end: Any
    ) -> tuple[int, int]:
        if not (frames and fps and duration and 0 < frames <= limits.MAX_PACKETS):
            return -1, 0
        whole = Timeline(np.arange(int(frames)) / fps, np.zeros(1, np.int64), 0, duration)
        return self._sample(whole, start, end)

    def _uneven_spans(
        self, rows: pa.Table, timeline_of: TimelineOf
    ) -> list[tuple[int, tuple[int, int]]]:
        """`_sample` of each row whose span is in doubt, after its position."""
        uneven = np.flatnonzero(_is_in_doubt(rows))

        def of_video(found: tuple[VideoRef, Ints]) -> list[tuple[int, tuple[int, int]]]:
            whole, starts, ends = timeline_of(found[0]), rows[names.START], rows[names.END]
            return [
                (at, self._sample(whole, starts[at].as_py(), ends[at].as_py()))
                for at in uneven[found[1]].tolist()
                if whole
            ]

        videos = rows_by_video(rows.take(uneven), 0) if len(uneven) else ()
        with ThreadPoolExecutor(_THREADS) as threads:
            return [each for some in threads.map(of_video, videos) for each in some]

    def _sample(self, whole: Timeline, start: float | None, end: float | None) -> tuple[int, int]:
        """A row's number of samples, and their length if that varies."""
        sampler = self._spec.options.sample or Every()
        try:
            chosen = np.asarray(sampler(between(whole, start, end), rng.generator(0, 0, 0)))
        except VideoError:
            return -1, 0
        return len(chosen) * self._spec.options.views, chosen.shape[-1] * self._has_lengths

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


def check_facts(rows: pa.Table, video: FrameSource, options: FrameOptions) -> None:
    """Raises unless a video and the options agree with its rows' `JobSpec.checked_columns`.

    Frames aren't compared, as a good file's header may miscount them.
    """
    for name in rows.schema.names:
        if name == names.STREAM_INDEX:
            if cause := _other_option(rows, name, options):
                raise VideoError("invalid_row", cause)
            continue
        listed, size = _numbers(rows, [name]), video.source.stored.size
        if len(others := listed[abs(listed - size) > 0]):
            maker = "Loader" if name == names.PROBED_BYTES else "catalog"
            cause = f"it has {size:,} bytes, but its row's facts are of a video of {others[0]:,.0f}"
            raise VideoError("changed", f"{cause}; make a new {maker}")


def _other_option(rows: pa.Table, name: str, options: FrameOptions) -> str | None:
    """Says so if some of a catalog's rows were made with another value of this column's option."""
    option = name.removeprefix("video_")
    value, (listed, sizes) = getattr(options, option), _numbers(rows, [name, names.STORED_BYTES]).T
    # A bad video's row has no facts, and only a folder of frames has a rate.
    listed = listed[~np.isnan(sizes if name == names.STREAM_INDEX else listed)]
    is_same = np.isclose(listed, np.nan if value is None else value, _SAME_RATE, equal_nan=True)
    if is_same.all():
        return None
    made = listed[is_same.argmin()]
    was = f"without {option}" if np.isnan(made) else f"with {option} {made:g}"
    return f"the catalog was made {was}; read it so too, or make a new catalog"


def _is_in_doubt(rows: pa.Table) -> NDArray[np.bool_]:
    """Whether a row's span may hold other frames than it would at a steady rate.

    A small jitter, as of times in whole milliseconds, matters only if an edge lies within it.
    """
    fps, jitter, *edges = _numbers(rows, (_FPS, _JITTER, names.START, names.END)).T
    with np.errstate(all="ignore"):  # A bad row may have any numbers.
        frames = (np.array(edges) - slack_at(fps)) * fps
        is_near = abs(frames - frames.round()) <= jitter * fps
    return np.asarray((is_near | (np.isfinite(frames) & (jitter > SLACK_SECONDS))).any(axis=0))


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
