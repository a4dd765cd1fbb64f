"""A Ray cluster of several nodes on loopback. A process of its own keeps it, and ends it."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path


def paced(timeline, rng):
    """A sampler of three frames that counts its calls by node, and is slow until `hurry`."""
    calls = Path(os.environ["NODE_CALLS"])
    with calls.open("a") as file:
        file.write(".")
    if not calls.with_name("hurry").exists():
        time.sleep(0.4)
    return [0, 3, 5]


class Cluster:
    """A head with a dashboard and no CPUs. Each node that is added has one CPU."""

    def __init__(self, folder):
        self._folder = folder
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.environment = {**os.environ, "PATH": path, **token}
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
                nodes.append(cluster.add_node(num_cpus=1, **settings))
            else:
                cluster.remove_node(nodes.pop(0), allow_graceful=False)
            print("ANSWER", json.dumps(answer), flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _keep(Path(sys.argv[1]))
