"""Kills, a full disk and an outage. RAYDECODE_TEST_KILLS=20 runs the long version."""

import contextlib
import json
import os
import random
import subprocess
import time

import psutil
import pyarrow.parquet as pq
import pytest

import raydecode as rd
from tests.support import sabotage
from tests.support.command import command, run, wait_until
from tests.support.tables import collected, in_order, keys_of, numbers

KILLS = int(os.environ.get("RAYDECODE_TEST_KILLS", "3"))
SLOW = ["--sample", "tests.support.sabotage:slow", "--backend", "pyav"]
VIDEOS = 36


def every_key(videos=VIDEOS):
    return [(row, sample) for row in range(videos) for sample in range(3)]


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def is_actor(process):
    with contextlib.suppress(psutil.Error):
        return "".join(process.cmdline()).startswith("ray::MapWorker")


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_run_killed_at_any_point_ends_with_every_row_once(copies, tmp_path, ray_cluster, seed):
    rng, victim, out = random.Random(seed), ("driver", "worker", "all")[seed % 3], tmp_path / "out"
    copies(VIDEOS)
    arguments = ["extract", tmp_path / "videos", out, *SLOW, "--json"]
    # A driver dies on a cluster that lives on. The others start their own, to own its processes.
    environment = {**os.environ, **(ray_cluster if victim == "driver" else {})}
    on_ray = command(*arguments, "--num-actors", 2)
    job = psutil.Popen(on_ray, env=environment, stderr=subprocess.DEVNULL)
    try:
        files = rng.randint(2 if victim == "worker" else 1, 17)
        wait_until(lambda: sum(len(names) for *_, names in os.walk(out)) >= files)
        time.sleep(rng.random() / 10)
        family = job.children(recursive=True)
        if victim == "worker":
            actors = wait_until(lambda: [*filter(is_actor, job.children(recursive=True))])
            kill([rng.choice(actors)])
            assert job.wait() == 0
        else:
            kill([job, *family] if victim == "all" else [job])
    finally:
        kill([*job.children(recursive=True), job] if job.poll() is None else [])
        job.wait()

    for part in out.glob("*.parquet"):
        assert len(pq.read_table(part))
    done = len(list(out.glob("_done/*")))
    record = out / "_run.json"
    plan = json.loads(record.read_text())["plan"] if record.exists() else None
    if plan and done == plan["units"]:
        assert rd.read_extracted(out).count() == 3 * VIDEOS
    else:
        with pytest.raises(rd.RunError, match=r"is incomplete|holds no extraction"):
            rd.read_extracted(out)
    result = run(*arguments, "--num-actors", rng.randint(1, 3), env=ray_cluster)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["units_run"] <= report["units"] - done
    assert report["errors"] == 0
    table = in_order(pq.read_table(out))
    assert keys_of(table) == every_key()
    assert table["frame_index"].to_pylist() == [0, 3, 5] * VIDEOS


def test_a_full_disk_stops_the_run_and_the_same_call_finishes_it(copies, tmp_path, ray_cluster):
    uris, out, flag = copies(16), tmp_path / "out", tmp_path / "full"
    flag.touch()
    options = {"sample": sabotage.DiskFills(flag), "backend": "pyav", "num_actors": 1}
    with pytest.raises(rd.StorageError, match="can't write: File too large"):
        rd.extract(uris, out, **options)
    with pytest.raises(rd.RunError, match=r"incomplete: \d+ of its 16 units"):
        rd.read_extracted(out)
    assert 0 < len(pq.read_table(out)) < 48
    flag.unlink()
    report = rd.extract(uris, out, **options)
    assert 0 < report.units_run < report.units
    assert keys_of(pq.read_table(out)) == every_key(16)


def test_on_s3_an_outage_blames_no_video_and_two_runs_at_once_finish_it(plain, s3, ray_cluster):
    secret = "never-shown-secret"
    for number in range(16):
        s3.put(f"videos/{number}.mp4", plain)
    settings = json.dumps(
        s3.options
        | {"secret": s3.options["secret"] if os.getenv("RAYDECODE_TEST_MINIO") else secret}
    )
    arguments = ["extract", s3.url("videos"), s3.url("out"), *SLOW, "--storage-options", settings]
    s3.proxy.outage(after=8, path=".mp4")
    result = run(
        *arguments, "--num-actors", 1, env={**ray_cluster, "RAYDECODE_STORAGE_PATIENCE": "1"}
    )
    assert result.returncode == 1
    assert "storage is still failing" in result.stderr.splitlines()[-1]
    assert not s3.keys("out/_errors")
    assert secret not in result.stderr + s3.get("out/_run.json").decode()

    s3.proxy.heal()
    for kind in ("throttle", "reset", "short"):
        s3.proxy.fail(kind, every=20)
    twice = command(*arguments, "--num-actors", 1)
    jobs = [
        subprocess.Popen(
            twice, env={**os.environ, **ray_cluster, "RAYDECODE_STORAGE_PATIENCE": "8"}
        )
        for _ in range(2)
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    assert s3.proxy.traffic().faults
    s3.proxy.heal()
    table = in_order(collected(rd.read_extracted(s3.url("out"), storage_options=s3.options)))
    assert (keys_of(table), numbers(table)) == (every_key(16), [0, 3, 5] * 16)
    assert len(s3.keys("out/part-")) == json.loads(s3.get("out/_run.json"))["totals"]["parts"]
