"""Every option, defined once for the Python API, the command line and YAML.

Each group is a pydantic model, which validates. `keywords` has the same names for type checkers.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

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
from raydecode.sampling import Sampler, Scenes, Uniform, clip_length_of, has_variable_length
from raydecode.storage.credentials import for_job
from raydecode.video.limits import MAX_ROW_BYTES
from raydecode.video.pixels.geometry import PixelBudget, Size

Backend = Literal["auto", "torchcodec", "pyav"]
Precision = Literal["exact", "fast"]
OnError = Literal["raise", "skip", "keep"]
Encoding = Literal["tensor", "raw", "jpeg", "png", "mp4"]
Format = Literal["parquet", "images", "webdataset", "huggingface"]
Interpolation = Literal["bilinear", "bicubic", "nearest"]
PixelFormat = Literal["rgb24", "gray", "gray16", "rgba", "rgb48"]
Measure = Literal["brightness", "sharpness", "motion", "phash"]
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
_QUALITY = 95
_SAMPLES_PER_MODEL = 32
_MOST_EPOCHS = 1_000_000
_MOST_ACTORS = 1_000_000
_MOST_THREADS = 256
_STORABLE = {
    "jpeg": ("rgb24", "gray"),
    "png": ("rgb24", "gray", "gray16", "rgba"),
    "mp4": ("rgb24",),
}
"""The pixel formats of the encodings that can't hold all."""
_ON_ERROR = "What a failed sample does: stop the job, be left out, or stay as a null."


