"""`ResumeState`: the samples that a trainer has consumed, so that a dataset can leave them out.

A batch doesn't say which manifest and seed it came from. So each pass over a dataset announces
that in the cluster's key-value store, with the states that it resumed from, and a trainer's state
looks it up there.
"""

from __future__ import annotations

import array
import base64
import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from raydecode import formats
from raydecode.errors import OptionError, RunError
from raydecode.manifest.rows import CONSUMED, ROW_ID
from raydecode.video.index import Ints

DATASET_KEY = "raydecode.dataset"
"""In a dataset's `DataContext`, which Ray Train's shards share."""
_LEVEL_SHIFT = 58
_log = logging.getLogger("raydecode")


class ResumeState:
    """What one worker has trained on. Save it with the model, and give it back as ``resume=``.

    >>> state = ResumeState()
    >>> for batch in shard.iter_torch_batches(batch_size=8):
    ...     train_on(batch)
    ...     state.update(batch)
    ...     save(state.state_dict())

    A resumed run starts with a new, empty state, which takes over what was resumed from.

    Args:
        dataset: The dataset or Train shard that the batches come from. Default: the one whose pass
            began last, as of the first `update`.
    """

    def __init__(self, dataset: object = None) -> None:
        context = (
            dataset.get_context()
            if hasattr(dataset, "get_context")
            else getattr(dataset, "context", None)
        )
        self._key: str | None = context.get_config(DATASET_KEY) if context else None
        if dataset is not None and self._key is None:
            raise OptionError("a ResumeState follows a dataset of read_frames or read_lerobot")
        self._identity: dict[str, Any] | None = None
        self._epoch = 0
        self._consumed: dict[int, BitMap64] = {}
        self._is_following = self._has_warned = False

    @property
    def epoch(self) -> int:
        """Without ``epochs=``: the epoch that a resumed dataset's first pass finishes."""
        self._take_over()
        return self._epoch

    def update(self, batch: Mapping[str, Any] | pa.Table) -> None:
        """Notes a batch's ``row_id``, ``sample_index`` and, if it has one, ``epoch``.

        Raises:
            OptionError: The batch lacks one of those, or a loaded state is of another dataset.
        """
        names = batch.schema.names if isinstance(batch, pa.Table) else batch.keys()
        if ROW_ID not in names or "sample_index" not in names:
            raise OptionError("update needs the batch's row_id and sample_index; don't drop them")
        if not self._is_following:
            self._follow()
        keys = _keys(_numbers(batch[ROW_ID]), _numbers(batch["sample_index"]))
        if "epoch" in names and self._has_epochs:
            epochs = _numbers(batch["epoch"])
            for epoch in set(epochs.tolist()):
                self._add(epoch, keys[epochs == epoch])
        elif self._has_epochs:
            raise OptionError("update needs the batch's epoch; don't drop it")
        else:
            self._begin(int(_announced(f"{self._key}/epoch") or 0))
            self._add(self._epoch, keys)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, for JSON or ``torch.save``."""
        self._take_over()
        consumed = {}
        for epoch, bitmap in self._consumed.items():
            bitmap.run_optimize()
            consumed[str(epoch)] = base64.b64encode(bitmap.serialize()).decode()
        header = formats.header(formats.RESUME_FORMAT)
        return {**header, "dataset": self._identity, "epoch": self._epoch, "consumed": consumed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Adds a saved state to this one, so that loading every worker's merges them.

        Raises:
            OptionError: It is no state, or one of another dataset.
        """
        if not isinstance(state, Mapping) or state.get("format") != formats.RESUME_FORMAT:
            raise OptionError(f"this is not the state_dict of a ResumeState: {state!r:.80}")
        formats.check_header(state, formats.RESUME_FORMAT, "the resume state")
        try:
            identity, epoch, saved = (
                state["dataset"],
                int(state["epoch"]),
                state["consumed"].items(),
            )
            consumed = {int(n): BitMap64.deserialize(base64.b64decode(text)) for n, text in saved}
        except (KeyError, ValueError, TypeError, AttributeError, IndexError) as error:
            raise OptionError(f"the resume state is damaged: {error!r}") from None
        if identity and self._identity:
            _refuse_changes(identity, self._identity)
        self._identity = self._identity or identity
        for number, bitmap in consumed.items():
            self._consumed[number] = bitmap | self._consumed.get(number, BitMap64())
        self._begin(epoch)

    def _take_over(self) -> None:
        """Before any update, the state is what the dataset was resumed from."""
        if self._identity is None and self._key and (state := announced_state(self._key)):
            self.load_state_dict(state.state_dict())

    def _follow(self) -> None:
        self._key = self._key or _announced("latest")
        if not (text := self._key and _announced(self._key)):
            raise RunError("update takes batches of a read_frames dataset, and none has started")
        announcement = json.loads(text)
        self.load_state_dict(announcement["state"])
        self._has_epochs, self._is_following = announcement["has_epochs"], True

    def _begin(self, epoch: int) -> None:
        """A pass starts only when every worker has ended the one before."""
        self._epoch = max(self._epoch, epoch)
        self._consumed = {n: each for n, each in self._consumed.items() if n >= self._epoch}

    def _add(self, epoch: int, keys: Any) -> None:
        bitmap, new = (
            self._consumed.setdefault(epoch, BitMap64()),
            BitMap64(array.array("Q", keys.tobytes())),
        )
        if not self._has_warned and bitmap.intersect(new):
            self._has_warned = True
            _log.warning("A sample of epoch %d came twice. Was the dataset given resume=?", epoch)
        bitmap |= new


