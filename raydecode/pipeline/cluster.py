"""The Ray cluster: connecting, what it has, what actors reserve of it, and small tasks on it."""

import logging
import math
import os
import signal
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from raydecode.errors import BackendError, OptionError, RaydecodeError, RunError
from raydecode.options.models import JobOptions
from raydecode.pipeline import _ray_compat
from raydecode.pipeline.worker import check_paths
from raydecode.stats import Stats
from raydecode.storage import retry

T = TypeVar("T")

GPUS_PER_ACTOR = 0.25
_LARGE_CLUSTER_CPUS = 8
_CACHE_BYTES = 256 << 20


def connect(*, quiet: bool = False) -> None:
    """Uses the cluster that is there, or starts a local one."""
    if ray.is_initialized():
        return
    settings: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(include_dashboard=False, **(settings if quiet else {}))
    except ConnectionError as error:
        raise RunError(
            f"can't reach the Ray cluster ({error}); set RAY_ADDRESS=local to start one here"
        ) from None
    if on_termination is signal.default_int_handler:
        signal.signal(signal.SIGTERM, on_termination)  # Ray's own would print a native stack.


@dataclass(frozen=True)
class Capacity:
    """The resources of each living node, by its ID."""

    nodes: dict[str, dict[str, float]]

    def total(self, resource: str) -> float:
        return sum(node.get(resource, 0) for node in self.nodes.values())

    def worker_selector(self) -> dict[str, str]:
        """A label selector that keeps work that reserves no CPU off a head that has none."""
        idle = [name for name, node in self.nodes.items() if not node.get("CPU")]
        if not idle or len(idle) == len(self.nodes):
            return {}
        return {"ray.io/node-id": f"!in({','.join(idle)})"}


def current_capacity() -> Capacity:
    return Capacity({node["NodeID"]: node["Resources"] for node in _living_nodes()})


@dataclass(frozen=True)
class Reservation:
    """How many actors a job has, and what each reserves."""

    initial: int
    most: int | None
    """None if the pool grows with the cluster."""
    cpus: float
    gpus: float
    placement: dict[str, Any] = field(default_factory=dict)
    per_node: int | None = None
    """The most actors on a node, where their CPUs don't decide that."""

    @property
    def arguments(self) -> dict[str, Any]:
        return {"num_cpus": self.cpus, "num_gpus": self.gpus, **self.placement}


