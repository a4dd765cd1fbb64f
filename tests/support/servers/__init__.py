"""Servers on loopback for the tests and the benchmarks, each in a process of its own.

::

    with s3_server() as endpoint, proxy_for(endpoint) as proxy:
        proxy.delay(0.03)
        proxy.fail("throttle", every=20)
        ...  # use proxy.url as the S3 endpoint
        proxy.traffic().requests
"""

from tests.support.servers.control import Proxy, Traffic
from tests.support.servers.processes import (
    file_server,
    proxy_for,
    s3_environment,
    s3_options,
    s3_server,
)

__all__ = [
    "Proxy",
    "Traffic",
    "file_server",
    "proxy_for",
    "s3_environment",
    "s3_options",
    "s3_server",
]
