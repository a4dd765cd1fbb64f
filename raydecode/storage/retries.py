"""Which storage faults pass, and how long to wait for them."""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable
from typing import TypeVar

import tenacity

from raydecode import watchdog
from raydecode.errors import RaydecodeError, StorageError
from raydecode.storage.locations import redact
from raydecode.storage.patience import patience_seconds

T = TypeVar("T")

MIN_ATTEMPTS = 4

_LASTING_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}
_LASTING_TYPES = (
    RaydecodeError,
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    NotImplementedError,
    TypeError,
)


def with_retries(
    request: Callable[[], T], what: object, *, abandoned: threading.Event | None = None
) -> T:
    """Make a request until it succeeds, fails for good, or the store counts as down.

    Our own errors, and those that waiting can't cure, pass through. Setting ``abandoned`` ends
    the waiting.
    """
    patience, abandoned = patience_seconds(), abandoned or threading.Event()
    out_of_time = tenacity.stop_after_delay(patience) & tenacity.stop_after_attempt(MIN_ATTEMPTS)
    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_random_exponential(multiplier=0.05, max=patience / 8),
        stop=out_of_time | tenacity.stop_when_event_set(abandoned),
        sleep=tenacity.sleep_using_event(abandoned),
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
    return redact(str(error) or type(error).__name__)


def _may_pass(error: BaseException) -> bool:
    # Every store's client has exception types of its own, so list what lasts, not what passes.
    if not isinstance(error, Exception) or isinstance(error, _LASTING_TYPES):
        return False
    return not (isinstance(error, OSError) and error.errno in _LASTING_ERRNOS)
