"""How long a storage fault may last before it counts as an outage."""

from __future__ import annotations

import math
import os

from raydecode.errors import OptionError

VARIABLE = "RAYDECODE_STORAGE_PATIENCE"
DEFAULT_SECONDS = 60.0


def patience_seconds() -> float:
    text = os.environ.get(VARIABLE)
    if not text:
        return DEFAULT_SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise OptionError(f"{VARIABLE} must be a number of seconds, not {text!r}")
    return seconds


def stall_seconds() -> float:
    """How long a connection may stay silent before its request is made again."""
    return max(1.0, patience_seconds() / 4)


def for_workers() -> dict[str, str]:
    """A cluster that was there before the job doesn't inherit the driver's environment."""
    return {VARIABLE: os.environ[VARIABLE]} if VARIABLE in os.environ else {}
