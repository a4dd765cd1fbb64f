"""Which epoch a pass over a dataset gives, and when an epoch ends.

An epoch ends when a loop has asked for a batch after its last, or when a `ResumeState` has noted
all of it. Both happen at the consumer. Ray's executor can't tell: it runs ahead, so the first batch
of a small dataset takes it to the end.

The shards of a `streaming_split`, as under Ray Train, are consumed in other processes than the one
that plans. Each posts its `Progress` in the cluster's key-value store before a pass, which Ray
plans only once every shard has asked for it.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from raydecode.errors import OptionError, logger
from raydecode.training.progress import Progress, Share

T = TypeVar("T")

_WHOLE: Share = ("", 0, 1)
_REPEATS_BEFORE_WARNING = 3
_END: Any = object()

current_passes: dict[object, Pass] = {}
"""This process's pass that gave the last batch: by `Consumer.name`, and under None of any."""


class Split(NamedTuple):
    """A `streaming_split`."""

    name: str
    shards: int


@dataclass(eq=False)
class Epochs:
    """How far this process has consumed the dataset of one `read_frames` call."""

    identity: dict[str, Any]
    first: int = 0
    is_one_pass: bool = False
    """With ``epochs=``. Samples then say their epoch, and a second pass repeats the first."""
    size: int | None = None
    """How many samples an epoch has if none is left out, where the options tell."""
    resume: Any = None
    """The option: states, or a function that gives them."""
    allow_changed_code: bool = False
    released_manifests: Sequence[str] = ()
    """What earlier releases stored as the ``manifest`` of this `identity`."""
    has_samples_left: Callable[[Progress], bool] | None = None
    """Finds out by decoding, for a state that doesn't say and a dataset whose size doesn't tell."""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    own: Progress = field(default_factory=Progress)
    """What has been consumed here, since `start`."""
    split: Split | None = None
    """The last one that was made of it."""
    shard: int | None = None
    """Set in the copy that a shard of `split` has."""
    opening: Progress | None = None
    """Where the pass starts that a `Consumer` is opening just now."""
    is_followed: bool = False
    """By a `ResumeState`."""
    repeats: int = 0
    """The loops that have stopped early since an epoch last ended."""

    def __getstate__(self) -> dict[str, Any]:
        """Ray Train restarts from a pickle, which must ask the function for the states again."""
        stale = {"start"} if callable(self.resume) else set()
        return {name: value for name, value in vars(self).items() if name not in stale}

    def merged(self, given: object) -> Progress:
        """One state or several as one, from the first epoch on.

        Raises:
            OptionError: One is no state, or is of another dataset.
        """
        whole = Progress(self.identity)
        for state in given if isinstance(given, list | tuple) else [given]:
            if state is not None:
                saved = Progress.of(state.state_dict() if hasattr(state, "state_dict") else state)
                if saved.identity and saved.identity.get("manifest") in self.released_manifests:
                    saved.identity["manifest"] = self.identity["manifest"]
                whole.merge(saved, self.allow_changed_code)
        whole.begin(self.first)
        return whole

    def settled(self, given: object) -> Progress:
        """`merged`, and past its epoch if that turns out to be over."""
        start = self.merged(given)
        is_unsure, start.notes_ends = not start.notes_ends, True
        asks = is_unsure and start.consumed.get(start.epoch) and not self.is_one_pass
        if asks and self.has_samples_left and not self.has_samples_left(start):
            start.begin(start.epoch + 1)
        return start

    @cached_property
    def start(self) -> Progress:
        return self.settled(self.resume() if callable(self.resume) else self.resume)

    def progress(self) -> Progress:
        """Where the next pass starts."""
        self._take_in_posts()
        now = self.start.copy().merge(self.own)
        if self.is_one_pass:
            now.finished = set()  # They are shares of the pass, and end no one epoch.
            return now if now.epoch == self.start.epoch else self.start.copy()
        while self.size and len(now.consumed.get(now.epoch, ())) == self.size:
            now.begin(now.epoch + 1)
        return now

    def next_epoch(self) -> int:
        """A shard that has ended its share of an epoch takes it that the others will."""
        epoch = self.progress().epoch
        is_over = self.shard is not None and self.own.epoch == epoch and self.own.finished
        return epoch + bool(is_over and not self.is_one_pass)

    @property
    def share(self) -> Share:
        if self.split is None or self.shard is None:
            return _WHOLE
        return self.split.name, self.shard, self.split.shards

    def at(self, start: Progress, split: Split | None = None, shard: int | None = None) -> Epochs:
        """A copy that starts there, and goes its own way."""
        copy = replace(self, own=Progress(), resume=None, has_samples_left=None)
        copy.split, copy.shard = split, shard
        copy.start = start
        return copy

    def shards(self, split: Split) -> list[Epochs]:
        """A copy for each shard. The process that plans their passes calls `plan_for`."""
        start = self.progress()
        _put(f"{split.name}/{self.key}/start", start.state_dict())
        _put(f"{split.name}/{self.key}/epoch", start.epoch)
        return [self.at(start, split=split, shard=number) for number in range(split.shards)]

    def plan_for(self, split: Split) -> Progress:
        """Where the shards' next pass starts. They learn its epoch in `join`."""
        start = Progress.of(_get(f"{split.name}/{self.key}/start"))
        shards = self.at(start, split=split)
        now = shards.progress()
        _put(f"{split.name}/{self.key}/epoch", max(now.epoch, shards.own.epoch))
        return now

    def join(self) -> None:
        """Catches up with the other shards, once their pass has been planned."""
        if self.split and self.shard is not None:
            self.own.begin(_get(f"{self.split.name}/{self.key}/epoch"))
            self.own.finished = set()
            self.post()

    def post(self) -> None:
        if self.split and self.shard is not None:
            _put(f"{self.split.name}/{self.key}/{self.shard}", self.own.state_dict())

    def _take_in_posts(self) -> None:
        """Those of all shards. A shard takes its own: a task may have consumed a copy of it."""
        if self.split:
            for shard in range(self.split.shards) if self.shard is None else [self.shard]:
                if state := _get(f"{self.split.name}/{self.key}/{shard}"):
                    self.own.merge(Progress.of(state))


