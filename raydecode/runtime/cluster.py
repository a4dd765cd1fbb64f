"""The Ray cluster: connecting, what it has, what actors reserve of it, and small tasks on it."""

import logging
import math
import os
import signal
import socket
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from raydecode.errors import BackendError, OptionError, RaydecodeError, RunError, blame_of, logger
from raydecode.options.models import ClusterOptions
from raydecode.runtime import _ray_compat
from raydecode.runtime.worker import check_paths
from raydecode.stats import Stats
from raydecode.storage import retry

T = TypeVar("T")

GPUS_PER_ACTOR = 0.25
START_ATTEMPTS = 3
_GPU_MODEL = "accelerator_type:"
_LARGE_CLUSTER_CPUS = 8
_CACHE_BYTES, _SHELVES = 256 << 20, 4
_ENTRY_BYTES = 200
"""What a key and its place in the cache take."""

_actor_handles: dict[str, Any] = {}
"""A named actor lives as long as the handle that made it does."""


def connect(*, quiet: bool = False) -> None:
    """Uses the cluster that is there, or starts a local one."""
    address = "" if ray.is_initialized() else os.environ.get("RAY_ADDRESS", "")
    is_client = ray.util.client.ray.is_connected()  # type: ignore[no-untyped-call]
    if is_client or address.startswith("ray://"):
        raise RunError(
            "raydecode can't run through Ray Client (a ray:// address); send the script to the "
            "cluster with `ray job submit`, or make the call inside a Ray task"
        )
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

    def gpu_workers(self) -> "Capacity":
        nodes = self.nodes.items()
        return Capacity({name: node for name, node in nodes if node.get("GPU") and node.get("CPU")})

    def gpu_selector(self) -> dict[str, str]:
        """A label selector that keeps work that reserves no GPU on the workers that have one."""
        workers = self.gpu_workers().nodes
        models = [
            {name.removeprefix(_GPU_MODEL) for name in node if name.startswith(_GPU_MODEL)}
            for node in workers.values()
        ]
        others = ",".join(name for name in self.nodes if name not in workers)
        selector = {"ray.io/node-id": f"!in({others})"} if others else {}
        if all(models):  # Unlike IDs, this also tells apart the nodes that join later.
            selector["ray.io/accelerator-type"] = f"in({','.join(sorted(set().union(*models)))})"
        return selector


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
    options: ClusterOptions, capacity: Capacity, *, autoscales: bool, shares_cluster: bool
) -> Reservation:
    """``shares_cluster``: what consumes the frames needs CPUs and GPUs, and must never wait."""
    if options.gpu not in (None, "cuda", "cuda:0"):
        raise OptionError(
            f"device is {options.gpu}, but on Ray each actor sees only the GPU that it is "
            "given; use device cuda, or run without Ray"
        )
    if not shares_cluster or not options.gpu or options.gpu_share:
        return _fitted(options, capacity, autoscales, shares_cluster)
    workers = capacity.gpu_workers()
    if not workers.nodes:
        # Only reserved GPUs make an autoscaler add any. A growing pool would take them all.
        asked = _fitted(options, capacity, autoscales, shares_cluster)
        count = options.num_actors or round(1 / GPUS_PER_ACTOR)
        return replace(asked, initial=count, most=count)
    # A trainer's workers each ask for a whole GPU, so reserving any part of one would keep a worker
    # or an actor waiting for ever. NVDEC is a unit of its own, which training leaves idle.
    asked = _fitted(options, workers, False, shares_cluster)
    placement = asked.placement | {"label_selector": capacity.gpu_selector()}
    if not asked.cpus:
        placement["memory"] = 1  # Ray spreads only actors that reserve something.
    asked = replace(asked, gpus=0, placement=placement)
    # Actors that wait for a node would make an autoscaler add GPUs that nothing reserves.
    return asked if asked.per_node and not autoscales else replace(asked, most=asked.initial)


