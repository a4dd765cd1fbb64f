"""The actors of a job that runs to its end: `extract` and `build_index`.

These jobs pass no frames between processes, so they need none of Ray Data's machinery, whose
imports and helper actors delay the first frame.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import ray
from ray import exceptions

from raydecode.errors import RunError
from raydecode.options import ClusterOptions
from raydecode.pipeline import cluster
from raydecode.pipeline.cluster import reservation
from raydecode.pipeline.units import WorkUnit

T = TypeVar("T")
Handler = Callable[[WorkUnit, bool], Any]
"""Does a unit, carefully if a worker has died on it. Two threads may call it at once."""

MOST_DEATHS = 10
_IN_FLIGHT = 2
"""While one unit decodes, the other is being fetched or stored."""
_PATIENCE_SECONDS = 30
_DEATHS = (
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    exceptions.WorkerCrashedError,
)

_log = logging.getLogger("raydecode")


class _Host:
    """The actor."""

    def __init__(self) -> None:
        self._handlers: dict[Any, Handler] = {}
        self._lock = threading.Lock()

    def prepare(self, prepare: Callable[[], Any]) -> Any:
        return prepare()

    def do(self, maker: list[Any], unit: WorkUnit, careful: bool) -> tuple[str, Any]:
        with self._lock:
            if maker[0] not in self._handlers:
                self._handlers = {maker[0]: ray.get(maker[0])()}
            handler = self._handlers[maker[0]]
        return ray.get_runtime_context().get_node_id(), handler(unit, careful)


@dataclass(eq=False)
class _Actor:
    handle: Any
    is_ready: bool = False
    units: dict[Any, WorkUnit] = field(default_factory=dict)


class Pool(Generic[T]):
    """Its actors start at once, and each runs ``prepare``. It grows when the cluster does."""

    def __init__(self, options: ClusterOptions, prepare: Callable[[], T], most_units: int) -> None:
        self._options = options
        self._prepare = prepare
        self._actors: list[_Actor] = []
        self._waiting: dict[Any, _Actor] = {}
        self._prepared: list[T] = []
        self._again: deque[WorkUnit] = deque()
        self._deaths: dict[str, int] = {}
        self._failed_starts = 0
        self._began = self._looked = time.monotonic()
        self._reservation = reservation(options, cluster.capacity(), shares_cluster=False)
        self._left = most_units
        self._grow()

    def prepared(self) -> T:
        """What ``prepare`` gave on the first actor that was ready."""
        while not self._prepared:
            list(self._step())
        return self._prepared[0]

    def run(
        self, make: Callable[[], Handler], units: Iterator[WorkUnit], count: int
    ) -> Iterator[tuple[WorkUnit, str, Any]]:
        """Each of ``count`` units as it ends, with its node and its result. One run at a time."""
        maker = [ray.put(make)]
        self._left = count
        while self._left or any(actor.units for actor in self._actors):
            for depth in range(_IN_FLIGHT):
                for actor in self._actors:
                    # Near the end, a unit waits for whichever actor is free first.
                    enough = self._left > depth * len(self._actors)
                    if actor.is_ready and len(actor.units) == depth and enough:
                        unit = self._again.popleft() if self._again else next(units)
                        call = actor.handle.do.remote(maker, unit, unit.name in self._deaths)
                        actor.units[call], self._waiting[call] = unit, actor
                        self._left -= 1
            yield from self._step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        for actor in self._actors:
            ray.kill(actor.handle)
        for call in self._waiting:
            with suppress(Exception):  # Ray prints any error that nobody has asked for.
                ray.get(call, timeout=0)

    def _step(self) -> Iterator[tuple[WorkUnit, str, Any]]:
        self._grow()
        for call in ray.wait(list(self._waiting), timeout=1)[0]:
            actor = self._waiting.pop(call)
            try:
                result = cluster.result_of(call)
            except _DEATHS as death:
                self._bury(actor, death)
                continue
            if actor.is_ready:
                node, value = result
                yield actor.units.pop(call), node, value
            else:
                actor.is_ready, self._failed_starts = True, 0
                self._prepared = self._prepared or [result]

    def _grow(self) -> None:
        now = time.monotonic()
        if now - self._looked > 2:
            self._looked, found = now, cluster.capacity()
            if found.total("CPU"):
                self._reservation = reservation(self._options, found, shares_cluster=False)
        if not self._prepared and now - self._began > _PATIENCE_SECONDS:
            self._began = float("inf")
            _log.warning("No actor has started yet. Does the cluster have free CPUs or GPUs?")
        room = self._reservation
        ready = sum(actor.is_ready for actor in self._actors)
        # Actors that have no room yet are what makes an autoscaler add nodes.
        spare = (ready + 1) // 2 if room.can_grow and ready >= room.fitting else 0
        busy = sum(bool(actor.units) for actor in self._actors)
        wanted = min(room.fitting + spare, room.most, max(1, self._left + busy))
        host = ray.remote(_Host) if len(self._actors) < wanted else None
        while host and len(self._actors) < wanted:
            settings = {"max_concurrency": _IN_FLIGHT, "scheduling_strategy": "SPREAD"}
            actor = _Actor(host.options(**room.arguments, **settings).remote())
            self._actors.append(actor)
            self._waiting[actor.handle.prepare.remote(self._prepare)] = actor

    def _bury(self, actor: _Actor, death: Exception) -> None:
        ray.kill(actor.handle)
        self._actors.remove(actor)
        why = next((line for line in reversed(str(death).splitlines()) if line.strip()), "")
        self._failed_starts += not actor.is_ready
        if self._failed_starts >= max(MOST_DEATHS, 2 * self._reservation.fitting):
            raise RunError(
                f"actors keep dying as they start; `raydecode doctor` may say why: {why}"
            )
        for call, unit in actor.units.items():
            self._waiting.pop(call, None)
            self._deaths[unit.name] = self._deaths.get(unit.name, 0) + 1
            if self._deaths[unit.name] >= MOST_DEATHS:
                raise RunError(f"{MOST_DEATHS} actors died on unit {unit.name}, the last so: {why}")
            self._again.append(unit)
            self._left += 1
