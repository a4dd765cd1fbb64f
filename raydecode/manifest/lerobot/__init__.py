"""LeRobot datasets, v2.1 and v3.0, as manifests with a row for each step."""

from raydecode.manifest.lerobot.metadata import is_lerobot
from raydecode.manifest.lerobot.opening import RobotManifest, open_lerobot

__all__ = ["RobotManifest", "is_lerobot", "open_lerobot"]
