"""A real head with no CPUs and two more nodes on loopback, through ``ray job submit``."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.command import run, wait_until
from tests.support.tables import in_order, keys_of, numbers

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
SLOW = ["--sample", "tests.support.sabotage:slow", "--backend", "pyav"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def get(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5) as reply:
        return reply.read().decode()
    return ""


class Cluster:
    def __init__(self, folder):
        self.address, self.dashboard = f"127.0.0.1:{free_port()}", free_port()
        self.nodes, self.metrics = [], []
        self.folder = folder
        self.environment = {
            **os.environ,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_MODE": "disabled",
        }

    def start_head(self):
        port = self.address.partition(":")[2]
        flags = ["--head", "--port", port, "--dashboard-port", self.dashboard, "--num-cpus", 0]
        self._start(*flags, "--temp-dir", self.folder, "--ray-client-server-port", free_port())
        wait_until(lambda: get(f"http://127.0.0.1:{self.dashboard}/api/version"))

    def add_node(self):
        return self._start("--address", self.address, "--num-cpus", 1)

    def _start(self, *flags):
        self.metrics.append(free_port())
        flags += (
            "--dashboard-agent-listen-port",
            free_port(),
            "--metrics-export-port",
            self.metrics[-1],
        )
        flags += ("--min-worker-port", 0, "--max-worker-port", 0, "--object-store-memory", 10**8)
        arguments = [BIN / "ray", "start", "--block", "--node-ip-address", "127.0.0.1", *flags]
        node = psutil.Popen([*map(str, arguments)], env=self.environment, stdout=subprocess.DEVNULL)
        self.nodes.append(node)
        wait_until(lambda: any(child.name() == "raylet" for child in node.children()))
        return node

    def lose(self, node):
        self.nodes.remove(node)
        for process in [node, *node.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()

    def submit(self, manifest, output, *more, variables=None):
        """The manual's command for an image that already has raydecode."""
        manual = (ROOT / "docs/clusters.md").read_text().replace("\\\n", "")
        (line,) = re.findall(r"^ray job submit .*--working-dir .*jobs/extract.py.*$", manual, re.M)
        line = line.replace("HEAD:8265", f"127.0.0.1:{self.dashboard}")
        line = line.replace("s3://bucket/manifest/", manifest).replace(
            "s3://bucket/frames/", output
        )
        words = shlex.split(line)
        words[3:3] = ["--runtime-env-json", json.dumps({"env_vars": variables or {}})]
        environment = {k: v for k, v in self.environment.items() if k != "RAY_ADDRESS"}
        return subprocess.run(
            [*words, *more],
            env=environment,
            cwd=ROOT,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )


@pytest.fixture(scope="module")
def cluster():
    # Ray's sockets lie under this folder, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(folder)
        try:
            cluster.start_head()
            cluster.add_node()
            cluster.add_node()
            yield cluster
        finally:
            for node in reversed(cluster.nodes[:]):
                cluster.lose(node)


def test_the_manuals_command_decodes_on_both_nodes_from_s3_to_s3(cluster, s3, plain):
    for number in range(40):
        s3.put(f"videos/{number}.mp4", plain)
    rows = "".join(f"../videos/{number}.mp4\n" for number in range(40))
    s3.put("manifest/a.csv", f"uri\n{rows}".encode())
    s3.proxy.delay(0.1)  # The job must outlast the second actor's start.
    result = cluster.submit(s3.url("manifest/"), s3.url("frames/"), variables=s3.environment)
    assert result.returncode == 0, result.stdout
    assert "on 2 nodes" in result.stdout
    parts = [pq.read_table(pa.py_buffer(s3.get(key))) for key in s3.keys("frames/part-")]
    table = in_order(pa.concat_tables(parts))
    assert numbers(table) == [6, 18, 31, 43, 56, 68, 81, 93] * 40
    assert table["frame"].type.shape == [224, 224, 3]
    pages = [f"http://127.0.0.1:{port}/metrics" for port in cluster.metrics]
    wait_until(lambda: any("raydecode_packets" in get(page) for page in pages), 30)


def test_a_failed_job_has_a_failed_status_and_ends_on_its_cause(cluster, s3):
    result = cluster.submit(s3.url("absent.csv"), s3.url("frames/"), variables=s3.environment)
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


READ_FRAMES = """
import sys, pathlib, pyarrow as pa, pyarrow.parquet as pq, raydecode as rd
from tests.support.sabotage import slow
out, blocks = pathlib.Path(sys.argv[2]), []
frames = rd.read_frames(sys.argv[1], sample=slow, backend="pyav")
for block in frames.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
    (out / "_done").mkdir(parents=True, exist_ok=True)
    (out / f"_done/{len(blocks)}").touch()
    blocks.append(block)
pq.write_table(pa.concat_tables(blocks), out / "all.parquet")
"""


@pytest.mark.parametrize("job", ["extract", "read_frames"])
def test_a_job_that_loses_a_node_and_gains_one_ends_with_every_row_once(
    cluster, copies, tmp_path, job
):
    copies(240)
    videos, out = tmp_path / "videos", tmp_path / "out"
    extract = ["-m", "raydecode", "extract", videos, out, *SLOW, "--json"]
    arguments = extract if job == "extract" else ["-c", READ_FRAMES, videos, out]
    with subprocess.Popen(
        [sys.executable, *arguments], env=cluster.environment, stdout=subprocess.PIPE
    ) as process:
        try:
            wait_until(lambda: len(list(out.glob("_done/*"))) >= 4)
            cluster.lose(cluster.nodes[1])
            assert process.poll() is None
            cluster.add_node()
            printed = process.communicate()[0]
        finally:
            process.kill()
    assert process.returncode == 0
    table = in_order(pq.read_table(out))
    assert keys_of(table) == [(row, sample) for row in range(240) for sample in range(3)]
    assert numbers(table) == [0, 3, 5] * 240
    if job == "extract":
        report = json.loads(printed)
        assert (report["errors"], len(report["units_by_node"])) == (0, 3)
