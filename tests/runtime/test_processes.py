"""A small job runs on local processes, with the crash guard, and leaves the same folder."""

import json
import os
import signal
import subprocess

import psutil
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from raydecode.manifest import open_manifest
from raydecode.options.models import ExtractOptions
from raydecode.runtime import processes
from tests.support import sabotage
from tests.support.command import command, run, wait_until
from tests.support.tables import in_order

pytestmark = pytest.mark.slow
QUICK = {"backend": "pyav", "sample": "uniform:2"}


@pytest.fixture
def no_cluster(monkeypatch):
    monkeypatch.setattr(processes, "has_cluster", lambda: False)
    monkeypatch.setattr(processes, "usable_cores", lambda: 2)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def count_for(rows, **options):
    return processes.processes_for(ExtractOptions(**options), open_manifest(rows))


def test_only_a_small_job_that_places_no_actors_is_local(no_cluster, copies, monkeypatch):
    uris = copies(5)
    assert (count_for(uris), count_for(uris[:1] * 9), count_for(["s3://b/a.mp4"])) == (2, 1, 2)
    assert count_for(uris, num_actors=2) == count_for(uris, cpus_per_actor=1) == 0
    assert count_for(uris, device="cuda") == 0
    assert count_for([f"{number}.mp4" for number in range(600)]) == 0
    assert count_for([{"uri": "s3://b/a.tar", "offset": 0, "length": 1 << 30}]) == 0
    monkeypatch.setattr(processes, "has_cluster", lambda: True)
    assert count_for(uris) == 0


def test_a_cluster_is_found_where_ray_looks_for_one(tmp_path, monkeypatch):
    import ray
    from ray._common.utils import get_ray_address_file

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    for name in ("TMPDIR", "RAY_TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
        assert str(processes.address_file()) == get_ray_address_file(None)
    assert not processes.has_cluster()
    processes.address_file().parent.mkdir(parents=True)
    processes.address_file().write_text("127.0.0.1:1")
    assert processes.has_cluster()
    for address, is_named in (("local", False), ("auto", True)):
        monkeypatch.setenv("RAY_ADDRESS", address)
        assert processes.has_cluster() == is_named


def test_the_folder_is_that_of_one_process(no_cluster, copies, long_video, tmp_path):
    rows, options = [*copies(5), long_video, "gone.mp4"], QUICK | {"sample": "every:20"}
    found = []
    for name, where in (("local", {}), ("here", {"num_actors": 0})):
        report = rd.extract(rows, tmp_path / name, **options, **where)
        found.append((report.units, report.errors, in_order(pq.read_table(tmp_path / name))))
    assert found[0] == found[1]


def test_an_index_and_proxies_are_built(no_cluster, copies, tmp_path, monkeypatch):
    uris = copies(2)
    assert rd.build_index(uris, tmp_path / "index", backend="pyav").frames == 200
    assert rd.build_proxies(uris, tmp_path / "proxies", size=32).frames == 200


def test_a_video_that_crashes_or_hangs_fails_alone(no_cluster, plain, awkward_videos, tmp_path):
    rows = [plain, awkward_videos / sabotage.SEGFAULTS, awkward_videos / sabotage.HANGS]
    report = rd.extract(rows, tmp_path, sample=sabotage.poisoned, backend="pyav", hang_timeout=2)
    assert (report.samples, report.errors_by_kind) == (2, {"crashed": 1, "timed_out": 1})


def test_a_worker_that_is_killed_loses_nothing(no_cluster, copies, tmp_path):
    sampler = sabotage.KilledOnce(rd.Uniform(2), tmp_path, after=2)
    report = rd.extract(copies(6), tmp_path / "out", sample=sampler, backend="pyav")
    assert (sampler.has_struck, report.samples, report.errors) == (True, 12, 0)


class KillsItsWorker:
    def __call__(self, frames, rows):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_unit_that_keeps_killing_its_worker_stops_the_job(
    no_cluster, plain, tmp_path, monkeypatch
):
    monkeypatch.setattr(processes, "MOST_DEATHS", 1)
    with pytest.raises(rd.RunError, match=r"workers died on unit 0000-000000.*signal 9"):
        rd.extract([plain], tmp_path, transform=KillsItsWorker, **QUICK)


def test_a_samplers_error_reaches_the_caller(no_cluster, copies, tmp_path):
    with pytest.raises(KeyError, match="mine"):
        rd.extract(copies(3), tmp_path / "out", sample=lambda *_: {}["mine"], backend="pyav")


def chatty(timeline, rng):
    print("chosen")
    return [0]


def test_the_command_loads_no_ray_and_prints_only_its_result(plain, tmp_path):
    (tmp_path / "ray.py").write_text("raise SystemExit('Ray was loaded')")
    env = {"RAY_ADDRESS": "local", "PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    options = "--backend", "pyav", "--sample", f"{__name__}:chatty", "--json"
    assert json.loads(run("extract", plain, tmp_path / "out", *options, env=env).stdout)["frames"]


def test_the_workers_end_with_a_driver_that_is_killed(awkward_videos, tmp_path):
    options = "--backend", "pyav", "--sample", f"{__name__}:waiting"
    arguments = command("extract", awkward_videos / sabotage.HANGS, tmp_path / "out", *options)
    env = os.environ | {"RAY_ADDRESS": "local", "MARK": str(tmp_path / "mark")}
    with subprocess.Popen(arguments, env=env) as driver:
        wait_until((tmp_path / "mark").exists)
        (worker,) = psutil.Process(driver.pid).children()
        driver.kill()
    wait_until(lambda: has_ended(worker.pid), 30)


def waiting(timeline, rng):
    open(os.environ["MARK"], "w").close()
    wait_until(lambda: False)


class ForksAndDies:
    """Once, it leaves a process behind that holds all of its files open."""

    def __init__(self, mark):
        self.mark = mark

    def __call__(self, frames, rows):
        if not self.mark.exists():
            if not (forked := os.fork()):
                signal.pause()
            self.mark.write_text(str(forked))
            os.kill(os.getpid(), signal.SIGKILL)
        print("transformed")
        return frames


def test_what_a_transform_forks_ends_with_it_and_what_it_prints_is_shown(
    no_cluster, plain, tmp_path, capfd, monkeypatch
):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    options = {"transform": ForksAndDies, "transform_kwargs": {"mark": tmp_path / "mark"}}
    assert rd.extract([plain], tmp_path / "out", **options, **QUICK).samples == 2
    assert "transformed" in capfd.readouterr().err
    wait_until(lambda: has_ended(int((tmp_path / "mark").read_text())), 30)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
