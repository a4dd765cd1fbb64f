"""`Executor`, which runs a job's work units: on Ray Data, or in a loop if ``num_actors`` is 0."""

from __future__ import annotations

import logging
import socket
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar, cast

from raydecode.errors import RunError, VideoError, logger
from raydecode.manifest import Manifest
from raydecode.options.models import ClusterOptions, FrameOptions
from raydecode.reader.opener import choose_backend
from raydecode.runtime.guard import Isolated, Protection
from raydecode.runtime.worker import DYING_AT_START, UnitSource, Worker, prepare_process
from raydecode.stats import Stats
from raydecode.video.decode import backends
from raydecode.video.decode.backends import BackendName

if TYPE_CHECKING:
    from raydecode.runtime.cluster import Reservation

T = TypeVar("T")


_WARN_AFTER_SECONDS = 30
_LOADING_SECONDS = 600


@dataclass
class Executor:
    """Runs everything in the caller's process: a debugger can see it, and a crash ends it."""

    options: ClusterOptions
    uses_ray = False
    is_guarded = False
    """Whether a video that crashes or hangs its decoder fails alone."""

    def start(self) -> BackendName:
        """Checks that workers can start, and gives the back end that they will all use."""
        return choose_backend(self.options)

    def close(self) -> None:
        """Ends the processes that it has kept."""

    def cpus(self) -> int:
        return 1

    def run_tasks(self, function: Callable[..., T], calls: Iterable[Sequence[Any]]) -> Iterator[T]:
        """Calls ``function`` with each list of arguments, and gives the results in order."""
        return (function(*arguments) for arguments in calls)

    def run_units(
        self, make_worker: Callable[[], Worker], sources: Sequence[UnitSource], count: int
    ) -> Generator[tuple[str, Any]]:
        """Runs a worker on each of the ``count`` units that the ``sources`` give.

        Yields what the workers yield, in any order, each after the name of its node.
        """
        with closing(make_worker()) as worker:
            for unit in (unit for source in sources for unit in source()):
                yield from ((socket.gethostname(), each) for each in worker(unit, Protection.NONE))

    def publish(self, stats: Stats) -> None:
        """Adds to the job's metrics, where there is something to collect them."""

    def exchange_with_cache(
        self, keys: Sequence[bytes], new: Mapping[bytes, bytes]
    ) -> dict[bytes, bytes]:
        """Stores ``new`` for later epochs, and gives what is stored of ``keys``."""
        return {}


@dataclass
class RayExecutor(Executor):
    """Runs units on a pool of Ray actors, and planning as Ray tasks."""

    paths: Sequence[str]
    """Local paths that every worker must be able to see."""
    quiet: bool = False
    uses_ray = is_guarded = True

    def reserve(self, *, shares_cluster: bool) -> Reservation:
        """Connects to Ray, and raises if the job can't run on this cluster."""
        from raydecode.runtime import _ray_compat, cluster

        cluster.connect(quiet=self.quiet)
        reservation = cluster.reservation(
            self.options,
            cluster.current_capacity(),
            autoscales=_ray_compat.has_autoscaler(),
            shares_cluster=shares_cluster,
        )
        cluster.check_paths_on_workers(self.paths)
        return reservation

    def start(self) -> BackendName:
        return self._backend

    @cached_property
    def _backend(self) -> BackendName:
        """Tries it where an actor could run, as the driver's node may have no GPU or FFmpeg."""
        import ray

        from raydecode.runtime import cluster

        # Loading torch takes seconds. Try it here while Ray starts, in case this node will do.
        here = None
        if not ray.is_initialized() and not self.options.gpu:
            here = ThreadPoolExecutor(1).submit(_try_in_child, self.options)
        settings = self.reserve(shares_cluster=False).arguments
        node = cluster.current_capacity().nodes.get(ray.get_runtime_context().get_node_id(), {})
        if not (here and node.get("CPU")):
            given = self.options, self.paths, uuid.uuid4().hex
            here, task = None, cluster.start_task(_try_in_task, given, **settings)
        import ray.data  # This takes a second too.

        if self.quiet:
            logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        if not here and not ray.wait([task], timeout=_WARN_AFTER_SECONDS)[0]:
            logger.warning("No actor has started yet. Does the cluster have free CPUs or GPUs?")
        deaths = VideoError, ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError
        try:
            backend, problem = here.result() if here else cluster.result_of(task)
        except deaths as error:
            raise RunError(f"{DYING_AT_START}: {str(error).strip().splitlines()[0]}") from None
        if problem:
            backends.announce_fallback(problem)
        return cast(BackendName, backend)

    def cpus(self) -> int:
        from raydecode.runtime import cluster

        return max(1, int(cluster.current_capacity().total("CPU")))

    def run_tasks(self, function: Callable[..., T], calls: Iterable[Sequence[Any]]) -> Iterator[T]:
        from raydecode.runtime import cluster

        return (cluster.result_of(task) for (task,) in cluster.start_tasks(function, calls))

    def run_units(
        self, make_worker: Callable[[], Worker], sources: Sequence[UnitSource], count: int
    ) -> Generator[tuple[str, Any]]:
        from raydecode.runtime import ray_data

        options = self.options.model_copy(update={"backend": self.start()})
        setup = ray_data.ActorSetup(make_worker, options, self.paths)
        return ray_data.run_units(setup, sources, count, self.reserve(shares_cluster=False))

    def publish(self, stats: Stats) -> None:
        from raydecode.runtime import cluster

        cluster.publish_metrics(stats)  # From the driver, as actors end before they would export.

    def exchange_with_cache(
        self, keys: Sequence[bytes], new: Mapping[bytes, bytes]
    ) -> dict[bytes, bytes]:
        from raydecode.runtime import cluster

        return cluster.exchange_with_cache(keys, new)


def try_backend(
    options: ClusterOptions, paths: Sequence[str] = ()
) -> tuple[BackendName, str | None]:
    """The back end that works in this process, and why it is only the second best."""
    backend = prepare_process(options, paths)
    return backend, backends.torchcodec_problem() if options.decoder == "auto" else None


def _try_in_task(
    options: ClusterOptions, paths: Sequence[str], name: str
) -> tuple[BackendName, str | None]:
    from raydecode.runtime import cluster

    with cluster.retried_start(name):
        return try_backend(options, paths)


def _try_in_child(options: ClusterOptions) -> tuple[BackendName, str | None]:
    """So that the driver doesn't hold torch."""
    with closing(Isolated(lambda: lambda: map(try_backend, [options]), _LOADING_SECONDS)) as child:
        found: tuple[BackendName, str | None] = next(child())
    return found


def ray_executor(
    options: ClusterOptions, manifest: Manifest, *folders: str | None, quiet: bool = False
) -> RayExecutor:
    """``folders`` are those that the workers will use, besides those that the options name."""
    folders += (options.index, options.proxies) if isinstance(options, FrameOptions) else ()
    local = (folder for folder in folders if folder and "://" not in folder)
    return RayExecutor(options, (*manifest.local_paths, *local), quiet)
