"""Every option, defined once for the Python API, the command line and YAML.

Each group is a pydantic model, which validates, and a ``TypedDict`` of the same names, which lets
editors and type checkers see a function's ``**options``. A test keeps the two in step.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypedDict

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from raydecode.options import parsing
from raydecode.sampling import Sampler, Uniform, clip_length_of

if TYPE_CHECKING:
    import torch

Backend = Literal["auto", "torchcodec", "pyav"]
Precision = Literal["exact", "fast"]
OnError = Literal["raise", "skip", "keep"]
Encoding = Literal["tensor", "raw", "jpeg", "png"]
Location = Annotated[str | None, PlainValidator(parsing.location)]
Names = Annotated[tuple[str, ...] | None, BeforeValidator(parsing.names)]
_Seconds = Annotated[float, Field(ge=-1e9, le=1e9)]

DEFAULT_PROXY_SIZE = 256
_QUALITY = 95
_MOST_EPOCHS = 1_000_000
_MOST_ACTORS = 1_000_000
_MOST_THREADS = 256
_ON_ERROR = "What a failed sample does: stop the job, be left out, or stay as a null."


def option(default: Any, text: str, *, recorded: bool, metavar: str = "N", **limits: Any) -> Any:
    """Declares an option. ``text`` and ``metavar`` are its help on the command line.

    ``recorded`` says that it changes the result. `extract` then stores it in ``_run.json``, and
    refuses to resume with another value.
    """
    extra: dict[str, Any] = {"recorded": recorded, "metavar": metavar}
    return Field(default=default, description=text, json_schema_extra=extra, **limits)


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """An option that is newer than a pickle has its default."""
        defaults = {name: field.default for name, field in type(self).model_fields.items()}
        super().__setstate__({**state, "__dict__": defaults | state["__dict__"]})

    @classmethod
    def declared(cls, name: str) -> Mapping[str, Any]:
        """The ``recorded`` and ``metavar`` that `option` was given."""
        extra = cls.model_fields[name].json_schema_extra
        assert isinstance(extra, dict), f"{name} must be declared with option()"
        return extra


class SourceOptions(Options):
    """Where the videos are, and which decoder opens them."""

    columns: Annotated[dict[str, str | None] | None, BeforeValidator(parsing.mapping)] = option(
        None,
        "The manifest's own names for columns, as in uri=path.",
        recorded=True,
        metavar="PAIRS",
    )
    root: Location = option(
        None, "The folder that relative paths start from.", recorded=True, metavar="FOLDER"
    )
    storage_options: Annotated[dict[str, Any] | None, BeforeValidator(parsing.store_settings)] = (
        option(
            None,
            "Settings for fsspec, as in anon=true, or JSON.",
            recorded=False,
            metavar="PAIRS",
            repr=False,
        )
    )
    # The run record stores the back end that was chosen, not the word "auto".
    backend: Backend = option(
        "auto", "The decoder. auto is TorchCodec if it loads, else PyAV.", recorded=False
    )


class SourceKeywords(TypedDict, total=False):
    columns: Mapping[str, str | None] | str | None
    storage_options: Mapping[str, Any] | str | None
    backend: Backend


class RootKeyword(TypedDict, total=False):
    """Apart from the others, because `read_lerobot` has an argument of this name."""

    root: str | os.PathLike[str] | None


class FrameOptions(SourceOptions):
    """Which frames are wanted and in what form: the options of a `FrameReader`."""

    sample: Annotated[Sampler | None, PlainValidator(parsing.sampler)] = option(
        None,
        "Which frames: uniform:8, fps:1, every:10, keyframes, "
        "clips:16,stride=4,count=2,random, window:-1,0,1 or MODULE:FUNCTION.",
        recorded=True,
        metavar="SAMPLER",
    )
    tolerance: float = option(
        0, "Take a keyframe instead of a frame within this many seconds.", recorded=True, ge=0
    )
    size: Annotated[parsing.Size | None, PlainValidator(parsing.size)] = option(
        None,
        "Resize to WIDTHxHEIGHT, or the shorter side to a number.",
        recorded=True,
        metavar="SIZE",
    )
    crop: Annotated[tuple[int, int] | None, PlainValidator(parsing.crop)] = option(
        None,
        "Then cut out WIDTHxHEIGHT, or a square, at the centre.",
        recorded=True,
        metavar="SIZE",
    )
    random_crop: bool = option(False, "Place the crop at random for each sample.", recorded=True)
    random_flip: bool = option(False, "Mirror half of the samples, left to right.", recorded=True)
    transform: Annotated[Callable[..., Any] | None, PlainValidator(parsing.function)] = option(
        None,
        "MODULE:FUNCTION, called with (frames, rows) after the crop.",
        recorded=True,
        metavar="FUNCTION",
    )
    seed: int = option(0, "Decides every random choice.", recorded=True, ge=0, lt=1 << 64)
    keep_columns: Names = option(
        None, "The manifest's columns to keep. Default: all.", recorded=True, metavar="NAMES"
    )
    on_error: OnError = option("raise", _ON_ERROR, recorded=True)
    index: Location = option(None, "A folder of stored indexes.", recorded=False, metavar="FOLDER")
    proxies: Location = option(
        None, "A folder of proxies to read in the videos' place.", recorded=True, metavar="FOLDER"
    )
    precision: Precision = option(
        "exact", "fast gives the same frames sooner, with pixels a little off.", recorded=True
    )
    num_threads: int | None = option(
        None,
        "The threads that decode one video. Default: 1, or an actor's CPUs.",
        recorded=False,
        ge=1,
        le=_MOST_THREADS,
    )
    device: Annotated[str, PlainValidator(parsing.device)] = option(
        "cpu", "cuda or cuda:N decodes with NVDEC.", recorded=True, metavar="DEVICE"
    )
    max_open_videos: int = option(8, "How many videos a reader keeps open.", recorded=False, ge=1)
    max_cache_bytes: Annotated[int, BeforeValidator(parsing.byte_count)] = option(
        512 << 20,
        "How much memory those may take, as in 512MB.",
        recorded=False,
        metavar="BYTES",
        ge=0,
    )

    @property
    def fixed_shape(self) -> tuple[int, int] | None:
        """Every frame's height and width before any transform, if the options decide them."""
        return self.crop or (self.size if isinstance(self.size, tuple) else None)

    @property
    def shorter_side(self) -> int | None:
        return min(self.size) if isinstance(self.size, tuple) else self.size

    @property
    def threads(self) -> int:
        cpus = getattr(self, "cpus_per_actor", None) or 1
        return self.num_threads or min(max(1, int(cpus)), _MOST_THREADS)

    @model_validator(mode="before")
    @classmethod
    def _fast_is_pyav(cls, given: Any) -> Any:
        """TorchCodec has no setting for the loop filter, and needs torch."""
        if given.get("precision") == "fast" and given.get("backend", "auto") == "auto":
            return {**given, "backend": "pyav"}
        return given

    @model_validator(mode="after")
    def _frames_can_be_made(self) -> Self:
        if self.device != "cpu" and (self.proxies or self.precision == "fast" or self.num_threads):
            raise ValueError("proxies, precision fast and num_threads are for the CPU, not cuda")
        if self.precision == "fast" and self.backend == "torchcodec":
            raise ValueError("precision fast needs the pyav back end; leave out backend")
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
        if self.device != "cpu" and self.backend == "pyav":
            raise ValueError("device cuda needs the torchcodec back end")
        return self


