"""Start and stop the servers."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.loopback import loopback_environment
from tests.support.servers.control import Proxy

MINIO_VARIABLE = "RAYDECODE_TEST_MINIO"
KEY, SECRET, REGION = "dummy-key", "dummy-secret", "us-east-1"

_ROOT = Path(__file__).resolve().parents[3]


def s3_options(endpoint: str) -> dict[str, str]:
    return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}


def s3_environment(endpoint: str) -> dict[str, str]:
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
    }


@contextmanager
def s3_server() -> Iterator[str]:
    """The endpoint of an empty S3 server: the MinIO that ``MINIO_VARIABLE`` names, or moto."""
    binary = os.environ.get(MINIO_VARIABLE)
    with _minio(binary) if binary else _module("moto_s3") as url:
        yield url


@contextmanager
def proxy_for(endpoint: str) -> Iterator[Proxy]:
    with _module("proxy", endpoint) as url:
        yield Proxy(url)


@contextmanager
def file_server(folder: Path) -> Iterator[Proxy]:
    """Serve a folder over HTTP, and as a read-only S3 whose buckets are its subfolders."""
    with _module("proxy", str(folder.resolve())) as url:
        yield Proxy(url)


@contextmanager
def _module(name: str, *arguments: str) -> Iterator[str]:
    # The socket is bound here, so a client that comes early waits instead of being refused.
    with tempfile.TemporaryDirectory() as home:
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            port, descriptor = listener.getsockname()[1], listener.fileno()
            process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.{name}", str(descriptor), *arguments],
                cwd=_ROOT,
                env=loopback_environment(Path(home)),
                pass_fds=[descriptor],
                stdin=subprocess.PIPE,  # The server ends when this closes, even if we are killed.
            )
        with process:
            try:
                yield f"http://127.0.0.1:{port}"
            finally:
                process.kill()


@contextmanager
def _minio(binary: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        environment = loopback_environment(Path(folder, "home")) | {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        command = [binary, "server", "--quiet", "--address", f"127.0.0.1:{port}", f"{folder}/data"]
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            try:
                while not _is_ready(port):
                    if process.poll() is not None:
                        raise BenchmarkError(f"{binary} exited with status {process.returncode}")
                    time.sleep(0.05)
                yield f"http://127.0.0.1:{port}"
            finally:
                process.kill()


def _is_ready(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
