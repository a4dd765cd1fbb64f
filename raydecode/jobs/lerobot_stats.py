"""`lerobot_stats`: pools LeRobot datasets' statistics, in the units that their rows come in.

A feature's are pooled from those that each dataset stores. A camera's are measured on some of its
frames, as the stored ones have other units, and LeRobot 0.4 stores a wrong deviation.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydecode.errors import ManifestError
from raydecode.manifest.lerobot import value_names
from raydecode.manifest.lerobot_meta import Metadata, read_metadata
from raydecode.manifest.lerobot_union import check_alike, check_order
from raydecode.options.models import FrameOptions
from raydecode.reader.engine import Engine
from raydecode.reader.opener import choose_backend
from raydecode.reader.requests import WorkUnit
from raydecode.reader.samples import Batch, apply_on_error
from raydecode.reader.spec import make_spec, manifest_of
from raydecode.storage.folder import Folder
from raydecode.video.index.model import Floats

STEPS_MEASURED = 256
_NAMES = ("mean", "std", "min", "max")


class _Part(NamedTuple):
    """The statistics of so many steps."""

    steps: float
    mean: Floats
    std: Floats
    min: Floats
    max: Floats


def pooled_stats(roots: Sequence[Any], options: FrameOptions) -> dict[str, dict[str, Floats]]:
    """By feature or camera, for those that every dataset has."""
    if not roots:
        raise ManifestError("the list of LeRobot datasets is empty")
    found: list[dict[str, list[_Part]]] = []
    joints = []
    for root in roots:
        meta = read_metadata(folder := Folder(root, options.storage_options))
        joints.append(value_names(meta.features))
        found.append(defaultdict(list))
        for key, part in chain(
            _stored(folder, meta), _measured(root, options) if meta.cameras else ()
        ):
            found[-1][key].append(part)
    shared = [key for key in found[0] if all(key in each for each in found)]
    shapes = [{key: f"of shape {each[key][0].mean.shape}" for key in shared} for each in found]
    for at in range(1, len(roots)):
        check_alike([roots[0], roots[at]], shapes[0], shapes[at], "they can't be pooled")
        check_order([roots[0], roots[at]], joints[0], joints[at])
    return {key: _pooled([part for each in found for part in each[key]]) for key in shared}


def _pooled(parts: Sequence[_Part]) -> dict[str, Floats]:
    steps, means, deviations, lows, highs = map(np.array, zip(*parts, strict=True))
    mean = np.average(means, 0, steps)
    variance = np.average(deviations**2 + (means - mean) ** 2, 0, steps)
    return dict(zip(_NAMES, (mean, np.sqrt(variance), lows.min(0), highs.max(0)), strict=True))


def _stored(folder: Folder, meta: Metadata) -> Iterator[tuple[str, _Part]]:
    """The numeric features', for the whole dataset or, in v2.1, for each episode."""
    lengths = {episode.index: episode.length for episode in meta.episodes}
    numeric = [
        key for key, each in meta.features.items() if each["dtype"] not in ("video", "image")
    ]
    try:
        groups: list[tuple[int, Mapping[str, Any]]]
        if (data := folder.read("meta/episodes_stats.jsonl")) is not None:
            rows = (json.loads(line) for line in data.splitlines() if line.strip())
            stored = {row["episode_index"]: row["stats"] for row in rows}
            if missing := lengths.keys() - stored.keys():
                raise ManifestError(f"{folder}/meta has no statistics of episode {min(missing)}")
            groups = [(length, stored[index]) for index, length in lengths.items()]
        elif (data := folder.read("meta/stats.json")) is not None:
            groups = [(sum(lengths.values()), json.loads(data))]
        else:
            raise ManifestError(
                f"{folder} has neither meta/stats.json nor meta/episodes_stats.jsonl"
            )
        for steps, stats in groups:
            for key in filter(stats.__contains__, numeric):
                yield (
                    key,
                    _Part(steps, *(np.array(stats[key][name], np.float64) for name in _NAMES)),
                )
    except ManifestError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ManifestError(f"{folder}/meta has malformed statistics: {error!r}") from None


def _measured(root: Any, options: FrameOptions) -> Iterator[tuple[str, _Part]]:
    """Each camera's, by channel, for each of some steps from all over the dataset."""
    manifest = manifest_of(root, options, lerobot=True)
    spec, count = make_spec(options, manifest), min(manifest.num_rows, STEPS_MEASURED)
    chosen = (2 * np.arange(count) + 1) * manifest.num_rows // (2 * count)
    tables = (
        rows
        for shard in manifest.select(()).shards
        if shard.may_have(chosen)
        for rows in shard.read()
    )
    rows = pa.concat_tables(table.filter(np.isin(table["row_id"], chosen)) for table in tables)
    with closing(Engine(options, choose_backend(options))) as engine:
        for batch in apply_on_error(engine.read(spec, WorkUnit(rows)), "raise"):
            assert isinstance(batch, Batch)
            for column, frames in zip(spec.pixel_columns, batch.pixels, strict=True):
                for frame in frames:
                    values = np.asarray(frame, np.float64).reshape(-1, np.shape(frame)[-1]).T.copy()
                    numbers = values.mean(1), values.std(1), values.min(1), values.max(1)
                    yield column.name, _Part(manifest.num_rows / count, *numbers)
