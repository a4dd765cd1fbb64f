"""How many actors a job has on a given cluster, and what each reserves."""

import pytest

import raydecode as rd
from raydecode.options import validated
from raydecode.options.models import DatasetOptions
from raydecode.runtime.cluster import Capacity, reservation


def reserve(nodes, shares_cluster, autoscales=False, **given):
    capacity = Capacity(dict(zip("abc", nodes, strict=False)))
    options = validated(DatasetOptions, given)
    return reservation(options, capacity, autoscales=autoscales, shares_cluster=shares_cluster)


@pytest.mark.parametrize(
    ("nodes", "given", "shares_cluster", "expected"),
    [
        ([{"CPU": 2}], {}, True, (2, 0, 0)),
        ([{"CPU": 2}], {}, False, (2, 1, 0)),
        ([{"CPU": 2}], {"num_actors": 3}, False, (3, 0.5, 0)),
        ([{}, {"CPU": 8}, {"CPU": 8}], {}, True, (16, 0.25, 0)),
        ([{"CPU": 5}, {"CPU": 3}], {"cpus_per_actor": 2}, False, (3, 2, 0)),
        ([{"CPU": 16, "GPU": 2}, {"CPU": 64}], {"device": "cuda"}, False, (8, 1, 0.25)),
    ],
)
def test_the_pool_fits_the_cluster(nodes, given, shares_cluster, expected):
    found = reserve(nodes, shares_cluster, **given)
    assert (found.initial, found.cpus, found.gpus) == expected


@pytest.mark.parametrize("shares_cluster", [False, True])
def test_under_an_autoscaler_every_actor_asks_for_a_whole_cpu(shares_cluster):
    nodes = [{}, {"CPU": 8}]
    asked = reserve(nodes, shares_cluster, autoscales=True, num_actors=256)
    assert (asked.initial, asked.most, asked.cpus) == (256, 256, 1)
    unbounded = reserve(nodes, shares_cluster, autoscales=True)
    assert (unbounded.most, unbounded.cpus) == (None, 1)


def test_actors_on_several_nodes_reserve_something_so_that_ray_spreads_them():
    nodes = [{"CPU": 2}, {"CPU": 2}]
    asked = reserve(nodes, True, num_actors=4).arguments
    assert (asked["num_cpus"], asked["memory"]) == (0, 1)
    asked = reserve(nodes, True).arguments
    assert (asked["num_cpus"], *asked["resources"].values()) == (0, 0.5)


def test_a_pool_that_can_never_start_is_refused():
    with pytest.raises(rd.OptionError, match="no node has that many"):
        reserve([{"CPU": 2}], False, cpus_per_actor=4)
    with pytest.raises(rd.BackendError, match="the cluster has none"):
        reserve([{"CPU": 2}], False, device="cuda")
