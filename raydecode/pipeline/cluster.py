"""The Ray cluster: joining or starting one, what it has, and small tasks that starve nobody."""

from __future__ import annotations

import logging
import math
import os
import signal
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import ray
from ray.exceptions import RayError, RayTaskError

from raydecode.errors import BackendError, OptionError, RaydecodeError, RunError
from raydecode.options import ClusterOptions, JobOptions

T = TypeVar("T")


@dataclass(frozen=True)
class Capacity:
    """What the living nodes have."""

    nodes: dict[str, dict[str, float]]
    can_grow: bool

    def total(self, resource: str) -> float:
        return sum(node.get(resource, 0) for node in self.nodes.values())

    def off_idle_nodes(self) -> dict[str, str]:
        """A label selector that keeps work that reserves no CPU off a head that has none."""
        idle = [name for name, node in self.nodes.items() if not node.get("CPU")]
        if not idle or len(idle) == len(self.nodes):
            return {}
        return {"ray.io/node-id": f"!in({','.join(idle)})"}


def connect(*, quiet: bool = False) -> None:
    """Use the cluster that is there, or start a local one."""
    if ray.is_initialized():
        return
    settings: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
    # With no dashboard, Ray still starts its process, only to report usage. That takes seconds,
    # and asks three clouds' metadata addresses even when reporting is off.
    needless = [] if os.environ.get("RAY_USAGE_STATS_ENABLED") == "1" else ["start_api_server"]
    if quiet:
        needless += ["start_monitor", "start_log_monitor"]  # Here, they only pass logs on.
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        with _without(needless), _muted() if quiet else nullcontext():
            ray.init(include_dashboard=False, **(settings if quiet else {}))
    except ConnectionError as error:
        raise RunError(
            f"can't reach the Ray cluster ({error}); set RAY_ADDRESS=local to start one here"
        ) from None
    if on_termination is signal.default_int_handler:
        signal.signal(signal.SIGTERM, on_termination)  # Ray's own would print a native stack.


def disconnect() -> None:
    """Leave the cluster. One that this process started holds nothing worth a gentle end."""
    node = getattr(ray._private.worker, "_global_node", None)
    family = []
    if node is not None and node.is_head():
        family = psutil.Process().children(recursive=True)
        gently = node.kill_all_processes
        node.kill_all_processes = lambda **how: gently(**{**how, "allow_graceful": False})
    ray.shutdown()
    for process in family:  # A raylet that is killed leaves its agents behind.
        with suppress(psutil.Error):
            process.kill()


def capacity() -> Capacity:
    nodes = {node["NodeID"]: node["Resources"] for node in _living_nodes()}
    cpus = sum(node.get("CPU", 0) for node in nodes.values())
    most = None
    with suppress(AttributeError):  # No public call tells an autoscaler's limits.
        most = ray._private.state.state.get_max_resources_from_cluster_config()
    return Capacity(nodes, not cpus or (most or {}).get("CPU", 0) > cpus)


def run_tasks(function: Callable[..., T], calls: Iterable[Sequence[Any]]) -> Iterator[T]:
    """Each call's result in turn."""
    return (result_of(refs[0]) for refs in start_tasks(function, calls, 1))


def start_tasks(
    function: Callable[..., Any], calls: Iterable[Sequence[Any]], results: int
) -> Iterator[list[Any]]:
    """References to each call's results in turn, as it ends.

    The tasks reserve no CPU, as actors or trainers may hold them all. So their number is
    bounded here.
    """
    found = capacity()
    task = ray.remote(
        num_cpus=0,
        num_returns=results,
        scheduling_strategy="SPREAD",
        label_selector=found.off_idle_nodes(),
    )(_call)
    running: deque[list[Any]] = deque()

    def oldest() -> list[Any]:
        ray.wait(running[0][:1], fetch_local=False)
        return running.popleft()

    for arguments in calls:
        if len(running) >= max(1, found.total("CPU")):
            yield oldest()
        refs: Any = task.remote(function, *arguments)
        running.append(refs if results > 1 else [refs])
    while running:
        yield oldest()


