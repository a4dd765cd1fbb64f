"""Runs work units on Ray Data. Every job is ``units.map_batches(Actor)``."""

import itertools
import math
import os
import pickle
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, DataContext, Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from raydecode.errors import RunError
from raydecode.options.models import ClusterOptions, JobOptions
from raydecode.output import plan
from raydecode.runtime import _ray_compat, cluster
from raydecode.runtime.guard import Protection, pickled_error
from raydecode.runtime.worker import DYING_AT_START, UnitSource, Worker, prepare_process
from raydecode.storage import retry

MOST_DEATHS = 10
IN_FLIGHT = 2
"""The units that an actor holds: while one decodes, the other is being fetched or stored."""
_CPUS_PER_READ_TASK = 32
_BLOCKS_PER_SOURCE = 2048
_DRIVER_BYTES = 64 << 20


@dataclass(frozen=True)
class ActorSetup:
    make_worker: Callable[[], Worker]
    options: ClusterOptions
    paths: Sequence[str]
    environment: dict[str, str] = field(default_factory=retry.for_workers)
    most_deaths: int = field(default_factory=lambda: MOST_DEATHS)


class Actor:
    """Gives each unit of a block to the job's worker.

    Ray restarts an actor that dies, and gives it the same blocks again, for ever. So a restarted
    actor isolates its first blocks, which finds the video that is to blame, and counts its deaths.
    """

    def __init__(self, setup: ActorSetup) -> None:
        self._most_deaths = setup.most_deaths
        self._calls = itertools.count()
        with warnings.catch_warnings(action="ignore"):  # Ray warns about its own call in there.
            self._restarted = bool(ray.get_runtime_context().was_current_actor_reconstructed)
        self._worker: Worker | Exception
        try:
            with (
                self._counting_deaths(self._restarted, "start", DYING_AT_START),
                cluster.retried_start(str(ray.get_runtime_context().get_actor_id())),
            ):
                os.environ.update(setup.environment)
                cluster.choose_gpu(setup.options)
                prepare_process(setup.options, setup.paths, is_tried=True)
                self._worker = setup.make_worker()
        except Exception as error:
            self._worker = error  # Raised here, it would reach the user only as an actor's death.

    def __call__(self, block: pa.Table) -> Iterator[Any]:
        if isinstance(self._worker, Exception):
            raise self._worker
        # New blocks may overtake those that are retried, hence the margin.
        isolates = self._restarted and next(self._calls) < 2 * IN_FLIGHT
        for unit in plan.from_block(block):
            problem = (
                f"{self._most_deaths} actors died on unit {unit.name}, though its videos were "
                "decoded in a process of their own. They may lack memory: lower num_actors"
            )
            with self._counting_deaths(isolates, f"{unit.epoch}/{unit.name}", problem):
                yield from self._worker(
                    unit, Protection.ISOLATED if isolates else Protection.WATCHDOG
                )

    @contextmanager
    def _counting_deaths(self, counts: bool, step: str, problem: str) -> Iterator[None]:
        """A counter is raised before the step and removed after it, so only deaths add up."""
        if not counts:
            yield
            return
        key = f"{ray.get_runtime_context().get_actor_id()}/{step}"
        try:
            if _ray_compat.increment(key) >= self._most_deaths:
                raise RunError(problem)
            yield
        finally:
            _ray_compat.forget(key)


class ResultActor(Actor):
    """Sends results to the driver as rows. An error is a row too, so that Ray Data logs nothing."""

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        node = ray.get_runtime_context().get_node_id()
        try:
            for result in super().__call__(block):
                yield pa.table({"node": [node], "result": [pickle.dumps(result)]})
        except Exception as error:
            yield pa.table({"node": [node], "result": [pickled_error(error)]})


def run_units(
    setup: ActorSetup, sources: Sequence[UnitSource], count: int, reservation: cluster.Reservation
) -> Generator[tuple[str, Any]]:
    """Runs a job to its end. Closing the iterator ends the actors."""
    most = min(reservation.most or count, count)
    initial = min(reservation.initial, most)
    # In a small job, a second unit would wait in one actor while another has none.
    in_flight = IN_FLIGHT if count > 2 * IN_FLIGHT * initial else 1
    pool = ActorPoolStrategy(
        min_size=initial if reservation.most else 1,
        initial_size=initial,
        max_size=most,
        max_tasks_in_flight_per_actor=in_flight,
        max_concurrent_calls_per_actor=in_flight,
        enable_true_multi_threading=True,
    )
    blocks = _from_driver(sources)
    blocks = _from_tasks(lambda _: sources, len(sources)) if blocks is None else blocks
    dataset = _map_units(blocks, ResultActor, setup, pool, reservation)
    context = dataset.context
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = False
    context.max_errored_blocks = 0
    context.execution_no_progress_timeout_s = -1  # A unit may be long. The watchdog catches hangs.
    # No unit queues inside an actor, so the pool is never more than fully used.
    context.autoscaling_config = replace(
        context.autoscaling_config,
        actor_pool_util_upscaling_threshold=0.9,
        actor_pool_util_downscaling_threshold=0.25,
    )
    batches: Any = iter(
        dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    )
    with closing(batches), cluster.unwrapped_errors():
        for row in (row for batch in batches for row in batch.to_pylist()):
            if isinstance(result := pickle.loads(row["result"]), Exception):
                raise result
            yield row["node"], result


