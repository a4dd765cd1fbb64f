"""The peak resident memory of a command and of the Ray workers that it starts."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class PeakMemory:
    """In MB. ``worker`` is that of the largest worker, be it an actor or one that runs tasks."""

    driver: float = 0
    worker: float = 0

    def look(self, pid: int) -> None:
        self.driver = max(self.driver, _peak(pid))
        with suppress(psutil.Error):
            for child in psutil.Process(pid).children(recursive=True):
                if child.name().startswith("ray::"):
                    self.worker = max(self.worker, _peak(child.pid))


def _peak(pid: int) -> float:
    """The kernel's own high-water mark, so that no peak falls between two looks."""
    try:
        mark = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return int(mark[1]) * 1024 / 1e6 if mark else 0
