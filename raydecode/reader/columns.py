"""Outcomes, laid out as the Arrow table that users get."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.errors import VideoError
from raydecode.manifest import rows as names
from raydecode.reader.arrow import tensor_column
from raydecode.reader.samples import Batch, Failure, Outcome, Samples
from raydecode.reader.spec import JobSpec, Track
from raydecode.video.index import Ints

PixelColumns = Callable[[JobSpec, Track, Sequence[Any]], dict[str, pa.Array]]
"""Makes a track's columns from its samples' pixels, which are None where a sample failed."""
Order = Callable[[Samples], Ints]


def as_tensors(spec: JobSpec, track: Track, pixels: Sequence[Any]) -> dict[str, pa.Array]:
    shape: tuple[int, ...] | None = None
    if spec.options.fixed_shape and not spec.options.transform:
        shape = (
            *([track.clip_length] if track.clip_length else []),
            *spec.options.fixed_shape,
            3,
        )
    return {track.name: tensor_column(pixels, shape)}


def in_row_order(samples: Samples) -> Ints:
    return np.lexsort((samples.index, samples.row))


def to_table(
    spec: JobSpec,
    rows: pa.Table,
    outcomes: Sequence[Outcome],
    epoch: int = 0,
    order: Order = in_row_order,
    pixel_columns: PixelColumns = as_tensors,
) -> pa.Table:
    """A failure among ``outcomes`` becomes a row with a null frame."""
    length = spec.tracks[0].frames
    parts: list[Samples] = []
    pixels: list[list[Any]] = [[] for _ in spec.tracks]
    errors: list[VideoError | None] = []
    for outcome in outcomes:
        if isinstance(outcome, Batch):
            parts.append(outcome.samples)
            errors += [None] * len(outcome.samples)
            found = outcome.pixels
        else:
            parts.append(_failed(outcome, length))
            errors += [outcome.error] * outcome.count
            found = ([None] * outcome.count,) * len(pixels)
        for column, more in zip(pixels, found, strict=True):
            column.extend(more)
    samples = Samples.join(parts, length)
    chosen = order(samples)
    places = chosen.tolist()

    columns = described(spec, rows, samples[chosen], spec.kept.names, epoch)
    for track, column in zip(spec.tracks, pixels, strict=True):
        columns.update(pixel_columns(spec, track, [column[at] for at in places]))
    if spec.options.on_error == "keep":
        errors = [errors[at] for at in places]
        columns["error_kind"] = pa.array([e and e.kind for e in errors], pa.string())
        columns["error_message"] = pa.array([e and str(e) for e in errors], pa.string())
    # An extension type that this process hasn't registered lives on in its field's metadata.
    marks = {field.name: field.metadata for field in rows.schema}
    fields = [pa.field(name, each.type, metadata=marks.get(name)) for name, each in columns.items()]
    return pa.table(list(columns.values()), schema=pa.schema(fields))


def described(
    spec: JobSpec, rows: pa.Table, samples: Samples, kept: Sequence[str], epoch: int
) -> dict[str, pa.Array]:
    """Every column of the samples but their pixels and errors."""
    taken = rows.select([*kept, names.ROW_ID]).take(samples.row)
    columns = dict(zip(taken.schema.names, taken.columns, strict=True))
    columns["sample_index"] = pa.array(samples.index)
    if spec.with_epoch:
        columns["epoch"] = pa.array(np.full(len(samples), epoch, np.int64))
    if spec.has_cameras:
        return columns
    unknown = np.isnan(samples.times[:, 0])
    mask = unknown if unknown.any() else None
    if length := spec.tracks[0].clip_length:
        for name, values in (
            ("clip_frame_index", samples.frames),
            ("clip_frame_time", samples.times),
            ("clip_is_pad", samples.is_pad),
        ):
            columns[name] = pa.FixedSizeListArray.from_arrays(
                pa.array(values.ravel()), length, mask=None if mask is None else pa.array(mask)
            )
        return columns
    frames = pa.array(samples.frames[:, 0], mask=mask)
    if mask is not None and spec.wants_frames:
        # The row keeps the index that it asked for.
        asked = rows[names.FRAME_INDEX].take(samples.row).to_pylist()
        frames = frames.fill_null(pa.array([each and each[0] for each in asked], pa.int64()))
        if "frame_index" in columns and pa.types.is_signed_integer(columns["frame_index"].type):
            frames = frames.fill_null(columns["frame_index"].combine_chunks().cast(pa.int64()))
    columns["frame_index"] = frames
    columns["frame_time"] = pa.array(samples.times[:, 0], mask=mask)
    return columns


def _failed(failure: Failure, length: int) -> Samples:
    if failure.sample is not None:
        return failure.sample
    start = failure.start or 0
    indices = range(start, start + failure.count)
    return Samples.unknown([failure.row] * len(indices), indices, length)
