"""A bucket on loopback that answers as slowly as a real one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import servers
from benchmarks.launch import scratch_folder

LATENCY = 0.03


@dataclass(frozen=True)
class Store:
    """Whatever is put in ``folder`` is in the bucket."""

    folder: Path
    proxy: servers.Proxy

    @property
    def options(self) -> dict[str, str]:
        return servers.s3_options(self.proxy.url)

    @property
    def environment(self) -> dict[str, str]:
        return servers.s3_environment(self.proxy.url)

    def url(self, path: Path) -> str:
        return f"s3://{path.relative_to(self.folder.parent)}"


@contextmanager
def slow_store(bytes_per_second: float = math.inf) -> Iterator[Store]:
    with scratch_folder() as root, servers.file_server(root) as proxy:
        (root / "bucket").mkdir()
        proxy.delay(LATENCY, bytes_per_second=bytes_per_second)
        yield Store(root / "bucket", proxy)
