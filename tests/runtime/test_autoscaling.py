"""Under Ray's real autoscaler, on a head with no CPUs, each job adds workers and uses them."""

import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from tests.support.cluster import HEAD_ID, READ_FRAMES, AutoscalingCluster, submit
from tests.support.command import command, wait_until
from tests.support.tables import keys_of

pytestmark = pytest.mark.own_cluster

SAMPLER = "tests.support.cluster:until_two_nodes"
VIDEOS = 300
EVERY_KEY = [(row, sample) for row in range(VIDEOS) for sample in range(3)]


@pytest.fixture
def seen_nodes(tmp_path, monkeypatch):
    (tmp_path / "nodes").mkdir()
    monkeypatch.setenv("SEEN_NODES", str(tmp_path / "nodes"))

    def count():
        nodes = {file.name for file in (tmp_path / "nodes").iterdir()}
        assert HEAD_ID not in nodes
        return len(nodes)

    return count


def test_a_submitted_extraction_grows_the_cluster_from_no_workers(copies, tmp_path, seen_nodes):
    copies(VIDEOS)
    out, flags = tmp_path / "out", ("--sample", SAMPLER, "--backend", "pyav", "--size", "16x16")
    with AutoscalingCluster(version=2) as cluster:
        result = submit(cluster, str(tmp_path / "videos"), str(out), {}, *flags)
        assert result.returncode == 0, result.stdout
        assert cluster.workers() >= seen_nodes() >= 2
    assert f"on {seen_nodes()} nodes" in result.stdout
    assert keys_of(pq.read_table(out)) == EVERY_KEY


@pytest.mark.parametrize(("version", "min_workers"), [(2, 0), (1, 1)])
def test_read_frames_grows_the_cluster(copies, tmp_path, seen_nodes, version, min_workers):
    copies(VIDEOS)
    script = [sys.executable, "-c", READ_FRAMES, tmp_path / "videos", tmp_path / "out", SAMPLER]
    with AutoscalingCluster(version, min_workers) as cluster:
        subprocess.run(script, env=cluster.environment, check=True)
        assert cluster.workers() >= seen_nodes() >= 2
    assert keys_of(pq.read_table(tmp_path / "out")) == EVERY_KEY


def test_an_index_build_gets_the_nodes_that_num_actors_needs(plain, web, tmp_path):
    url = web.put("a.mp4", plain)
    (tmp_path / "urls.txt").write_text("".join(f"{url}?n={n}\n" for n in range(900)))
    flags = ["--backend", "pyav", "--num-actors", 2, "--json"]
    web.proxy.delay(1)
    with (
        AutoscalingCluster(version=2, min_workers=1) as cluster,
        subprocess.Popen(
            command("index", tmp_path / "urls.txt", tmp_path / "index", *flags),
            env=cluster.environment,
            stdout=subprocess.PIPE,
        ) as job,
    ):
        try:
            wait_until(lambda: cluster.workers() == cluster.actors() == 2)
            web.proxy.delay(0.1)
            report = json.loads(job.communicate()[0])
        finally:
            job.kill()
    assert (report["videos"], report["errors"], len(report["units_by_node"])) == (900, 0, 2)
