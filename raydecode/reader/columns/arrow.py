"""Turns pixels into Arrow arrays, as tensors or as encoded images, and back."""

import io
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydecode.errors import OptionError, RunError
from raydecode.options.models import Encoding
from raydecode.reader import budget
from raydecode.video import mp4_clip
from raydecode.video.pixels.color import DEPTH, LAYOUTS
from raydecode.video.pixels.images import copy_into, empty_like

SUFFIXES = {"jpeg": ".jpg", "png": ".png", "mp4": ".mp4"}
_LARGEST_JPEG_SIDE = 65_500
_LARGEST_TENSOR = 2**31 - 1
"""Arrow counts a tensor's values in 31 bits."""


def shape_of(sample: Any) -> tuple[int, ...]:
    """The shape of a sample, which is an array, or a clip as a list of frames."""
    return (len(sample), *sample[0].shape) if isinstance(sample, list) else tuple(sample.shape)


def stack(samples: Sequence[Any]) -> NDArray[Any]:
    """Copy samples of one shape into a new array. A None leaves zeros."""
    first = next(sample for sample in samples if sample is not None)
    like = np.asarray(first[0] if isinstance(first, list) else first)
    stacked: NDArray[Any] = empty_like(like, (len(samples), *shape_of(first)))
    for at, sample in enumerate(samples):
        if isinstance(sample, list):
            for frame, place in zip(sample, stacked[at], strict=True):
                copy_into(place, frame)
        elif sample is None:
            stacked[at] = 0
        else:
            copy_into(stacked[at, ...], np.asarray(sample))
    return stacked


def tensor_column(
    samples: Sequence[Any],
    usual_shape: tuple[int, ...] | None,
    *,
    allow_ragged: bool = True,
    dtype: Any = "uint8",
) -> pa.Array | pa.ChunkedArray:
    """The samples as a column of tensors, with a null for each None.

    ``usual_shape`` and ``dtype`` give the type to a column in which every sample is None.
    """
    shapes = {shape_of(sample) for sample in samples if sample is not None}
    if len(shapes) > 1 and not allow_ragged:
        raise OptionError("encoding tensor needs the transform's results to have one shape")
    if not shapes:
        if usual_shape is None:
            return pa.nulls(len(samples))
        return _in_runs(samples, usual_shape, np.dtype(dtype))
    missing = np.array([sample is None for sample in samples])
    if len(shapes) > 1 or any(0 in shape for shape in shapes):
        return _ragged(samples, missing)
    shape, first = shapes.pop(), samples[int(missing.argmin())]
    dtype = np.dtype((first[0] if isinstance(first, list) else first).dtype)
    if shape and missing.sum() * math.prod(shape) * dtype.itemsize > budget.BATCH_BYTES:
        return _in_runs(samples, shape, dtype)
    flat, mask = stack(samples).reshape(-1), missing if missing.any() else None
    return _tensors(flat, shape, mask) if shape else pa.array(flat, mask=mask)


def _in_runs(samples: Sequence[Any], shape: tuple[int, ...], dtype: np.dtype) -> pa.ChunkedArray:
    """A tensor column whose nulls share one chunk, as a null takes as much room as a tensor."""
    size = math.prod(shape)
    count = min(max(budget.BATCH_BYTES // (size * dtype.itemsize), 1), len(samples))
    nulls = _tensors(np.zeros(count * size, dtype), shape, np.ones(count, bool))
    chunks = []
    for are_null, group in itertools.groupby(samples, lambda sample: sample is None):
        run = list(group)
        if are_null:
            chunks += [nulls[: len(run) - at] for at in range(0, len(run), count)]
        else:
            chunks.append(_tensors(stack(run).reshape(-1), shape, None))
    return pa.chunked_array(chunks or [nulls])


def _tensors(flat: NDArray[Any], shape: tuple[int, ...], mask: NDArray[Any] | None) -> pa.Array:
    values = pa.array(flat)
    storage = pa.FixedSizeListArray.from_arrays(
        values, math.prod(shape), mask=None if mask is None else pa.array(mask)
    )
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type, shape), storage)


