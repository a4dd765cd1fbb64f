"""Every option, defined once for the Python API, the command line and YAML.

Each group is a pydantic model, which validates each value; `rules` says how they combine. The
``TypedDict`` after it lets editors and type checkers see a call's ``**options``, and a test keeps
the two in step.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    model_validator,
)

from raydecode.options import parsing
from raydecode.options.presets import PRESETS, Preset
from raydecode.sampling import BUILT_IN, Keyframes, Sampler, Scenes, has_variable_length
from raydecode.storage.credentials import for_job
from raydecode.storage.frame_files import USUAL_FPS
from raydecode.video.limits import MAX_ROW_BYTES
from raydecode.video.pixels.geometry import Buckets, Fit, PixelBudget, Size

if TYPE_CHECKING:
    import torch

Backend = Literal["auto", "torchcodec", "pyav"]
Precision = Literal["exact", "fast"]
OnError = Literal["raise", "skip", "keep"]
Encoding = Literal["tensor", "raw", "jpeg", "png", "mp4"]
Format = Literal["parquet", "images", "webdataset", "huggingface"]
Interpolation = Literal["bilinear", "bicubic", "nearest"]
PixelFormat = Literal["rgb24", "gray", "gray16", "rgba", "rgb48"]
Measure = Literal["brightness", "sharpness", "motion", "phash"]
Annotation = Literal["xyxy", "xywh", "xy"]
Filter = Literal["black", "blurred", "duplicate"]
Location = Annotated[str | None, PlainValidator(parsing.location)]
Names = Annotated[tuple[str, ...] | None, BeforeValidator(parsing.names)]
_Seconds = Annotated[float, Field(ge=-1e9, le=1e9)]
_Positive = Annotated[float, Field(gt=0)]
_Bounds = Annotated[tuple[_Positive, _Positive], BeforeValidator(parsing.bounds)]
_Filters = dict[Filter, Annotated[float, Field(ge=0)] | None]

DEFAULT_PROXY_SIZE = 256
WHOLE_SPAN = Scenes(threshold=None)
"""The sampler of ``encoding="mp4"`` if none is given: each row's span as one clip."""
USUAL_QUALITY = 95
_SAMPLES_PER_MODEL = 32
_MOST_ACTORS = 1_000_000
_MOST_THREADS = 256
_ON_ERROR = "What a failed sample does: stop the job, be left out, or stay as a null."


def option(
    default: Any, text: str, *, recorded: bool, metavar: str = "N", needs: str = "", **limits: Any
) -> Any:
    """Declares an option. ``text`` and ``metavar`` are its help on the command line.

    ``recorded`` says that it changes the result. `extract` then stores it in ``_run.json``, and
    refuses to resume with another value. ``needs`` is an option without which it means nothing.
    """
    extra: dict[str, Any] = {"recorded": recorded, "metavar": metavar, "needs": needs}
    return Field(default=default, description=text, json_schema_extra=extra, **limits)


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def declared(cls, name: str) -> Mapping[str, Any]:
        """The ``recorded``, ``metavar`` and ``needs`` that `option` was given."""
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
    column_names: Names = option(
        None, "The names of the columns of a table with no header.", recorded=True, metavar="NAMES"
    )
    delimiter: Annotated[str | None, PlainValidator(parsing.delimiter)] = option(
        None,
        "What separates a CSV file's cells. Default: , ; | or tab.",
        recorded=True,
        metavar="C",
    )
    uri_template: str | None = option(
        None,
        "Makes each video's path from columns, as in videos/{id}.mp4 or videos/{id}.*",
        recorded=True,
        metavar="TEMPLATE",
    )
    root: Location = option(
        None,
        "The folder that relative paths start from, or zip or tar archives to find them in.",
        recorded=True,
        metavar="FOLDER",
    )
    cameras: Names = option(
        None,
        "A log's topics or LeRobot's cameras. Default: all. Or a table's columns of paths.",
        recorded=True,
        metavar="NAMES",
    )
    image_fps: float = option(
        USUAL_FPS, "The rate of a folder of frames.", recorded=True, ge=0.001, le=1e6
    )
    storage_options: Annotated[
        dict[str, Any] | None, BeforeValidator(parsing.store_settings), AfterValidator(for_job)
    ] = option(
        None,
        "Settings for fsspec, as in anon=true, or JSON.",
        recorded=False,
        metavar="PAIRS",
        repr=False,
    )
    # The run record stores the back end that was chosen, not the word "auto".
    backend: Backend = option(
        "auto", "The decoder. auto is TorchCodec if it loads, else PyAV.", recorded=False
    )

    @property
    def decoder(self) -> Backend:
        """The back end that was asked for, or the one that the other options call for."""
        return self.backend

    @property
    def gpu(self) -> str | None:
        """The GPU that frames are wanted on, if any."""
        return None

    @property
    def gpu_share(self) -> float | None:
        """How much of a GPU each actor was asked to reserve."""
        return None

    @property
    def needs_torch(self) -> bool:
        """Whether a worker will use torch, whichever back end decodes."""
        return False

    @property
    def needs_keyframes(self) -> bool:
        """Whether all of a video's keyframes must be known. In a log, that takes a whole read."""
        return True

    @property
    def threads(self) -> int:
        """How many threads decode one video."""
        return 1


