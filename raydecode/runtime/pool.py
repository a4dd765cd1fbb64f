"""`Pool`: workers that start once and stay, to which a `Loader` gives one unit after another.

They are Ray actors, local processes, or threads of this process. A Ray Data pool would end with
each pass.
"""

import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, cast

import cloudpickle
import psutil

from raydecode.errors import RunError
from raydecode.options.models import JobOptions
from raydecode.reader.requests import WorkUnit
from raydecode.runtime import processes
from raydecode.runtime.executor import RayExecutor
from raydecode.runtime.guard import Protection
from raydecode.runtime.worker import Worker, prepare_process
from raydecode.storage import retry

_MOST_DEATHS = 10
_YIELD_SECONDS = 1.0
"""The longest that an early unit waits for other pools."""

_unfinished: dict[Future[list[Any]], tuple[int, int]] = {}
"""Every pool's units, each with the IDs of its process and its pool."""


class _Order(NamedTuple):
    future: Future[list[Any]]
    unit: WorkUnit
    after: list[Future[list[Any]]]
    """Other pools' units. It waits for them until the ``deadline``, or until it is ``needed``."""
    deadline: float
    needed: Future[Any]


_Waiting = queue.SimpleQueue[_Order | None]


class _Seat(Protocol):
    """Where one worker runs. It is started again if it dies."""

    def run(self, unit: WorkUnit) -> list[Any]: ...

    def close(self) -> None: ...


class Pool:
    """Gives each unit to the next worker that is free. The workers end with it."""

    def __init__(
        self, make_worker: Callable[[], Worker], executor: RayExecutor, ranks: int
    ) -> None:
        """``ranks`` is how many such pools share the cluster, or without one this machine."""
        options = executor.options
        assert isinstance(options, JobOptions)
        seats: Sequence[_Seat]
        if options.num_actors == 0:
            seats = [_Here(make_worker) for _ in range(options.num_threads or 1)]
        elif processes.is_for_ray(options):
            seats = _actors(make_worker, executor, ranks)
        else:
            fitting = psutil.virtual_memory().total // processes.PROCESS_BYTES
            here = int(os.environ.get("LOCAL_WORLD_SIZE") or ranks)
            count = max(min(processes.usable_cores(), fitting) // here, 1)
            seats = [_InProcess(make_worker, options) for _ in range(count)]
        self.size, self._waiting = len(seats), _Waiting()
        self._needed: Future[None] = Future()
        # An actor is sent a second unit while the result of its first is on the way.
        takers = [seat for seat in seats for _ in range(1 + isinstance(seat, _OnRay))]
        for seat in takers:
            threading.Thread(target=_serve, args=(seat, self._waiting), daemon=True).start()
        self.close = weakref.finalize(self, _close, seats, self._waiting, len(takers), os.getpid())

    def submit(self, unit: WorkUnit, is_early: bool = False) -> Future[list[Any]]:
        """What a worker yields for the unit. It can be cancelled until it starts.

        An early unit, which nobody will need soon, lets other pools finish theirs first. So the
        next validation doesn't take the cores from the batch that a trainer is waiting for.
        """
        future: Future[list[Any]] = Future()
        pid, others = os.getpid(), _unfinished.copy() if is_early else {}
        after = [each for each, (by, pool) in others.items() if by == pid and pool != id(self)]
        _unfinished[future] = pid, id(self)
        future.add_done_callback(_unfinished.pop)
        deadline = time.monotonic() + _YIELD_SECONDS
        self._waiting.put(_Order(future, unit, after, deadline, self._needed))
        return future

    def hurry(self) -> None:
        """Ends the wait of the early units that it has been given so far."""
        needed, self._needed = self._needed, Future()
        needed.set_result(None)


def _serve(seat: _Seat, waiting: _Waiting) -> None:
    for future, unit, after, deadline, needed in iter(waiting.get, None):
        while after and not future.cancelled():
            wait([after.pop(), needed], deadline - time.monotonic(), FIRST_COMPLETED)
        after.clear()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(seat.run(unit))
            except BaseException as error:
                future.set_exception(error)
        del future  # Its frames are the consumer's to free.


def _close(seats: Sequence[_Seat], waiting: _Waiting, threads: int, pid: int) -> None:
    if os.getpid() != pid:
        return
    with suppress(queue.Empty):
        while order := waiting.get_nowait():
            order.future.cancel()
            order.future.set_running_or_notify_cancel()  # Only this wakes those who `wait` for it.
    for _ in range(threads):
        waiting.put(None)
    for seat in seats:
        seat.close()


class _Here:
    def __init__(self, make_worker: Callable[[], Worker]) -> None:
        self._worker, self._busy = make_worker(), threading.RLock()

    def run(self, unit: WorkUnit) -> list[Any]:
        with self._busy:
            return list(self._worker(unit, Protection.NONE))

    def close(self) -> None:
        with self._busy:  # A decoder that is running as Python exits would crash it.
            self._worker.close()


class _InProcess:
    def __init__(self, make_worker: Callable[[], Worker], options: JobOptions) -> None:
        self._process, self._setup = (
            processes.WorkerProcess(options),
            cloudpickle.dumps(make_worker),
        )
        self._has_started, self._busy = False, threading.RLock()

    def run(self, unit: WorkUnit) -> list[Any]:
        with self._busy:
            if not self._has_started:
                self._process.start()
                self._has_started = True
            return self._process.run(self._setup, unit)

    def close(self) -> None:
        self._process.kill()
        with self._busy:
            self._process.close()


def _actors(make_worker: Callable[[], Worker], executor: RayExecutor, ranks: int) -> list["_OnRay"]:
    import ray

    reservation = executor.reserve(shares_cluster=True)
    count = executor.options.num_actors or max(reservation.initial // ranks, 1)
    kind: Any = ray.remote(max_restarts=-1, scheduling_strategy="SPREAD", **reservation.arguments)(
        _Actor
    )
    setup = make_worker, executor.options, executor.paths, retry.for_workers()
    return [_OnRay(kind.remote(*setup)) for _ in range(count)]


class _OnRay:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def run(self, unit: WorkUnit) -> list[Any]:
        """After a death, the unit's videos are decoded in isolation."""
        from ray.exceptions import OutOfMemoryError, RayActorError

        from raydecode.runtime.cluster import result_of

        call = partial(self._actor.run.remote, unit)
        for deaths in range(_MOST_DEATHS):
            with suppress(RayActorError, OutOfMemoryError):
                if deaths:  # Waits for its restart.
                    result_of(self._actor.is_up.options(max_task_retries=_MOST_DEATHS).remote())
                return list(result_of(call(Protection.ISOLATED if deaths else Protection.WATCHDOG)))
        raise RunError(
            f"{_MOST_DEATHS} actors died on one batch, though its videos were decoded in a process "
            "of their own. They may lack memory: lower num_actors"
        )

    def close(self) -> None:
        import ray

        if ray.is_initialized():
            with suppress(Exception):  # It may be of a cluster that has been shut down.
                ray.kill(self._actor)


class _Actor:
    def __init__(self, *setup: Any) -> None:
        self._setup = setup

    @cached_property
    def _worker(self) -> Worker:
        """Made in a call, so that an error reaches the user as itself, and not as a death."""
        from raydecode.runtime import cluster

        make_worker, options, paths, environment = self._setup
        os.environ.update(environment)
        cluster.choose_gpu(options)
        prepare_process(options, paths, is_tried=True)
        return cast(Worker, make_worker())

    def is_up(self) -> None:
        pass

    def run(self, unit: WorkUnit, protection: Protection) -> list[Any]:
        return list(self._worker(unit, protection))
