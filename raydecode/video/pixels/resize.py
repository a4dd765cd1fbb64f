"""Resizes an image as torchvision would, on whichever device it lies."""

from __future__ import annotations

import functools
import platform
from typing import TYPE_CHECKING, Any

import numpy as np

from raydecode.video.pixels.resample import cubic

if TYPE_CHECKING:
    from torch import Tensor

_BAND = 16
"""Output rows for each matrix product. More would multiply by more zeros."""


def resized(image: Any, shape: tuple[int, int], interpolation: str, antialias: bool) -> Any:
    """``[H, W, C]``, as an array or as a tensor on a GPU. It keeps its kind and its dtype."""
    if interpolation == "nearest":
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip(image.shape, shape, strict=False)
        )
        return image[rows][:, columns]
    import torch

    if not isinstance(image, np.ndarray):
        return _interpolated(image, shape, interpolation, antialias)
    tensor = torch.from_numpy(np.require(image, requirements=("C", "W")))
    if interpolation == "bicubic" and antialias:
        return _bicubic(tensor, shape).numpy()
    return _interpolated(tensor, shape, interpolation, antialias).numpy()


def _interpolated(image: Tensor, shape: tuple[int, int], mode: str, antialias: bool) -> Tensor:
    import torch

    batch = image.unsqueeze(0).permute(0, 3, 1, 2)
    as_bytes = (
        image.is_cpu and image.dtype == torch.uint8 and mode == "bilinear" and _resizes_bytes()
    )
    batch = torch.nn.functional.interpolate(
        batch if as_bytes else batch.float(), shape, mode=mode, antialias=antialias
    )
    return (batch if as_bytes else _like(batch, image))[0].permute(1, 2, 0)


def _like(floats: Tensor, image: Tensor) -> Tensor:
    import torch

    if image.is_floating_point():
        return floats
    return floats.round_().clamp_(0, torch.iinfo(image.dtype).max).to(image.dtype)


@functools.cache
def _resizes_bytes() -> bool:
    """torchvision goes through float32 on other CPUs, which rounds differently."""
    import torch

    vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return vectors or platform.machine() in ("aarch64", "arm64")


def _bicubic(image: Tensor, shape: tuple[int, int]) -> Tensor:
    """In float32, as video LLMs' loaders do it: resizing bytes clips between the two passes.

    Matrix products give torch's result several times as fast as its own float32 kernel.
    """
    height, width, channels = image.shape
    by_column = _resample_rows(image.view(height, -1), shape[0])
    planes = _resample_rows(by_column.view(width, -1), shape[1])
    return _like(planes, image).view(channels, *shape).permute(1, 2, 0)


def _resample_rows(matrix: Tensor, count: int) -> Tensor:
    """``[N, M]`` to ``[M, count]``."""
    import torch

    result = torch.empty(matrix.shape[1], count)
    for start, rows, weights in _bands(len(matrix), count):
        torch.mm(matrix[rows].float().T, weights, out=result[:, start : start + _BAND])
    return result


@functools.lru_cache(64)
def _bands(old: int, new: int) -> list[tuple[int, slice, Tensor]]:
    """For each few output rows: the first, the input rows that they draw on, and the weights."""
    import torch

    scale, bands = old / new, []
    width = max(scale, 1)
    for start in range(0, new, _BAND):
        centres = (np.arange(start, min(start + _BAND, new)) + 0.5) * scale
        low = max(int(centres[0] - 2 * width + 0.5), 0)
        high = min(int(centres[-1] + 2 * width + 0.5), old)
        x = abs(np.arange(low, high)[:, None] + 0.5 - centres) / width
        weights = cubic(x)
        weights = (weights / weights.sum(axis=0)).astype(np.float32)
        bands.append((start, slice(low, high), torch.from_numpy(weights)))
    return bands