class FrameKeywords(SourceKeywords, total=False):
    sample: Sampler | str | None
    tolerance: float
    size: int | Sequence[int] | str | None
    crop: int | Sequence[int] | str | None
    random_crop: bool
    random_flip: bool
    transform: Callable[..., Any] | str | None
    seed: int
    keep_columns: Sequence[str] | None
    on_error: OnError
    index: str | os.PathLike[str] | None
    proxies: str | os.PathLike[str] | None
    precision: Precision
    num_threads: int | None
    device: "str | torch.device"
    max_open_videos: int
    max_cache_bytes: int | str


class ReaderKeywords(FrameKeywords, RootKeyword):
    pass


class ClusterOptions(Options):
    """How much of the cluster a job takes."""

    num_actors: int | None = option(
        None,
        "0 runs in this process, without Ray. Default: one for each CPU.",
        recorded=False,
        ge=0,
        le=_MOST_ACTORS,
    )
    cpus_per_actor: float | None = option(
        None, "The CPUs that each reserves.", recorded=False, ge=0, le=1e6
    )
    hang_timeout: float = option(
        120, "Seconds without progress after which a video has hung.", recorded=False, gt=0, le=1e6
    )


class ClusterKeywords(TypedDict, total=False):
    num_actors: int | None
    cpus_per_actor: float | None
    hang_timeout: float


