"""The stages that batch samples for the user's transform, run it, and take its results apart."""

from __future__ import annotations

import inspect
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydecode.errors import OptionError, call_user_code
from raydecode.manifest.rows import ROW_ID, user_columns
from raydecode.options.models import FrameOptions
from raydecode.reader import budget, rng
from raydecode.reader.columns.arrow import shape_of, stack
from raydecode.reader.columns.base import ManifestColumns, OutputRows, fill
from raydecode.reader.samples import Batch
from raydecode.reader.spec import JobSpec
from raydecode.reader.stages.stage import Events, Reading, map_batches

if TYPE_CHECKING:
    from torch import Tensor

KEEP = "keep"
_seeding = threading.Lock()


def limit_batches(events: Events, reading: Reading) -> Events:
    """Cuts up a batch whose manifest rows are large, as a transform gets a row for each sample."""
    return map_batches(lambda batch: budget.pieces(batch, reading.unit.user_bytes), events)


def regroup(events: Events, reading: Reading) -> Events:
    """Makes batches of the transform's size from any videos, or smaller where the shape changes."""
    size, held = reading.options.samples_per_transform or 1, list[Batch]()

    def joined() -> Batch:
        batch, held[:] = Batch.join(held), []
        return batch

    def add(batch: Batch) -> Iterator[Batch]:
        if held and shape_of(held[0].pixels[0][0]) != shape_of(batch.pixels[0][0]):
            yield joined()
        start = 0
        while start < len(batch.samples):
            room = size - sum(len(each.samples) for each in held)
            held.append(batch[start : start + room])
            start += room
            if len(held[-1].samples) == room:
                yield joined()

    yield from map_batches(add, events)
    if held:
        yield joined()


def transform(events: Events, reading: Reading) -> Events:
    """Replaces each batch's pixels with what the user's transform makes of them."""
    function = reading.transform
    assert function
    return map_batches(lambda batch: function(batch, reading), events)


def to_host(events: Events, reading: Reading) -> Events:
    """Copies pixels that lie on a GPU to the host."""
    for event in events:
        if isinstance(event, Batch):
            event = replace(event, pixels=tuple(map(_on_host, event.pixels)))
        yield event


class Transform:
    """The ``transform`` option, ready to be called. A class is built here."""

    def __init__(self, options: FrameOptions) -> None:
        function = options.bound_transform
        assert function is not None
        if isinstance(options.transform, type):
            function = call_user_code("transform", "being built", function)
            if not callable(function):
                raise OptionError(
                    f"{options.transform.__name__} needs a __call__(self, frames, rows)"
                )
        if _is_torchvision(function):
            stores_images = getattr(options, "chosen_encoding", "tensor") != "tensor"
            function = partial(_each_sample, function, stores_images)
        self._function: Callable[..., Any] = function
        self.takes_rng = _has_rng(function) and "rng" not in (options.transform_kwargs or ())

    def __call__(self, batch: Batch, reading: Reading) -> list[Batch]:
        """The batch with the transform's results, as runs of samples that are kept or dropped."""
        spec, unit, column, options = reading.spec, reading.unit, reading.column, reading.options
        began, function = time.perf_counter(), self._function
        everything = ManifestColumns(tuple(user_columns(unit.rows.schema)))
        columns = [everything, *(each for each in spec.columns if each.given_to_transform)]
        rows = fill(columns, OutputRows(unit, batch.samples, values=batch.values))
        if column.camera is not None and "camera" not in everything.names:
            rows = rows.append_column("camera", pa.repeat(column.name, len(rows)))
        if self.takes_rng:
            keys = zip(rows[ROW_ID].to_pylist(), batch.samples.index.tolist(), strict=True)
            generators = [
                rng.generator(options.seed, unit.epoch, *key, rng.TRANSFORM) for key in keys
            ]
            function = partial(function, rng=generators)
        frames = as_torch(batch.pixels[0])
        result = call_user_code("transform", batch.video, function, frames, rows)
        named = dict(result) if isinstance(result, Mapping) else {column.name: result}
        keep = named.pop(KEEP, None)
        pixels: tuple[Sequence[Any], ...] = (
            (_arrays(named.pop(column.name), len(rows)),) if column.name in named else ()
        )
        _check_names(spec, named, plain=bool(pixels) and keep is None)
        results = {name: _values(name, values, len(rows)) for name, values in named.items()}
        held = (*pixels, *results.values(), *batch.values.values())
        nbytes = sum(_nbytes(item) for items in held for item in items)
        batch = replace(batch, pixels=pixels, results=results, nbytes=nbytes)
        reading.stats.transform_seconds += time.perf_counter() - began
        return [batch] if keep is None else list(batch.by_reason(_reasons(keep, len(rows))))


