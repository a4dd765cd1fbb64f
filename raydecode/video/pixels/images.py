"""Turns, mirrors, pads, copies and moves images: arrays on the host or tensors on a GPU."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
import pyarrow as pa

from raydecode.video.index.model import Stream
from raydecode.video.picture import Pixels, Shape

if TYPE_CHECKING:
    from torch import Tensor


Image: TypeAlias = "Pixels | Tensor"
"""``[H, W, C]``: an array on the host, or a tensor on a GPU."""


def upright(image: Image, stream: Stream) -> Image:
    """The image as a player shows it: mirrored and turned as its stream asks."""
    if stream.mirrored:
        image = mirrored(image)
    if turns := stream.quarter_turns:
        image = np.rot90(image, turns) if isinstance(image, np.ndarray) else image.rot90(turns)
    return image


def upright_shape(shape: Shape, stream: Stream) -> Shape:
    return (shape[1], shape[0]) if stream.quarter_turns % 2 else shape


def on_device(image: Image, device: str) -> Image:
    """The image on this device. So a picture that the CPU decoded joins those on the GPU."""
    if device == "cpu" or not isinstance(image, np.ndarray):
        return image
    import torch

    return torch.from_numpy(np.ascontiguousarray(image)).to(device)


def on_host(image: Image) -> Pixels:
    return image if isinstance(image, np.ndarray) else image.cpu().numpy()


def mirrored(image: Image) -> Image:
    return image[:, ::-1] if isinstance(image, np.ndarray) else image.flip(1)


def pooled(image: Image) -> Image:
    """A host image copied into Arrow's memory pool, to be kept. A GPU's is left as it is.

    In glibc's heap, each small frame that is kept splits the hole that a full-size one left, so
    the next takes fresh pages: 800 MB for a few seconds of 1080p. Arrow's pool sorts by size.
    """
    if not isinstance(image, np.ndarray):
        return image
    copy: Pixels = empty_like(image, image.shape)
    copy_into(copy, image)
    return copy


def empty_like(image: Any, shape: tuple[int, ...]) -> Any:
    """Room for values of an image's type, on its device.

    On the host it is in Arrow's pool, which keeps freed memory, and so spares page faults.
    """
    if not isinstance(image, np.ndarray | np.generic):
        return image.new_empty(shape)
    return np.ndarray(shape, image.dtype, pa.allocate_buffer(math.prod(shape) * image.itemsize))


def copy_into(target: Any, source: Any) -> None:
    is_image = isinstance(source, np.ndarray) and source.ndim == 3 and source.shape[2] <= 4
    if not is_image or (source.strides[1] > 0 and source.strides[2] == source.itemsize):
        target[...] = source
    else:
        # NumPy would copy a mirrored or planar image three bytes at a time, which is much slower.
        for channel in range(source.shape[2]):
            target[..., channel] = source[..., channel]


def padded(image: Image, shape: Shape, top: int, left: int, fill: int) -> Image:
    """The image at this place on a ground of the grey ``fill``, which counts from 0 to 255."""
    if isinstance(image, np.ndarray):
        level = {"uint8": fill, "uint16": 257 * fill}.get(image.dtype.name, 0)  # No depth is 0.
        ground: Any = np.full((*shape, image.shape[2]), level, image.dtype)
        ground[..., 3:] = 255  # Any alpha.
    else:
        ground = image.new_full((*shape, image.shape[2]), fill)
    ground[top : top + image.shape[0], left : left + image.shape[1]] = image
    return cast(Image, ground)
