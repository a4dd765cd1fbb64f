"""Tells the errors of the stores' own clients apart: a refusal, a wait, or a passing fault."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from raydecode.storage.replies import retry_after
from raydecode.storage.retry import OverQuota, Throttled, describe, is_retryable

T = TypeVar("T")


def classified(request: Callable[[Any, str], T], store: Any, path: str) -> T:
    """Makes a request of a file system, and raises its errors as `with_retries` knows them."""
    try:
        return request(store, path)
    except Exception as error:
        if is_retryable(error) and (known := _known_as(error)):
            raise known from None
        raise


def is_forbidden_by_google(error: Exception) -> bool:
    """gcsfs has no type for a 403, which is also how Google answers a request over a quota."""
    first, _, cause = str(error).partition("\n")
    return first.startswith("Forbidden") and not re.search(r"(?i)rate ?limit|quota", cause)


def _known_as(error: Exception) -> Exception | None:
    # s3fs's errors leave out ``Retry-After``, but botocore's, which cause them, have it.
    if isinstance(reply := getattr(error.__cause__, "response", None), dict):
        seconds = retry_after(reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}))
        return Throttled(describe(error), seconds) if seconds else None
    reply = getattr(error, "response", None)  # Azure's and the Hub's errors have one.
    status = getattr(reply, "status_code", None) or getattr(error, "code", None)
    cause = describe(error).partition("\n")[0]
    if status in (401, 403) or is_forbidden_by_google(error):
        return PermissionError(cause)
    if status == 404:
        return FileNotFoundError(cause)
    if status == 429 and reply is not None:
        return OverQuota(cause, retry_after(reply.headers))
    return None