def _check_names(spec: JobSpec, named: Mapping[Any, Any], plain: bool) -> None:
    if plain and not named:
        return
    if spec.has_cameras:
        raise OptionError("with cameras, the transform must return each camera's frames")
    if named and spec.options.on_error == "keep" and spec.pixel_columns[0].encoder:
        raise OptionError("a failed sample's nulls need the results' types; use on_error skip")
    taken = {name for column in spec.columns for name in column.names}
    for name in named:
        if not isinstance(name, str) or name in taken:
            raise OptionError(f"the transform's result can't be named {name!r}; rename it")


def _check_count(what: str, result: Any, count: int) -> None:
    try:
        found = len(result)
    except TypeError:
        found = None
    if found != count or isinstance(result, dict | str | bytes):
        kind = type(result).__name__ + ("" if found is None else f" of length {found}")
        raise OptionError(
            f"the transform must return {what} with one result for each of its {count} "
            f"rows, but returned a {kind}"
        )


def _arrays(result: Any, count: int) -> Sequence[Any]:
    """A transform's frames as an array for each row, in memory that the transform doesn't keep."""
    if isinstance(result, tuple) and any(isinstance(item, pa.Table) for item in result):
        raise OptionError("the transform returned its rows too; return only the frames, or a dict")
    _check_count("an array", result, count)
    if isinstance(result, list | tuple):
        items = [_own(item) for item in result]
        if not all(isinstance(item, np.ndarray) for item in items):
            return items
        dtype = np.result_type(*{item.dtype for item in items})
        return [item.astype(dtype, copy=False) for item in items]
    own: Sequence[Any] = _own(result)
    return own


def _values(name: str, result: Any, count: int) -> Sequence[Any]:
    """A named result as a value for each row: arrays for a tensor column, or else Arrow scalars."""
    _check_count(f"as {name!r} a list or an array", result, count)
    if hasattr(result, "detach") or (
        isinstance(result, np.ndarray) and result.dtype.kind in "biuf"
    ):
        stacked = _own(result.cpu() if hasattr(result, "detach") else result)
        return [stacked[at, ...] for at in range(count)]
    try:
        array = (
            result
            if isinstance(result, pa.Array | pa.ChunkedArray)
            else pa.array(map(_nested, result))
        )
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise OptionError(f"Arrow can't hold the transform's {name!r}: {error}") from None
    return list(array.cast(pa.string()) if pa.types.is_null(array.type) else array)


def _nested(value: Any) -> Any:
    """An array as lists of arrays of one dimension, which is what Arrow converts."""
    value = _own(value.cpu()) if hasattr(value, "detach") else value
    if isinstance(value, np.ndarray) and value.ndim != 1:
        return [_nested(each) for each in value] if value.ndim else value[()]
    return value


def _nbytes(item: Any) -> int:
    return int(
        pa.repeat(item, 1).nbytes if isinstance(item, pa.Scalar) else getattr(item, "nbytes", 8)
    )