def reservation(
    options: JobOptions, capacity: Capacity, *, autoscales: bool, shares_cluster: bool
) -> Reservation:
    """``shares_cluster``: what consumes the frames needs CPUs too, and must never wait for them."""
    total = capacity.total("CPU")
    autoscales = autoscales or not total
    gpus = options.gpus_per_actor or (GPUS_PER_ACTOR if options.device == "cuda" else 0)
    cores = options.cpus_per_actor or 1
    per_gpu = math.floor(1 / gpus + 1e-9) if gpus else 0  # An actor can't span two GPUs.
    by_node = [
        int(min(node.get("CPU", 0) // cores, node.get("GPU", 0) * per_gpu if gpus else math.inf))
        for node in capacity.nodes.values()
    ]
    if not autoscales:
        if gpus and not capacity.total("GPU"):
            raise BackendError("the job asks for GPUs, but the cluster has none; use device cpu")
        if not any(by_node) and cores > 1:
            raise OptionError(f"cpus_per_actor is {cores:g}, but no node has that many CPUs")

    count = options.num_actors or max(1, sum(by_node))
    cpus = options.cpus_per_actor
    if cpus is None and autoscales:
        cpus = 1.0  # Only what is reserved makes an autoscaler add nodes.
    elif cpus is None and shares_cluster:
        # Reserving little, the actors still decode on every core, and everything else can run.
        cpus = min(0.25, total / count / 4) if total >= _LARGE_CLUSTER_CPUS else 0.0
    elif cpus is None:
        cpus = 1 / math.ceil(count / total)
    cpus = _rounded_down(cpus)
    placement: dict[str, Any] = {} if cpus else {"label_selector": capacity.worker_selector()}

    if cpus >= cores or (autoscales and cpus):  # Ray Data adds actors wherever there is room.
        if shares_cluster and not options.num_actors:
            count = max(1, count // 2)
        return Reservation(count, options.num_actors, cpus, gpus, placement)
    if options.num_actors or len(capacity.nodes) == 1:
        if not (cpus or gpus or len(capacity.nodes) == 1):
            placement["memory"] = 1  # Ray spreads only actors that reserve something.
        return Reservation(count, count, cpus, gpus, placement)
    # Such small reservations don't limit a growing pool, so limit it on each node. A few actors
    # then wait for a node to join.
    per_node = math.ceil(count / max(1, sum(map(bool, by_node))))
    slot = _ray_compat.per_node_resource(f"raydecode-{uuid.uuid4().hex[:8]}")
    placement["resources"] = {slot: _rounded_down(1 / per_node)}
    return Reservation(count, None, cpus, gpus, placement, per_node)


def _rounded_down(amount: float) -> float:
    return math.floor(amount * 10_000) / 10_000  # Ray's precision.


def start_tasks(
    function: Callable[..., Any], calls: Iterable[Sequence[Any]], results: int = 1
) -> Iterator[list[Any]]:
    """References to each call's results in turn, as it ends.

    The tasks reserve no CPU, as actors or trainers may hold them all. So their number is
    bounded here.
    """
    capacity = current_capacity()
    settings = {"scheduling_strategy": "SPREAD", "label_selector": capacity.worker_selector()}
    running: deque[list[Any]] = deque()

    def oldest() -> list[Any]:
        ray.wait(running[0][:1], fetch_local=False)
        return running.popleft()

    for arguments in calls:
        if len(running) >= max(1, capacity.total("CPU")):
            yield oldest()
        refs = start_task(function, arguments, num_cpus=0, num_returns=results, **settings)
        running.append(refs if results > 1 else [refs])
    while running:
        yield oldest()


def start_task(function: Callable[..., Any], arguments: Sequence[Any], **settings: Any) -> Any:
    return _call.options(**settings).remote(function, arguments, retry.for_workers())


@ray.remote
def _call(function: Callable[..., T], arguments: Sequence[Any], environment: dict[str, str]) -> T:
    os.environ.update(environment)
    return function(*arguments)


def on_every_node(function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """References to a call's result on each living node, by the node's name."""
    return {
        f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})": start_task(
            function,
            arguments,
            num_cpus=0,
            max_retries=0,
            label_selector={"ray.io/node-id": node["NodeID"]},
        )
        for node in _living_nodes()
    }


def result_of(reference: Any) -> Any:
    """Our own errors come without the tracebacks that Ray wraps them in."""
    with unwrapped_errors():
        return ray.get(reference)


@contextmanager
def unwrapped_errors() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, RaydecodeError):
            raise cause from None
        raise


def check_paths_on_workers(paths: Sequence[str]) -> None:
    """On the nodes that are there now. Actors check again, for nodes that come later."""
    if not paths or len(_living_nodes()) < 2:
        return
    for reference in on_every_node(_check_if_worker, paths).values():
        with suppress(RayError):  # A node that has just been lost is no reason to stop.
            result_of(reference)


def _check_if_worker(paths: Sequence[str]) -> None:
    if current_capacity().nodes[ray.get_runtime_context().get_node_id()].get("CPU"):
        check_paths(paths)


@ray.remote(num_cpus=0)
class _Cache:
    """Bytes by key. Once full it takes no more: every epoch asks for every key in turn."""

    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}
        self._nbytes = 0

    def exchange(self, keys: Sequence[bytes], new: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        for key, value in new.items():
            self._nbytes -= len(self._values.pop(key, b""))
            if self._nbytes + len(value) <= _CACHE_BYTES:
                self._values[key], self._nbytes = value, self._nbytes + len(value)
        return {key: self._values[key] for key in keys if key in self._values}


_cache_handles: dict[str, Any] = {}
"""The cache's actor lives as long as the handle that made it does."""


def exchange_with_cache(keys: Sequence[bytes], new: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Stores ``new`` in a cache that the Ray job shares, and gives what it has of ``keys``."""
    job = ray.get_runtime_context().get_job_id()
    try:
        if job not in _cache_handles:
            actor: Any = _Cache
            _cache_handles[job] = actor.options(
                name=f"raydecode-{job}", get_if_exists=True
            ).remote()
        found: dict[bytes, bytes] = ray.get(_cache_handles[job].exchange.remote(keys, new))
    except RayError:  # It went down with its node. The next call starts another.
        _cache_handles.pop(job, None)
        return {}
    return found


def publish_metrics(stats: Stats) -> None:
    for name, value in asdict(stats).items():
        if value > 0:
            _counter(name).inc(value)


@cache
def _counter(name: str) -> Any:
    from ray.util.metrics import Counter

    return Counter(f"raydecode_{name}", f"raydecode's {name.replace('_', ' ')}")


def _living_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
