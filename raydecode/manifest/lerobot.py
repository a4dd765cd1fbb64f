"""LeRobot datasets, v2.1 and v3.0, as manifests with a row for each step.

A dataset is a folder with options of its own, so it has `open_lerobot` and is no `Format`. A window
is the steps around a row's own that ``delta_timestamps`` asks for.
"""

import io
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from PIL import Image

from raydecode.errors import ManifestError, OptionError, RunError
from raydecode.manifest import rows as names
from raydecode.manifest.discover import file_in
from raydecode.manifest.formats import Piece
from raydecode.manifest.lerobot_meta import (
    INFO,
    Episode,
    Metadata,
    read_metadata,
    read_table,
)
from raydecode.manifest.manifest import Manifest, Shard
from raydecode.manifest.rows import ROW_ID, RowLayout, user_columns
from raydecode.manifest.schema import conform, is_list, plain
from raydecode.storage import versioned
from raydecode.storage.folder import Folder
from raydecode.storage.urls import StorageOptions

_SHARD_ROWS = 100_000
_MEMORY_BUDGET = 128 << 20
_GRID_SECONDS = 0.001
_REQUIRED = ("episode_index", "frame_index", "timestamp", "task_index")


@dataclass(frozen=True, kw_only=True)
class LeRobotManifest(Manifest):
    rows_in_memory: int  # How many rows to hold at once. Windows can make a row kilobytes long.
    depth_levels: Mapping[str, tuple[float, ...]]  # By depth camera: each stored level's metres.
    value_names: Mapping[str, list[str]]  # By feature, where it lists them.


