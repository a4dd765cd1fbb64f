"""The hardware and versions that a set of figures belongs to."""

import platform
import re
from importlib import metadata
from pathlib import Path

import psutil
import torchcodec

from benchmarks.launch import usable_cores

_PACKAGES = ("raydecode", "ray", "torch", "torchcodec", "av", "decord", "pyarrow", "s3fs")


def describe_hardware() -> str:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"{model[1] if model else platform.machine()}, {len(usable_cores())} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}"
    )


def find_versions() -> dict[str, str]:
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    return {
        "Python": platform.python_version(),
        **{name: installed[name] for name in _PACKAGES if name in installed},
        "TorchCodec's FFmpeg": str(torchcodec.ffmpeg_major_version),
    }
