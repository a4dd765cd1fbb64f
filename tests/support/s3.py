"""Fixtures: ``s3``, a fresh bucket, and ``web``, a folder served over HTTP.

Both are reached through a `tests.support.servers.Proxy`, which counts, delays and breaks requests.
They hold only addresses, so they can be pickled and used from workers and subprocesses.
"""

import functools
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.support import servers


@dataclass(frozen=True)
class Bucket:
    """``put``, ``get``, ``keys`` and ``delete`` go round the proxy, so they count for nothing."""

    name: str
    endpoint: str
    proxy: servers.Proxy

    @property
    def options(self):
        """``storage_options`` that go through the proxy."""
        return servers.s3_options(self.proxy.url)

    @property
    def environment(self):
        """``AWS_*`` variables that go through the proxy."""
        return servers.s3_environment(self.proxy.url)

    @property
    def client(self):
        return _client(self.endpoint)

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def put(self, key, content):
        """Store bytes, a file or a folder's files under ``key``, and return its URL."""
        if isinstance(content, bytes):
            self.client.put_object(Bucket=self.name, Key=key, Body=content)
        elif Path(content).is_dir():
            for path in Path(content).iterdir():
                self.put(f"{key.rstrip('/')}/{path.name}", path)
        else:
            self.put(key, Path(content).read_bytes())
        return self.url(key)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2")
        found = pages.paginate(Bucket=self.name, Prefix=prefix)
        return [entry["Key"] for page in found for entry in page.get("Contents", [])]

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)


@dataclass(frozen=True)
class Site:
    folder: Path
    proxy: servers.Proxy

    def url(self, name=""):
        return f"{self.proxy.url}/{self.folder.name}/{quote(name)}"

    def put(self, name, content):
        """Serve bytes or a file's content as ``name``, and return its URL."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else Path(content).read_bytes())
        return self.url(name)


@functools.cache
def _client(endpoint):
    import boto3

    options = servers.s3_options(endpoint)
    session = boto3.Session(options["key"], options["secret"], region_name="us-east-1")
    return session.client("s3", endpoint_url=endpoint)


@pytest.fixture(scope="session")
def _s3_servers():
    with servers.s3_server() as endpoint, servers.proxy_for(endpoint) as proxy:
        yield endpoint, proxy


@pytest.fixture(scope="session")
def _file_server(tmp_path_factory):
    root = tmp_path_factory.mktemp("web")
    with servers.file_server(root) as proxy:
        yield root, proxy


@pytest.fixture
def s3(_s3_servers):
    bucket = Bucket(f"test-{uuid.uuid4().hex[:12]}", *_s3_servers)
    bucket.client.create_bucket(Bucket=bucket.name)
    yield bucket
    bucket.proxy.reset()


@pytest.fixture
def web(_file_server):
    root, proxy = _file_server
    site = Site(root / f"test-{uuid.uuid4().hex[:12]}", proxy)
    site.folder.mkdir()
    yield site
    proxy.reset()
