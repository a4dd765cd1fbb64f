"""Refuses local paths that only the driver can see."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from contextlib import suppress

import ray
from ray.exceptions import RayError

from raydecode.errors import RunError
from raydecode.pipeline import cluster


def check_paths(paths: Sequence[str]) -> None:
    """On this node."""
    for path in paths:
        if not os.path.exists(path):
            raise RunError(
                f"{path} is on the driver's disk, and the worker on {socket.gethostname()} can't "
                "see it. Put it in object storage, or on a volume that every node mounts at that "
                "path"
            )


def check_paths_on_workers(paths: Sequence[str]) -> None:
    """On the nodes that are there now. Actors check again, for nodes that come later."""
    if not paths or len(cluster.capacity().nodes) < 2:
        return
    for reference in cluster.on_every_node(_check_if_working, paths).values():
        with suppress(RayError):  # A node that has just been lost is no reason to stop.
            cluster.result_of(reference)


def _check_if_working(paths: Sequence[str]) -> None:
    if cluster.capacity().nodes[ray.get_runtime_context().get_node_id()].get("CPU"):
        check_paths(paths)