def merged(given: object, identity: dict[str, Any]) -> ResumeState:
    """All that the ``resume`` option holds, or that its function returns."""
    states = given() if callable(given) else given
    whole = ResumeState()
    whole._identity = identity
    listed: Iterable[Any] = states if isinstance(states, list | tuple) else [states]
    for state in (each for each in listed if each is not None):
        whole.load_state_dict(state.state_dict() if isinstance(state, ResumeState) else state)
    return whole


def announce(key: str, state: ResumeState, epoch: int, has_epochs: bool) -> None:
    from raydecode.pipeline import _ray_compat

    announcement = {"state": state.state_dict(), "has_epochs": has_epochs}
    for name, value in (
        (key, json.dumps(announcement)),
        (f"{key}/epoch", str(epoch)),
        ("latest", key),
    ):
        _ray_compat.put(_in_this_job(name), value)


def warn_of_replay(key: str) -> None:
    """Called at pass 0. Only Ray Train plans that in an actor, and twice only if it restarts."""
    import ray

    from raydecode.pipeline import _ray_compat

    if ray.get_runtime_context().get_actor_id() is None:
        return
    if _announced(f"{key}/has_begun"):
        _log.warning(
            "The dataset is starting over, so samples will be trained on again. To carry on after "
            "Ray Train restarts, give resume= a function that returns the last checkpoint's states"
        )
    _ray_compat.put(_in_this_job(f"{key}/has_begun"), "1")


def announced_state(key: str) -> ResumeState | None:
    """The one that this dataset's first pass resumed from."""
    text = _announced(key)
    state = text and json.loads(text)["state"]
    return merged(state, state["dataset"]) if state else None


def consumed_in(state: ResumeState, epoch: int) -> BitMap64 | None:
    return state._consumed.get(epoch)


def without(rows: pa.Table, consumed: Any, samples_per_row: int | None) -> pa.Table:
    """The rows that have samples left, with the indices of the others. ``consumed`` are keys."""
    row_ids, found = rows[ROW_ID].to_numpy(), [[] for _ in range(len(rows))]  # type: ignore[var-annotated]
    for level in range(int(consumed[-1] >> np.uint64(_LEVEL_SHIFT)) + 1):
        first = np.full(len(rows), (1 << level) >> 1)
        starts = _keys(row_ids, first)
        low, high = np.searchsorted(
            consumed, [starts, starts + np.maximum(first, 1).astype(np.uint64)]
        )
        for at in np.flatnonzero(high > low):
            found[at] += (
                first[at] + (consumed[low[at] : high[at]] - starts[at]).astype(np.int64)
            ).tolist()
    rows = rows.append_column(
        CONSUMED, pa.array([each or None for each in found], pa.list_(pa.int64()))
    )
    return rows.filter(pa.array([len(each) != samples_per_row for each in found], pa.bool_()))


def _keys(row_ids: Ints, indices: Ints) -> Any:
    """Dense, whether rows are many or long: indices of one bit length lie together, row by row."""
    level = np.frexp(indices)[1].astype(np.int64)
    low_bits = np.maximum(level - 1, 0)
    keys = level << _LEVEL_SHIFT | row_ids << low_bits | indices & ((1 << low_bits) - 1)
    return keys.astype(np.uint64)


def _numbers(column: Any) -> Ints:
    return np.asarray(column.cpu() if hasattr(column, "cpu") else column, np.int64).ravel()


def _refuse_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    changes = [
        "the manifest differs"
        if name == "manifest"
        else f"{name} was {old.get(name)} and is now {value}"
        for name, value in new.items()
        if old.get(name) != value
    ]
    if changes:
        raise OptionError(f"the resume state is of another dataset: {'; '.join(changes)}")


def _announced(name: str) -> str | None:
    import ray

    from raydecode.pipeline import _ray_compat

    return _ray_compat.get(_in_this_job(name)) if ray.is_initialized() else None


def _in_this_job(name: str) -> str:
    import ray

    return f"resume/{ray.get_runtime_context().get_job_id()}/{name}"
