"""`run_job`, the driver of every job that fills a folder: `extract`, the index and proxies."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from raydecode.manifest import Manifest
from raydecode.options.models import ClusterOptions
from raydecode.output.as_manifest import manifest_of
from raydecode.runtime.executor import Executor, ray_executor
from raydecode.runtime.processes import ProcessExecutor, processes_for
from raydecode.runtime.worker import UnitSource, Worker
from raydecode.stats import Once, Progress, Report, Stats, Watch, add_counts, advise
from raydecode.storage.folder import Folder
from raydecode.storage.urls import Location


class Done(NamedTuple):
    """What a worker yields for a finished unit: the job's own result, and counts for progress."""

    result: Any
    stats: Stats
    videos: int
    errors: int


class Job(ABC):
    """One call's work on a folder. A subclass implements `work`, which calls `run_units`.

    Making one opens the manifest, and checks all that can be checked without writing.
    """

    def __init__(
        self, source: object, folder: Folder, options: ClusterOptions, watch: Watch, quiet: bool
    ) -> None:
        self.folder, self._watch, self._once = folder, watch, Once()
        self.manifest = manifest_of(source, options)
        self.executor = executor_for(options, self.manifest, folder.location, quiet)
        self.report = Report(str(folder))
        self.progress = Progress(0, 0, 0, 0, 0, 0)

    @abstractmethod
    def work(self) -> None:
        """Does what is left, and fills in the report. Raises `RunError` if nothing succeeded."""

    def run_units(
        self, make_worker: Callable[[], Worker], sources: Sequence[UnitSource], start: Progress
    ) -> Generator[Any]:
        """Runs the units of ``sources`` on the executor, and yields each one's result as it comes.

        Each is added to the report, and to the progress, which begins at ``start``.
        """
        report, left = self.report, start.units - start.units_done
        self._show(start)
        with closing(self.executor.run_units(make_worker, sources, left)) as results:
            for node, done in results:
                report.units_run += 1
                report.units_by_node[node] = report.units_by_node.get(node, 0) + 1
                add_counts(report.stats, done.stats)
                self.executor.publish(done.stats)
                advise(done.stats, self._once)
                self._show(self.progress.after_unit(done.videos, done.errors))
                yield done.result

    def _show(self, progress: Progress) -> None:
        self.progress = replace(progress, frames=self.report.stats.frames)
        if self._watch:
            self._watch(self.progress)


def run_job(
    kind: type[Job],
    source: object,
    place: Location,
    options: ClusterOptions,
    watch: Watch = None,
    quiet: bool = False,
) -> Report:
    """Makes a job of this ``kind`` over the manifest ``source``, runs it, and gives its report.

    Meanwhile no other job on this machine may use the folder at ``place``. ``watch`` is called with
    the progress after each unit. ``quiet`` hides Ray's logs.
    """
    began, folder = time.perf_counter(), Folder(place, options.storage_options)
    job = kind(source, folder, options, watch, quiet)
    with folder.claimed(), closing(job.executor):
        job.work()
    job.report.seconds = time.perf_counter() - began
    return job.report


def executor_for(
    options: ClusterOptions,
    manifest: Manifest,
    folder: str | None,
    quiet: bool,
    only_probes: bool = False,
) -> Executor:
    """This process if ``num_actors`` is 0, a few local ones for a small job, and otherwise Ray."""
    if options.num_actors == 0:
        return Executor(options)
    if count := processes_for(options, manifest, only_probes):
        return ProcessExecutor(options, count)
    return ray_executor(options, manifest, folder, quiet=quiet)