@dataclass(eq=False)
class Consumer:
    """How a Ray dataset or a shard derives from `read_frames` calls. Its loops are their passes."""

    sources: tuple[Epochs, ...] = ()
    inexact: str | None = None
    """The step after which the samples can't be resumed, and why."""
    is_part: bool = False
    """It stops short of its sources, as after ``limit``, so its passes end no epoch of theirs."""
    is_filtered: bool = False
    frozen: dict[str, int] = field(default_factory=dict)
    """By its key, the epoch at which a source was materialized."""
    laps: int = field(default=0, init=False)
    """A part's whole passes. Each is followed by the next epoch, for this part alone."""

    @property
    def name(self) -> object:
        """What a `ResumeState` finds its passes by."""
        (source,) = self.sources
        return source.key if source.shard is None else source.share

    def followed(self) -> Epochs:
        """The source that a `ResumeState` is of.

        Raises:
            OptionError: What comes out of this can't be resumed exactly.
        """
        if self.inexact:
            raise OptionError(f"a ResumeState can't follow a dataset after {self.inexact}")
        (source,) = self.sources
        source.is_followed = True
        return source

    def shards(self, split: Split) -> list[Consumer]:
        """A shard has copies of the sources, so even a part's passes can end their epochs."""
        copies = [source.shards(split) for source in self.sources]
        for source in () if self.is_part or self.is_filtered else self.sources:
            source.split = split
        inexact = self.inexact or (AFTER_LIMIT if self.is_part else None)
        return [
            replace(self, sources=each, inexact=inexact, is_part=False)
            for each in zip(*copies, strict=True)
        ]

    def batches(
        self, opened: Generator[T], rows: Callable[[], int], reads_ahead: bool = True
    ) -> Iterator[T]:
        """Runs a pass. Ray plans it at the first step of ``opened``; ``rows`` counts at the last.

        It reads a batch ahead, so that a state saved at the last batch can say that it is the last.
        """
        with closing(opened):
            batch, this = self._open(opened)
            names: list[object] = [None, *(source.key for source in self.sources)]
            names += [source.share for source in self.sources[:1] if source.shard is not None]
            outer, count = {name: current_passes.get(name) for name in names}, 0
            try:
                while batch is not _END:
                    if reads_ahead and (following := next(opened, _END)) is _END:
                        this.rows = rows()
                    current_passes.update(dict.fromkeys(names, this))
                    count += 1
                    yield batch
                    batch = following if reads_ahead else next(opened, _END)
                this.has_ended = True
            finally:
                this.is_open = False
                self._close(this, count)
                for name, other in outer.items():  # A look from inside a training loop.
                    is_inside = other and other.is_open and current_passes.get(name) is this
                    if other and is_inside and (name is None or not this.has_ended):
                        current_passes[name] = other

    def _open(self, opened: Iterator[T]) -> tuple[T, Pass]:
        for source in self.sources:
            source.opening = self._start_of(source)
            source.post()
        try:
            batch = next(opened, _END)
        finally:
            for source in self.sources:
                source.opening = None
        for source in self.sources:
            if source.key not in self.frozen:
                source.join()
        inexact = self.inexact
        if any(source.next_epoch() > self.frozen[source.key] for source in self._frozen_sources):
            inexact = inexact or AFTER_MATERIALIZE
        starts = [self._start_of(source) for source in self.sources]
        return batch, Pass(replace(self, inexact=inexact), starts)

    @property
    def _frozen_sources(self) -> list[Epochs]:
        return [source for source in self.sources if source.key in self.frozen]

    def _start_of(self, source: Epochs) -> Progress:
        start = source.progress()
        if self.frozen.get(source.key, start.epoch) != start.epoch:
            return Progress(start.identity, self.frozen[source.key])
        if not source.is_one_pass and source.key not in self.frozen:
            start.begin(start.epoch + self.laps)
        return start

    def _close(self, this: Pass, batches: int) -> None:
        self.laps += self.is_part and this.has_ended
        for source, start in zip(self.sources, this.starts, strict=True):
            # As when validation's rows are filtered from the dataset that is being trained on.
            is_aside = self.is_filtered and source.is_followed and not this.is_noted
            if this.has_ended and not (self.is_part or is_aside):
                source.own.finish(start.epoch, [source.share])
                source.repeats = 0
            elif batches > 1 and not (this.is_noted or is_aside or self.frozen or self.laps > 1):
                source.repeats += 1
                if source.repeats == _REPEATS_BEFORE_WARNING and not source.is_one_pass:
                    logger.warning(
                        "%d loops have stopped short of the dataset's end, so each gave epoch %d "
                        "again. To train for a number of steps, give epochs= and keep one iterator",
                        source.repeats,
                        start.epoch,
                    )
            source.post()


@dataclass(eq=False)
class Pass:
    """One loop over a dataset or a shard."""

    consumer: Consumer
    starts: list[Progress]
    """For each of its sources."""
    rows: int | None = None
    """How many it gives, known from its last batch on."""
    is_open: bool = True
    has_ended: bool = False
    is_noted: bool = False
    """By a `ResumeState`, in whole or in part."""


AFTER_LIMIT = "limit, which would keep other rows in a resumed run; shorten the manifest instead"
AFTER_MATERIALIZE = (
    "materialize, whose every pass repeats one epoch; give epochs= and make one pass, or leave "
    "the dataset lazy"
)


def _put(key: str, value: object) -> None:
    from raydecode.runtime import _ray_compat

    if _ray_compat.is_connected():  # A loop may be closed as the interpreter exits.
        _ray_compat.put(f"epochs/{key}", json.dumps(value))


def _get(key: str) -> Any:
    from raydecode.runtime import _ray_compat

    return json.loads((_ray_compat.is_connected() and _ray_compat.get(f"epochs/{key}")) or "null")
