"""A real head with no CPUs and two more nodes on loopback, through ``ray job submit``."""

import json
import os
import re
import subprocess
import sys
import urllib.request

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.cluster import READ_FRAMES, Cluster, submit
from tests.support.command import run, wait_until
from tests.support.tables import in_order, keys_of, numbers

pytestmark = pytest.mark.own_cluster

PACED = ["--sample", "tests.support.cluster:paced", "--backend", "pyav"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("calls")) as cluster:
        cluster.add_node()
        cluster.add_node()
        yield cluster


def metrics_of(cluster):
    token = {"Authorization": f"Bearer {cluster.environment['RAY_AUTH_TOKEN']}"}
    request = urllib.request.Request(f"{cluster.metrics}/metrics", headers=token)
    with urllib.request.urlopen(request, timeout=30) as reply:
        return reply.read().decode()


def test_the_manuals_command_decodes_on_both_nodes_from_s3_to_s3(cluster, s3, plain):
    for number in range(40):
        s3.put(f"videos/{number}.mp4", plain)
    rows = "".join(f"../videos/{number}.mp4\n" for number in range(40))
    s3.put("manifest/a.csv", f"uri\n{rows}".encode())
    s3.proxy.delay(0.1)  # The job must outlast the second actor's start.
    result = submit(cluster, s3.url("manifest/"), s3.url("frames/"), s3.environment)
    assert result.returncode == 0, result.stdout
    assert "on 2 nodes" in result.stdout
    parts = [pq.read_table(pa.py_buffer(s3.get(key))) for key in s3.keys("frames/part-")]
    table = in_order(pa.concat_tables(parts))
    assert numbers(table) == [6, 18, 31, 43, 56, 68, 81, 93] * 40
    assert table["frame"].type.shape == [224, 224, 3]
    wait_until(lambda: re.search(r"raydecode_frames\S* 320", metrics_of(cluster)), 20)


def test_a_failed_job_has_a_failed_status_and_ends_on_its_cause(cluster, s3):
    result = submit(cluster, s3.url("absent.csv"), s3.url("frames/"), s3.environment)
    assert result.returncode != 0
    assert re.search(r"Job '\w+' failed", result.stdout)
    assert re.search(r"Error: .*absent\.csv", result.stdout.strip().splitlines()[-1]), result.stdout


def test_a_path_that_workers_cant_see_is_refused_with_the_remedy(cluster, plain, tmp_path):
    # This path exists only for a process that was given this file descriptor.
    with open(plain, "rb") as file:
        os.dup2(file.fileno(), 777)
        (tmp_path / "a.txt").write_text("/proc/self/fd/777\n")
        arguments = ["extract", tmp_path / "a.txt", tmp_path / "out"]
        result = run(*arguments, env=cluster.environment, pass_fds=[777])
        os.close(777)
    assert result.returncode == 1
    assert "can't see it. Put it in object storage" in result.stderr.splitlines()[-1]


def test_doctor_checks_every_node(cluster):
    result = run("doctor", "--cluster", "--json", env=cluster.environment)
    findings = json.loads(result.stdout)
    assert (findings["healthy"], len(findings["nodes"])) == (True, 3)


@pytest.mark.parametrize("job", ["extract", "read_frames"])
def test_a_job_that_loses_a_node_and_gains_one_ends_with_every_row_once(
    cluster, copies, tmp_path, job
):
    copies(240)
    cluster.slow_down()
    videos, out = tmp_path / "videos", tmp_path / "out"
    extract = ["-m", "raydecode", "extract", videos, out, *PACED, "--json"]
    arguments = extract if job == "extract" else ["-c", READ_FRAMES, videos, out, PACED[1]]
    with subprocess.Popen(
        [sys.executable, *arguments], env=cluster.environment, stdout=subprocess.PIPE
    ) as process:
        try:
            wait_until(lambda: cluster.busy_nodes() == 2)
            cluster.lose_a_node()
            assert process.poll() is None
            cluster.add_node()
            wait_until(lambda: cluster.busy_nodes() == 3)
            cluster.hurry()
            printed = process.communicate()[0]
        finally:
            process.kill()
    assert process.returncode == 0
    table = in_order(pq.read_table(out))
    assert keys_of(table) == [(row, sample) for row in range(240) for sample in range(3)]
    assert table["frame_index"].to_pylist() == [0, 3, 5] * 240
    if job == "extract":
        report = json.loads(printed)
        assert (report["errors"], len(report["units_by_node"])) == (0, 3)
