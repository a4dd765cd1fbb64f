"""How many actors a job has, and what each reserves."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from raydecode.errors import BackendError, OptionError
from raydecode.options import ClusterOptions, JobOptions
from raydecode.pipeline.cluster import Capacity

GPUS_PER_ACTOR = 0.25
_ROOMY_CPUS = 8


@dataclass(frozen=True)
class Reservation:
    cpus: float
    gpus: float
    fitting: int
    """How many actors the cluster has room for now."""
    most: float
    """How many the pool may grow to."""
    can_grow: bool
    labels: dict[str, str]
    memory: int

    @property
    def arguments(self) -> dict[str, Any]:
        asked = {"num_cpus": self.cpus, "num_gpus": self.gpus, "label_selector": self.labels}
        return {**asked, "memory": self.memory} if self.memory else asked


def reservation(options: ClusterOptions, found: Capacity, *, shares_cluster: bool) -> Reservation:
    """``shares_cluster``: what consumes the frames needs CPUs too, and must never wait for them."""
    total = found.total("CPU")
    gpus = 0.0
    if isinstance(options, JobOptions):
        gpus = options.gpus_per_actor or (GPUS_PER_ACTOR if options.device == "cuda" else 0)
    cores = options.cpus_per_actor or 1
    fitting = sum(
        min(node.get("CPU", 0) // cores, _shares(node.get("GPU", 0), gpus) if gpus else math.inf)
        for node in found.nodes.values()
    )
    if not found.can_grow:
        if gpus and not found.total("GPU"):
            raise BackendError("the job asks for GPUs, but the cluster has none; use device cpu")
        if not fitting and cores > 1:
            raise OptionError(f"cpus_per_actor is {cores:g}, but no node has that many CPUs")

    count = options.num_actors or max(1, int(fitting))
    cpus = options.cpus_per_actor
    if cpus is None and found.can_grow:
        cpus = 1.0  # Only what is reserved makes an autoscaler add nodes.
    elif cpus is None and shares_cluster:
        # Reserving nothing, the actors still decode on every core, and everything else can run.
        cpus = min(0.25, total / count / 4) if total >= _ROOMY_CPUS else 0.0
    elif cpus is None:
        cpus = 1 / math.ceil(count / total)
    cpus = math.floor(cpus * 10_000) / 10_000  # Ray's precision.
    takes_its_share = cpus >= cores or gpus
    most = options.num_actors or (math.inf if takes_its_share else count)
    labels = {} if cpus else found.off_idle_nodes()
    # Ray spreads only actors that reserve something, and places the rest at random. A byte will do.
    memory = 0 if cpus or gpus or len(found.nodes) == 1 else 1
    return Reservation(cpus, gpus, count, most, found.can_grow, labels, memory)


def _shares(total: float, each: float) -> float:
    """A share can't span two GPUs."""
    return total * math.floor(1 / each + 1e-9)
