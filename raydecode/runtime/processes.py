"""Runs a small job on a few local processes, where it would end before Ray had started."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from raydecode.errors import RunError
from raydecode.manifest import Manifest
from raydecode.options.models import ClusterOptions
from raydecode.reader.requests import WorkUnit, by_video, videos_at
from raydecode.runtime.executor import Executor, try_backend
from raydecode.runtime.guard import Child, Died, Protection
from raydecode.runtime.worker import DYING_AT_START, UnitSource, Worker
from raydecode.storage import VideoRef
from raydecode.storage.urls import is_local, local_path, split_topic
from raydecode.video.decode import backends
from raydecode.video.decode.backends import BackendName

SMALL_BYTES, SMALL_VIDEOS, SMALL_ROWS = 256 << 20, 256, 65_536
"""The most that a small job has for each core."""
MOST_DEATHS = 3
_UNKNOWN_BYTES = 16 << 20
"""What a video counts as if only a request would tell its size."""
PROCESS_BYTES = 1_500_000_000
_PROBES_A_START = 100
_SPLIT_BYTES = 2 << 20
"""About the least of a video that is worth a process of its own."""


def processes_for(options: ClusterOptions, manifest: Manifest, only_probes: bool = False) -> int:
    """How many local processes a job should run on. 0 if it is for Ray.

    It is if it says how to place actors, if a cluster is running or named, or if it isn't small.
    """
    cores = usable_cores()
    if is_for_ray(options) or manifest.num_rows > SMALL_ROWS * cores:
        return 0
    if only_probes:  # That takes milliseconds, whatever a video's size.
        return min(cores, 1 + manifest.num_rows // _PROBES_A_START)
    sizes: dict[VideoRef, int] = {}
    for video, size in _videos(manifest):
        sizes[video] = size
        if len(sizes) > SMALL_VIDEOS * cores:
            return 0
    if (nbytes := sum(sizes.values())) > SMALL_BYTES * cores:
        return 0
    fitting = psutil.virtual_memory().available // PROCESS_BYTES
    return max(1, min(cores, fitting, max(len(sizes), nbytes // _SPLIT_BYTES)))


def is_for_ray(options: ClusterOptions) -> bool:
    is_placed = options.num_actors or options.cpus_per_actor is not None
    return bool(is_placed or options.gpu or options.gpu_share or has_cluster())


def has_cluster() -> bool:
    """Whether ``ray.init()`` would join a cluster, and not start one. It doesn't load Ray."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        return True
    if address := os.environ.get("RAY_ADDRESS"):
        return address != "local"
    return address_file().exists()


def address_file() -> Path:
    """Where ``ray start`` leaves its cluster's address."""
    usual = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    return Path(os.environ.get("RAY_TMPDIR", usual), "ray", "ray_current_cluster")


def usable_cores() -> int:
    """Those that this process may use, within any container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores


def _videos(manifest: Manifest) -> Iterator[tuple[VideoRef, int]]:
    """The manifest's videos, perhaps with repeats, and about the bytes of each."""
    for rows in (rows for shard in manifest.select(()).shards for rows in shard.read()):
        for camera in range(manifest.num_videos):
            order, bounds = by_video(rows, camera)
            for video, size, _ in videos_at(rows, order[bounds[:-1]], camera):
                if size is None and video.is_in_file and is_local(video.uri):
                    size = 0
                    with suppress(OSError, ValueError):
                        size = os.path.getsize(local_path(split_topic(video.uri)[0]))
                yield video, _UNKNOWN_BYTES if size is None else size


@dataclass
class ProcessExecutor(Executor):
    """Gives each of ``count`` processes one unit at a time, behind the crash guard."""

    count: int
    is_guarded = True
    _processes: list["WorkerProcess"] = field(default_factory=list)

    def start(self) -> BackendName:
        if not self._processes:
            self._processes = [WorkerProcess(self.options) for _ in range(self.count)]
            self._threads = ThreadPoolExecutor(self.count, "raydecode-process")
            self._starts = [self._threads.submit(each.start) for each in self._processes]
        backend, problem = self._starts[0].result()
        if problem:
            backends.announce_fallback(problem)
        return backend

    def close(self) -> None:
        if processes := self._processes:
            self._processes = []
            for each in processes:
                each.kill()
            self._threads.shutdown(cancel_futures=True)
            for each in processes:
                each.close()

    def cpus(self) -> int:
        return self.count

    def run_units(
        self, make_worker: Callable[[], Worker], sources: Sequence[UnitSource], count: int
    ) -> Generator[tuple[str, Any]]:
        self.start()
        units, setup = (unit for each in sources for unit in each()), cloudpickle.dumps(make_worker)
        busy: dict[Future[Any], WorkerProcess] = dict(
            zip(self._starts, self._processes, strict=True)
        )
        try:
            while count:
                for ended in wait(busy, return_when=FIRST_COMPLETED).done:
                    process, results = busy.pop(ended), ended.result()
                    if unit := next(units, None):
                        busy[self._threads.submit(process.run, setup, unit)] = process
                    if ended not in self._starts:
                        count -= 1
                        yield from ((socket.gethostname(), each) for each in results)
                count *= bool(busy)
        except BaseException:
            self.close()  # So that nothing is written after the job has failed.
            raise


class WorkerProcess:
    """One worker's process, which is started again if it dies."""

    def __init__(self, options: ClusterOptions) -> None:
        self._options, self._lock = options, threading.Lock()
        self._is_killed = False
        self._child = self._new_child()

    def start(self) -> tuple[BackendName, str | None]:
        """Loads what decoding needs. Gives the back end, and why it is only the second best."""
        try:
            ((backend, problem),) = self._child.call(("start", self._options))
        except Died as death:
            raise RunError(f"{DYING_AT_START}: loading the decoder {death.how}") from None
        return backend, problem

    def run(self, setup: bytes, unit: WorkUnit) -> list[Any]:
        """What the worker yields. After a death, the unit's videos are decoded in isolation."""
        for deaths in range(MOST_DEATHS):
            protection = Protection.ISOLATED if deaths else Protection.WATCHDOG
            try:
                return list(self._child.call(("run", setup, unit, protection)))
            except Died as death:
                how = death.how
            with self._lock:
                if self._is_killed:
                    break
                self._child.close()
                self._child = self._new_child()
            self.start()
        raise RunError(
            f"{MOST_DEATHS} workers died on unit {unit.name}, though its videos were decoded in a "
            f"process of their own. Working on it {how}"
        )

    def kill(self) -> None:
        with self._lock:
            self._is_killed = True
            self._child.kill()

    def close(self) -> None:
        self._child.close()

    def _new_child(self) -> Child:
        return Child(cloudpickle.dumps((_InChild, None)), is_worker=True)


class _InChild:
    """A process's own side, which keeps its worker from unit to unit."""

    def __init__(self) -> None:
        self._setup, sys.stdout = b"", sys.stderr  # That has no buffer for a kill to lose.
        threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()

    def __call__(self, method: str, *arguments: Any) -> Iterator[Any]:
        yield from getattr(self, method)(*arguments)

    def start(self, options: ClusterOptions) -> Iterator[tuple[BackendName, str | None]]:
        yield try_backend(options)

    def run(self, setup: bytes, unit: WorkUnit, protection: Protection) -> Iterator[Any]:
        if setup != self._setup:
            self._worker: Worker = cloudpickle.loads(setup)()
            self._setup = setup
        return self._worker(unit, protection)


def _end_with(parent: int) -> None:
    """Ends this process's group soon after a driver that was killed, which could not end it."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os.killpg(0, signal.SIGKILL)
