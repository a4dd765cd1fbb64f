"""`Loader`: gives a trainer the batches of a `Schedule`, decoded ahead by a `Pool`."""

from __future__ import annotations

import hashlib
import math
import os
import sys
import uuid
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self, Unpack

import numpy as np

from raydecode.errors import OptionError, RunError, VideoError, logger
from raydecode.jobs.catalog import RankProbes
from raydecode.options import validated
from raydecode.options.models import LoaderKeywords, LoaderOptions
from raydecode.output.as_manifest import manifest_of
from raydecode.output.code.callables import name_of, without_code
from raydecode.output.code.code_digest import code_digest
from raydecode.reader import budget
from raydecode.reader.frame_reader import checked_epoch
from raydecode.reader.opener import check_folders
from raydecode.reader.requests import Form
from raydecode.reader.spec import make_spec
from raydecode.runtime.executor import ray_executor
from raydecode.runtime.pool import Pool
from raydecode.runtime.processes import is_for_ray
from raydecode.stats import Once, Stats, add_counts, advise
from raydecode.storage import versioned
from raydecode.training.batches import IS_FILLER, Part, PartWorker, joined, unit_of
from raydecode.training.roster import Roster
from raydecode.training.schedule import Picks, Schedule, Step
from raydecode.video.decode import backends

_AHEAD_BYTES = 2 << 30
_PARTS_A_WORKER = 3
_FIRST_PARTS = 4
"""An epoch's first batch is shared among workers even if it is small, to shorten the pause.

Not so with a transform, whose calls would then be smaller than at other steps.
"""
_SPARES = 64
"""How many samples are tried in place of a batch that has failed whole."""


class _Place(NamedTuple):
    """An epoch, and how many slots of each group have been taken in it."""

    epoch: int
    taken: tuple[int, ...]


class _Pending(NamedTuple):
    """A batch that is being read."""

    before: _Place
    after: _Place
    form: Form
    picks: Picks
    parts: list[Future[list[Part]]]
    nbytes: int


