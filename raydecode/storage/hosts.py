"""Tells a dead web host, which fails its own rows, from an outage, which stops the job.

Both look the same from one request. So a job carries *witnesses*: a URL on each of some of its
hosts. A host is blamed only if it fails, a witness on another host then answers, and it fails
again. A job on one host has no such witness, and none answers while our own network is down.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from typing import TypeVar

from raydecode.errors import VideoError
from raydecode.storage.filesystems import CONNECTIONS
from raydecode.storage.replies import Refused, Unauthorized
from raydecode.storage.retry import (
    ProxyDown,
    Throttled,
    describe,
    retry_deadline,
    stall_seconds,
    with_retries,
)
from raydecode.storage.transports import transport_for
from raydecode.storage.urls import MOST_WITNESSES, WEB, StorageOptions, host_of, protocol_of

T = TypeVar("T")

_ASKED_FIRST = 4
_MOST_HOSTS = 16_384
_BRIEF = 1 / 20
"""The part of the retry deadline that a host gets if it has never answered."""
_DEADLINES_TO_FORGIVE = 10


@dataclass
class _Host:
    answered_at: float = -math.inf
    blamed_at: float = -math.inf
    lost: set[str] = field(default_factory=set)
    """Up to two URLs that were given up since its last answer. One alone may be a bad file."""
    cause: str = ""
    skipped_until: float = -math.inf

    @property
    def is_down(self) -> bool:
        return len(self.lost) > 1


class Hosts:
    """What one process knows of a job's hosts. Threads may share it."""

    def __init__(self, storage_options: StorageOptions | None, witnesses: Iterable[str] = ()):
        self._options = storage_options
        self._hosts: dict[str, _Host] = {}
        self._witnesses: dict[str, str] = {}
        self._asking = threading.Lock()
        self._last_round: tuple[float, str | None] = (-math.inf, None)
        self.add(witnesses)

    def add(self, witnesses: Iterable[str]) -> None:
        known = {host_of(uri): uri for uri in witnesses} | self._witnesses
        self._witnesses = dict(list(known.items())[-2 * MOST_WITNESSES :])

    def request(
        self,
        uri: str,
        attempt: Callable[[], T],
        what: object,
        abandoned: threading.Event | None = None,
    ) -> T:
        """`with_retries`, except that a dead host among others is a `VideoError`."""
        if protocol_of(uri) not in WEB:
            return with_retries(attempt, what, abandoned=abandoned)
        name, began = host_of(uri), time.monotonic()
        if len(self._hosts) >= _MOST_HOSTS:
            self._hosts = {}
        host = self._hosts.setdefault(name, _Host())
        if began < host.skipped_until:
            raise VideoError("unreachable", host.cause)
        is_witnessed, attempted_at = False, began

        def timed() -> T:
            nonlocal attempted_at
            attempted_at = time.monotonic()
            return attempt()

        def goes_on(error: BaseException, is_late: bool) -> bool:
            nonlocal is_witnessed
            if isinstance(error, ProxyDown):
                return not is_late
            if is_witnessed or host.is_down:
                raise self._blame(host, uri, error, began, attempted_at)
            if is_late or time.monotonic() - began >= _patience(host, error):
                is_witnessed = self._another_answers(name)
            return is_witnessed or not is_late

        try:
            result = with_retries(timed, what, abandoned=abandoned, goes_on=goes_on)
        except Unauthorized:
            if self._witnesses.keys() <= {name}:
                raise
            cause = "the server wants other credentials (401 Unauthorized)"
            raise VideoError("unreadable", cause) from None
        except Refused:
            self._answered(host, name, uri)
            raise
        self._answered(host, name, uri)
        return result

    def _answered(self, host: _Host, name: str, uri: str) -> None:
        host.answered_at, host.lost, host.skipped_until = time.monotonic(), set(), -math.inf
        if name not in self._witnesses:
            self.add([uri])

    def _blame(
        self, host: _Host, uri: str, error: BaseException, began: float, attempted_at: float
    ) -> VideoError:
        now = host.blamed_at = time.monotonic()
        host.cause = f"its host is unreachable: {describe(error)}"
        if host.answered_at < began and not host.is_down:
            host.lost.add(uri)
        # One attempt for each video notices at once that a host is back, if attempts are cheap.
        if host.is_down and (
            isinstance(error, Throttled) or now - attempted_at >= stall_seconds() / 4
        ):
            host.skipped_until = now + 4 * stall_seconds()
        return VideoError("unreachable", host.cause)

    def _another_answers(self, name: str) -> bool:
        """Whether another host answers a request that is made from now on."""
        now = time.monotonic()
        with self._asking:
            asked_at, answered = self._last_round
            if asked_at < now or answered == name:
                self._last_round = _, answered = time.monotonic(), self._first_to_answer(name)
        return answered is not None

    def _first_to_answer(self, left_out: str) -> str | None:
        witnesses, hosts, unknown = self._witnesses, self._hosts, _Host()

        def promise(name: str) -> tuple[float, float]:
            host = hosts.get(name, unknown)
            return -host.answered_at, host.blamed_at

        names = sorted((name for name in witnesses if name != left_out), key=promise)
        threads = ThreadPoolExecutor(CONNECTIONS, "raydecode-witness")
        try:
            for some in (names[:_ASKED_FIRST], names[_ASKED_FIRST:]):
                asked = {threads.submit(self._answers, witnesses[name]): name for name in some}
                for future in as_completed(asked):
                    if future.result():
                        hosts.setdefault(asked[future], _Host()).answered_at = time.monotonic()
                        return asked[future]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return None

    def _answers(self, uri: str) -> bool:
        """A refusal is an answer. A 5xx is none: our own proxy gives those when it is cut off."""
        try:
            transport_for(uri, self._options, downloads=False)(0, 1)
        except Exception as error:
            return isinstance(error, Refused | Unauthorized)
        return True


def _patience(host: _Host, error: BaseException) -> float:
    """For how many seconds a failing host is retried before a witness is asked.

    By default that is 60 if it has shown life, and has not been blamed in the last 600. Any other
    gets 3, so that a dead host doesn't cost a minute for each of its videos.
    """
    deadline = retry_deadline()
    has_lived = host.answered_at > -math.inf or isinstance(error, Throttled)
    is_forgiven = time.monotonic() - host.blamed_at > _DEADLINES_TO_FORGIVE * deadline
    return deadline if has_lived and is_forgiven else deadline * _BRIEF
