"""Turns pixels into Arrow arrays, as tensors or as encoded images, and back."""

import io
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydecode.errors import OptionError
from raydecode.options.models import Encoding
from raydecode.reader import budget

_LARGEST_JPEG_SIDE = 65_500


def shape_of(sample: Any) -> tuple[int, ...]:
    """A sample is an array, or a clip as a list of frames."""
    return (len(sample), *sample[0].shape) if isinstance(sample, list) else tuple(sample.shape)


def stack(samples: Sequence[Any]) -> NDArray[Any]:
    """Copy samples of one shape into a new array. A None leaves zeros."""
    first = next(sample for sample in samples if sample is not None)
    dtype = np.dtype((first[0] if isinstance(first, list) else first).dtype)
    shape = (len(samples), *shape_of(first))
    # Arrow's pool keeps freed memory, which spares the page faults of a fresh array.
    buffer = pa.allocate_buffer(math.prod(shape) * dtype.itemsize)
    stacked: NDArray[Any] = np.frombuffer(buffer, dtype).reshape(shape)
    for at, sample in enumerate(samples):
        if isinstance(sample, list):
            for frame, place in zip(sample, stacked[at], strict=True):
                _copy(frame, place)
        elif sample is None:
            stacked[at] = 0
        else:
            _copy(sample, stacked[at, ...])
    return stacked


def _copy(source: NDArray[Any], target: NDArray[Any]) -> None:
    if source.ndim == 3 and source.strides[1] < 0:
        # NumPy would copy a mirrored image three bytes at a time, which is several times slower.
        for channel in range(source.shape[2]):
            target[..., channel] = source[..., channel]
    else:
        target[...] = source


def tensor_column(
    samples: Sequence[Any], usual_shape: tuple[int, ...] | None, *, allow_ragged: bool = True
) -> pa.Array | pa.ChunkedArray:
    """``usual_shape`` gives the type to a column in which every sample is None."""
    shapes = {shape_of(sample) for sample in samples if sample is not None}
    if len(shapes) > 1 and not allow_ragged:
        raise OptionError("encoding tensor needs the transform's results to have one shape")
    if not shapes:
        if usual_shape is None:
            return pa.nulls(len(samples))
        return _in_runs(samples, usual_shape, np.dtype(np.uint8))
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
    """A null tensor takes as much room as any other, so here all the nulls share a few."""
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

    def images(self, pixels: Sequence[Any], *, are_clips: bool) -> list[pa.Array]:
        """The samples as binary images (a list of them for a clip), their heights and widths."""
        shapes = [None if each is None else self._checked(each, are_clips) for each in pixels]
        if are_clips:
            frames = [frame for clip in pixels if clip is not None for frame in clip]
            counts = [0, *(0 if clip is None else len(clip) for clip in pixels)]
            missing = pa.array([clip is None for clip in pixels], pa.bool_())
            offsets = pa.array(np.cumsum(counts), pa.int32())
            column = pa.ListArray.from_arrays(offsets, self._binary(frames), mask=missing)
        else:
            column = self._binary(pixels)
        sizes = (
            pa.array([each and each[axis] for each in shapes], pa.int32()) for axis in (-3, -2)
        )
        return [column, *sizes]

    def _checked(self, sample: Any, is_clip: bool) -> tuple[int, ...]:
        shape = shape_of(sample)
        dtype = (sample[0] if isinstance(sample, list) else sample).dtype
        if dtype != np.uint8 or len(shape) != (4 if is_clip else 3) or shape[-1] != 3:
            raise OptionError(
                f"encoding {self.encoding} stores RGB uint8 images, but the transform gives "
                f"{dtype} of shape {list(shape)}; use encoding tensor"
            )
        if self.encoding == "jpeg" and max(shape[-3:]) > _LARGEST_JPEG_SIDE:
            raise OptionError(f"a JPEG's side is at most {_LARGEST_JPEG_SIDE}; give a smaller size")
        return shape

    def _binary(self, frames: Sequence[Any]) -> pa.Array:
        if self.encoding != "raw":
            files = [None if frame is None else self.compressed(frame) for frame in frames]
            return pa.array(files, pa.large_binary())
        offsets = np.cumsum([0, *(0 if frame is None else frame.size for frame in frames)])
        data = pa.allocate_buffer(int(offsets[-1]))
        flat = np.frombuffer(data, np.uint8)
        for frame, start in zip(frames, offsets.tolist(), strict=False):
            if frame is not None:
                flat[start : start + frame.size].reshape(frame.shape)[...] = frame
        valid = pa.array([frame is not None for frame in frames], pa.bool_()).buffers()[1]
        buffers = [valid, pa.py_buffer(offsets.astype(np.int64)), data]
        return pa.Array.from_buffers(pa.large_binary(), len(frames), buffers)

    def compressed(self, frame: Any) -> bytes:
        from PIL import Image

        file = io.BytesIO()
        settings = {"quality": self.quality} if self.encoding == "jpeg" else {"compress_level": 1}
        Image.fromarray(np.ascontiguousarray(frame)).save(file, self.encoding, **settings)
        return file.getvalue()


def decoded(table: pa.Table, names: Sequence[str], encoding: Encoding) -> pa.Table:
    """A part's table with tensors in its pixel columns, and without their sizes."""
    if encoding == "tensor":
        return table
    for name in filter(table.schema.names.__contains__, names):
        heights, widths = (table[size].to_pylist() for size in size_columns(name))
        samples: list[Any] = []
        for cell, *shape in zip(table[name], heights, widths, strict=True):
            if not cell.is_valid:
                samples.append(None)
            elif isinstance(cell, pa.ListScalar):
                samples.append([_image(each, shape, encoding) for each in cell.values])
            else:
                samples.append(_image(cell, shape, encoding))
        at = table.schema.get_field_index(name)
        table = table.set_column(at, name, tensor_column(samples, None))
        table = table.drop_columns(list(size_columns(name)))
    return table


def _image(cell: pa.Scalar, shape: Sequence[int], encoding: Encoding) -> Any:
    if encoding == "raw":
        return np.frombuffer(cell.as_buffer(), np.uint8).reshape(*shape, 3)
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(cell.as_py()), formats=[encoding.upper()]))