class LeRobotOptions(Options):
    """What to take from a LeRobot dataset."""

    episodes: Annotated[tuple[int, ...] | None, BeforeValidator(parsing.names)] = option(
        None, "LeRobot: the episodes to read. Default: all.", recorded=True, metavar="NUMBERS"
    )
    cameras: Names = option(
        None, "LeRobot: the cameras to decode. Default: all.", recorded=True, metavar="NAMES"
    )
    delta_timestamps: Annotated[
        dict[str, tuple[_Seconds, ...]] | None, BeforeValidator(parsing.mapping)
    ] = option(
        None,
        "LeRobot: JSON that maps features to offsets in seconds.",
        recorded=True,
        metavar="JSON",
    )


class JobOptions(LeRobotOptions, ClusterOptions, FrameOptions):
    """What every job that decodes frames takes."""

    gpus_per_actor: float | None = option(
        None,
        "The share of a GPU that each actor reserves. Default: 0.25.",
        recorded=False,
        gt=0,
        le=1,
    )

    @model_validator(mode="after")
    def _gpus_are_used(self) -> Self:
        if self.gpus_per_actor and self.device == "cpu" and not self.transform:
            raise ValueError("gpus_per_actor would reserve GPUs for nothing; add device cuda")
        return self


class JobKeywords(ClusterKeywords, FrameKeywords, total=False):
    episodes: Sequence[int] | str | None
    cameras: Sequence[str] | None
    delta_timestamps: Mapping[str, Sequence[float]] | str | None
    gpus_per_actor: float | None


class DatasetOptions(JobOptions):
    """The options of `read_frames` and `read_lerobot`."""

    shuffle: bool = option(False, "Mix the samples, anew in each epoch.", recorded=True)
    epochs: int | None = option(None, "Run this many epochs in one pass.", recorded=True, ge=1)
    start_epoch: int = option(
        0, "Leave out the epochs before this one.", recorded=True, ge=0, lt=1 << 62
    )

    @model_validator(mode="after")
    def _dataset_can_run(self) -> Self:
        if self.num_actors == 0:
            raise ValueError(
                "num_actors is 0, but a Ray dataset needs actors; FrameReader reads without Ray"
            )
        if self.epochs is not None and self.start_epoch >= self.epochs:
            raise ValueError(
                f"start_epoch is {self.start_epoch}, but {self.epochs} epochs end with number "
                f"{self.epochs - 1}"
            )
        if self.epochs is not None and self.epochs - self.start_epoch > _MOST_EPOCHS:
            raise ValueError(f"epochs is {self.epochs}, but a pass runs at most {_MOST_EPOCHS:,}")
        return self


class LeRobotKeywords(JobKeywords, total=False):
    shuffle: bool
    epochs: int | None
    start_epoch: int


class DatasetKeywords(LeRobotKeywords, RootKeyword):
    pass


class ExtractOptions(JobOptions):
    """The options of `extract` and `plan`."""

    on_error: OnError = option("skip", _ON_ERROR, recorded=True)
    encoding: Encoding | None = option(
        None,
        "How frames are stored. Default: tensor if their shape is fixed, else raw.",
        recorded=True,
    )
    quality: int = option(_QUALITY, "JPEG quality.", recorded=True, ge=1, le=100)
    overwrite: bool = option(
        False, "Delete what an earlier run wrote, and start over.", recorded=False
    )
    retry_errors: bool = option(False, "Try the failed samples again.", recorded=False)
    max_errors: int | None = option(None, "Stop after more errors than this.", recorded=False, ge=0)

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


class ExtractKeywords(JobKeywords, RootKeyword, total=False):
    encoding: Encoding | None
    quality: int
    overwrite: bool
    retry_errors: bool
    max_errors: int | None


class IndexOptions(ClusterOptions, SourceOptions):
    """The options of `build_index`."""


class IndexKeywords(ClusterKeywords, SourceKeywords, RootKeyword):
    pass


class ProxyOptions(IndexOptions):
    """The options of `build_proxies`."""

    size: Annotated[int, BeforeValidator(parsing.proxy_size)] = option(
        DEFAULT_PROXY_SIZE, "The proxies' shorter side.", recorded=True, ge=16, le=2160
    )


class ProxyKeywords(IndexKeywords, total=False):
    size: int
