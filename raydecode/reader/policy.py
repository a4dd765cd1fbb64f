"""What ``on_error`` does with a failure."""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterator

from raydecode.reader.samples import Failure, Outcome

_log = logging.getLogger("raydecode")


def by_policy(outcomes: Iterator[Outcome], on_error: str) -> Iterator[Outcome]:
    """Raise at a failure, leave it out with a warning for each video and kind, or keep it."""
    told = None
    try:
        for outcome in outcomes:
            if not isinstance(outcome, Failure) or on_error == "keep":
                yield outcome
            elif on_error == "raise":
                raise outcome.error
            elif told != (told := (outcome.error.video, outcome.error.kind)):
                _log.warning("Skipping (%s): %s", outcome.error.kind, outcome.error)
    finally:
        # An error's traceback would keep the reading alive, and its video open.
        if isinstance(outcomes, Generator):
            outcomes.close()
