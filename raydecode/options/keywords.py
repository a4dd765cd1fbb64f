"""The options as ``TypedDict``s, which let editors and type checkers see a call's ``**options``.

A test keeps them in step with `raydecode.options.models`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from raydecode.options.models import (
    Backend,
    Encoding,
    Filter,
    Format,
    Interpolation,
    Measure,
    OnError,
    PixelFormat,
    Precision,
)
from raydecode.options.presets import Preset
from raydecode.sampling import Sampler
from raydecode.video.pixels.geometry import PixelBudget

if TYPE_CHECKING:
    import torch


class SourceKeywords(TypedDict, total=False):
    columns: Mapping[str, str | None] | str | None
    column_names: Sequence[str] | None
    uri_template: str | None
    storage_options: Mapping[str, Any] | str | None
    backend: Backend


class RootKeyword(TypedDict, total=False):
    """Apart from the others, because `read_lerobot` has an argument of this name."""

    root: str | os.PathLike[str] | None


class FrameKeywords(SourceKeywords, total=False):
    preset: Preset | None
    sample: Sampler | str | None
    tolerance: float
    size: int | Sequence[int] | PixelBudget | str | None
    interpolation: Interpolation
    antialias: bool
    crop: int | Sequence[int] | str | None
    random_crop: bool
    random_resized_crop: bool
    crop_scale: Sequence[float] | str
    crop_ratio: Sequence[float] | str
    views: int
    random_flip: bool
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


class ClusterKeywords(TypedDict, total=False):
    num_actors: int | None
    cpus_per_actor: float | None
    hang_timeout: float


class JobKeywords(ClusterKeywords, FrameKeywords, total=False):
    episodes: Sequence[int] | str | None
    cameras: Sequence[str] | None
    delta_timestamps: Mapping[str, Sequence[float]] | str | None
    gpus_per_actor: float | None
    allow_changed_code: bool


class LeRobotKeywords(JobKeywords, total=False):
    shuffle: bool
    epochs: int | None
    start_epoch: int
    ordered: bool
    resume: object


class DatasetKeywords(LeRobotKeywords, RootKeyword):
    pass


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


class IndexKeywords(ClusterKeywords, SourceKeywords, RootKeyword):
    pass


class ProxyKeywords(IndexKeywords, total=False):
    size: int
