"""Ray would restart a dying actor for ever. Every job gives up, or finds the video to blame."""

import os
import signal
import sys
import time
from functools import partial

import pyarrow as pa
import pytest
import ray

import raydecode as rd
from raydecode.jobs import index
from raydecode.options.models import JobOptions
from raydecode.reader.requests import WorkUnit
from raydecode.runtime import ray_data
from raydecode.runtime.executor import RayExecutor
from tests.support.command import wait_until

pytestmark = pytest.mark.usefixtures("ray_cluster")


def kill_the_actor(*given):
    """Even from the child process in which a video is isolated."""
    os.kill(os.getppid() if sys.argv[0] == "-c" else os.getpid(), signal.SIGKILL)
    os._exit(1)


@pytest.mark.parametrize("job", ["extract", "read_frames"])
def test_a_unit_that_keeps_killing_its_actor_stops_the_job(plain, tmp_path, monkeypatch, job):
    monkeypatch.setattr(ray_data, "MOST_DEATHS", 2)
    options = {"sample": f"{__name__}:kill_the_actor", "backend": "pyav", "num_actors": 1}
    jobs = {
        "extract": lambda: rd.extract([plain], tmp_path, **options),
        "read_frames": lambda: rd.read_frames([plain], **options).materialize(),
    }
    with pytest.raises(rd.RunError, match="2 actors died on unit 0000-000000"):
        jobs[job]()


def test_actors_that_keep_dying_as_they_start_stop_the_job(monkeypatch):
    monkeypatch.setattr(ray_data, "MOST_DEATHS", 2)
    executor = RayExecutor(JobOptions(backend="pyav"), ())
    sources = [lambda: iter([WorkUnit(pa.table({"row_id": [0]}))])]
    with pytest.raises(rd.RunError, match="keep dying as they start"):
        list(executor.run_units(partial(os._exit, 1), sources, 1))


def unlucky_worker(tally, failures):
    with tally.open("a") as file:
        file.write(f"{os.getpid()}\n")
    if len(tally.read_text().split()) <= failures:
        raise FileNotFoundError("the working folder is gone")
    return lambda unit, protection: iter(["done"])


@pytest.mark.parametrize("failures", [1, 3])
def test_an_actor_that_cant_start_is_tried_in_new_processes_and_then_names_the_cause(
    tmp_path, failures
):
    executor, tally = RayExecutor(JobOptions(backend="pyav"), ()), tmp_path / "starts"
    sources = [lambda: iter([WorkUnit(pa.table({"row_id": [0]}))])]
    results = executor.run_units(partial(unlucky_worker, tally, failures), sources, 1)
    if failures == 1:
        assert [result for _, result in results] == ["done"]
    else:
        with pytest.raises(rd.RunError, match=r"3 tries.*FileNotFoundError: the working folder"):
            list(results)
    assert len(set(tally.read_text().split())) == min(failures + 1, 3)


class GreedyIndexer(index._Indexer):
    def _index(self, task):
        if task.video.uri.endswith("000.mp4"):
            raise MemoryError
        return super()._index(task)


def test_a_video_that_exhausts_memory_while_it_is_indexed_fails_alone(
    copies, tmp_path, monkeypatch
):
    monkeypatch.setattr(index, "_Indexer", GreedyIndexer)
    report = rd.build_index(copies(4), tmp_path / "index", backend="pyav", num_actors=1)
    assert (report.frames, report.errors_by_kind) == (300, {"crashed": 1})
    assert "000.mp4: decoding it ran out of memory" in report.first_error


def test_a_job_that_stops_early_leaves_no_actor_behind(copies, tmp_path):
    def stuck_unless_first(frames, rows):
        if rows["row_id"][0].as_py():
            time.sleep(100)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        rd.extract(copies(2), tmp_path / "out", transform=stuck_unless_first, backend="pyav")
    assert "in stuck_unless_first" in caught.value.__notes__[-1]
    wait_until(lambda: ray.available_resources().get("CPU") == 2, 30)