def _ragged(samples: Sequence[Any], missing: NDArray[np.bool_]) -> pa.Array:
    from ray.data.extensions import ArrowVariableShapedTensorArray

    present = [np.ascontiguousarray(sample) for sample in samples if sample is not None]
    column = ArrowVariableShapedTensorArray.from_numpy(present)
    if missing.any():
        return column.take(pa.array(np.cumsum(~missing) - 1, mask=missing))
    return column


def size_columns(name: str) -> tuple[str, str]:
    stem = "frame" if name == "clip" else name
    return f"{stem}_height", f"{stem}_width"


@dataclass(frozen=True)
class Encoder:
    """How `extract` stores pixels: its ``encoding`` and ``quality``."""

    encoding: Encoding
    quality: int
    pixel_format: str = "rgb24"

    def for_format(self, pixel_format: str) -> "Encoder":
        """The encoder for a column of this pixel format. No image holds metres, so depth is raw."""
        is_raw = pixel_format == DEPTH and self.encoding != "tensor"
        return replace(self, encoding="raw" if is_raw else self.encoding, pixel_format=pixel_format)

    def clips(self, clips: Sequence[mp4_clip.Mp4Clip | None]) -> list[pa.Array]:
        """The samples' MP4 files, their heights and widths."""
        files = pa.array([clip and clip.data for clip in clips], pa.large_binary())
        return [files, *_sizes([clip.shape if clip else None for clip in clips])]

    def images(self, pixels: Sequence[Any], *, are_clips: bool) -> list[pa.Array]:
        """The samples as binary images (a list of them for a clip), their heights and widths."""
        shapes = [None if each is None else self.checked(each, are_clips) for each in pixels]
        if are_clips:
            frames = [frame for clip in pixels if clip is not None for frame in clip]
            counts = [0, *(0 if clip is None else len(clip) for clip in pixels)]
            missing = pa.array([clip is None for clip in pixels], pa.bool_())
            offsets = pa.array(np.cumsum(counts), pa.int32())
            column = pa.ListArray.from_arrays(offsets, self._binary(frames), mask=missing)
        else:
            column = self._binary(pixels)
        return [column, *_sizes(shapes)]

    def checked(self, sample: Any, is_clip: bool) -> tuple[int, ...]:
        """The sample's shape. Raises `OptionError` if a transform made it unfit to be stored."""
        shape = shape_of(sample)
        dtype = (sample[0] if isinstance(sample, list) else sample).dtype
        layout = LAYOUTS[self.pixel_format]
        if (
            dtype != layout.dtype
            or len(shape) != (4 if is_clip else 3)
            or shape[-1] != layout.channels
        ):
            kind = "RGB" if self.pixel_format == "rgb24" else self.pixel_format
            raise OptionError(
                f"encoding {self.encoding} stores {kind} {layout.dtype} images, but the transform "
                f"gives {dtype} of shape {list(shape)}; use encoding tensor"
            )
        if self.encoding == "jpeg" and max(shape[-3:]) > _LARGEST_JPEG_SIDE:
            raise OptionError(f"a JPEG's side is at most {_LARGEST_JPEG_SIDE}; give a smaller size")
        return shape

    def _binary(self, frames: Sequence[Any]) -> pa.Array:
        if self.encoding != "raw":
            files = [None if frame is None else self.compressed(frame) for frame in frames]
            return pa.array(files, pa.large_binary())
        offsets = np.cumsum([0, *(0 if frame is None else frame.nbytes for frame in frames)])
        data = pa.allocate_buffer(int(offsets[-1]))
        flat = np.frombuffer(data, np.uint8)
        for frame, start in zip(frames, offsets.tolist(), strict=False):
            if frame is not None:
                copy_into(
                    flat[start : start + frame.nbytes].view(frame.dtype).reshape(frame.shape), frame
                )
        valid = pa.array([frame is not None for frame in frames], pa.bool_()).buffers()[1]
        buffers = [valid, pa.py_buffer(offsets.astype(np.int64)), data]
        return pa.Array.from_buffers(pa.large_binary(), len(frames), buffers)

    def compressed(self, frame: Any) -> bytes:
        from PIL import Image

        file = io.BytesIO()
        settings = {"quality": self.quality} if self.encoding == "jpeg" else {"compress_level": 1}
        frame = frame[..., 0] if frame.shape[2] == 1 else frame
        Image.fromarray(np.ascontiguousarray(frame)).save(file, self.encoding, **settings)
        return file.getvalue()


