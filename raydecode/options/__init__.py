"""Every option, defined once for the API, the CLI and YAML."""

from raydecode.options.models import (
    ClusterOptions,
    DatasetOptions,
    ExtractOptions,
    FrameOptions,
    IndexOptions,
    JobOptions,
    LeRobotOptions,
    SourceOptions,
)
from raydecode.options.validation import takes, validated

__all__ = [
    "ClusterOptions",
    "DatasetOptions",
    "ExtractOptions",
    "FrameOptions",
    "IndexOptions",
    "JobOptions",
    "LeRobotOptions",
    "SourceOptions",
    "takes",
    "validated",
]
