"""Ray clusters of several nodes on loopback: one that a test changes, and one that autoscales."""

import json
import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.command import wait_until

ROOT = Path(__file__).parents[2]
HEAD_ID = "f" * 51 + "00000"

READ_FRAMES = """
import sys, pathlib, pyarrow as pa, pyarrow.parquet as pq, raydecode as rd
frames = rd.read_frames(sys.argv[1], sample=sys.argv[3], backend="pyav")
blocks = list(frames.iter_batches(batch_size=None, batch_format="pyarrow"))
pathlib.Path(sys.argv[2]).mkdir()
pq.write_table(pa.concat_tables(blocks), f"{sys.argv[2]}/all.parquet")
"""


def paced(timeline, rng):
    """A sampler of three frames that counts its calls by node, and is slow until `hurry`."""
    calls = Path(os.environ["NODE_CALLS"])
    with calls.open("a") as file:
        file.write(".")
    if not calls.with_name("hurry").exists():
        time.sleep(0.4)
    return [0, 3, 5]


def until_two_nodes(timeline, rng):
    """A sampler of three frames that notes its node, and is slow until two nodes have run it."""
    import ray

    nodes = Path(os.environ["SEEN_NODES"])
    (nodes / ray.get_runtime_context().get_node_id()).touch()
    if len(list(nodes.iterdir())) < 2:
        time.sleep(0.4)
    return [0, 3, 5]


class Cluster:
    """A head with a dashboard and no CPUs, kept by a process of its own. A node has one CPU."""

    def __init__(self, folder):
        self._folder = folder
        self.environment = _environment()
        self._keeper = subprocess.Popen(
            [sys.executable, "-m", __name__, folder],
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.environment["RAY_ADDRESS"], self.dashboard, self.metrics = self._ask("head")

    def add_node(self):
        self._ask("add")

    def lose_a_node(self):
        """Kills the oldest, without warning."""
        self._ask("lose")

    def slow_down(self):
        """Also forgets the calls so far."""
        for file in self._folder.iterdir():
            file.unlink()

    def hurry(self):
        (self._folder / "hurry").touch()

    def busy_nodes(self):
        """How many have called `paced` often enough to have ended a unit."""
        return sum(file.stat().st_size >= 4 for file in self._folder.iterdir())

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._keeper.communicate()

    def _ask(self, order):
        print(order, file=self._keeper.stdin, flush=True)
        answers = (line for line in self._keeper.stdout if line.startswith("ANSWER "))
        return json.loads(next(answers).removeprefix("ANSWER "))


class AutoscalingCluster:
    """Ray's own autoscaler on its fake provider: a head with no CPUs, and two workers of one.

    Ray's class of this name would run ``ray stop``, which ends every Ray on the machine.
    """

    def __init__(self, version, min_workers=0):
        self._folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # Socket paths are short.
        port, dashboard = _free_port(), _free_port()
        worker = {"resources": {"CPU": 1, "object_store_memory": 10**8}, "node_config": {}}
        config = {
            "cluster_name": "test",
            "max_workers": 2,
            "idle_timeout_minutes": 5,
            "provider": {
                "type": "external",
                "module": "tests.support.fake_nodes.Provider",
                "gcs_address": f"127.0.0.1:{port}",
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
                "launch_multiple": version == 2,
            },
            "auth": {},
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "worker": {**worker, "min_workers": min_workers, "max_workers": 2},
            },
            "upscaling_speed": 1.0,
            "docker": {},
            "file_mounts": {},
            "file_mounts_sync_continuously": False,
            **{name: [] for name in _EMPTY_SETTINGS},
        }
        (self._folder / "config.json").write_text(json.dumps(config))
        self.dashboard = f"http://127.0.0.1:{dashboard}"
        self.environment = _environment() | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
        fake = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        if version == 2:
            fake |= {"RAY_enable_autoscaler_v2": "1", "RAY_CLOUD_INSTANCE_ID": HEAD_ID}
        start = (
            f"ray start --head --block --num-cpus=0 --object-store-memory={10**8} --port={port} "
            f"--dashboard-port={dashboard} --dashboard-agent-listen-port={_free_port()} "
            f"--ray-client-server-port={_free_port()} --min-worker-port=0 --max-worker-port=0 "
            f"--temp-dir={self._folder} --autoscaling-config={self._folder}/config.json"
        )
        with (log := self._folder / "start.log").open("w") as file:
            self._head = psutil.Popen(
                start.split(), env=self.environment | fake, stdout=file, stderr=file
            )
        try:
            wait_until(lambda: "--block" in log.read_text() or self._head.poll() is not None)
            assert self._head.poll() is None, log.read_text()
            wait_until(lambda: self.workers() == min_workers)
        except BaseException:
            self.__exit__()
            raise

    def workers(self):
        return self._count("raylet") - 1

    def actors(self):
        return self._count("ray::MapWorker")

    def __enter__(self):
        return self

    def __exit__(self, *details):
        family = [self._head, *self._head.children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._head.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _count(self, program):
        count = 0
        for process in self._head.children(recursive=True):
            with suppress(psutil.Error, IndexError):
                count += os.path.basename(process.cmdline()[0]).startswith(program)
        return count


_EMPTY_SETTINGS = (
    *("cluster_synced_files", "rsync_exclude", "rsync_filter", "initialization_commands"),
    *("setup_commands", "head_setup_commands", "worker_setup_commands"),
    *("head_start_ray_commands", "worker_start_ray_commands"),
)


def submit(cluster, manifest, output, variables, *flags):
    """Runs the manual's command for an image that already has raydecode."""
    manual = (ROOT / "docs/clusters.md").read_text().replace("\\\n", "")
    (line,) = re.findall(r"^ray job submit .*--working-dir .*jobs/extract.py.*$", manual, re.M)
    line = line.replace("http://HEAD:8265", cluster.dashboard)
    line = line.replace("s3://bucket/manifest/", manifest).replace("s3://bucket/frames/", output)
    words = [*shlex.split(line), *flags]
    words[3:3] = ["--runtime-env-json", json.dumps({"env_vars": variables})]
    environment = cluster.environment | {"RAY_ADDRESS": cluster.dashboard}
    output = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(words, env=environment, cwd=ROOT, **output)


def _environment():
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    return {**os.environ, "PATH": path, **token}


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _keep(folder):
    from ray import cluster_utils

    cluster, nodes = cluster_utils.Cluster(), []
    small = {"object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
    try:
        for order in map(str.strip, sys.stdin):
            settings, answer = {**small, "dashboard_agent_listen_port": _free_port()}, None
            if order == "head":
                ports = {"dashboard_port": _free_port(), "metrics_export_port": _free_port()}
                settings["_system_config"] = {
                    "health_check_period_ms": 1000,
                    "metrics_report_interval_ms": 1000,
                }
                cluster.add_node(num_cpus=0, include_dashboard=True, **ports, **settings)
                answer = [cluster.address, *(f"http://127.0.0.1:{n}" for n in ports.values())]
            elif order == "add":
                os.environ["NODE_CALLS"] = str(folder / secrets.token_hex(4))
                # A node that joins would delete a shared working directory, and unpack it again.
                settings["runtime_env_dir_name"] = f"runtime-{secrets.token_hex(4)}"
                nodes.append(cluster.add_node(num_cpus=1, **settings))
            else:
                cluster.remove_node(nodes.pop(0), allow_graceful=False)
            print("ANSWER", json.dumps(answer), flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _keep(Path(sys.argv[1]))
