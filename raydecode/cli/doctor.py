"""``raydecode doctor``: checks here or on every node, folded into one screen."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from raydecode.pipeline.health import VERSIONED, Check, run_checks
from raydecode.storage.urls import StorageOptions

HERE = "this machine"
_NODE_SECONDS = 300
_NAMED_NODES = 2


@dataclass(frozen=True)
class Findings:
    nodes: dict[str, list[Check]]

    @property
    def differing(self) -> list[str]:
        """What is installed in more than one version."""
        return [
            name
            for name in VERSIONED
            if len({check.detail for check in self._results(name) if check.status == "ok"}) > 1
        ]

    @property
    def is_healthy(self) -> bool:
        failed = any(check.status == "failed" for checks in self.nodes.values() for check in checks)
        return not failed and not self.differing

    def to_dict(self) -> dict[str, Any]:
        nodes = {node: [asdict(check) for check in checks] for node, checks in self.nodes.items()}
        return {"healthy": self.is_healthy, "differing": self.differing, "nodes": nodes}

    def lines(self) -> list[str]:
        """Nodes with the same result share a line."""
        lines = []
        for name in dict.fromkeys(check.name for checks in self.nodes.values() for check in checks):
            results = self._results(name)
            differs = name in self.differing
            for check, nodes in results.items():
                status = "differs" if differs and check.status == "ok" else check.status
                where = "" if len(nodes) == len(self.nodes) else f", on {_listed(nodes)}"
                lines.append(f"{status:8}{name:11}{check.detail}{where}")
                if check.fix:
                    lines.append(f"{'':8}{'fix':11}{check.fix}")
            if differs:
                lines.append(f"{'':8}{'fix':11}use one image or runtime environment on every node")
        where = HERE if HERE in self.nodes else f"all {len(self.nodes)} of the cluster's nodes"
        return [*lines, f"All is well on {where}." if self.is_healthy else "Some checks failed."]

    def _results(self, name: str) -> dict[Check, list[str]]:
        results: dict[Check, list[str]] = {}
        for node, checks in self.nodes.items():
            for check in checks:
                if check.name == name:
                    results.setdefault(check, []).append(node)
        return results


def examine(
    url: str | None, storage_options: StorageOptions | None, *, on_cluster: bool, quiet: bool
) -> Findings:
    if not on_cluster:
        return Findings({HERE: run_checks(url, storage_options)})
    import ray

    from raydecode.pipeline import cluster

    cluster.connect(quiet=quiet)
    nodes = {}
    for node, reference in cluster.on_every_node(_on_a_node, url, storage_options).items():
        try:
            nodes[node] = ray.get(reference, timeout=_NODE_SECONDS)
        except ray.exceptions.RayError as error:
            cause = str(getattr(error, "cause", None) or error).strip().splitlines()[-1]
            fix = "install raydecode there, or submit with a runtime environment that does"
            nodes[node] = [Check("raydecode", "failed", cause, fix)]
    return Findings(nodes)


def _on_a_node(url: str | None, storage_options: StorageOptions | None) -> list[Check]:
    """In a new process: Ray hides the GPUs from a task that reserves none."""
    import os

    from raydecode.errors import VideoError
    from raydecode.pipeline.isolation import Isolated

    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    with Isolated(lambda: lambda: iter(run_checks(url, storage_options)), _NODE_SECONDS) as checks:
        try:
            return list(checks())
        except VideoError as error:
            return [
                Check("codecs", "failed", error.cause, "reinstall torch, TorchCodec and FFmpeg")
            ]


def _listed(nodes: list[str]) -> str:
    more = f" and {len(nodes) - _NAMED_NODES} more" if len(nodes) > _NAMED_NODES else ""
    return ", ".join(nodes[:_NAMED_NODES]) + more
