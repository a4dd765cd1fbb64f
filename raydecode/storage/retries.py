"""Which storage faults pass, and how long to wait for them."""

from __future__ import annotations

import errno
from collections.abc import Callable
from typing import TypeVar

import tenacity

from raydecode import watchdog
from raydecode.errors import RaydecodeError, StorageError
from raydecode.storage.locations import redact

T = TypeVar("T")

PATIENCE_SECONDS = 60.0
"""A fault that lasts this long is an outage."""
MIN_ATTEMPTS = 4

_LASTING_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG}
_LASTING_TYPES = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError)


def with_retries(request: Callable[[], T], what: object) -> T:
    """Make a request until it succeeds, fails for good, or the store counts as down.

    Our own errors, and the operating system's that waiting can't cure, pass through.
    """
    attempts = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_random_exponential(multiplier=0.05, max=PATIENCE_SECONDS / 8),
        stop=tenacity.stop_after_delay(PATIENCE_SECONDS)
        & tenacity.stop_after_attempt(MIN_ATTEMPTS),
    )
    try:
        with watchdog.excused():
            return attempts(request)
    except tenacity.RetryError as failure:
        last = failure.last_attempt
        cause = describe(last.exception())
    raise StorageError(
        redact(f"{what}: storage is still failing after {last.attempt_number} attempts: {cause}")
    )


def describe(error: BaseException | None) -> str:
    return redact(str(error) or type(error).__name__)


def _may_pass(error: BaseException) -> bool:
    # Every store's client has exception types of its own, so list what lasts, not what passes.
    if not isinstance(error, Exception) or isinstance(error, (RaydecodeError, *_LASTING_TYPES)):
        return False
    return not (isinstance(error, OSError) and error.errno in _LASTING_ERRNOS)