def _sizes(shapes: Sequence[tuple[int, ...] | None]) -> list[pa.Array]:
    return [pa.array([each and each[axis] for each in shapes], pa.int32()) for axis in (-3, -2)]


def in_batches(table: pa.Table, names: Sequence[str], encoding: Encoding) -> Iterator[pa.Table]:
    """A part's table in pieces that are small once `decoded`, which a few MB of MP4 need not be."""
    sizes = np.zeros(len(table), np.int64)
    for name in filter(table.schema.names.__contains__, names if encoding in SUFFIXES else ()):
        heights, widths = (table[size].to_pylist() for size in size_columns(name))
        for at, cell in enumerate(table[name]):
            if cell.is_valid:
                sizes[at] += 3 * heights[at] * widths[at] * _frame_count(cell, encoding)
    yield from (table[part] for part in budget.slices(sizes, budget.BATCH_BYTES))


def _frame_count(cell: pa.Scalar, encoding: Encoding) -> int:
    if isinstance(cell, pa.ListScalar):
        return len(cell)
    return mp4_clip.frame_count(cell.as_py()) if encoding == "mp4" else 1


def _mp4_frames(data: bytes, height: int, width: int, may_shrink: bool) -> list[Any]:
    count = mp4_clip.frame_count(data)
    nbytes = 3 * count * height * width
    if nbytes > _LARGEST_TENSOR and not may_shrink:
        raise RunError(
            f"a clip of {count:,} frames of {width}x{height} is over the 2 GiB that a tensor "
            "holds; read the MP4 files as they are, or extract shorter or smaller clips"
        )
    step = math.ceil(math.sqrt(nbytes / budget.BLOCK_BYTES)) if may_shrink else 1
    return mp4_clip.decoded(data, height, width, step)


def decoded(
    table: pa.Table,
    names: Sequence[str],
    encoding: Encoding,
    pixel_formats: Mapping[str, str],
    may_shrink: bool = False,
) -> pa.Table:
    """A part's table with tensors in its pixel columns, and without their sizes.

    With ``may_shrink``, a large MP4 gives smaller frames, which is enough to draw them.
    """
    if encoding == "tensor":
        return table
    for name in filter(table.schema.names.__contains__, names):
        encoder = Encoder(encoding, 0).for_format(pixel_formats.get(name, "rgb24"))
        heights, widths = (table[size].to_pylist() for size in size_columns(name))
        samples: list[Any] = []
        for cell, *shape in zip(table[name], heights, widths, strict=True):
            if not cell.is_valid:
                samples.append(None)
            elif encoder.encoding == "mp4":
                samples.append(_mp4_frames(cell.as_py(), shape[0], shape[1], may_shrink))
            elif isinstance(cell, pa.ListScalar):
                samples.append([_image(each, shape, encoder) for each in cell.values])
            else:
                samples.append(_image(cell, shape, encoder))
        at = table.schema.get_field_index(name)
        table = table.set_column(at, name, tensor_column(samples, None))
        table = table.drop_columns(list(size_columns(name)))
    return table


def with_clips_sound(table: pa.Table, clip: str, rate: int, channels: int) -> pa.Table:
    """A part's table of MP4 files, with the sound of the column ``clip`` as ``audio``."""
    if clip not in table.schema.names:
        return table
    sounds = [
        mp4_clip.decoded_sound(cell.as_py(), rate, channels) if cell.is_valid else None
        for cell in table[clip]
    ]
    place = table.schema.get_field_index(clip) + 1
    return table.add_column(place, "audio", tensor_column(sounds, None))


def _image(cell: pa.Scalar, shape: Sequence[int], encoder: Encoder) -> Any:
    if encoder.encoding == "raw":
        return np.frombuffer(cell.as_buffer(), LAYOUTS[encoder.pixel_format].dtype).reshape(
            *shape, -1
        )
    from PIL import Image

    image = Image.open(io.BytesIO(cell.as_py()), formats=[encoder.encoding.upper()])
    return np.asarray(image).reshape(*shape, -1)
