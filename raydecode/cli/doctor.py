"""``raydecode doctor``: checks an installation by using it, here or on every node."""

import importlib
import os
import platform
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from raydecode.errors import RaydecodeError, VideoError
from raydecode.options.models import Backend
from raydecode.storage.filesystems import filesystem
from raydecode.storage.urls import StorageOptions, redact
from raydecode.version import __version__

Status = Literal["ok", "note", "failed"]

VERSIONED = ("python", "raydecode", "ray", "torch", "torchcodec", "ffmpeg", "pyav", "pyarrow")
_LEVELS_OFF = 12
"""How far a lossy codec's picture may be, on average, from what was encoded."""


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    fix: str | None = None


def run_checks(url: str | None, storage_options: StorageOptions | None) -> list[Check]:
    reinstall = "reinstall it: pip install --force-reinstall {}".format
    checks = [
        Check("python", "ok", platform.python_version()),
        Check("raydecode", "ok", __version__),
        _tried("ray", partial(_version, "ray"), reinstall("'ray[data]'")),
        _tried("pyarrow", partial(_version, "pyarrow"), reinstall("pyarrow")),
        _tried("torch", _torch, reinstall("torch")),
        _tried("pyav", _pyav, reinstall("av")),
    ]
    checks.append(torchcodec := _tried("torchcodec", _torchcodec, None))
    if torchcodec.status == "ok":
        checks.append(_tried("ffmpeg", _ffmpeg, "install FFmpeg with the system's packages"))
    backend: Backend = "torchcodec" if torchcodec.status == "ok" else "pyav"
    checks.append(_tried("codecs", partial(_codecs, backend), "install a fuller build of FFmpeg"))
    checks.append(_nvdec())
    if url:
        fix = "check the URL, and the credentials: AWS_* variables or --storage-options"
        checks.append(_tried("storage", partial(_storage, url, storage_options), fix))
    return checks


def _tried(name: str, check: Callable[[], str], fix: str | None) -> Check:
    try:
        return Check(name, "ok", check())
    except Exception as error:
        kind = "" if isinstance(error, RaydecodeError) else f"{type(error).__name__}: "
        cause, _, remedy = redact(f"{kind}{error}".strip().partition("\n")[0]).partition("; ")
        return Check(name, "failed", cause, remedy or fix)


def _version(module: str) -> str:
    return str(importlib.import_module(module).__version__)


def _torch() -> str:
    import torch

    torch.nn.functional.interpolate(torch.ones(1, 3, 8, 8), (4, 4), mode="bilinear", antialias=True)
    return _version("torch")


def _pyav() -> str:
    import av

    return f"{av.__version__}, with FFmpeg {av.ffmpeg_version_info}"


def _torchcodec() -> str:
    from raydecode.video.decode import backends

    backends.choose("torchcodec")
    return _version("torchcodec")


def _ffmpeg() -> str:
    from raydecode.video.decode.backends import torchcodec_decoder

    return torchcodec_decoder.ffmpeg_version()


def _codecs(backend: Backend, device: Literal["cpu", "cuda"] = "cpu") -> str:
    from raydecode.reader.frame_reader import FrameReader
    from raydecode.video import synthetic

    shape, names = (256, 256), list(synthetic.ENCODERS)
    with (
        tempfile.TemporaryDirectory() as folder,
        FrameReader(backend=backend, device=device) as reader,
    ):
        for name, encoder in synthetic.ENCODERS.items():
            (path := Path(folder, f"{name}.mp4")).write_bytes(synthetic.encoded(encoder, 6, shape))
            fallbacks = reader.stats.cpu_fallbacks
            frame = reader.get_frames_at(path, [4])[0].cpu().numpy().astype(int)
            if abs(frame - synthetic.picture(4, shape)).mean() > _LEVELS_OFF:
                raise RaydecodeError(f"{name} decodes to the wrong picture")
            if reader.stats.cpu_fallbacks > fallbacks:
                names.remove(name)
    return f"{', '.join(names)} decode with {backend if device == 'cpu' else 'NVDEC'}"


def _nvdec() -> Check:
    torch = sys.modules.get("torch")
    if not Path("/dev/nvidiactl").exists() and not (torch and torch.cuda.is_available()):
        return Check("nvdec", "note", "there is no NVIDIA GPU here; only device cuda needs one")
    return _tried("nvdec", partial(_codecs, "torchcodec", "cuda"), "check `nvidia-smi`")


def _storage(url: str, storage_options: StorageOptions | None) -> str:
    """Reads the first bytes of the URL, or of a file under it."""
    from raydecode.stats import Stats
    from raydecode.storage import Storage, VideoRef, retry
    from raydecode.storage.folder import Folder

    def read(uri: str) -> str:
        source = Storage(storage_options).open(VideoRef(uri), Stats())
        source.read(0, 1)
        source.close()
        return f"read from {redact(uri)}"

    os.environ.setdefault(retry.DEADLINE_VARIABLE, "2")  # This process only makes checks.
    folder = Folder(url, storage_options)
    store, path = filesystem(url, storage_options, own_retries=True)
    try:
        return read(folder.location)
    except VideoError as error:
        if folder.location.startswith("http") or not store.isdir(path):
            raise error.of(folder) from None
    files = [name for name, size in folder.sizes().items() if size]
    return read(f"{folder.location}/{files[0]}") if files else f"listed {folder}"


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

    from raydecode.runtime import cluster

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
    from raydecode.runtime.guard import Isolated

    if not os.environ.get("CUDA_VISIBLE_DEVICES"):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    isolated = Isolated(lambda: lambda: iter(run_checks(url, storage_options)), _NODE_SECONDS)
    with closing(isolated) as checks:
        try:
            return list(checks())
        except VideoError as error:
            fix = "reinstall torch, TorchCodec and FFmpeg"
            return [Check("codecs", "failed", error.cause, fix)]


def _listed(nodes: list[str]) -> str:
    more = f" and {len(nodes) - _NAMED_NODES} more" if len(nodes) > _NAMED_NODES else ""
    return ", ".join(nodes[:_NAMED_NODES]) + more
