"""`Progress`: how far training has come through a dataset, and its form as a resume state."""

from __future__ import annotations

import array
import base64
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from raydecode.errors import OptionError
from raydecode.manifest.rows import CONSUMED, ROW_ID
from raydecode.output.code.callables import without_code
from raydecode.output.code.code_digest import code_change
from raydecode.storage import versioned
from raydecode.video.index.model import Ints

_LEVEL_SHIFT = 58

Share = tuple[str, int, int]
"""One consumer's part of a pass: the split's name, the shard's number, and how many it has."""


@dataclass
class Progress:
    """An epoch and the samples consumed since it began. It only grows, so any two can be merged."""

    identity: dict[str, Any] | None = None
    """All that decides which frames a ``row_id`` and a ``sample_index`` stand for."""
    epoch: int = 0
    consumed: dict[int, BitMap64] = field(default_factory=dict)
    """By epoch, the samples' `keys_of`."""
    finished: set[Share] = field(default_factory=set)
    """The shares of this epoch that were consumed to their ends. It ends once a split's all are."""
    notes_ends: bool = True
    """False if it comes from a state without ``finished``, whose epoch may be over already."""

    def begin(self, epoch: int) -> None:
        """Moves on to this epoch, unless it is there or further already."""
        if epoch > self.epoch:
            self.epoch, self.finished = epoch, set()
            self.consumed = {n: each for n, each in self.consumed.items() if n >= epoch}

    def add(self, epoch: int, keys: BitMap64) -> None:
        if epoch >= self.epoch:
            self.consumed.setdefault(epoch, BitMap64()).update(keys)

    def finish(self, epoch: int, shares: Iterable[Share]) -> None:
        self.begin(epoch)
        if epoch == self.epoch:
            self.finished.update(shares)
            counts = Counter((split, count) for split, _, count in self.finished)
            if any(found == count for (_, count), found in counts.items()):
                self.begin(epoch + 1)

    def merge(self, other: Progress, allow_changed_code: bool = False) -> Progress:
        """Adds the other to this one, and gives this one.

        Raises:
            OptionError: They are of different datasets.
        """
        if other.identity and self.identity:
            _refuse_changes(other.identity, self.identity, allow_changed_code)
        self.identity = self.identity or other.identity
        self.notes_ends &= other.notes_ends
        self.finish(other.epoch, other.finished)
        for epoch, keys in other.consumed.items():
            self.add(epoch, keys)
        return self

    def copy(self) -> Progress:
        return Progress().merge(self)

    def state_dict(self) -> dict[str, Any]:
        consumed = {}
        for epoch, bitmap in self.consumed.items():
            bitmap.run_optimize()
            consumed[str(epoch)] = base64.b64encode(bitmap.serialize()).decode()
        state: dict[str, Any] = {
            "dataset": self.identity,
            "epoch": self.epoch,
            "consumed": consumed,
        }
        if self.notes_ends:
            state["finished"] = sorted(map(list, self.finished))
        return versioned.header(versioned.RESUME_FORMAT) | state

    @classmethod
    def of(cls, state: object) -> Progress:
        """Reads a `state_dict`.

        Raises:
            OptionError: It is none, or is damaged.
        """
        if not isinstance(state, Mapping) or state.get("format") != versioned.RESUME_FORMAT:
            raise OptionError(f"this is not the state_dict of a ResumeState: {state!r:.80}")
        versioned.check_header(state, versioned.RESUME_FORMAT, "the resume state")
        try:
            saved, shares = state["consumed"].items(), state.get("finished", ())
            return cls(
                state["dataset"] and dict(state["dataset"]),
                int(state["epoch"]),
                {int(n): BitMap64.deserialize(base64.b64decode(text)) for n, text in saved},
                {(str(split), int(shard), int(count)) for split, shard, count in shares},
                "finished" in state,
            )
        except (KeyError, ValueError, TypeError, AttributeError, IndexError) as error:
            raise OptionError(f"the resume state is damaged: {error!r}") from None


def without(rows: pa.Table, consumed: Any, samples_per_row: int | None) -> pa.Table:
    """The rows that have samples left, with the indices of the others. ``consumed`` are keys."""
    row_ids, found = rows[ROW_ID].to_numpy(), [[] for _ in range(len(rows))]  # type: ignore[var-annotated]
    for level in range(int(consumed[-1] >> np.uint64(_LEVEL_SHIFT)) + 1):
        first = np.full(len(rows), (1 << level) >> 1)
        starts = keys_of(row_ids, first)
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


def keys_of(row_ids: Ints, indices: Ints) -> Any:
    """Each sample's key in a bitmap of those that have been consumed.

    For an index of ``n`` bits it is ``n << 58 | row_id << (n - 1) | the index's lower bits``. So
    row 3's sample 5 (binary 101) has the key ``3 << 58 | 3 << 2 | 1``. That keeps the keys dense,
    and the bitmap small, whether there are many rows or a few with many samples.
    """
    level = np.frexp(indices)[1].astype(np.int64)
    low_bits = np.maximum(level - 1, 0)
    keys = level << _LEVEL_SHIFT | row_ids << low_bits | indices & ((1 << low_bits) - 1)
    return keys.astype(np.uint64)


def bitmap_of(keys: Any) -> BitMap64:
    return BitMap64(array.array("Q", keys.tobytes()))


def _refuse_changes(old: Mapping[str, Any], new: Mapping[str, Any], any_code: bool) -> None:
    changes = []
    for name, value in new.items():
        was = old.get(name)
        if was == value or name == "code":
            continue
        if name == "manifest":
            changes.append("the manifest differs")
        elif not (name == "sample" and without_code(was) == without_code(value) and any_code):
            changes.append(f"{name} was {was} and is now {value}")
    if changes:
        raise OptionError(f"the resume state is of another dataset: {'; '.join(changes)}")
    if not any_code and (change := code_change(old.get("code"), new.get("code"))):
        raise OptionError(
            f"the resume state is of another dataset: the sampler {new['sample']} {change}. If it "
            "still chooses the same frames, give allow_changed_code=True"
        )