_NEEDS = {
    "random_resized_crop": "crop",
    "crop_scale": "random_resized_crop",
    "crop_ratio": "random_resized_crop",
    "views": "crop",
    "audio_channels": "audio",
    "transform_kwargs": "transform",
    "transform_batch_size": "transform",
}
_CLASHES = (
    (
        "random_resized_crop",
        ("size", "random_crop", "views"),
        "it cuts from the whole frame, at random",
    ),
    ("views", ("random_crop",), "each view has a fixed place"),
    ("Scenes", ("views", "tolerance"), "its frames are chosen while decoding"),
    ("proxies", ("Scenes", "drop"), "other pixels would give other rows"),
    (
        "proxies",
        ("pixel_format", "stream_index", "square_pixels"),
        "a proxy holds the main stream in plain RGB",
    ),
    ("precision fast", ("pixel_format", "antialias"), "it has its own way to resize RGB"),
    ("proxies", ("antialias",), "a proxy has been smoothed already"),
    (
        "device cuda",
        ("Scenes", "measure", "drop", "pixel_format"),
        "that runs on the CPU",
    ),
)
"""An option, those that it can't go with, and why."""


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
    column_names: Names = option(
        None, "The names of the columns of a table with no header.", recorded=True, metavar="NAMES"
    )
    uri_template: str | None = option(
        None,
        "Makes each video's path from columns, as in videos/{id}.mp4 or videos/{id}.*",
        recorded=True,
        metavar="TEMPLATE",
    )
    root: Location = option(
        None, "The folder that relative paths start from.", recorded=True, metavar="FOLDER"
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
    def decoding_gpu(self) -> str | None:
        """The GPU whose NVDEC is to decode, if any."""
        return None

    @property
    def threads(self) -> int:
        """How many threads decode one video."""
        return 1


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
    size: Annotated[Size | None, PlainValidator(parsing.size)] = option(
        None,
        "Resize to WIDTHxHEIGHT, the shorter side to a number, or to pixelbudget:MAX_PIXELS.",
        recorded=True,
        metavar="SIZE",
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
    random_crop: bool = option(False, "Place the crop at random for each sample.", recorded=True)
    random_resized_crop: bool = option(
        False, "Cut a random part of each sample, and resize it to the crop.", recorded=True
    )
    crop_scale: _Bounds = option(
        (0.08, 1.0),
        "That part's share of the area. Default: 0.08,1.",
        recorded=True,
        metavar="LOW,HIGH",
    )
    crop_ratio: _Bounds = option(
        (3 / 4, 4 / 3),
        "Its width over its height. Default: 3/4,4/3.",
        recorded=True,
        metavar="LOW,HIGH",
    )
    views: int = option(
        1, "Give this many crops of each sample, along the frame.", recorded=True, ge=1, le=64
    )
    random_flip: bool = option(False, "Mirror half of the samples, left to right.", recorded=True)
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
    audio_channels: int = option(1, "1 for mono, 2 for stereo.", recorded=True, ge=1, le=2)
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
        metavar="PAIRS",
        repr=False,
    )
    transform_batch_size: int | None = option(
        None,
        "The samples in each call of the transform, from any videos. Default: 32 for a class.",
        recorded=False,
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
        """Of the resized frames. For a pixel budget, that of a 16:9 video."""
        size = self.crop if self.random_resized_crop else self.size
        if isinstance(size, PixelBudget):
            return math.isqrt(size.max_pixels * 9 // 16)
        return min(size) if isinstance(size, tuple) else size

    @property
    def is_fast(self) -> bool:
        """Filters choose rows by their pixels, and swscale's bicubic kernel is another one."""
        return self.precision == "fast" and not self.drop and self.interpolation != "bicubic"

    @property
    def has_torchcodec_colors(self) -> bool:
        return self.is_fast and "backend" not in self.model_fields_set

    @property
    def decoding_gpu(self) -> str | None:
        # Cuts are found in the CPU's pictures, so that they are the same on any device.
        return None if self.device == "cpu" or isinstance(self.sample, Scenes) else self.device

    @property
    def bound_transform(self) -> Callable[..., Any] | None:
        if self.transform and self.transform_kwargs:
            return partial(self.transform, **self.transform_kwargs)
        return self.transform

    @property
    def samples_per_transform(self) -> int | None:
        """None if the transform takes each video's batches as they come, or there is none."""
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
    def may_use_proxies(self) -> bool:
        given = self._given
        return not any(
            given[other] for name, others, _ in _CLASHES if name == "proxies" for other in others
        )

    @property
    def _given(self) -> dict[str, bool]:
        """Which options aren't at their defaults, under the names that `_CLASHES` has."""
        given = {name: value != type(self).model_fields[name].default for name, value in self}
        values = {"device cuda": given["device"], "precision fast": given["precision"]}
        return given | values | {"Scenes": isinstance(self.sample, Scenes)}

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
        # TorchCodec converts only to RGB.
        if given.get("pixel_format", "rgb24") != "rgb24" and given.get("backend", "auto") == "auto":
            given["backend"] = "pyav"
        return given

    @model_validator(mode="after")
    def _fast_needs_no_torch(self) -> Self:
        """It decodes with PyAV. Unless that was asked for, it is held to TorchCodec's colours."""
        if self.is_fast and self.backend == "auto":
            vars(self)["backend"] = "pyav"
            self.model_fields_set.discard("backend")
        return self

    @model_validator(mode="after")
    def _options_combine(self) -> Self:
        given = self._given
        # Only the manifest shows whether that one is used, so `for_manifest` checks it.
        given["Scenes"] &= self.sample is not WHOLE_SPAN
        for name, needed in _NEEDS.items():
            if given[name] and not given[needed]:
                raise ValueError(f"{name} needs {needed}")
        for name, others, reason in _CLASHES:
            if given[name] and (other := next(filter(given.__getitem__, others), None)):
                raise ValueError(f"{name} doesn't go with {other}: {reason}")
        for name in ("crop_scale", "crop_ratio"):
            if (bounds := getattr(self, name))[0] > bounds[1]:
                raise ValueError(f"{name} must give its lower bound first, not {bounds}")
        if self.crop_scale[1] > 1:
            raise ValueError("crop_scale is a share of the frame's area, so it is at most 1")
        if self.pixel_format != "rgb24" and self.backend == "torchcodec":
            raise ValueError("pixel_format needs the pyav back end; leave out backend")
        if (
            given["Scenes"]
            and has_variable_length(self.sample)
            and getattr(self.size, "max_clip_pixels", None)
        ):
            raise ValueError("max_clip_pixels needs a clip's length beforehand; give Scenes frames")
        return self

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
    allow_changed_code: bool = option(
        False, "Resume though the transform's or sampler's code was edited.", recorded=False
    )

    @model_validator(mode="after")
    def _gpus_are_used(self) -> Self:
        if self.gpus_per_actor and self.device == "cpu" and not self.transform:
            raise ValueError("gpus_per_actor would reserve GPUs for nothing; add device cuda")
        return self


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


class ExtractOptions(JobOptions):
    """The options of `extract` and `plan`."""

    on_error: OnError = option("skip", _ON_ERROR, recorded=True)
    encoding: Encoding | None = option(
        None,
        "How frames are stored. Default: tensor if their shape is fixed, else raw.",
        recorded=True,
    )
    format: Format = option("parquet", "How samples are laid out in the folder.", recorded=True)
    quality: int = option(_QUALITY, "JPEG or MP4 quality.", recorded=True, ge=1, le=100)
    raw_audio: bool = option(
        False, "Store an MP4's sound as samples too, in the audio column.", recorded=True
    )
    overwrite: bool = option(
        False, "Delete what an earlier run wrote, and start over.", recorded=False
    )
    append: bool = option(False, "Do the rows and videos that are new or changed.", recorded=False)
    prune: bool = option(
        False, "With append, delete the samples of rows that the manifest lacks.", recorded=False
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

    @model_validator(mode="after")
    def _frames_can_be_stored(self) -> Self:
        if self.quality != _QUALITY and self.encoding not in ("jpeg", "mp4"):
            raise ValueError(f"quality is for encoding jpeg or mp4, not {self.chosen_encoding}")
        if self.chosen_encoding == "tensor" and not self.fixed_shape:
            raise ValueError(
                "encoding tensor needs every frame to have one shape; give size as WIDTHxHEIGHT, "
                "or a crop, or use encoding raw"
            )
        encoding = self.chosen_encoding
        if encoding == "tensor" and has_variable_length(self.sample):
            raise ValueError("encoding tensor needs clips of one length; use encoding raw")
        if self.format != "parquet" and encoding not in _STORABLE:
            raise ValueError(f"format {self.format} holds files; use encoding jpeg, png or mp4")
        if self.pixel_format not in _STORABLE.get(encoding, [self.pixel_format]):
            raise ValueError(
                f"encoding {encoding} can't hold {self.pixel_format}; use encoding raw, in Parquet"
            )
        if self.format in ("images", "webdataset") and self.on_error == "keep":
            raise ValueError(
                f"format {self.format} has no file for a failed sample; use on_error skip"
            )
        if self.prune and not self.append:
            raise ValueError("prune needs append")
        if self.append and self.overwrite:
            raise ValueError("give either append or overwrite")
        if self.chosen_encoding == "tensor" and self.transform and self.on_error == "keep":
            raise ValueError(
                "a null tensor needs a shape, and a transform's is unknown; use on_error skip, or "
                "encoding raw"
            )
        return self


class IndexOptions(ClusterOptions, SourceOptions):
    """The options of `build_index`."""


class ProxyOptions(IndexOptions):
    """The options of `build_proxies`."""

    size: Annotated[int, BeforeValidator(parsing.proxy_size)] = option(
        DEFAULT_PROXY_SIZE, "The proxies' shorter side.", recorded=True, ge=16, le=2160
    )