def stream_units(
    setup: ActorSetup,
    sources: Callable[[DataContext], Sequence[UnitSource]],
    count: int,
    reservation: cluster.Reservation,
    *,
    ordered: bool,
) -> Dataset:
    """A lazy dataset of the tables that the workers yield.

    ``sources`` is called as Ray plans each execution, and gives up to ``count``.

    Ray skips the blocks of a retried task that it already has, so a worker must yield the same
    tables for a unit every time.
    """
    # Ray Data gives up actors that exceed its CPU budget, but only down to the least size.
    is_fixed = reservation.most or reservation.per_node
    pool = ActorPoolStrategy(
        min_size=reservation.initial if is_fixed else 1,
        initial_size=reservation.initial,
        max_size=reservation.most,
        max_tasks_in_flight_per_actor=IN_FLIGHT,
    )
    dataset = _map_units(_from_tasks(sources, count, ordered), Actor, setup, pool, reservation)
    context = dataset.context
    context.execution_options.preserve_order |= ordered
    if isinstance(setup.options, JobOptions) and setup.options.samples_per_transform:
        context.execution_no_progress_timeout_s = -1  # A model may take any time to load.
    if context.execution_no_progress_timeout_s > 0:
        # A hung video is tried in the actor and again in isolation, and storage may be retrying.
        longest = 4 * (setup.options.hang_timeout + retry.retry_deadline())
        context.execution_no_progress_timeout_s = max(
            context.execution_no_progress_timeout_s, longest
        )
    return dataset


def _from_driver(sources: Sequence[UnitSource]) -> Dataset | None:
    """The units of a small job. A read task would spend two seconds of CPU on imports."""
    blocks, nbytes = [], 0
    for block in map(plan.to_block, sources[0]()) if len(sources) == 1 else ():
        blocks.append(block)
        if (nbytes := nbytes + block.nbytes) > _DRIVER_BYTES:
            return None
    return ray.data.from_blocks(blocks) if blocks else None


def _from_tasks(
    sources: Callable[[Any], Sequence[UnitSource]], count: int, ordered: bool = False
) -> Dataset:
    capacity, environment = cluster.current_capacity(), retry.for_workers()
    readers = math.ceil(max(capacity.total("CPU"), 1) / _CPUS_PER_READ_TASK)
    dataset: Dataset = ray.data.read_datasource(
        FunctionSource(
            "WorkUnits",
            lambda context: [partial(_blocks, each, environment) for each in sources(context)],
            count=count,
            ordered=ordered,
        ),
        # Ray cuts each task's units into this many blocks. `repartition` would do it too, but
        # waits for a whole CPU, which the actors or Train's workers may never leave.
        override_num_blocks=count * _BLOCKS_PER_SOURCE,
        num_cpus=0,
        label_selector=capacity.worker_selector(),
        compute=ray.data.TaskPoolStrategy(size=readers),
    )
    return dataset


def _map_units(
    blocks: Dataset,
    actor: type[Actor],
    setup: ActorSetup,
    pool: ActorPoolStrategy,
    reservation: cluster.Reservation,
) -> Dataset:
    context = blocks.context
    context.raise_original_map_exception = True
    if step := reservation.per_node:  # Ray Data can't tell how many more would fit.
        scaling = replace(context.autoscaling_config, actor_pool_max_upscaling_delta=step)
        context.autoscaling_config = scaling
    dataset: Dataset = blocks.map_batches(
        actor,
        fn_constructor_args=(setup,),
        batch_size=None,
        batch_format="pyarrow",
        compute=pool,
        **reservation.arguments,
    )
    return dataset


def _blocks(source: UnitSource, environment: dict[str, str]) -> Iterator[pa.Table]:
    os.environ.update(environment)
    return map(plan.to_block, source())


@dataclass(eq=False)
class FunctionSource(Datasource):
    """A Ray Data source whose read tasks are functions that yield Arrow tables.

    ``reads`` gives them for an execution's context. If ``selects``, each takes ``columns=``, and
    Ray's ``select_columns`` reaches them.
    """

    label: str
    reads: Callable[[DataContext | None], Sequence[Callable[..., Iterator[pa.Table]]]]
    selects: bool = False
    columns: list[str] | None = None
    count: int = 0
    """If given, how many tasks a pass has at most. ``reads`` is then called only to run one."""
    ordered: bool = False

    def __post_init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def get_name(self) -> str:
        return self.label

    def estimate_inmemory_data_size(self) -> None:
        return None

    def supports_projection_pushdown(self) -> bool:
        return self.selects

    def get_projection_map(self) -> dict[str, str] | None:
        return None if self.columns is None else {name: name for name in self.columns}

    def apply_projection(self, projection_map: dict[str, str] | None) -> Datasource:
        columns = self.columns if projection_map is None else list(projection_map)
        return replace(self, columns=columns)

    def get_read_tasks(
        self,
        parallelism: int,
        per_task_row_limit: int | None = None,
        data_context: DataContext | None = None,
    ) -> list[ReadTask]:
        if data_context and self.ordered:  # Ray Train replaces the options that a dataset has.
            data_context.execution_options.preserve_order = True
        reads: Sequence[Callable[..., Iterator[pa.Table]]] = [partial(iter, ())] * max(
            self.count, 1
        )
        if data_context or not self.count:
            reads = self.reads(data_context) or reads
        if self.columns is not None:
            reads = [partial(read, columns=self.columns) for read in reads]
        unknown: dict[str, Any] = dict.fromkeys(("num_rows", "size_bytes", "exec_stats"))
        return [
            ReadTask(read, BlockMetadata(**unknown), per_task_row_limit=per_task_row_limit)
            for read in reads
        ]