class Loader:
    """Batches for a trainer: a known number of them, each of one shape, the same on every run.

    >>> loader = Loader("train.csv", batch_size=8, sample=Clips(16, random=True), size=(224, 224))
    >>> for epoch in range(loader.epoch, 10):
    ...     loader.set_epoch(epoch)
    ...     for batch in loader: ...

    A batch is a dict, as `collate` gives it. Its ``is_filler`` marks the samples that only fill
    it up, or that stand in for one that failed. Every rank makes its own, with the same arguments.

    Args:
        manifest: The videos, as in `read_frames`; a `catalog`; or a LeRobot dataset.
        **options: ``batch_size``, ``shuffle``, ``drop_last``, ``weights`` and ``balance``;
            ``rank`` and ``world_size``, which default to those of ``torch.distributed`` or Ray
            Train; and those of `read_frames`, but for epochs and resuming.

    Raises:
        OptionError: An option can't work, or only decoding would tell the samples.
        ManifestError: The manifest, a weight or a box is malformed, or no row gives a sample.
    """

    def __init__(self, manifest: object, **options: Unpack[LoaderKeywords]) -> None:
        self._given = manifest, options
        self._options = own = validated(LoaderOptions, options)
        opened = manifest_of(manifest, own)
        check_folders(own)
        backend = backends.choose(
            "torchcodec" if own.gpu and own.decoder == "auto" else own.decoder
        )
        spec = make_spec(own, opened, [IS_FILLER]).with_backend(backend)
        self._executor = ray_executor(own.model_copy(update={"backend": backend}), opened)
        self._shares_versions = bool(own.proxies and opened.sample_urls)
        self._roster = Roster(opened, spec, RankProbes(opened, spec, self._ranks[1]))
        self._schedule = Schedule(self._roster.groups, own.seed, own.shuffle, own.drop_last)
        self._start = self._now = self._beginning(0)
        """Where a loop would start, and where the last batch has left off."""
        self._pool: Pool | None = None
        self._pid = 0
        self._leave_inherited()
        self._once, self._loop = Once(), 0
        self.stats = Stats()
        """What the workers did for the batches that it has given."""

    def __len__(self) -> int:
        """This rank's steps in a whole epoch. It is the same on every rank."""
        return self._schedule.count(self._width)

    @property
    def epoch(self) -> int:
        """The epoch that the next loop gives. It moves on with an epoch's last batch."""
        return self._settled(self._start).epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next loop's epoch. If that is the one that was resumed, it carries on."""
        if (epoch := checked_epoch(epoch)) not in (self._start.epoch, self.epoch):
            self._move_to(self._beginning(epoch))
        elif epoch == self.epoch:
            self._start = self._settled(self._start)

    @property
    def sampler(self) -> Self:
        """Itself, as Lightning looks for a DataLoader's samplers, and calls their ``set_epoch``."""
        return self

    batch_sampler = sampler

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """An epoch's batches. After a loop that breaks, the next starts where that one did."""
        if not len(self):
            raise OptionError(
                f"drop_last leaves no step: no shape has the {self._width} samples that one takes"
            )
        self._warn_of_rare_shapes()
        self._leave_inherited()
        self._loop, loop, epoch = self._loop + 1, self._loop + 1, self._start.epoch
        if epoch != self.epoch:  # What a state has left makes no step on this many ranks.
            self._move_to(self._settled(self._start))
            return
        self._plan_from(self._start)
        self._workers().hurry()
        while True:
            self._read_ahead(1)
            batch = self._batch_of(pending := self._ahead[0])
            self._ahead.popleft()
            self._read_ahead(0)
            self._now = pending.after
            if is_last := pending.after.epoch != epoch:
                self._start = pending.after
            del pending
            yield batch
            if is_last:
                return
            if loop != self._loop:
                raise RunError(
                    "a Loader serves one loop at a time, and since this one's last batch another "
                    "has begun, or the Loader was closed or moved; leave the loop, and begin again"
                )

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch, as plain values. It is the same on every rank."""
        position = {"epoch": self._now.epoch, "taken": list(self._now.taken)}
        return versioned.header(versioned.LOADER_FORMAT) | {"schedule": self._identity} | position

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop carry on from a state, with any ``world_size`` and ``batch_size``.

        Raises:
            OptionError: It is no state, or is of another schedule.
        """
        if not isinstance(state, Mapping) or state.get("format") != versioned.LOADER_FORMAT:
            raise OptionError(f"this is not the state_dict of a Loader: {state!r:.80}")
        versioned.check_header(state, versioned.LOADER_FORMAT, "the Loader's state")
        try:
            was, epoch, taken = dict(state["schedule"]), state["epoch"], tuple(state["taken"])
            self._refuse_changes(was)
            groups = zip(taken, self._schedule.groups, strict=True)
            if not all(isinstance(n, int) and 0 <= n <= group.slots for n, group in groups):
                raise ValueError(f"taken is {taken}")
            place = _Place(checked_epoch(epoch), taken)
        except OptionError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise OptionError(f"the Loader's state is damaged: {error!r}") from None
        self._move_to(self._settled(place))

    def close(self) -> None:
        """Ends the workers. Another loop starts them again."""
        self._loop += 1
        self._leave_inherited()
        self._forget_plans()
        if self._pool:
            self._pool.close()
        self._pool = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy reads the manifest again, and has workers of its own."""
        return {"given": self._given, "places": (self._start, self._now)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        manifest, options = state["given"]
        Loader.__init__(self, manifest, **options)
        self._start, self._now = state["places"]

    @property
    def _identity(self) -> dict[str, Any]:
        """All that decides which frames a slot stands for."""
        options = self._options
        sample = options.sample and str(without_code(name_of(options.sample)))
        code = hashlib.sha256(str(code_digest(options.sample)).encode()).hexdigest()[:16]
        plain = {name: getattr(options, name) for name in ("seed", "shuffle", "views", "tolerance")}
        return {"sample": sample, **plain, "rows": self._roster.digest, "code": code}

    def _refuse_changes(self, was: Mapping[str, Any]) -> None:
        for name, value in self._identity.items():
            if was[name] != value and not (name == "code" and self._options.allow_changed_code):
                change = {
                    "rows": "the manifest's videos, their paths, weights or buckets differ",
                    "code": "the sampler was edited; if it still chooses the same frames, give "
                    "allow_changed_code=True",
                }.get(name, f"{name} was {was[name]} and is now {value}")
                raise OptionError(f"the state is of another schedule: {change}")

    @property
    def _ranks(self) -> tuple[int, int]:
        """Asked at each use, as Lightning makes its loaders before it starts the ranks."""
        options = self._options
        return (
            _rank_and_size()
            if options.world_size is None
            else (options.rank or 0, options.world_size)
        )

    @property
    def _width(self) -> int:
        return self._options.batch_size * self._ranks[1]

    def _warn_of_rare_shapes(self) -> None:
        groups = self._schedule.groups
        rare = sum(group.slots for group in groups if group.slots < self._width)
        if rare and len(groups) > 1 and self._once("rare shapes"):
            logger.warning(
                "A batch has one shape, and the shapes of %d of the samples fill no step, so %s. "
                "For fewer shapes, give a crop, a size of (height, width), or fewer buckets",
                rare,
                "no epoch has them" if self._options.drop_last else "their batches have fillers",
            )

    def _beginning(self, epoch: int) -> _Place:
        return _Place(epoch, (0,) * len(self._schedule.groups))

    def _settled(self, place: _Place) -> _Place:
        """The place, or the next epoch's beginning if no step is left."""
        is_over = any(place.taken) and not self._schedule.count(self._width, place.taken)
        return self._beginning(place.epoch + 1) if is_over else place

    def _move_to(self, place: _Place) -> None:
        """Also ends any loop that is running, which would go on from where it was."""
        self._start = self._now = place
        self._loop += 1

    def _leave_inherited(self) -> None:
        """Begins without workers in each process. A forked one has none of its parent's threads."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._pool = None
            self._ahead: deque[_Pending] = deque()
            self._planned: Iterator[_Pending] = iter(())
            self._planned_for: tuple[int, int] | None = None

    def _plan_from(self, place: _Place) -> None:
        """Keeps what is being read ahead, if that is what follows the place."""
        if not (
            self._ahead and self._ahead[0].before == place and self._planned_for == self._ranks
        ):
            self._forget_plans()
            self._planned_for = self._ranks
            self._planned = _plans(weakref.proxy(self), place)

    def _forget_plans(self) -> None:
        while self._ahead:
            for future in self._ahead.pop().parts:
                future.cancel()
        self._planned = iter(())

    def _read_ahead(self, needed: int) -> None:
        """Keeps the workers busy, on into the next epoch, within a bound on the bytes that wait.

        A transform in this process shares torch's and Python's random generators with the trainer.
        So it runs only while the trainer waits, for the batches that are ``needed`` now.
        """
        ahead, least, most = self._ahead, 2, _PARTS_A_WORKER * self._workers().size
        if self._options.transform and self._options.num_actors == 0:
            least, most = needed, 0
        while len(ahead) < least or (
            sum(len(each.parts) for each in ahead) < most
            and sum(each.nbytes for each in ahead) < _AHEAD_BYTES
        ):
            try:
                ahead.append(next(self._planned))
            except BaseException:  # Even Ctrl-C ends the generator.
                self._forget_plans()
                raise

    def _workers(self) -> Pool:
        if not self._pool:
            options, exchange = self._options, None
            if self._shares_versions and options.num_actors != 0 and is_for_ray(options):
                from raydecode.runtime.cluster import exchange_with_cache

                exchange = partial(exchange_with_cache, shelf=uuid.uuid4().hex)
            make = partial(PartWorker, self._roster.spec, exchange)
            self._pool = Pool(make, self._executor, self._ranks[1])
            if exchange:
                exchange([], {})  # The cache ends with whoever starts it, and actors may die.
        return self._pool

    def _submitted(self, place: _Place, step: Step) -> _Pending:
        """Has this rank's batch of a step read, in parts that several workers can share."""
        size, form = self._options.batch_size, self._roster.forms[step.group]
        slots = step.start + self._ranks[0] * size + np.arange(size)
        picks = self._schedule.picks(place.epoch, step.group, slots)
        spec, rows = self._roster.spec, self._roster.rows.take(picks.row)
        frame_bytes = 3 * math.prod(form.size) if form.size else spec.frame_bytes
        nbytes = size * (form.length or spec.frames_per_sample) * frame_bytes
        least, parts = 1 if any(place.taken) or self._options.transform else _FIRST_PARTS, []
        count = min(max(math.ceil(nbytes / budget.BATCH_BYTES), least), size)
        for some in np.array_split(np.arange(size), count):
            unit = unit_of(
                rows.take(some), Picks._make(each[some] for each in picks), place.epoch, form
            )
            parts.append(self._workers().submit(unit, place.epoch > self._start.epoch))
        taken = list(place.taken)
        taken[step.group] = min(step.start + self._width, self._schedule.groups[step.group].slots)
        after = self._settled(_Place(place.epoch, tuple(taken)))
        return _Pending(place, after, form, picks, parts, nbytes)

    def _batch_of(self, pending: _Pending) -> dict[str, Any]:
        import torch

        try:
            parts = [future.result()[0] for future in pending.parts]
            errors = [error for part in parts for error in part.errors]
            if errors and self._options.on_error == "raise":
                raise errors[0]
        except Exception:
            self._forget_plans()  # So that another loop tries again.
            raise
        for error in errors:
            if self._once(f"{error.video} {error.kind}"):
                logger.warning("Filling in (%s): %s", error.kind, error)
        if all(part.table is None for part in parts):
            parts.append(self._stand_in(pending, errors))
        for part in parts:
            add_counts(self.stats, part.stats)
        advise(self.stats, self._once)
        return joined(parts, pending.picks.is_filler, pins=torch.cuda.is_available())

    def _stand_in(self, pending: _Pending, errors: list[VideoError]) -> Part:
        """Any sample that can be read, in the batch's form."""
        epoch = pending.before.epoch
        for attempt in range(_SPARES):
            picks = self._schedule.spare(epoch, int(pending.picks.row[0]), attempt)
            unit = unit_of(self._roster.rows.take(picks.row), picks, epoch, pending.form, True)
            part: Part = self._workers().submit(unit).result()[0]
            if part.table is not None:
                return part
        cause = f"The first error: {errors[0]}" if errors else "The transform keeps none"
        raise RunError(f"no sample of a batch, nor {_SPARES} others, could be read. {cause}")


def _plans(loader: Loader, place: _Place) -> Iterator[_Pending]:
    """Submits a batch at each step, for ever. It holds the loader weakly, so that its pool ends."""
    while True:
        for step in loader._schedule.steps(place.epoch, loader._width, place.taken):
            pending = loader._submitted(place, step)
            place = pending.after
            yield pending
            del pending


def _rank_and_size() -> tuple[int, int]:
    """By ``torch.distributed``, or else Ray Train, or else ``torchrun``'s variables."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if train := sys.modules.get("ray.train"):
        with suppress(RuntimeError):  # This is no worker of Ray Train's.
            context = train.get_context()
            return context.get_world_rank(), context.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1
