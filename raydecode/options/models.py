"""The options, in groups. A field's description is also its help on the command line."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)

from raydecode.options import values
from raydecode.sampling import Sampler, Uniform, clip_length_of

OnError = Literal["raise", "skip", "keep"]
Encoding = Literal["tensor", "raw", "jpeg", "png"]
Location = Annotated[str | None, PlainValidator(values.location)]
Names = Annotated[tuple[str, ...] | None, BeforeValidator(values.names)]

_QUALITY = 95
_ON_ERROR = "What a failed sample does: stop the job, be left out, or stay as a null."


class _Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class SourceOptions(_Group):
    """Where the videos are, and what opens them."""

    columns: Annotated[dict[str, str | None] | None, BeforeValidator(values.mapping)] = Field(
        default=None, description="The manifest's own names for columns, as in uri=path."
    )
    root: Location = Field(default=None, description="The folder that relative paths start from.")
    storage_options: Annotated[dict[str, Any] | None, BeforeValidator(values.store_settings)] = (
        Field(
            default=None, repr=False, description="Settings for fsspec, as in anon=true, or JSON."
        )
    )
    backend: Literal["auto", "torchcodec", "pyav"] = Field(
        default="auto", description="The decoder. auto is TorchCodec if it loads, else PyAV."
    )


class FrameOptions(SourceOptions):
    """Which frames are wanted and in what form: the options of a `FrameReader`."""

    sample: Annotated[Sampler | None, PlainValidator(values.sampler)] = Field(
        default=None,
        description="Which frames: uniform:8, fps:1, every:10, keyframes, "
        "clips:16,stride=4,count=2,random, window:-1,0,1 or MODULE:FUNCTION.",
    )
    tolerance: float = Field(
        default=0, ge=0, description="Take a keyframe instead of a frame within this many seconds."
    )
    size: Annotated[values.Size | None, PlainValidator(values.size)] = Field(
        default=None, description="Resize to WIDTHxHEIGHT, or the shorter side to a number."
    )
    crop: Annotated[tuple[int, int] | None, PlainValidator(values.crop)] = Field(
        default=None, description="Then cut out WIDTHxHEIGHT, or a square, at the centre."
    )
    random_crop: bool = Field(
        default=False, description="Place the crop at random for each sample."
    )
    random_flip: bool = Field(
        default=False, description="Mirror half of the samples, left to right."
    )
    transform: Annotated[Callable[..., Any] | None, PlainValidator(values.function)] = Field(
        default=None, description="MODULE:FUNCTION, called with (frames, rows) after the crop."
    )
    seed: int = Field(default=0, ge=0, lt=1 << 64, description="Decides every random choice.")
    keep_columns: Names = Field(
        default=None, description="The manifest's columns to keep. Default: all."
    )
    on_error: OnError = Field(default="raise", description=_ON_ERROR)
    index: Location = Field(default=None, description="A folder of stored indexes.")
    device: Literal["cpu", "cuda"] = Field(default="cpu", description="cuda decodes with NVDEC.")
    max_open_videos: int = Field(
        default=8, ge=1, description="How many videos a reader keeps open."
    )
    max_cache_bytes: Annotated[int, BeforeValidator(values.byte_count)] = Field(
        default=512 << 20, ge=0, description="How much memory those may take, as in 512MB."
    )

    @property
    def fixed_shape(self) -> tuple[int, int] | None:
        """Every frame's height and width before any transform, if the options decide them."""
        return self.crop or (self.size if isinstance(self.size, tuple) else None)

    @model_validator(mode="after")
    def _frames_can_be_made(self) -> Self:
        if self.random_crop and not self.crop:
            raise ValueError("random_crop needs crop, the size to cut out")
        if self.crop and isinstance(self.size, tuple | int):
            height, width = self.crop
            if isinstance(self.size, int):
                fits = min(height, width) <= self.size
            else:
                fits = height <= self.size[0] and width <= self.size[1]
            if not fits:
                raise ValueError(f"a crop of {width}x{height} doesn't fit in the resized frame")
        if self.tolerance and clip_length_of(self.sample) and not isinstance(self.sample, Uniform):
            raise ValueError("tolerance would break the spacing of a clip's frames; leave it out")
        if self.device == "cuda" and self.backend == "pyav":
            raise ValueError("device cuda needs the torchcodec back end")
        return self


