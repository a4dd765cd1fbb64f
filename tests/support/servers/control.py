"""A handle on a running proxy. It holds only an address, so any process can use it."""

import json
import math
import urllib.request
from dataclasses import dataclass
from typing import Any, Literal

CONTROL_PATH = "/_proxy/"

FaultKind = Literal[
    "throttle",  # 503 SlowDown
    "throttle_400",  # 400 ThrottlingException
    "retry_after",  # 429, and Retry-After: 1
    "error",  # 500 InternalError
    "unauthorized",  # 401
    "forbid",  # 403 AccessDenied
    "bad_credentials",  # 403 InvalidAccessKeyId
    "reset",  # The connection is dropped before any reply.
    "stall",  # No reply until `heal`.
    "cut",  # The connection is dropped half-way through the body.
    "short",  # A well-formed reply with half the bytes. Only byte ranges are affected.
    "ignore_range",  # 200 and the whole object
    "cap_range",  # A range is cut to 64 KiB, as its Content-Range says.
    "weak_etag",  # The ETag is marked as weak.
    "trickle",  # The body comes at 20 bytes a second.
    "endless",  # 200, no length, and a body that never ends
    "unconditional",  # 501 NotImplemented. Only requests with If-None-Match are affected.
]

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Traffic:
    """
    Attributes:
        bytes: Of the replies' bodies.
        faults: How many requests were broken.
        most_at_once: The most requests that were in flight together.
        round_trips: The longest chain of requests in which each began after the last had ended.
        log: Each request's method, decoded path and ``Range`` header.
    """

    bytes: int
    faults: int
    most_at_once: int
    round_trips: int
    log: list[list[str]]

    @property
    def requests(self) -> int:
        return len(self.log)


@dataclass(frozen=True)
class Proxy:
    url: str

    def traffic(self) -> Traffic:
        """What has passed since the last ``clear`` or ``reset``."""
        return Traffic(**self._call("traffic"))

    def clear(self) -> None:
        """Start counting again."""
        self._call("clear")

    def delay(self, seconds: float, *, bytes_per_second: float = math.inf) -> None:
        """Hold every request for this long, and for as long as its reply takes at this rate."""
        self._call("delay", seconds=seconds, rate=bytes_per_second)

    def fail(
        self,
        kind: FaultKind,
        *,
        every: int = 1,
        times: int | None = None,
        after: int = 0,
        path: str = "",
        method: str = "",
    ) -> None:
        """Break one request in ``every``, at most ``times`` times, once ``after`` have passed.

        Only requests with ``path`` in their path, and of ``method`` if it is given, count.
        Of several faults, the first that is due applies.
        """
        self._call(
            "fail", kind=kind, every=every, times=times, after=after, path=path, method=method
        )

    def outage(self, *, after: int = 0, path: str = "") -> None:
        """Drop every connection until ``heal``."""
        self.fail("reset", after=after, path=path)

    def heal(self) -> None:
        """End every fault."""
        self._call("heal")

    def reset(self) -> None:
        """No faults, no delay and nothing counted."""
        self.heal()
        self.delay(0)
        self.clear()

    def _call(self, command: str, **arguments: Any) -> Any:
        url = self.url + CONTROL_PATH + command
        with _DIRECT.open(url, json.dumps(arguments).encode(), timeout=60) as reply:
            return json.load(reply)
