"""`OutputColumn`, the interface of the output's columns, and the built-in ones."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from raydecode.errors import OptionError, VideoError
from raydecode.manifest import LeRobotManifest, Manifest
from raydecode.manifest.rows import FRAME_INDEX, ROW_ID
from raydecode.options.models import DatasetOptions, ExtractOptions, FrameOptions
from raydecode.reader import budget
from raydecode.reader.columns.arrow import Encoder, size_columns, tensor_column
from raydecode.reader.requests import WorkUnit
from raydecode.reader.samples import Samples
from raydecode.sampling import clip_length_of, has_variable_length
from raydecode.video.pixels.color import DEPTH
from raydecode.video.pixels.spec import PixelSpec


@dataclass(frozen=True)
class OutputRows:
    """What columns are filled from. Every sequence has an entry for each sample."""

    unit: WorkUnit
    samples: Samples
    pixels: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """By pixel column: an array, a clip as a list of arrays, or None where the sample failed."""
    errors: Sequence[VideoError | None] = ()
    values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    results: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """These two are as in `Batch`, with None where the sample failed."""

    def value(self, name: str) -> Sequence[Any]:
        return self.values.get(name) or [None] * len(self.samples)


class OutputColumn(ABC):
    """One column of the output, or a few that belong together.

    To add one, subclass this and list it in `raydecode.reader.spec.OUTPUT_COLUMNS`.
    """

    given_to_transform: ClassVar[bool] = False
    """Whether a ``transform``'s rows have it. If so, it must do without pixels and errors."""

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        """The columns of this kind that a job has. Raises `OptionError` if they can't be made."""
        return [cls()]

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """The names that it takes. A manifest that has one of them is refused."""

    @abstractmethod
    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        """The values by name. Their types must be the same in every call, nulls or not."""


@dataclass(frozen=True)
class ManifestColumns(OutputColumn):
    """The manifest's own columns, and ``row_id``."""

    kept: tuple[str, ...]

    @property
    def names(self) -> Sequence[str]:
        return (*self.kept, ROW_ID)

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        taken = budget.taken(rows.unit.rows.select(self.names), rows.samples.row)
        return dict(zip(self.names, taken, strict=True))


class SampleIndex(OutputColumn):
    """Which of its manifest row's samples an output row is."""

    names = ("sample_index",)
    given_to_transform = True

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        return {"sample_index": pa.array(rows.samples.index)}


class Epoch(OutputColumn):
    """The epoch, in a dataset that runs several in one pass."""

    names = ("epoch",)
    given_to_transform = True

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        return [cls()] if isinstance(options, DatasetOptions) and options.epochs else []

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        return {"epoch": pa.array(np.full(len(rows.samples), rows.unit.epoch, np.int64))}


@dataclass(frozen=True)
class FramePosition(OutputColumn):
    """A frame's index and time in its video."""

    replaces_index: bool
    """The manifest's ``frame_index`` is the request, and the output's takes its place."""
    keeps_index: bool
    given_to_transform = True

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        if isinstance(manifest, LeRobotManifest) or clip_length_in(options, manifest):
            return []
        replaces = manifest.roles.get("frame_index") == "frame_index"
        kept = options.keep_columns is None or "frame_index" in options.keep_columns
        return [cls(replaces, replaces and kept)]

    @property
    def names(self) -> Sequence[str]:
        return ("frame_time",) if self.replaces_index else ("frame_index", "frame_time")

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        samples, table, mask = rows.samples, rows.unit.rows, _unknown(rows.samples)
        frames = pa.array(samples.frames[:, 0], mask=mask)
        if mask is not None:  # A failed row keeps the index that it asked for.
            asked = table[FRAME_INDEX].take(samples.row).to_pylist()
            frames = frames.fill_null(pa.array([each and each[0] for each in asked], pa.int64()))
            if self.keeps_index and pa.types.is_signed_integer(table["frame_index"].type):
                typed = table["frame_index"].take(samples.row).combine_chunks()
                frames = frames.fill_null(typed.cast(pa.int64()))
        return {"frame_index": frames, "frame_time": pa.array(samples.times[:, 0], mask=mask)}


