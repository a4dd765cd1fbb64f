"""Checks that a unit which Ray gives out again yields the same rows, whichever hosts are up.

Ray skips as many blocks of a retried task as it already has. If a host answered only one of the two
attempts, the blocks would be cut elsewhere, and rows lost or repeated with no error.
"""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from raydecode.errors import StorageError
from raydecode.manifest.rows import URI
from raydecode.reader.requests import WorkUnit
from raydecode.reader.samples import Batch, Outcome
from raydecode.storage.urls import may_be_unreachable

_REMEMBERED_BLOCKS = 256
_keys: deque[str] = deque()


def block_check(unit: WorkUnit, witnesses: Sequence[str]) -> Callable[[Sequence[Outcome]], None]:
    """An actor calls the result before each block, and at the end even if no outcome is left."""
    uris = unit.rows[URI].unique().drop_null().to_pylist() if witnesses else []
    if not any(may_be_unreachable(uri, witnesses) for uri in uris):
        return lambda _: None
    return partial(_check, unit, itertools.count())


def _check(unit: WorkUnit, numbers: Iterator[int], outcomes: Sequence[Outcome]) -> None:
    import ray

    from raydecode.runtime import _ray_compat

    rows = [each.samples.row.tolist() if isinstance(each, Batch) else each.row for each in outcomes]
    digest = hashlib.sha256(repr(rows).encode()).hexdigest()[:16]
    # A restarted actor keeps its ID, and gets its own tasks again.
    key = f"{ray.get_runtime_context().get_actor_id()}/{unit.epoch}/{unit.name}/{next(numbers)}"
    if _ray_compat.first_value(key, digest) != digest:
        raise StorageError(
            f"unit {unit.name} was read again after a worker was lost, and a host answered only "
            "one of the two times, so rows could be lost or repeated; start the pass again"
        )
    _keys.append(key)
    if len(_keys) > _REMEMBERED_BLOCKS:
        _ray_compat.forget(_keys.popleft())
