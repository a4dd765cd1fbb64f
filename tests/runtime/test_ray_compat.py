"""What `_ray_compat` assumes of Ray. test_autoscaling.py and test_epochs.py cover the rest."""

import re
from pathlib import Path

import pytest
import ray

import raydecode
from raydecode.runtime import _ray_compat, cluster
from tests.support.command import wait_until


def test_no_other_module_uses_rays_private_names():
    private = re.compile(r"\bray(\.\w+)*\._|ray\.experimental|ray\.autoscaler")
    files = Path(raydecode.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["_ray_compat.py"]


def test_a_local_cluster_has_a_monitor_but_no_autoscaler(ray_cluster):
    status = wait_until(lambda: _ray_compat.internal_kv._internal_kv_get("__autoscaling_status"))
    assert b"node_type_mapping" in status
    assert not _ray_compat.has_autoscaler()


@pytest.mark.parametrize("flag", ["", "--no-monitor"])
def test_kuberay_autoscales_if_it_replaces_the_monitor(monkeypatch, flag):
    monkeypatch.setenv("KUBERAY_GEN_RAY_START_CMD", f"ray start --head --block {flag}")
    assert _ray_compat.has_autoscaler() == bool(flag)


def test_ray_client_is_refused_with_what_to_do_instead(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:1")
    with pytest.raises(raydecode.RunError, match=r"Ray Client.*ray job submit"):
        cluster.connect()
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.setattr(ray.util.client.ray, "is_connected", lambda: True)
    with pytest.raises(raydecode.RunError, match="Ray Client"):
        cluster.connect()


def test_a_counter_counts_until_it_is_forgotten(ray_cluster):
    assert [_ray_compat.increment("a") for _ in range(2)] == [1, 2]
    _ray_compat.forget("a")
    assert _ray_compat.increment("a") == 1


def test_a_keys_first_value_stays(ray_cluster):
    assert [_ray_compat.first_value("b", value) for value in "xy"] == ["x", "x"]


def test_every_node_has_one_of_a_per_node_resource(ray_cluster):
    def task(amount):
        resources = {_ray_compat.per_node_resource("test"): amount}
        return ray.remote(num_cpus=0, resources=resources)(lambda: "ran").remote()

    too_much, enough = task(2), task(1)
    assert ray.get(enough, timeout=60) == "ran"
    assert not ray.wait([too_much], timeout=0)[0]
    ray.cancel(too_much)