@dataclass(frozen=True)
class ClipPosition(OutputColumn):
    """The index and time of each of a clip's frames, and which are padding."""

    is_variable: bool
    earlier_padding: str | None
    """The manifest's column that marks the padding in an extraction's clips."""
    names = ("clip_frame_index", "clip_frame_time", "clip_is_pad")
    given_to_transform = True

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        has_clips = not isinstance(manifest, LeRobotManifest) and clip_length_in(options, manifest)
        padding = None if options.sample else manifest.roles.get("is_pad")
        return [cls(has_variable_length(options.sample), padding)] if has_clips else []

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        samples, mask = rows.samples, _unknown(rows.samples)
        is_pad = samples.is_pad
        if self.earlier_padding:
            is_pad, marks = is_pad.copy(), rows.unit.rows[self.earlier_padding].take(samples.row)
            for own, earlier in zip(is_pad, marks.to_pylist(), strict=True):
                if isinstance(earlier, list) and len(earlier) == len(own):
                    own |= np.array(earlier, bool)
        values = (samples.frames, samples.times, is_pad)
        nulls = None if mask is None else pa.array(mask)
        if self.is_variable:
            lengths = samples.length if mask is None else np.where(mask, 0, samples.length)
            offsets = pa.array(np.append(0, np.cumsum(lengths)), pa.int32())
            is_own = np.arange(samples.frames.shape[1]) < lengths[:, None]
            return {
                name: pa.ListArray.from_arrays(offsets, each[is_own], mask=nulls)
                for name, each in zip(self.names, values, strict=True)
            }
        return {
            name: pa.FixedSizeListArray.from_arrays(each.ravel(), each.shape[1], mask=nulls)
            for name, each in zip(self.names, values, strict=True)
        }


@dataclass(frozen=True)
class CameraPosition(OutputColumn):
    """The index and time of a further camera's frame in its own video, or lists for a clip."""

    camera: str
    clip_length: int | None
    is_variable: bool

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        further = [] if isinstance(manifest, LeRobotManifest) else [*manifest.cameras][1:]
        length, is_variable = clip_length_in(options, manifest), has_variable_length(options.sample)
        return [cls(camera, length, is_variable) for camera in further]

    @property
    def names(self) -> Sequence[str]:
        return position_columns(self.camera)

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        kinds = [pa.int64(), pa.float64()]
        if self.clip_length:
            kinds = [pa.list_(kind, -1 if self.is_variable else self.clip_length) for kind in kinds]
        pairs = zip(self.names, kinds, strict=True)
        return {name: pa.array(rows.value(name), kind) for name, kind in pairs}


def member_name(camera: str) -> str:
    """A camera's part of the names in a tar shard."""
    return re.sub(r"[^\w.-]", "_", camera)


def position_columns(camera: str) -> tuple[str, str]:
    return f"{camera}_frame_index", f"{camera}_frame_time"


