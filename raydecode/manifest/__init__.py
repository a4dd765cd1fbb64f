"""What users have (tables, folders, tar shards, Paimon descriptors), turned into rows."""

from raydecode.manifest.opening import open_manifest
from raydecode.manifest.shards import Manifest, Shard

__all__ = ["Manifest", "Shard", "open_manifest"]