class SourceKeywords(TypedDict, total=False):
    columns: Mapping[str, str | None] | str | None
    column_names: Sequence[str] | None
    delimiter: str | None
    uri_template: str | None
    cameras: Sequence[str] | None
    image_fps: float
    storage_options: Mapping[str, Any] | str | None
    backend: Backend


class RootKeyword(TypedDict, total=False):
    """Apart from the others, because `read_lerobot` has an argument of this name."""

    root: str | os.PathLike[str] | None


class FrameOptions(SourceOptions):
    """Which frames are wanted and in what form: the options of a `FrameReader`."""

    # The run record stores the options that it stands for.
    preset: Preset | None = option(
        None, "A model's sampler, size and interpolation, unless given.", recorded=False
    )
    sample: Annotated[Sampler | None, PlainValidator(parsing.sampler)] = option(
        None,
        "Which frames: uniform:8, linspace:8, fps:1, every:10, keyframes, scenes:1, "
        "clips:16,stride=4,count=2,random, window:-1,0,1 or MODULE:FUNCTION.",
        recorded=True,
        metavar="SAMPLER",
    )
    tolerance: float = option(
        0, "Take a keyframe instead of a frame within this many seconds.", recorded=True, ge=0
    )
    max_skew: float | None = option(
        None,
        "How many seconds a camera's frame may lie from the first camera's. Default: its period.",
        recorded=True,
        ge=0,
    )
    size: Annotated[Size | None, PlainValidator(parsing.size)] = option(
        None,
        "Resize to WIDTHxHEIGHT, the shorter side to a number, to pixelbudget:MAX_PIXELS, or to "
        "the nearest of buckets:832x480,480x832.",
        recorded=True,
        metavar="SIZE",
    )
    fit: Fit | None = option(
        None,
        "How a frame of other proportions comes to the size. Default: stretch; cover for buckets.",
        recorded=True,
        needs="size",
    )
    fill: int = option(
        0, "The grey with which contain pads, to 255.", recorded=True, needs="fit", ge=0, le=255
    )
    interpolation: Interpolation = option("bilinear", "How frames are resized.", recorded=True)
    antialias: bool = option(
        True, "Smooth as frames shrink. OpenCV doesn't. Default: on.", recorded=True
    )
    crop: Annotated[tuple[int, int] | None, PlainValidator(parsing.crop)] = option(
        None,
        "Then cut out WIDTHxHEIGHT, or a square, at the centre.",
        recorded=True,
        metavar="SIZE",
    )
    random_crop: bool = option(
        False, "Place the crop at random for each sample.", recorded=True, needs="crop"
    )
    random_resized_crop: bool = option(
        False,
        "Cut a random part of each sample, and resize it to the crop.",
        recorded=True,
        needs="crop",
    )
    crop_scale: _Bounds = option(
        (0.08, 1.0),
        "That part's share of the area. Default: 0.08,1.",
        recorded=True,
        needs="random_resized_crop",
        metavar="LOW,HIGH",
    )
    crop_ratio: _Bounds = option(
        (3 / 4, 4 / 3),
        "Its width over its height. Default: 3/4,4/3.",
        recorded=True,
        needs="random_resized_crop",
        metavar="LOW,HIGH",
    )
    views: int = option(
        1,
        "Give this many crops of each sample, along the frame.",
        recorded=True,
        needs="crop",
        ge=1,
        le=64,
    )
    random_flip: bool = option(False, "Mirror half of the samples, left to right.", recorded=True)
    annotations: Annotated[dict[str, Annotation] | None, BeforeValidator(parsing.mapping)] = option(
        None,
        "Columns of boxes or points that move with the pixels, as in boxes=xyxy,joints=xy.",
        recorded=True,
        metavar="PAIRS",
    )
    geometry: bool = option(
        False, "Add source_size, and the affine from source to output.", recorded=True
    )
    pixel_format: PixelFormat = option("rgb24", "The frames' channels and depth.", recorded=True)
    stream_index: int | None = option(
        None, "The file's stream to read, as probe lists them.", recorded=True, ge=0
    )
    tone_map: bool = option(
        True, "Turn HDR into ordinary colours, in 8-bit output. Default: on.", recorded=True
    )
    square_pixels: bool = option(
        False, "Stretch anamorphic video, as a player does.", recorded=True
    )
    audio: int | None = option(
        None, "Add each sample's sound, at this many Hz.", recorded=True, ge=1000, le=384_000
    )
    audio_channels: int = option(
        1, "1 for mono, 2 for stereo.", recorded=True, needs="audio", ge=1, le=2
    )
    measure: Annotated[tuple[Measure, ...] | None, BeforeValidator(parsing.names)] = option(
        None, "Add columns: brightness, sharpness, motion, phash.", recorded=True, metavar="NAMES"
    )
    drop: Annotated[_Filters | None, BeforeValidator(parsing.filters)] = option(
        None,
        "Leave out samples that are black, blurred or duplicate. NAME=N sets a threshold.",
        recorded=True,
        metavar="NAMES",
    )
    transform: Annotated[Callable[..., Any] | None, PlainValidator(parsing.function)] = option(
        None,
        "MODULE:NAME of a function or class, called with (frames, rows) after the crop.",
        recorded=True,
        metavar="FUNCTION",
    )
    # The run record has a digest of these, as part of the transform's name.
    transform_kwargs: Annotated[dict[str, Any] | None, BeforeValidator(parsing.keywords)] = option(
        None,
        "Arguments for the transform, or its class.",
        recorded=False,
        needs="transform",
        metavar="PAIRS",
        repr=False,
    )
    transform_batch_size: int | None = option(
        None,
        "The samples in each call of the transform, from any videos. Default: 32 for a class.",
        recorded=False,
        needs="transform",
        ge=1,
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
        "exact", "fast resizes without loading torch, with pixels a little off.", recorded=True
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
    max_row_bytes: Annotated[int | None, BeforeValidator(parsing.byte_count)] = option(
        None,
        "The largest sample, up to 1GiB. Default: what keeps a process under 1.5 GB.",
        recorded=False,
        metavar="BYTES",
        ge=1,
        le=MAX_ROW_BYTES,
    )

    @property
    def fixed_shape(self) -> tuple[int, int] | None:
        """Every frame's height and width before any transform, if the options decide them."""
        return self.crop or (self.size if isinstance(self.size, tuple) else None)

    @property
    def shorter_side(self) -> int | None:
        """The shorter side of the resized frames. For a pixel budget, that of a 16:9 video."""
        size = self.size or (self.crop if self.random_resized_crop else None)
        if isinstance(size, PixelBudget):
            return math.isqrt(size.max_pixels * 9 // 16)
        if isinstance(size, Buckets | tuple):
            pairs = size.sizes if isinstance(size, Buckets) else [size]
            side = max(map(min, pairs))
            is_padded = self.fit == "contain"
            return min(side, max(max(map(max, pairs)) * 9 // 16, 1)) if is_padded else side
        return size

    @property
    def fitting(self) -> Fit | None:
        """The `Fit`, if a resized frame is then cropped or padded to the size."""
        fit = self.fit or ("cover" if isinstance(self.size, Buckets) else None)
        return fit if fit != "stretch" and isinstance(self.size, Buckets | tuple) else None

    @property
    def box_column(self) -> str | None:
        return (self.columns or {}).get("box")

    @property
    def geometry_columns(self) -> list[str]:
        """The manifest's columns of boxes and points."""
        return [*filter(None, [self.box_column]), *(self.annotations or ())]

    @property
    def is_fast(self) -> bool:
        """Whether swscale resizes in torch's place. Fast precision allows it, where it is close.

        Filters choose rows by their pixels, so those stay exact. swscale always smooths, has
        another bicubic kernel, and runs on the CPU.
        """
        can_be_close = self.antialias and self.interpolation != "bicubic" and not self.gpu
        return self.precision == "fast" and can_be_close and not self.drop

    @property
    def central_crop(self) -> tuple[int, int] | None:
        """The crop, if every sample has it at the centre."""
        is_placed = self.random_crop or self.random_resized_crop or self.views > 1
        return None if is_placed or self.fitting or self.box_column else self.crop

    @property
    def decoder(self) -> Backend:
        # PyAV loads no torch, and TorchCodec converts only to RGB.
        needs_pyav = self.is_fast or self.pixel_format != "rgb24"
        return "pyav" if needs_pyav and self.backend == "auto" else self.backend

    @property
    def has_torchcodec_colors(self) -> bool:
        """Whether PyAV decodes only for speed, and so is held to the default back end's colours."""
        return self.is_fast and self.backend == "auto" and self.pixel_format == "rgb24"

    @property
    def gpu(self) -> str | None:
        return None if self.device == "cpu" else self.device

    @property
    def needs_torch(self) -> bool:
        return bool(self.transform or (self.shorter_side and not self.is_fast))

    @property
    def needs_keyframes(self) -> bool:
        may_use_them = isinstance(self.sample, Keyframes) or not isinstance(self.sample, BUILT_IN)
        return bool(self.tolerance or (self.sample and may_use_them))

    @property
    def bound_transform(self) -> Callable[..., Any] | None:
        if self.transform and self.transform_kwargs:
            return partial(self.transform, **self.transform_kwargs)
        return self.transform

    @property
    def samples_per_transform(self) -> int | None:
        """The transform's batch size. None if it takes each video's batches as they come."""
        is_class = isinstance(self.transform, type)
        return self.transform_batch_size or (_SAMPLES_PER_MODEL if is_class else None)

    @property
    def keeps_sound_in_clips(self) -> bool:
        """Whether MP4 files hold the sound, and no column does."""
        return False

    @property
    def compares_samples(self) -> bool:
        """Whether a sample depends on those before it, so that a row is read from its start."""
        is_relative = "motion" in (self.measure or ()) or "duplicate" in (self.drop or ())
        return is_relative or isinstance(self.sample, Scenes)

    @property
    def threads(self) -> int:
        cpus = getattr(self, "cpus_per_actor", None) or 1
        return self.num_threads or min(max(1, int(cpus)), _MOST_THREADS)

    @model_validator(mode="before")
    @classmethod
    def _with_implied(cls, given: Any) -> Any:
        given = PRESETS.get(str(given.get("preset")), {}) | given
        if given.get("encoding") == "mp4" and given.get("sample") is None:
            given["sample"] = WHOLE_SPAN
        if given.get("format", "parquet") != "parquet" and given.get("encoding") is None:
            given["encoding"] = "jpeg" if given.get("pixel_format", "rgb24") == "rgb24" else "png"
        return given


class FrameKeywords(SourceKeywords, total=False):
    preset: Preset | None
    sample: Sampler | str | None
    tolerance: float
    max_skew: float | None
    size: int | Sequence[int] | PixelBudget | Buckets | str | None
    fit: Fit | None
    fill: int
    interpolation: Interpolation
    antialias: bool
    crop: int | Sequence[int] | str | None
    random_crop: bool
    random_resized_crop: bool
    crop_scale: Sequence[float] | str
    crop_ratio: Sequence[float] | str
    views: int
    random_flip: bool
    annotations: Mapping[str, Annotation] | str | None
    geometry: bool
    pixel_format: PixelFormat
    stream_index: int | None
    tone_map: bool
    square_pixels: bool
    audio: int | None
    audio_channels: int
    measure: Sequence[Measure] | str | None
    drop: Sequence[Filter] | Mapping[Filter, float | None] | str | None
    transform: Callable[..., Any] | str | None
    transform_kwargs: Mapping[str, Any] | str | None
    transform_batch_size: int | None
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
    max_row_bytes: int | str | None


class ReaderKeywords(FrameKeywords, RootKeyword):
    pass


class ClusterOptions(SourceOptions):
    """How much of the cluster a job takes. These are all the options of `build_index`."""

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


class IndexKeywords(ClusterKeywords, SourceKeywords, RootKeyword):
    pass


class LeRobotOptions(Options):
    """What to take from a LeRobot dataset."""

    episodes: Annotated[tuple[int, ...] | None, BeforeValidator(parsing.names)] = option(
        None, "LeRobot: the episodes to read. Default: all.", recorded=True, metavar="NUMBERS"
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
    allow_changed_code: bool = option(
        False, "Resume though the transform's or sampler's code was edited.", recorded=False
    )

    @property
    def gpu_share(self) -> float | None:
        return self.gpus_per_actor


class JobKeywords(ClusterKeywords, FrameKeywords, total=False):
    episodes: Sequence[int] | str | None
    delta_timestamps: Mapping[str, Sequence[float]] | str | None
    gpus_per_actor: float | None
    allow_changed_code: bool


class DatasetOptions(JobOptions):
    """The options of `read_frames` and `read_lerobot`."""

    shuffle: bool = option(False, "Mix the samples, anew in each epoch.", recorded=True)
    epochs: int | None = option(None, "Run this many epochs in one pass.", recorded=True, ge=1)
    start_epoch: int = option(
        0, "Leave out the epochs before this one.", recorded=True, ge=0, lt=1 << 62
    )
    ordered: bool = option(False, "Give the samples in one order on every run.", recorded=False)
    resume: Annotated[Any, PlainValidator(parsing.resume_states)] = option(
        None, "The states of what has been consumed already.", recorded=False, repr=False
    )


class LeRobotKeywords(JobKeywords, total=False):
    shuffle: bool
    epochs: int | None
    start_epoch: int
    ordered: bool
    resume: object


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
    format: Format = option("parquet", "How samples are laid out in the folder.", recorded=True)
    quality: int = option(USUAL_QUALITY, "JPEG or MP4 quality.", recorded=True, ge=1, le=100)
    raw_audio: bool = option(
        False, "Store an MP4's sound as samples too, in the audio column.", recorded=True
    )
    overwrite: bool = option(
        False, "Delete what an earlier run wrote, and start over.", recorded=False
    )
    append: bool = option(False, "Do the rows and videos that are new or changed.", recorded=False)
    prune: bool = option(
        False,
        "With append, delete the samples of rows that the manifest lacks.",
        recorded=False,
        needs="append",
    )
    retry_errors: bool = option(False, "Try the failed samples again.", recorded=False)
    max_errors: int | None = option(None, "Stop after more errors than this.", recorded=False, ge=0)

    @property
    def chosen_encoding(self) -> Encoding:
        is_fixed = self.fixed_shape and not has_variable_length(self.sample)
        return self.encoding or ("tensor" if is_fixed else "raw")

    @property
    def keeps_sound_in_clips(self) -> bool:
        return self.encoding == "mp4" and not self.raw_audio


class ExtractKeywords(JobKeywords, RootKeyword, total=False):
    encoding: Encoding | None
    format: Format
    quality: int
    raw_audio: bool
    append: bool
    prune: bool
    overwrite: bool
    retry_errors: bool
    max_errors: int | None


class ProxyOptions(ClusterOptions):
    """The options of `build_proxies`."""

    size: Annotated[int, BeforeValidator(parsing.proxy_size)] = option(
        DEFAULT_PROXY_SIZE, "The proxies' shorter side.", recorded=True, ge=16, le=2160
    )
    stream_index: int | None = option(
        None, "The file's stream to copy, as probe lists them.", recorded=True, ge=0
    )

    @property
    def decoder(self) -> Backend:
        # PyAV's pictures can be given either back end's colours, and a proxy must suit both.
        return "pyav" if self.backend == "auto" else self.backend


class ProxyKeywords(IndexKeywords, total=False):
    size: int
    stream_index: int | None


class CatalogOptions(ClusterOptions):
    """The options of `catalog`."""

    bars: bool = option(False, "Decode a few frames, to find black bars.", recorded=True)
    stream_index: int | None = option(
        None, "The file's stream to describe, as probe lists them.", recorded=True, ge=0
    )

    @property
    def decoder(self) -> Backend:
        return "pyav" if self.backend == "auto" else self.backend  # It loads no torch.

    @property
    def needs_keyframes(self) -> bool:
        return False


class CatalogKeywords(IndexKeywords, total=False):
    bars: bool
    stream_index: int | None


class LoaderOptions(JobOptions):
    """The options of a `Loader`."""

    on_error: OnError = option("skip", _ON_ERROR, recorded=True)
    batch_size: int = option(1, "The samples in a rank's batch.", recorded=False, ge=1, le=1 << 20)
    shuffle: bool = option(False, "Mix the samples, anew in each epoch.", recorded=True)
    drop_last: bool = option(False, "Leave out the samples that fill no step.", recorded=False)
    weights: str | None = option(
        None, "The column of each row's weight.", recorded=True, needs="shuffle"
    )
    balance: str | None = option(
        None, "The column whose values are drawn equally often.", recorded=True, needs="shuffle"
    )
    rank: int | None = option(None, "This process's number.", recorded=False, ge=0)
    world_size: int | None = option(None, "How many ranks there are.", recorded=False, ge=1)

    @property
    def threads(self) -> int:
        """In this process, ``num_threads`` read several samples at once, and not one video."""
        return 1 if self.num_actors == 0 else super().threads


class LoaderKeywords(JobKeywords, RootKeyword, total=False):
    batch_size: int
    shuffle: bool
    drop_last: bool
    weights: str | None
    balance: str | None
    rank: int | None
    world_size: int | None


class PreviewKeywords(JobKeywords, RootKeyword):
    pass
