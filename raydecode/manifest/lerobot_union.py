"""Several LeRobot datasets as one manifest, whose ``dataset_index`` tells their rows apart."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from raydecode.errors import ManifestError
from raydecode.manifest.formats import Piece
from raydecode.manifest.lerobot import LeRobotManifest, open_lerobot
from raydecode.manifest.rows import PREFIX
from raydecode.storage.urls import redact

DATASET_INDEX = pa.field("dataset_index", pa.int32())


def open_all(roots: Sequence[Any], kept: Collection[str] | None, **options: Any) -> LeRobotManifest:
    """Opens each with the ``options`` of `open_lerobot`, and joins them in order.

    They must have the same cameras, and the same features of those that are ``kept``.
    """
    if not roots:
        raise ManifestError("the list of LeRobot datasets is empty")
    first = open_lerobot(roots[0], **options)
    others = [open_lerobot(root, **options, order=[*first.cameras]) for root in roots[1:]]
    datasets = [first, *others]
    for other in others:
        names = [each.shards[0].base for each in (first, other)]
        check_alike(
            names, _cameras(first), _cameras(other), "choose those that all have with cameras"
        )
        features = _features(first, kept), _features(other, kept)
        check_alike(names, *features, "choose those that all have with keep_columns")
        own = {key: each for key, each in first.value_names.items() if key in features[0]}
        check_order(names, own, other.value_names)
    shared = (
        f for f in first.schema if all(_features(d, None).get(f.name) == f.type for d in others)
    )
    schema = pa.schema([*(f for f in shared if f.name != DATASET_INDEX.name), DATASET_INDEX])
    layout, shards, count = replace(first.shards[0].layout, schema=schema), [], 0
    for number, dataset in enumerate(datasets):
        if DATASET_INDEX.name in dataset.schema.names:
            raise ManifestError(
                f"{redact(str(roots[number]))} has a dataset_index, which raydecode adds"
            )
        for shard in dataset.shards:
            piece = Piece(
                None, count, shard.num_rows, partial(_tables, shard.piece, schema, number)
            )
            shards.append(replace(shard, first_row_id=count, piece=piece, layout=layout))
            count += shard.num_rows
    return replace(
        first,
        schema=schema,
        shards=tuple(shards),
        num_rows=count,
        local_paths=tuple(path for each in datasets for path in each.local_paths),
        rows_in_memory=min(each.rows_in_memory for each in datasets),
    )


def check_alike(
    names: Sequence[object], one: Mapping[str, object], other: Mapping[str, object], advice: str
) -> None:
    """Raises unless two datasets, of these names, describe the same things in the same way."""
    for key in {**one, **other}:
        if one.get(key) != other.get(key):
            first, second = (
                f"{each.get(key, 'missing')} in {redact(str(name))}"
                for each, name in zip((one, other), names, strict=True)
            )
            raise ManifestError(f"{key} is {first}, but {second}; {advice}")


def check_order(
    names: Sequence[object], one: Mapping[str, list[str]], other: Mapping[str, list[str]]
) -> None:
    """Raises if a feature has the same values in another order. Other names may be synonyms."""
    for key, own in one.items():
        if sorted(own) == sorted(other.get(key, ())):
            check_alike(names, {key: own}, {key: other.get(key, own)}, "give them one order")


def _cameras(dataset: LeRobotManifest) -> dict[str, str]:
    def kind(levels: Sequence[float] | None) -> str:
        scale = levels and f"{levels[0]:g}, {levels[len(levels) // 2]:g} and {levels[-1]:g} m"
        return f"a depth camera whose scale runs through {scale}" if scale else "a camera"

    return {name: kind(dataset.depth_levels.get(name)) for name in dataset.cameras}


def _features(dataset: LeRobotManifest, kept: Collection[str] | None) -> dict[str, pa.DataType]:
    return {each.name: each.type for each in dataset.schema if kept is None or each.name in kept}


def _tables(
    piece: Piece, schema: pa.Schema, number: int, needed: Collection[str]
) -> Iterator[pa.Table]:
    for table in piece.tables(needed):
        table = table.append_column(
            DATASET_INDEX, pa.repeat(pa.scalar(number, pa.int32()), len(table))
        )
        yield table.select(
            [*schema.names, *(n for n in table.schema.names if n.startswith(PREFIX))]
        )
