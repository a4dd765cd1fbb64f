"""Opens a manifest, the table of videos and frames that a job reads, and cuts it into shards.

Start at `opening.open_manifest`. `discover` finds the files and their format, a class in `formats`
scans them, and each `Shard` then reads its part as the row table that `rows` defines.
"""

from raydecode.manifest.lerobot import LeRobotManifest, is_lerobot, open_lerobot
from raydecode.manifest.manifest import Manifest, Shard
from raydecode.manifest.opening import open_manifest

__all__ = ["LeRobotManifest", "Manifest", "Shard", "is_lerobot", "open_lerobot", "open_manifest"]