def _reasons(keep: Any, count: int) -> list[str | None]:
    _check_count(f"as {KEEP!r} a list or an array", keep, count)
    mask = np.asarray(keep.cpu() if hasattr(keep, "cpu") else keep)
    if mask.dtype != bool or mask.ndim != 1:
        raise OptionError(f"the transform's {KEEP!r} must hold a boolean for each row")
    return [None if is_kept else "transform" for is_kept in mask]


def _own(value: Any) -> Any:
    if hasattr(value, "detach"):
        if not value.is_cpu:
            return value.detach().clone()
        try:
            value = value.detach().numpy()
        except TypeError:
            raise OptionError(f"Arrow has no type for the transform's {value.dtype}") from None
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise OptionError(f"the transform must return numbers, not values of type {array.dtype}")
    return array


def _is_torchvision(function: Any) -> bool:
    if type(function).__name__ == "Sequential" and len(function):
        return _is_torchvision(function[0])
    # A subclass that takes (frames, rows) is the user's own kind.
    owner = next(
        (k for k in type(function).__mro__ if {"forward", "__call__"} & vars(k).keys()), object
    )
    return any(k.__module__.startswith("torchvision.transforms") for k in (type(function), owner))


def _step_names(transform: Any) -> list[str]:
    steps = getattr(transform, "transforms", None)
    return [n for step in steps for n in _step_names(step)] if steps else [type(transform).__name__]


def draws(transform: Any) -> bool:
    """Whether a transform surely makes random choices."""
    if _is_torchvision(transform):
        return any(name.startswith("Rand") for name in _step_names(transform))
    return transform is not None and _has_rng(
        transform.__call__ if isinstance(transform, type) else transform
    )


def _has_rng(function: Any) -> bool:
    try:
        return "rng" in inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return False


def _each_sample(
    transform: Any,
    stores_images: bool,
    frames: Tensor,
    rows: pa.Table,
    rng: list[np.random.Generator],
) -> list[Tensor]:
    """Gives torchvision's transform a sample at a time, channels first, under its own seed."""
    import torch
    from PIL import Image

    def seeded(seed: int, value: Any) -> Tensor:
        state = random.getstate()  # RandomChoice draws from Python's generator.
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        try:
            result = transform(value)
        finally:
            random.setstate(state)
        return (
            torch.from_numpy(np.atleast_3d(np.array(result))).movedim(-1, 0)
            if isinstance(result, Image.Image)
            else result
        )

    steps = _step_names(transform)
    takes_pil = bool({"ToTensor", "PILToTensor", "ToPILImage"} & set(steps))
    results = []
    with _seeding, torch.random.fork_rng(devices=[]):
        for sample, generator in zip(frames, rng, strict=True):
            seed = int(generator.random() * (1 << 53))
            if takes_pil:
                images = sample.reshape(-1, *sample.shape[-3:]).squeeze(-1).cpu().numpy()
                each = [
                    seeded(seed, image if steps[0] == "ToPILImage" else Image.fromarray(image))
                    for image in images
                ]
                result = torch.stack(each) if sample.ndim == 4 else each[0]
            else:
                result = seeded(seed, sample.movedim(-1, -3))
            results.append(result.movedim(-3, -1) if stores_images else result)
    return results


def as_torch(samples: Sequence[Any]) -> Tensor:
    """Samples of one shape as a new tensor, on the device where they lie."""
    import torch

    first = samples[0][0] if isinstance(samples[0], list) else samples[0]
    if not isinstance(first, torch.Tensor):
        return torch.from_numpy(stack(samples))
    return torch.stack([torch.stack(s) if isinstance(s, list) else s for s in samples])


def _on_host(samples: Sequence[Any]) -> Sequence[Any]:
    """Samples as arrays. Those on a GPU cross over in one copy, which also waits for them."""
    first = samples[0][0] if isinstance(samples[0], list) else samples[0]
    if not hasattr(first, "cpu"):
        return samples
    if len({shape_of(sample) for sample in samples}) > 1:
        return [sample.cpu().numpy() for sample in samples]
    return list(as_torch(samples).cpu().numpy())
