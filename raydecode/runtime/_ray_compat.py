"""Every use of Ray's private names: what Ray has no public call for. Nothing here patches Ray.

tests/runtime/test_ray_compat.py fails when one of them changes.
"""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from ray._raylet import IMPLICIT_RESOURCE_PREFIX  # type: ignore[attr-defined]
from ray.experimental import internal_kv

if TYPE_CHECKING:
    from ray.data import DataIterator, Dataset

_LOOKS = {"Limit", "Count", "Write", "Aggregate"}


def consumed_by(iterator: DataIterator, consumer: Any) -> DataIterator:
    """The same iterator as a subclass of its own, whose every loop goes through a `Consumer`."""
    return _consumed(type(iterator), vars(iterator) | {"consumer": consumer})


def _consumed(base: type, fields: dict[str, Any]) -> DataIterator:
    iterator: DataIterator = object.__new__(_subclass_of(base))
    vars(iterator).update(fields)
    return iterator


@cache
def _subclass_of(base: type) -> Any:
    return type(base.__name__, (_Consumed, base), {})


@dataclass
class _Loops:
    start: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.start()


class _Consumed:
    """Comes before a `DataIterator`'s class. Its ``iter_`` methods all call `_iter_batches`."""

    consumer: Any
    _counting: tuple[Any, int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _consumed, (type(self).__bases__[1], vars(self) | {"_counting": None})

    def _to_ref_bundle_iterator(self) -> Any:
        bundles, stats, executor = super()._to_ref_bundle_iterator()  # type: ignore[misc]
        self._counting = stats, stats.iter_rows_total  # A shard's count goes on from pass to pass.
        return bundles, stats, executor

    def _iter_batches(self, **options: Any) -> _Loops:
        loops = super()._iter_batches(**options)  # type: ignore[misc]
        # Ray Train's own checkpoints would take a batch that is read ahead for one trained on.
        reads_ahead = self._checkpointer is None  # type: ignore[attr-defined]
        return _Loops(lambda: self.consumer.batches(iter(loops), self._rows_given, reads_ahead))

    def _rows_given(self) -> int:
        assert self._counting
        stats, before = self._counting
        return int(stats.iter_rows_total - before)


def forget_blocks(dataset: Dataset) -> None:
    """Drops the blocks that ``split`` and ``size_bytes`` leave in a lazy dataset."""
    dataset._cache._bundle = None


def forget_count(dataset: Dataset) -> None:
    """Drops the number of rows that the last pass gave, with which ``count`` would answer."""
    dataset._cache._num_rows = None


def is_executing_a_look() -> bool:
    """Whether the execution that this thread is planning serves a method like ``take``, not a loop.

    Ray tells a source nothing of what reads it, so this finds the dataset on the stack.
    """
    frames = {frame.f_code.co_name: frame for frame, _ in traceback.walk_stack(sys._getframe())}
    plan = frames["_execute_dag"].f_locals["self"]._logical_plan
    steps = {type(step).__name__ for step in plan.dag.post_order_iter()}
    return "StreamingSplit" not in steps and bool(steps & _LOOKS or "_execute" in frames)


def is_connected() -> bool:
    return bool(internal_kv._internal_kv_initialized())  # type: ignore[no-untyped-call]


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
