"""The Ray dataset that `read_frames` gives: an ordinary one that also knows when it is consumed.

It is a subclass, and so is whatever its methods make of it. Each carries a `Consumer`, which runs
the loops over it and over its shards.
"""

from __future__ import annotations

import functools
import inspect
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, cast

import ray
from ray.data import DataContext, DataIterator, Dataset
from ray.data.dataset import MaterializedDataset, Schema

from raydecode.errors import OptionError, logger
from raydecode.runtime import _ray_compat
from raydecode.training.epochs import Consumer, Epochs, Split
from raydecode.training.progress import Progress

_SPLIT_KEY = "raydecode.split"
_SPLITS = ("split", "split_at_indices", "split_proportionately", "train_test_split")
_DRAWS = ("random_sample", "streaming_train_test_split")
_is_inside_method: ContextVar[bool] = ContextVar("is_inside_method", default=False)


class Known(NamedTuple):
    """Functions that give a dataset's schema and its count, or None where only decoding would."""

    schema: Callable[[], Any] = lambda: None
    rows: Callable[[], int | None] = lambda: None


class EpochDataset(Dataset):
    consumer = Consumer()
    known = Known()
    """Only the dataset of `read_frames` itself has one, and not what is made of it."""

    def schema(self, fetch_if_missing: bool = True) -> Schema | None:
        if (schema := self.known.schema()) is not None:
            return Schema(schema, data_context=self.context)
        return cast(Schema | None, _keeping_track(Dataset.schema)(self, fetch_if_missing))

    def count(self) -> int:
        is_whole = not any(each.resume or each.is_followed for each in self.consumer.sources)
        count = self.known.rows() if is_whole else None
        return int(_keeping_track(Dataset.count)(self) if count is None else count)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "consumer": self.consumer}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.consumer = state["consumer"]

    @staticmethod
    def copy(ds: Any, *arguments: Any, **options: Any) -> Dataset:
        return with_consumer(Dataset.copy(ds, *arguments, **options), ds.consumer)

    def iterator(self) -> DataIterator:
        iterator = super().iterator()
        return _ray_compat.consumed_by(iterator, self.consumer) if self._has_sources else iterator

    def streaming_split(self, n: int, **options: Any) -> list[DataIterator]:
        if not self._has_sources:
            return super().streaming_split(n, **options)
        split = Split(uuid.uuid4().hex, n)
        consumers = self.consumer.shards(split)
        _warn_of_replay(self.consumer)
        keys = [source.key for source in self.consumer.sources]
        self.context.set_config(_SPLIT_KEY, (split, keys))  # For the splitting actor's copy.
        try:
            shards = super().streaming_split(n, **options)
        finally:
            self.context.remove_config(_SPLIT_KEY)
        return list(map(_ray_compat.consumed_by, shards, consumers))

    @property
    def _has_sources(self) -> bool:
        return bool(self.consumer.sources)


class MaterializedEpochDataset(EpochDataset, MaterializedDataset[Any]):
    num_blocks = MaterializedDataset.num_blocks


def with_consumer(dataset: Dataset, consumer: Consumer) -> Dataset:
    """Makes a new dataset one of these classes."""
    is_materialized = isinstance(dataset, MaterializedDataset)
    dataset.__class__ = MaterializedEpochDataset if is_materialized else EpochDataset
    vars(dataset)["consumer"] = consumer
    return dataset


def with_known(dataset: Dataset, known: Known) -> Dataset:
    vars(dataset)["known"] = known
    return dataset


def start_of_execution(epochs: Epochs, context: DataContext) -> Progress:
    """Where the execution starts that Ray is planning in this thread."""
    if epochs.opening:
        return epochs.opening
    split, keys = context.get_config(_SPLIT_KEY, (None, ()))
    if epochs.key in keys:
        return epochs.plan_for(split)
    start = epochs.progress()
    if _is_inside_method.get() or _ray_compat.is_executing_a_look():
        return start
    # A dataset of Ray's own class has taken this one in, so no `Consumer` sees the loop.
    if epochs.resume:
        raise OptionError(
            "a dataset with resume= can't be resumed exactly from inside another kind of dataset; "
            "call union, mix, zip or join on the one from read_frames"
        )
    epochs.own.finish(start.epoch, [epochs.share])
    return start


