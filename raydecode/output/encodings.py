"""How pixels are stored in Parquet, and how they become tensors again."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.errors import OptionError
from raydecode.options.models import Encoding
from raydecode.reader.arrow import shape_of, tensor_column
from raydecode.reader.columns import as_tensors
from raydecode.reader.spec import JobSpec, Track

_LARGEST_JPEG_SIDE = 65_500


def size_columns(name: str) -> tuple[str, str]:
    stem = "frame" if name == "clip" else name
    return f"{stem}_height", f"{stem}_width"


@dataclass(frozen=True)
class Encoder:
    """Makes a track's columns. It fits `raydecode.reader.columns.PixelColumns`."""

    encoding: Encoding
    quality: int

    def __call__(self, spec: JobSpec, track: Track, pixels: Sequence[Any]) -> dict[str, pa.Array]:
        if self.encoding == "tensor":
            if len({shape_of(sample) for sample in pixels if sample is not None}) > 1:
                raise OptionError("encoding tensor needs the transform's results to have one shape")
            return as_tensors(spec, track, pixels)
        shapes = [None if sample is None else self._checked(track, sample) for sample in pixels]
        if track.clip_length:
            frames = [frame for clip in pixels if clip is not None for frame in clip]
            counts = [0, *(0 if clip is None else len(clip) for clip in pixels)]
            missing = pa.array([clip is None for clip in pixels], pa.bool_())
            offsets = pa.array(np.cumsum(counts), pa.int32())
            column = pa.ListArray.from_arrays(offsets, self._images(frames), mask=missing)
        else:
            column = self._images(pixels)
        height, width = size_columns(track.name)
        return {
            track.name: column,
            height: pa.array([shape and shape[-3] for shape in shapes], pa.int32()),
            width: pa.array([shape and shape[-2] for shape in shapes], pa.int32()),
        }

    def _checked(self, track: Track, sample: Any) -> tuple[int, ...]:
        shape = shape_of(sample)
        dtype = (sample[0] if isinstance(sample, list) else sample).dtype
        if dtype != np.uint8 or len(shape) != (4 if track.clip_length else 3) or shape[-1] != 3:
            raise OptionError(
                f"encoding {self.encoding} stores RGB uint8 images, but the transform gives "
                f"{dtype} of shape {list(shape)}; use encoding tensor"
            )
        if self.encoding == "jpeg" and max(shape[-3:]) > _LARGEST_JPEG_SIDE:
            raise OptionError(f"a JPEG's side is at most {_LARGEST_JPEG_SIDE}; give a smaller size")
        return shape

    def _images(self, frames: Sequence[Any]) -> pa.Array:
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
    for name in names:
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
