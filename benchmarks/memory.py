"""The peak resident memory of a command and of the Ray workers that it starts."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil


@dataclass
class PeakMemory:
    """In MB. ``worker`` is that of the largest worker, be it an actor or one that runs tasks."""

    driver: float = 0
    worker: float = 0
    _shared_kb: dict[int, int] = field(default_factory=dict)

    def look(self, pid: int) -> None:
        self.driver = max(self.driver, self._peak(pid))
        with suppress(psutil.Error):
            for child in psutil.Process(pid).children(recursive=True):
                if child.name().startswith("ray::"):
                    self.worker = max(self.worker, self._peak(child.pid))

    def _peak(self, pid: int) -> float:
        """By the kernel's own high-water mark, so that no peak falls between two looks.

        It leaves out the pages of Ray's object store, which all of a node's processes share, and
        which stay mapped in each that has touched them.
        """
        try:
            status = Path(f"/proc/{pid}/status").read_text()
        except OSError:
            return 0
        kb = Counter({name: int(size) for name, size in re.findall(r"(\w+):\s*(\d+) kB", status)})
        shared = self._shared_kb[pid] = max(self._shared_kb.get(pid, 0), kb["RssShmem"])
        return max(kb["VmHWM"] - shared, kb["RssAnon"] + kb["RssFile"]) * 1024 / 1e6
