"""Exact video frames from a manifest, on Ray, as Arrow tensors or Parquet.

>>> import raydecode as rd
>>> dataset = rd.read_frames("videos/", sample=rd.Uniform(8), size=(224, 224))
"""

import importlib
from typing import TYPE_CHECKING

from raydecode.errors import (
    BackendError,
    ManifestError,
    OptionError,
    RaydecodeError,
    RunError,
    StorageError,
    VideoError,
)
from raydecode.version import __version__ as __version__

if TYPE_CHECKING:
    from raydecode.api import (
        build_index,
        build_proxies,
        catalog,
        extract,
        lerobot_stats,
        plan,
        preview,
        read_extracted,
        read_frames,
        read_lerobot,
    )
    from raydecode.jobs.estimate import Estimate
    from raydecode.jobs.loader import Loader
    from raydecode.reader.frame_reader import FrameReader
    from raydecode.reader.video_info import VideoInfo
    from raydecode.sampling import Clips, Every, Fps, Keyframes, Linspace, Scenes, Uniform, Window
    from raydecode.stats import Report, Stats
    from raydecode.training.collating import collate
    from raydecode.training.metadata import video_metadata
    from raydecode.training.resume_state import ResumeState
    from raydecode.training.torch_dataset import FrameDataset
    from raydecode.video.container.appearance import StreamInfo
    from raydecode.video.index.timeline import Timeline
    from raydecode.video.pixels.geometry import Buckets, PixelBudget

__all__ = [
    "BackendError",
    "Buckets",
    "Clips",
    "Estimate",
    "Every",
    "Fps",
    "FrameDataset",
    "FrameReader",
    "Keyframes",
    "Linspace",
    "Loader",
    "ManifestError",
    "OptionError",
    "PixelBudget",
    "RaydecodeError",
    "Report",
    "ResumeState",
    "RunError",
    "Scenes",
    "Stats",
    "StorageError",
    "StreamInfo",
    "Timeline",
    "Uniform",
    "VideoError",
    "VideoInfo",
    "Window",
    "build_index",
    "build_proxies",
    "catalog",
    "collate",
    "extract",
    "lerobot_stats",
    "plan",
    "preview",
    "read_extracted",
    "read_frames",
    "read_lerobot",
    "video_metadata",
]

# Each name is imported when it is first used, so that a process loads only what it needs.
_MODULES = {
    "api": [
        "build_index",
        "build_proxies",
        "catalog",
        "extract",
        "lerobot_stats",
        "plan",
        "preview",
        "read_extracted",
        "read_frames",
        "read_lerobot",
    ],
    "training.collating": ["collate"],
    "jobs.estimate": ["Estimate"],
    "jobs.loader": ["Loader"],
    "reader.frame_reader": ["FrameReader"],
    "reader.video_info": ["VideoInfo"],
    "training.metadata": ["video_metadata"],
    "training.resume_state": ["ResumeState"],
    "video.pixels.geometry": ["Buckets", "PixelBudget"],
    "training.torch_dataset": ["FrameDataset"],
    "video.container.appearance": ["StreamInfo"],
    "sampling": ["Clips", "Every", "Fps", "Keyframes", "Linspace", "Scenes", "Uniform", "Window"],
    "stats": ["Report", "Stats"],
    "video.index.timeline": ["Timeline"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"raydecode.{module}"), name)
        raise AttributeError(f"module 'raydecode' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