def _keeping_track(method: Callable[..., Any]) -> Callable[..., Any]:
    """One of `Dataset`'s methods, whose datasets have a `Consumer` too."""

    @functools.wraps(method)
    def tracked(self: EpochDataset, *arguments: Any, **options: Any) -> Any:
        others = [each for each in (*arguments, *options.values()) if isinstance(each, Dataset)]
        consumer = _after(method.__name__, self.consumer, others, options)
        is_lazy = consumer.sources and not isinstance(self, MaterializedDataset)
        if is_lazy and any(source.resume or source.is_followed for source in consumer.sources):
            _ray_compat.forget_count(self)  # The last pass may have been the rest of an epoch.
        token = _is_inside_method.set(True)
        try:
            result = method(self, *arguments, **options)
        finally:
            _is_inside_method.reset(token)
            if is_lazy:
                _ray_compat.forget_blocks(self)  # Or every later pass would give those.
        made = result if isinstance(result, list | tuple) else [result]
        for dataset in (each for each in made if isinstance(each, Dataset) and each is not self):
            frozen = consumer.frozen
            if isinstance(dataset, MaterializedDataset):
                frozen = {each.key: each.progress().epoch for each in consumer.sources} | frozen
            with_consumer(dataset, replace(consumer, frozen=frozen))
        return result

    return tracked


def _after(
    step: str, consumer: Consumer, others: list[Dataset], options: dict[str, Any]
) -> Consumer:
    """The consumer of what a method gives.

    Raises:
        OptionError: The step would choose other rows of a resumed dataset than it did before.
    """
    if others:
        given = [consumer, *(getattr(other, "consumer", Consumer()) for other in others)]
        sources = tuple(dict.fromkeys(source for each in given for source in each.sources))
        inexact = next((each.inexact for each in given if each.inexact), None)
        if step != "join" or any(each.sources for each in given[1:]):
            inexact = inexact or (
                f"{step}, whose rows don't say which dataset they are of; give read_frames one "
                "manifest with the rows of all"
            )
        frozen = {key: epoch for each in given for key, epoch in each.frozen.items()}
        is_part = any(each.is_part for each in given if each.sources)
        return Consumer(sources, inexact, is_part, consumer.is_filtered, frozen)
    if step in (*_SPLITS, *_DRAWS) and options.get("split_type") != "hash":
        inexact = (
            f"{step}, which would choose other rows in a resumed run; split the manifest instead"
        )
        if any(source.resume for source in consumer.sources):
            raise OptionError(f"a dataset can't have resume= and then {inexact}")
        is_part = consumer.is_part or step in _SPLITS
        return replace(consumer, inexact=inexact, is_part=is_part)
    if step in ("filter", "streaming_train_test_split"):
        return replace(consumer, is_filtered=True)
    return replace(consumer, is_part=True) if step == "limit" else consumer


def _warn_of_replay(consumer: Consumer) -> None:
    """Ray Train splits a dataset in an actor, and in a second one only if it restarts."""
    actor = ray.get_runtime_context().get_actor_id()
    for source in consumer.sources if actor else ():
        is_again = _ray_compat.first_value(f"epochs/{source.key}/splitter", str(actor)) != actor
        if is_again and not callable(source.resume):
            logger.warning(
                "The dataset is starting over. If it is trained on, samples will come again. To "
                "carry on after Ray Train restarts, give resume= a function that returns the last "
                "checkpoint's states"
            )


for _name, _method in vars(Dataset).items():
    if inspect.isfunction(_method) and _name[0] != "_" and _name not in vars(EpochDataset):
        setattr(EpochDataset, _name, _keeping_track(_method))