class ClusterOptions(_Group):
    """How much of the cluster a job takes."""

    num_actors: int | None = Field(default=None, ge=1, description="Default: one for each CPU.")
    cpus_per_actor: float | None = Field(
        default=None, ge=0, description="The CPUs that each reserves."
    )
    hang_timeout: float = Field(
        default=120,
        gt=0,
        le=1e6,
        description="Seconds without progress after which a video has hung.",
    )


class LeRobotOptions(_Group):
    """What to take from a LeRobot dataset."""

    episodes: Annotated[tuple[int, ...] | None, BeforeValidator(values.names)] = Field(
        default=None, description="LeRobot: the episodes to read. Default: all."
    )
    cameras: Names = Field(
        default=None, description="LeRobot: the cameras to decode. Default: all."
    )
    delta_timestamps: Annotated[
        dict[str, tuple[float, ...]] | None, BeforeValidator(values.mapping)
    ] = Field(default=None, description="LeRobot: JSON that maps features to offsets in seconds.")


class JobOptions(LeRobotOptions, ClusterOptions, FrameOptions):
    """What every job that decodes frames on Ray takes."""

    gpus_per_actor: float | None = Field(
        default=None, gt=0, le=1, description="The share of a GPU for each actor. Default: 0.25."
    )

    @model_validator(mode="after")
    def _gpus_are_used(self) -> Self:
        if self.gpus_per_actor and self.device == "cpu" and not self.transform:
            raise ValueError("gpus_per_actor would reserve GPUs for nothing; add device cuda")
        return self


class DatasetOptions(JobOptions):
    """The options of `read_frames` and `read_lerobot`."""

    shuffle: bool = Field(default=False, description="Mix the samples, anew in each epoch.")
    epochs: int | None = Field(default=None, ge=1, description="Run this many epochs in one pass.")
    start_epoch: int = Field(default=0, ge=0, description="Leave out the epochs before this one.")

    @model_validator(mode="after")
    def _an_epoch_is_left(self) -> Self:
        if self.epochs is not None and self.start_epoch >= self.epochs:
            raise ValueError(
                f"start_epoch is {self.start_epoch}, but {self.epochs} epochs end with number "
                f"{self.epochs - 1}"
            )
        return self


class ExtractOptions(JobOptions):
    """The options of `extract` and `plan`."""

    on_error: OnError = Field(default="skip", description=_ON_ERROR)
    encoding: Encoding | None = Field(
        default=None,
        description="How frames are stored. Default: tensor if their shape is fixed, else raw.",
    )
    quality: int = Field(default=_QUALITY, ge=1, le=100, description="JPEG quality.")
    overwrite: bool = Field(
        default=False, description="Delete what an earlier run wrote, and start over."
    )
    retry_errors: bool = Field(default=False, description="Try the failed samples again.")
    max_errors: int | None = Field(
        default=None, ge=0, description="Stop after more errors than this."
    )

    @property
    def chosen_encoding(self) -> Encoding:
        return self.encoding or ("tensor" if self.fixed_shape else "raw")

    @model_validator(mode="after")
    def _frames_can_be_stored(self) -> Self:
        if self.quality != _QUALITY and self.encoding != "jpeg":
            raise ValueError(f"quality is for encoding jpeg, not {self.chosen_encoding}")
        if self.chosen_encoding == "tensor" and not self.fixed_shape:
            raise ValueError(
                "encoding tensor needs every frame to have one shape; give size as WIDTHxHEIGHT, "
                "or a crop, or use encoding raw"
            )
        if self.chosen_encoding == "tensor" and self.transform and self.on_error == "keep":
            raise ValueError(
                "a null tensor needs a shape, and a transform's is unknown; use on_error skip, or "
                "encoding raw"
            )
        return self


class IndexOptions(ClusterOptions, SourceOptions):
    """The options of `build_index`."""