def _fitted(
    options: ClusterOptions, capacity: Capacity, autoscales: bool, shares_cluster: bool
) -> Reservation:
    total = capacity.total("CPU")
    autoscales = autoscales or not total
    gpus = options.gpu_share or (GPUS_PER_ACTOR if options.gpu else 0)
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


@ray.remote(num_cpus=0)
class _Turns:
    """Counts the calls for each key."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def take(self, key: str) -> int:
        self._counts[key] = self._counts.get(key, -1) + 1
        return self._counts[key]


def choose_gpu(options: ClusterOptions) -> None:
    """An actor that reserves no GPU sees all of its node's. Such actors take one each, in turn."""
    context = ray.get_runtime_context()
    if not options.gpu or context.get_accelerator_ids().get("GPU"):
        return
    node = context.get_node_id()
    count = int(current_capacity().nodes[node].get("GPU", 0))
    if count < 2:
        return
    try:
        turn = _call_shared(_Turns, "take", node)
    except RayError:  # It went down with the actor that started it.
        turn = os.getpid()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    gpus = visible.split(",")[:count]
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[turn % len(gpus)]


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


@contextmanager
def retried_start(name: str) -> Iterator[None]:
    """Ends an actor's or a task's process whose set-up fails, so that Ray starts it in a new one.

    A failed import leaves a process unfit to try again. The last attempt's error is raised.
    """
    key = f"{name}/failed starts"
    try:
        yield
    except Exception as error:
        is_ours = isinstance(error, RaydecodeError)
        if is_ours and not isinstance(error, BackendError):
            raise
        if _ray_compat.increment(key) < START_ATTEMPTS:
            logger.warning("A worker couldn't start, and is started again: %r", error)
            os._exit(1)
        if is_ours or blame_of(error):
            raise
        raise RunError(
            f"a worker couldn't start in {START_ATTEMPTS} tries, the last on "
            f"{socket.gethostname()}: {type(error).__name__}: {error}"
        ) from error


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


class _Shelf:
    """Bytes by key. Once full it takes no more: every epoch asks for every key in turn."""

    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}
        self._nbytes = 0

    def exchange(self, keys: Sequence[bytes], new: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        for key, value in new.items():
            if key in self._values:
                self._nbytes -= len(self._values.pop(key)) + _ENTRY_BYTES
            if (nbytes := self._nbytes + len(value) + _ENTRY_BYTES) <= _CACHE_BYTES:
                self._values[key], self._nbytes = value, nbytes
        return {key: self._values[key] for key in keys if key in self._values}


@ray.remote(num_cpus=0)
class _Cache:
    def __init__(self) -> None:
        self._shelf = lru_cache(_SHELVES)(lambda name: _Shelf())

    def exchange(
        self, keys: Sequence[bytes], new: Mapping[bytes, bytes], shelf: str
    ) -> dict[bytes, bytes]:
        return self._shelf(shelf).exchange(keys, new)


def exchange_with_cache(
    keys: Sequence[bytes], new: Mapping[bytes, bytes], shelf: str = ""
) -> dict[bytes, bytes]:
    """Stores ``new`` in a cache that the Ray job shares, and gives what it has of ``keys``.

    Each ``shelf`` has keys and room of its own. Only the few that were used last are kept.
    """
    try:
        found: dict[bytes, bytes] = _call_shared(_Cache, "exchange", keys, new, shelf)
    except RayError:  # It went down with its node. The next call starts another.
        return {}
    return found


def _call_shared(kind: Any, method: str, *arguments: Any) -> Any:
    """Calls the Ray job's one actor of a kind, which the first caller starts."""
    name = f"raydecode-{method}-{ray.get_runtime_context().get_job_id()}"
    try:
        if name not in _actor_handles:
            _actor_handles[name] = kind.options(name=name, get_if_exists=True).remote()
        return ray.get(getattr(_actor_handles[name], method).remote(*arguments))
    except RayError:
        _actor_handles.pop(name, None)
        raise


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
