"""A bucket on loopback that answers as slowly as a real one."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.launch import scratch_folder
from tests.support import servers
from tests.support.servers.processes import MINIO_VARIABLE

LATENCY = 0.03


@dataclass(frozen=True)
class Store:
    """Whatever is put in ``folder`` is in the bucket, by the time that `url` names it."""

    folder: Path
    proxy: servers.Proxy
    minio: str | None = None
    """The endpoint of a real server. Without one, the proxy serves the folder itself."""
    uploaded: set[Path] = field(default_factory=set)

    @property
    def options(self) -> dict[str, str]:
        return servers.s3_options(self.proxy.url)

    @property
    def environment(self) -> dict[str, str]:
        return servers.s3_environment(self.proxy.url)

    def url(self, path: Path) -> str:
        if self.minio:
            self._upload(self.minio)
        return f"s3://{path.relative_to(self.folder.parent)}"

    def _upload(self, endpoint: str) -> None:
        import boto3

        keys = servers.s3_options(endpoint)
        session = boto3.Session(keys["key"], keys["secret"], region_name="us-east-1")
        client = session.client("s3", endpoint_url=endpoint)
        if not self.uploaded:
            client.create_bucket(Bucket=self.folder.name)
        for file in {path for path in self.folder.rglob("*") if path.is_file()} - self.uploaded:
            client.upload_file(str(file), self.folder.name, str(file.relative_to(self.folder)))
            self.uploaded.add(file)


@contextmanager
def slow_store(bytes_per_second: float = math.inf) -> Iterator[Store]:
    with scratch_folder() as root, ExitStack() as stack:
        minio = stack.enter_context(servers.s3_server()) if os.getenv(MINIO_VARIABLE) else None
        proxy = stack.enter_context(
            servers.proxy_for(minio) if minio else servers.file_server(root)
        )
        (root / "bucket").mkdir()
        proxy.delay(LATENCY, bytes_per_second=bytes_per_second)
        yield Store(root / "bucket", proxy, minio)
