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

if TYPE_CHECKING:
    from raydecode.collating import collate
    from raydecode.pipeline.dataset import read_frames, read_lerobot
    from raydecode.pipeline.estimate import Estimate, plan
    from raydecode.pipeline.extract import extract
    from raydecode.pipeline.extracted import read_extracted
    from raydecode.pipeline.index import build_index
    from raydecode.pipeline.report import Report
    from raydecode.reader.frame_reader import FrameReader, VideoInfo
    from raydecode.sampling import Clips, Every, Fps, Keyframes, Uniform, Window
    from raydecode.stats import Stats
    from raydecode.video.timeline import Timeline

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Clips",
    "Estimate",
    "Every",
    "Fps",
    "FrameReader",
    "Keyframes",
    "ManifestError",
    "OptionError",
    "RaydecodeError",
    "Report",
    "RunError",
    "Stats",
    "StorageError",
    "Timeline",
    "Uniform",
    "VideoError",
    "VideoInfo",
    "Window",
    "build_index",
    "collate",
    "extract",
    "plan",
    "read_extracted",
    "read_frames",
    "read_lerobot",
]

# Each name is imported when it is first used, so that a process loads only what it needs.
_MODULES = {
    "collating": ["collate"],
    "pipeline.dataset": ["read_frames", "read_lerobot"],
    "pipeline.estimate": ["Estimate", "plan"],
    "pipeline.extracted": ["read_extracted"],
    "pipeline.extract": ["extract"],
    "pipeline.index": ["build_index"],
    "pipeline.report": ["Report"],
    "reader.frame_reader": ["FrameReader", "VideoInfo"],
    "sampling": ["Clips", "Every", "Fps", "Keyframes", "Uniform", "Window"],
    "stats": ["Stats"],
    "video.timeline": ["Timeline"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"raydecode.{module}"), name)
        raise AttributeError(f"module 'raydecode' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
