"""A LeRobot dataset's steps as row tables, with their windows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raydecode.errors import ManifestError
from raydecode.manifest import rows as names
from raydecode.manifest.cells import is_list, plain
from raydecode.manifest.lerobot.metadata import Episode, read_table
from raydecode.manifest.schemas import conform
from raydecode.manifest.shards import Shard
from raydecode.storage.folder import Folder

_NEEDED = ("episode_index", "frame_index", "timestamp", "task_index")


@dataclass(frozen=True)
class Wanted:
    folder: Folder
    fps: float
    shapes: Mapping[str, Sequence[int]]
    """Of each numeric feature."""
    tasks: Mapping[int, str]
    cameras: Sequence[str]
    windows: Mapping[str, Sequence[int]]
    """Offsets in steps."""
    stored: pa.Schema
    """The first data file's columns, to which the others are cast."""


@dataclass(frozen=True)
class Episodes:
    """Whole episodes. It fits `raydecode.manifest.survey.Piece`."""

    wanted: Wanted
    episodes: Sequence[Episode]
    first_row: int = 0
    file = None

    @property
    def num_rows(self) -> int:
        return sum(episode.length for episode in self.episodes)

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """One table: the user's columns, and each camera's request columns."""
        wanted, steps = self.wanted, self._steps()
        lengths = np.array([episode.length for episode in self.episodes])
        episode = np.repeat(np.arange(len(lengths)), lengths)
        last = (np.cumsum(lengths) - 1)[episode, None]
        first = last - lengths[episode, None] + 1

        def window(key: str) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
            asked = np.arange(len(steps))[:, None] + np.array(wanted.windows.get(key, [0]))
            inside = np.clip(asked, first, last)
            return inside, inside != asked

        if "task" not in steps.schema.names:
            indices = pc.index_in(steps["task_index"], pa.array(list(wanted.tasks), pa.int64()))
            texts = pa.array(list(wanted.tasks.values()), pa.string())
            steps = steps.append_column("task", texts.take(indices))
        made = {
            key: self._feature(key, plain(steps[key]), window(key)[0]) for key in steps.schema.names
        }
        for key in wanted.windows:
            made[f"{key}_is_pad"] = _column(window(key)[1])

        stamps = plain(steps["timestamp"])
        stamps = stamps.flatten() if is_list(stamps.type) else stamps
        seconds = stamps.to_numpy(zero_copy_only=False).astype(np.float64)
        for number, key in enumerate(wanted.cameras):
            files, *span = zip(*(each.videos[key] for each in self.episodes), strict=True)
            uris = pa.array([f"{wanted.folder.location}/{file}" for file in files], pa.string())
            start, end = np.array(span, np.float64)[:, episode, None]
            times = start + seconds[window(key)[0]]
            # Beyond these, the nearest frame in a joined video is another episode's.
            half = 0.5 / wanted.fps
            is_inside = ((times >= start - half) & (times < end - half)).all(axis=1)
            requests = {
                names.URI: uris.take(episode),
                names.TIMESTAMP: _column(times).cast(pa.list_(pa.float64())),
                names.PROBLEM: pc.if_else(
                    is_inside, None, f"timestamp lies outside the episode's part of {key}"
                ),
            }
            made.update({names.of_camera(name, number): each for name, each in requests.items()})
        yield pa.table(made)

    def _steps(self) -> pa.Table:
        folder = self.wanted.folder
        in_file: dict[str, list[Episode]] = {}
        for episode in self.episodes:
            in_file.setdefault(episode.data_file, []).append(episode)

        def read(name: str) -> pa.Table:
            table = read_table(folder, name).replace_schema_metadata()
            if missing := [column for column in _NEEDED if column not in table.schema.names]:
                raise ManifestError(f"{folder}/{name} has no column {missing[0]}")
            indices = table["episode_index"].to_numpy()
            found = dict(zip(*np.unique(indices, return_counts=True), strict=True))
            for episode in in_file[name]:
                if (count := found.get(episode.index, 0)) != episode.length:
                    raise ManifestError(
                        f"{folder}/{name} has {count} steps of episode {episode.index}, but meta "
                        f"says {episode.length}"
                    )
            return table.filter(np.isin(indices, [episode.index for episode in in_file[name]]))

        tables = folder.each(read, list(in_file))
        schema = self.wanted.stored
        steps = pa.concat_tables(
            pa.Table.from_arrays(conform(table, schema, f"{folder}/{name}"), schema=schema)
            for name, table in zip(in_file, tables, strict=True)
        )
        steps = steps.drop_columns(
            [key for key in self.episodes[0].videos if key in steps.schema.names]
        )
        return steps.sort_by([("episode_index", "ascending"), ("frame_index", "ascending")])

    def _feature(self, key: str, values: pa.Array, window: NDArray[np.int64]) -> pa.Array:
        """Numbers come as lists of a fixed size or as tensors, which batch into torch."""
        shape, count = self.wanted.shapes.get(key), len(values)
        has_window = key in self.wanted.windows
        if shape is None or not is_list(values.type):
            if not has_window:
                return values
            return pa.FixedSizeListArray.from_arrays(values.take(window.ravel()), window.shape[1])
        while is_list(values.type):
            if values.null_count or len(pc.list_value_length(values).unique()) > 1:
                raise ManifestError(
                    f"{self.wanted.folder}: not every {key} is of shape {list(shape)}"
                )
            values = plain(values.flatten())
        if len(values) != count * math.prod(shape):
            shape = [len(values) // count]  # The data knows better than info.json.
        array = values.to_numpy(zero_copy_only=False).reshape(count, *shape)
        return _column(array[window] if has_window else array)


@dataclass(frozen=True)
class RobotShard(Shard):
    def read(self) -> Iterator[pa.Table]:
        for table in self.piece.tables():
            count = len(table)
            row_ids = np.arange(self.first_row_id, self.first_row_id + count)
            table = table.append_column(names.ROW_ID, pa.array(row_ids))
            table = table.append_column(names.OFFSET, pa.array(np.zeros(count, np.int64)))
            for field in names.REQUEST_SCHEMA:
                if field.name not in table.schema.names:
                    table = table.append_column(field, pa.nulls(count, field.type))
            yield table


def _column(array: NDArray[Any]) -> pa.Array:
    shape = array.shape[1:]
    flat = pa.array(array.ravel())
    lists = pa.FixedSizeListArray.from_arrays(flat, math.prod(shape))
    if len(shape) == 1:
        return lists
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(flat.type, shape), lists)