@dataclass(frozen=True)
class PixelColumn(OutputColumn):
    """Decoded pixels: ``frame``, ``clip``, or a camera's."""

    name: str
    clip_length: int | None
    camera: int | None
    """Which of a row's videos it comes from, if the row has several or is a LeRobot step."""
    frame_shape: tuple[int, int] | None
    """Every frame's height and width, if the options decide them."""
    encoder: Encoder | None
    """How `extract` stores the pixels. Without one, they are tensors of any shapes."""
    pixels: PixelSpec
    is_variable: bool
    """Each clip has a length of its own, and ``clip_length`` is 1."""
    is_step: bool = False
    """It is of a LeRobot dataset, whose rows name each camera's times."""

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        is_variable, length = has_variable_length(options.sample), clip_length_in(options, manifest)
        shape, encoder = None if options.transform or is_variable else options.fixed_shape, None
        if isinstance(options, ExtractOptions):
            encoder = Encoder(options.chosen_encoding, options.quality, options.pixel_format)
        name = "clip" if length else "frame"
        columns = [cls(name, length, None, shape, encoder, PixelSpec.of(options), is_variable)]
        if isinstance(manifest, LeRobotManifest):
            columns = [
                replace(
                    columns[0], name=name, clip_length=length, camera=number, is_step=True
                )._for_depth(options, manifest.depth_levels.get(name))
                for number, (name, length) in enumerate(manifest.cameras.items())
            ]
        elif len(cameras := [*manifest.cameras]) > 1:
            columns = [replace(columns[0], name=each, camera=n) for n, each in enumerate(cameras)]
        elif cameras:
            columns = [replace(columns[0], name=cameras[0])]
        for column in columns:
            column._check(options)
        return columns

    def _check(self, options: FrameOptions) -> None:
        """Refuses what would fail for every sample."""
        if not self.is_mp4:
            try:
                shape = options.fixed_shape or (0, 0)
                budget.check_frames(options, self.frames, shape, self.pixels.layout.nbytes)
            except VideoError as error:
                raise OptionError(error.cause) from None
        elif not self.clip_length:
            if self.is_step:
                cause = f"{self.name} has one frame a step; give it delta_timestamps"
            elif options.sample:
                cause = "the sampler gives single frames; give one that makes clips"
            else:
                cause = "each row names one frame; give lists of frames or a Window"
            raise OptionError(f"encoding mp4 stores clips, but {cause}, or use encoding jpeg")

    def _for_depth(self, options: FrameOptions, levels: tuple[float, ...] | None) -> Self:
        """The column of a depth camera, if ``levels`` gives the metres of its stored values.

        It is resized by nearest, as blending a near and a far distance gives one where nothing is.
        """
        if levels is None:
            return self
        if isinstance(options, ExtractOptions) and options.format != "parquet":
            raise OptionError(
                f"{self.name} is a depth camera, which image files can't hold; leave it out with "
                "cameras, or use format parquet"
            )
        pixels = replace(
            self.pixels, pixel_format=DEPTH, interpolation="nearest", depth_levels=levels
        )
        encoder = self.encoder and self.encoder.for_format(DEPTH)
        return replace(self, pixels=pixels, encoder=encoder)

    @property
    def frames(self) -> int:
        return self.clip_length or 1

    @property
    def is_mp4(self) -> bool:
        return self.encoder is not None and self.encoder.encoding == "mp4"

    @property
    def null_bytes(self) -> int:
        """The room that a failed sample takes, if the options decide it."""
        is_tensor = not self.encoder or self.encoder.encoding == "tensor"
        height, width = self.frame_shape or (0, 0)
        return self.pixels.layout.nbytes * height * width * self.frames if is_tensor else 0

    @property
    def names(self) -> Sequence[str]:
        has_sizes = self.encoder and self.encoder.encoding != "tensor"
        return (self.name, *(size_columns(self.name) if has_sizes else ()))

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        if (pixels := rows.pixels.get(self.name)) is None:
            return {}
        if self.encoder and self.encoder.encoding != "tensor":
            if self.encoder.encoding == "mp4":
                arrays = self.encoder.clips(pixels)
            else:
                arrays = self.encoder.images(pixels, are_clips=bool(self.clip_length))
            return dict(zip(self.names, arrays, strict=True))
        length, layout = (self.clip_length,) if self.clip_length else (), self.pixels.layout
        shape = self.frame_shape and (*length, *self.frame_shape, layout.channels)
        column = tensor_column(pixels, shape, allow_ragged=self.encoder is None, dtype=layout.dtype)
        return {self.name: column}


class ErrorColumns(OutputColumn):
    """Why a sample failed, with ``on_error="keep"``."""

    names = ("error_kind", "error_message")

    @classmethod
    def for_job(cls, options: FrameOptions, manifest: Manifest) -> Sequence[Self]:
        return [cls()] if options.on_error == "keep" else []

    def arrays(self, rows: OutputRows) -> dict[str, pa.Array]:
        return {
            "error_kind": pa.array([error and error.kind for error in rows.errors], pa.string()),
            "error_message": pa.array([error and str(error) for error in rows.errors], pa.string()),
        }


def fill(columns: Sequence[OutputColumn], rows: OutputRows) -> pa.Table:
    arrays = {name: array for column in columns for name, array in column.arrays(rows).items()}
    # An extension type that this process hasn't registered lives on in its field's metadata.
    metadata = {each.name: each.metadata for each in rows.unit.rows.schema}
    fields = [
        pa.field(name, each.type, metadata=metadata.get(name)) for name, each in arrays.items()
    ]
    return pa.table(list(arrays.values()), schema=pa.schema(fields))


def clip_length_in(options: FrameOptions, manifest: Manifest) -> int | None:
    """The frames of a job's clips, by its sampler or its manifest. None for single frames."""
    return clip_length_of(options.sample) or manifest.clip_length


def _unknown(samples: Samples) -> np.ndarray | None:
    """A mask of the samples that failed before their frames were chosen, if there are any."""
    unknown: np.ndarray = np.isnan(samples.times[:, 0])
    return unknown if unknown.any() else None
