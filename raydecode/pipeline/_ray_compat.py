"""Every use of Ray's private names: what Ray has no public call for. Nothing here patches Ray.

tests/pipeline/test_ray_compat.py fails when one of them changes.
"""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING

from ray._raylet import IMPLICIT_RESOURCE_PREFIX  # type: ignore[attr-defined]
from ray.experimental import internal_kv

if TYPE_CHECKING:
    from ray.data import DataContext


def execution_number(context: DataContext) -> int:
    """How many passes over this dataset came before. Ray's own shuffles go by it."""
    return int(context._execution_idx)


def has_autoscaler() -> bool:
    """Whether anything adds nodes on demand.

    Every cluster runs a monitor, but on a laptop or a hand-made cluster it only reports.
    """
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    # KubeRay turns version 2 on in any case, and replaces the monitor only to autoscale.
    if "--head" in (command := os.environ.get("KUBERAY_GEN_RAY_START_CMD", "")):
        return "--no-monitor" in command
    if is_autoscaler_v2(fetch_from_server=True):
        return True
    status = json.loads(internal_kv._internal_kv_get("__autoscaling_status") or "{}")
    types = status.get("autoscaler_report", {}).get("node_type_mapping") or {}
    return any(kind != f"node_{node}" for node, kind in types.items())


def per_node_resource(name: str) -> str:
    """A resource of which every node has 1, with no set-up. Ray Serve limits replicas by it."""
    return f"{IMPLICIT_RESOURCE_PREFIX}{name}"


def increment(key: str) -> int:
    """Adds 1 to a counter that outlives its process. Each key must have one writer."""
    count = int(internal_kv._internal_kv_get(key, namespace="raydecode") or 0) + 1
    internal_kv._internal_kv_put(key, str(count), namespace="raydecode")
    return count


def first_value(key: str, value: str) -> str:
    """The first value that was given for a key, by this process or one before it."""
    if internal_kv._internal_kv_put(key, value, overwrite=False, namespace="raydecode"):
        return str(internal_kv._internal_kv_get(key, namespace="raydecode").decode())
    return value


def put(key: str, value: str) -> None:
    internal_kv._internal_kv_put(key, value, namespace="raydecode")


def get(key: str) -> str | None:
    value = internal_kv._internal_kv_get(key, namespace="raydecode")
    return None if value is None else str(value.decode())


def forget(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace="raydecode")