def open_lerobot(
    root: Any,
    *,
    episodes: Sequence[int] | None = None,
    cameras: Sequence[str] | None = None,
    delta_timestamps: Mapping[str, Sequence[float]] | None = None,
    storage_options: StorageOptions | None = None,
    order: Sequence[str] = (),
) -> LeRobotManifest:
    """Reads a dataset's metadata, and cuts its episodes into shards.

    ``order`` is that of another dataset's cameras, which these are to have too.
    """
    folder = Folder(root, storage_options)
    meta = read_metadata(folder)
    chosen = _select_episodes(meta, episodes)
    if not chosen:
        raise ManifestError(f"{folder}: there is no step to read: it, or episodes, is empty")
    _check_names(cameras or (), meta.cameras, "cameras", "camera with video")
    cameras = list(dict.fromkeys(meta.cameras if cameras is None else cameras))
    cameras = [*(key for key in order if key in cameras), *(k for k in cameras if k not in order)]
    if not cameras:
        raise OptionError(
            f"{folder}: there is no camera to decode; those stored as images don't count"
        )
    windows = _windows(meta, cameras, delta_timestamps or {})
    shapes = {
        key: feature["shape"]
        for key, feature in meta.features.items()
        if feature["dtype"].startswith(("float", "int", "uint", "bool"))
        and all(isinstance(side, int) and side > 0 for side in feature["shape"])
    }
    stored = _stored_steps(folder, chosen[:1])[0][1].schema
    # Depth from video is in metres, so the depth images beside it must be too.
    depth_images = meta.depth_images if meta.depth_levels else {}
    reader = _StepReader(
        folder, meta.fps, shapes, meta.tasks, cameras, windows, stored, depth_images
    )

    first = next(reader.tables(chosen[:1]))
    if ROW_ID in first.schema.names:
        raise ManifestError(f"{folder} has a feature named {ROW_ID}, which raydecode adds")
    schema = pa.schema([first.schema.field(name) for name in user_columns(first.schema)])
    _check_names(windows, [*schema.names, *cameras], "delta_timestamps", "feature")
    lengths = {key: len(windows[key]) if key in windows else None for key in cameras}
    layout = RowLayout(
        schema, {}, wants_frames=True, clip_length=None, listed=True, cameras=lengths
    )
    shards, count = [], 0
    rows_in_memory = max(1, _MEMORY_BUDGET * len(first) // first.nbytes)
    for some in _in_shards(chosen, min(_SHARD_ROWS, rows_in_memory)):
        num_rows = sum(episode.length for episode in some)
        piece = Piece(None, count, num_rows, partial(reader.tables, some))
        shards.append(_LeRobotShard(count, num_rows, piece, layout, folder.location))
        count += num_rows
    return LeRobotManifest(
        **vars(layout),
        shards=tuple(shards),
        num_rows=count,
        local_paths=(folder.location,) if folder.is_local else (),
        rows_in_memory=rows_in_memory,
        value_names=value_names(meta.features),
        depth_levels={key: meta.depth_levels[key] for key in cameras if key in meta.depth_levels},
    )


def value_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """The names of each numeric feature's values, such as an action's joints."""
    found = {}
    for key, feature in features.items():
        names = feature.get("names")
        names = next(iter(names.values()), None) if isinstance(names, dict) else names
        if isinstance(names, list) and feature["dtype"] not in ("video", "image"):
            found[key] = [*map(str, names)]
    return found


def is_lerobot(source: object, storage_options: StorageOptions | None) -> bool:
    """Whether it is a dataset's folder, or a list with one among its first two."""
    places = source[:2] if isinstance(source, list | tuple) else [source]
    return any(b"codebase_version" in (file_in(p, INFO, storage_options) or b"") for p in places)


def _stored_steps(folder: Folder, episodes: Sequence[Episode]) -> list[tuple[str, pa.Table]]:
    """The episodes' rows, by data file. Some datasets' metadata names the wrong files."""
    indices = [episode.index for episode in episodes]

    def read(name: str) -> tuple[str, pa.Table]:
        table = read_table(folder, name).replace_schema_metadata()
        if missing := [column for column in _REQUIRED if column not in table.schema.names]:
            raise ManifestError(f"{folder}/{name} has no column {missing[0]}")
        return name, table.filter(np.isin(table["episode_index"].to_numpy(), indices))

    def checked(names: Sequence[str]) -> list[tuple[str, pa.Table]]:
        tables = folder.each(read, names)
        found = Counter(
            index for _, table in tables for index in table["episode_index"].to_pylist()
        )
        for episode in episodes:
            if (count := found[episode.index]) != episode.length:
                raise ManifestError(
                    f"{folder}/{episode.data_file} has {count} steps of episode {episode.index}, "
                    f"but meta says {episode.length}"
                )
        return tables

    def has_some(name: str) -> bool:
        with folder.open(name) as file:
            groups = versioned.row_groups(file, f"{folder}/{name}", ["episode_index"])
            return any(
                np.isin(group["episode_index"].to_numpy(), indices).any() for group in groups
            )

    try:
        return checked(list(dict.fromkeys(episode.data_file for episode in episodes)))
    except ManifestError as error:
        names = [name for name in folder.files_under("data") if name.endswith(".parquet")]
        try:
            return checked(list(itertools.compress(names, folder.each(has_some, names))))
        except (ManifestError, RunError, KeyError):
            raise error from None


@dataclass(frozen=True)
class _StepReader:
    folder: Folder
    fps: float
    shapes: Mapping[str, Sequence[int]]  # Of each numeric feature.
    tasks: Mapping[int, str]
    cameras: Sequence[str]
    windows: Mapping[str, Sequence[int]]  # By feature: offsets in steps.
    stored: pa.Schema  # The first data file's columns, to which the others are cast.
    depth_images: Mapping[str, str | None]  # Those to give in metres, with their stored units.

    def tables(self, episodes: Sequence[Episode], _needed: object = None) -> Iterator[pa.Table]:
        """One table: the user's columns, and each camera's request columns."""
        steps = self._steps(episodes)
        lengths = np.array([episode.length for episode in episodes])
        episode = np.repeat(np.arange(len(lengths)), lengths)
        last = (np.cumsum(lengths) - 1)[episode, None]
        first = last - lengths[episode, None] + 1

        def window(key: str) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
            asked = np.arange(len(steps))[:, None] + np.array(self.windows.get(key, [0]))
            inside = np.clip(asked, first, last)
            return inside, inside != asked

        if "task" not in steps.schema.names:
            indices = pc.index_in(steps["task_index"], pa.array(list(self.tasks), pa.int64()))
            texts = pa.array(list(self.tasks.values()), pa.string())
            steps = steps.append_column("task", texts.take(indices))
        columns = {
            key: self._feature(key, plain(steps[key]), window(key)[0]) for key in steps.schema.names
        }
        for key in self.windows:
            columns[f"{key}_is_pad"] = _column(window(key)[1])

        stamps = plain(steps["timestamp"])
        stamps = stamps.flatten() if is_list(stamps.type) else stamps
        seconds = stamps.to_numpy(zero_copy_only=False).astype(np.float64)
        for number, key in enumerate(self.cameras):
            files, *span = zip(*(each.videos[key] for each in episodes), strict=True)
            uris = pa.array([f"{self.folder.location}/{file}" for file in files], pa.string())
            start, end = np.array(span, np.float64)[:, episode, None]
            times = start + seconds[window(key)[0]]
            # Beyond these, the nearest frame in a joined video is another episode's.
            half = 0.5 / self.fps
            is_inside = ((times >= start - half) & (times < end - half)).all(axis=1)
            requests = {
                names.URI: uris.take(episode),
                names.TIMESTAMP: _column(times).cast(pa.list_(pa.float64())),
                names.PROBLEM: pc.if_else(
                    is_inside, None, f"timestamp lies outside the episode's part of {key}"
                ),
            }
            columns.update({names.of_camera(name, number): each for name, each in requests.items()})
        yield pa.table(columns)

    def _steps(self, episodes: Sequence[Episode]) -> pa.Table:
        folder, schema = self.folder, self.stored
        steps = pa.concat_tables(
            pa.Table.from_arrays(conform(table, schema, f"{folder}/{name}"), schema=schema)
            for name, table in _stored_steps(folder, episodes)
        )
        steps = steps.drop_columns([key for key in episodes[0].videos if key in schema.names])
        for key in self.depth_images.keys() & set(steps.schema.names):
            images = [_in_metres(cell, self.depth_images[key]) for cell in steps[key].to_pylist()]
            at = steps.schema.get_field_index(key)
            steps = steps.set_column(at, key, pa.array(images, steps[key].type))
        return steps.sort_by([("episode_index", "ascending"), ("frame_index", "ascending")])

    def _feature(self, key: str, values: pa.Array, window: NDArray[np.int64]) -> pa.Array:
        """One feature's column. Numeric lists become fixed-size, so that they batch into torch."""
        shape, count = self.shapes.get(key), len(values)
        has_window = key in self.windows
        if shape is None or not is_list(values.type):
            if not has_window:
                return values
            return pa.FixedSizeListArray.from_arrays(values.take(window.ravel()), window.shape[1])
        while is_list(values.type):
            if values.null_count or len(pc.list_value_length(values).unique()) > 1:
                raise ManifestError(f"{self.folder}: not every {key} is of shape {list(shape)}")
            values = plain(values.flatten())
        if len(values) != count * math.prod(shape):
            shape = [len(values) // count]  # Trust the data over info.json.
        array = values.to_numpy(zero_copy_only=False).reshape(count, *shape)
        return _column(array[window] if has_window else array)


@dataclass(frozen=True)
class _LeRobotShard(Shard):
    """Its piece gives the request columns itself, so there are no roles to parse."""

    def read(self) -> Iterator[pa.Table]:
        kept = set(self.layout.schema.names)
        for table in self.piece.tables(kept):
            table = table.drop_columns([n for n in user_columns(table.schema) if n not in kept])
            count = len(table)
            row_ids = np.arange(self.first_row_id, self.first_row_id + count)
            table = table.append_column(names.ROW_ID, pa.array(row_ids))
            table = table.append_column(names.OFFSET, pa.array(np.zeros(count, np.int64)))
            for field in names.REQUEST_SCHEMA:
                if field.name not in table.schema.names:
                    table = table.append_column(field, pa.nulls(count, field.type))
            yield table


def _in_metres(cell: dict[str, Any] | None, unit: str | None) -> dict[str, Any] | None:
    """A depth image as a float32 TIFF in metres. With no unit, whole numbers are millimetres."""
    if not (cell and cell["bytes"]):
        return cell
    depth = np.asarray(Image.open(io.BytesIO(cell["bytes"])))
    if unit == "m" or (unit is None and depth.dtype.kind == "f"):
        return cell
    Image.fromarray(depth.astype(np.float32) / 1000).save(file := io.BytesIO(), "TIFF")
    return cell | {"bytes": file.getvalue()}


def _column(array: NDArray[Any]) -> pa.Array:
    shape = array.shape[1:]
    flat = pa.array(array.ravel())
    lists = pa.FixedSizeListArray.from_arrays(flat, math.prod(shape))
    if len(shape) == 1:
        return lists
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(flat.type, shape), lists)


def _select_episodes(meta: Metadata, indices: Sequence[int] | None) -> list[Episode]:
    known = {episode.index for episode in meta.episodes}
    if unknown := sorted(set(indices or ()) - known):
        raise OptionError(
            f"there is no episode {unknown[0]}: the dataset's {len(known)} are numbered from "
            f"{min(known, default=0)} to {max(known, default=0)}"
        )
    wanted = known if indices is None else set(indices)
    return [episode for episode in meta.episodes if episode.index in wanted and episode.length]


def _windows(
    meta: Metadata, cameras: Sequence[str], deltas: Mapping[str, Sequence[float]]
) -> dict[str, list[int]]:
    windows = {}
    for key, seconds in deltas.items():
        if key in meta.cameras and key not in cameras:
            raise OptionError(f"delta_timestamps names {key!r}, which cameras leaves out")
        if not seconds:
            raise OptionError(f"delta_timestamps gives no offsets for {key!r}")
        windows[key] = [round(offset * meta.fps) for offset in seconds]
        for offset, steps in zip(seconds, windows[key], strict=True):
            if abs(offset - steps / meta.fps) > _GRID_SECONDS:
                raise OptionError(
                    f"delta_timestamps gives {offset:g} s for {key!r}, which is not a whole number "
                    f"of frames at {meta.fps:g} fps; the nearest is {steps / meta.fps:.4f}"
                )
    return windows


def _check_names(given: Iterable[str], known: Sequence[str], option: str, what: str) -> None:
    for name in given:
        if name not in known:
            raise OptionError(f"{option} names {name!r}, no {what}; there are {', '.join(known)}")


def _in_shards(episodes: Sequence[Episode], shard_rows: int) -> Iterator[list[Episode]]:
    group: list[Episode] = []
    rows = 0
    for episode in episodes:
        if rows >= shard_rows:
            yield group
            group, rows = [], 0
        group.append(episode)
        rows += episode.length
    yield group
