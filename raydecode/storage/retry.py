"""Retries transient storage errors with exponential backoff."""

import errno
import math
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import tenacity

from raydecode import watchdog
from raydecode.errors import OptionError, RaydecodeError, StorageError, logger
from raydecode.storage.urls import redact

T = TypeVar("T")

DEADLINE_VARIABLE = "RAYDECODE_STORAGE_PATIENCE"
DEFAULT_SECONDS = 60.0
MIN_ATTEMPTS = 4
MOST_QUOTA_SECONDS = 3600.0
"""How long one request may wait for a quota in all, beyond the deadline."""


_PERMANENT_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}
_PERMANENT_TYPES = (
    RaydecodeError,
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    NotImplementedError,
    TypeError,
)


class Throttled(ConnectionError):
    """The server asks us to slow down, perhaps for a number of seconds."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class OverQuota(Throttled):
    """The store's quota is spent until a time that it names. That wait is no outage."""


class ProxyDown(ConnectionError):
    """Our own proxy can't be reached, which says nothing of the host behind it."""


def retry_deadline() -> float:
    """For how many seconds a request is retried before the store counts as down."""
    text = os.environ.get(DEADLINE_VARIABLE)
    if not text:
        return DEFAULT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise OptionError(f"{DEADLINE_VARIABLE} must be a number of seconds, not {text!r}")
    return seconds


def stall_seconds() -> float:
    """How long a connection may stay silent before its request is made again."""
    return max(1.0, retry_deadline() / 4)


def for_workers() -> dict[str, str]:
    """Variables to set in workers, as an existing cluster doesn't inherit the driver's."""
    return {name: value for name, value in os.environ.items() if name == DEADLINE_VARIABLE}


def with_retries(
    request: Callable[[], T],
    what: object,
    *,
    abandoned: threading.Event | None = None,
    goes_on: Callable[[BaseException, bool], bool] = lambda _, is_late: not is_late,
) -> T:
    """Make a request until it succeeds, fails permanently, or the retry deadline passes.

    Permanent errors, our own included, are raised unchanged. Setting ``abandoned`` stops the
    retries. ``goes_on`` is given each transient error and whether the deadline has passed, and
    says whether to try again.
    """
    deadline, dropped = retry_deadline(), abandoned or threading.Event()
    backoff = tenacity.wait_random_exponential(multiplier=0.05, max=deadline / 8)

    for_quota = 0.0

    def wait(state: Any) -> float:
        nonlocal for_quota
        error = state.outcome.exception()
        asked = getattr(error, "retry_after", 0.0)
        if isinstance(error, OverQuota) and 0 < asked <= MOST_QUOTA_SECONDS - for_quota:
            logger.warning("%s: waiting %g s for the store's rate limit", redact(str(what)), asked)
            for_quota += asked
        left = deadline + for_quota - state.seconds_since_start
        return float(backoff(state) + min(asked, max(0.0, left)))

    def stop(state: Any) -> bool:
        is_late = state.seconds_since_start >= deadline + for_quota
        is_late &= state.attempt_number >= MIN_ATTEMPTS
        return dropped.is_set() or not goes_on(state.outcome.exception(), is_late)

    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_retryable),
        wait=wait,
        stop=stop,
        sleep=tenacity.sleep_using_event(dropped),
    )
    try:
        with watchdog.excused():
            return attempts(request)
    except tenacity.RetryError as failure:
        count, cause = failure.last_attempt.attempt_number, failure.last_attempt.exception()
    # Raised out here, so that no traceback shows the client's error with its signed URL.
    raise StorageError(
        f"{redact(str(what))}: storage is still failing after {count} attempts: {describe(cause)}"
    )


def describe(error: BaseException | None) -> str:
    if isinstance(error, TimeoutError) and not str(error):
        return "the server stalled: it did not answer in time"
    return redact(str(error) or type(error).__name__)


def is_retryable(error: BaseException) -> bool:
    # Every store's client has exception types of its own, so only permanent errors are listed.
    if not isinstance(error, Exception) or isinstance(error, _PERMANENT_TYPES):
        return False
    return not (isinstance(error, OSError) and error.errno in _PERMANENT_ERRNOS)