def on_every_node(function: Callable[..., T], *arguments: Any) -> dict[str, Any]:
    """References to a call's result on each living node, by the node's name."""
    task = ray.remote(num_cpus=0, max_retries=0)(_call)
    return {
        node_name(node): task.options(label_selector={"ray.io/node-id": node["NodeID"]}).remote(
            function, *arguments
        )
        for node in _living_nodes()
    }


def node_name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})"


def result_of(reference: Any) -> Any:
    """Our own errors come without the tracebacks that Ray wraps them in."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, RaydecodeError):
            raise cause from None
        raise


def _living_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _call(function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)


@contextmanager
def _without(steps: Sequence[str]) -> Iterator[None]:
    """Leave out steps of a local node's start, for which `ray.init` has no switch."""
    node = getattr(getattr(ray._private, "node", None), "Node", None)
    originals = {name: getattr(node, name) for name in steps if hasattr(node, name)}
    for name in originals:
        setattr(node, name, lambda self, *given, **named: None)
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(node, name, original)


@contextmanager
def _muted() -> Iterator[None]:
    """Ray's native code writes to standard error itself, whatever the logging level."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


GPUS_PER_ACTOR = 0.25
_ROOMY_CPUS = 8


@dataclass(frozen=True)
class Reservation:
    cpus: float
    gpus: float
    fitting: int
    """How many actors the cluster has room for now."""
    most: float
    """How many the pool may grow to."""
    can_grow: bool
    labels: dict[str, str]
    memory: int

    @property
    def arguments(self) -> dict[str, Any]:
        asked = {"num_cpus": self.cpus, "num_gpus": self.gpus, "label_selector": self.labels}
        return {**asked, "memory": self.memory} if self.memory else asked


def reservation(options: ClusterOptions, found: Capacity, *, shares_cluster: bool) -> Reservation:
    """``shares_cluster``: what consumes the frames needs CPUs too, and must never wait for them."""
    total = found.total("CPU")
    gpus = 0.0
    if isinstance(options, JobOptions):
        gpus = options.gpus_per_actor or (GPUS_PER_ACTOR if options.device == "cuda" else 0)
    cores = options.cpus_per_actor or 1
    fitting = sum(
        min(node.get("CPU", 0) // cores, _shares(node.get("GPU", 0), gpus) if gpus else math.inf)
        for node in found.nodes.values()
    )
    if not found.can_grow:
        if gpus and not found.total("GPU"):
            raise BackendError("the job asks for GPUs, but the cluster has none; use device cpu")
        if not fitting and cores > 1:
            raise OptionError(f"cpus_per_actor is {cores:g}, but no node has that many CPUs")

    count = options.num_actors or max(1, int(fitting))
    cpus = options.cpus_per_actor
    if cpus is None and found.can_grow:
        cpus = 1.0  # Only what is reserved makes an autoscaler add nodes.
    elif cpus is None and shares_cluster:
        # Reserving nothing, the actors still decode on every core, and everything else can run.
        cpus = min(0.25, total / count / 4) if total >= _ROOMY_CPUS else 0.0
    elif cpus is None:
        cpus = 1 / math.ceil(count / total)
    cpus = math.floor(cpus * 10_000) / 10_000  # Ray's precision.
    takes_its_share = cpus >= cores or gpus
    most = options.num_actors or (math.inf if takes_its_share else count)
    labels = {} if cpus else found.off_idle_nodes()
    # Ray spreads only actors that reserve something, and places the rest at random. A byte will do.
    memory = 0 if cpus or gpus or len(found.nodes) == 1 else 1
    return Reservation(cpus, gpus, count, most, found.can_grow, labels, memory)


def _shares(total: float, each: float) -> float:
    """A share can't span two GPUs."""
    return total * math.floor(1 / each + 1e-9)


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
    if not paths or len(capacity().nodes) < 2:
        return
    for reference in on_every_node(_check_if_working, paths).values():
        with suppress(RayError):  # A node that has just been lost is no reason to stop.
            result_of(reference)


def _check_if_working(paths: Sequence[str]) -> None:
    if capacity().nodes[ray.get_runtime_context().get_node_id()].get("CPU"):
        check_paths(paths)
