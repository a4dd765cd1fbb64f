"""`open_lerobot`: from a dataset's folder to a `Manifest`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raydecode.errors import ManifestError, OptionError
from raydecode.manifest.lerobot.metadata import Episode, Metadata, read_metadata, read_table
from raydecode.manifest.lerobot.steps import Episodes, RobotShard, Wanted
from raydecode.manifest.requests import Layout
from raydecode.manifest.rows import ROW_ID, user_columns
from raydecode.manifest.shards import Manifest
from raydecode.storage.folder import Folder
from raydecode.storage.urls import StorageOptions

_SHARD_ROWS = 100_000
_HELD_BYTES = 128 << 20
_GRID_SECONDS = 0.001


@dataclass(frozen=True)
class RobotManifest(Manifest):
    cameras: Mapping[str, int | None]
    """The length of each one's window, if it has one."""
    rows_in_memory: int
    """How many rows to hold at once. Windows can make a row kilobytes long."""


def open_lerobot(
    root: Any,
    *,
    episodes: Sequence[int] | None = None,
    cameras: Sequence[str] | None = None,
    delta_timestamps: Mapping[str, Sequence[float]] | None = None,
    storage_options: StorageOptions | None = None,
) -> RobotManifest:
    folder = Folder(root, storage_options)
    meta = read_metadata(folder)
    chosen = _chosen_episodes(meta, episodes)
    if not chosen:
        raise ManifestError(f"{folder}: there is no step to read: it, or episodes, is empty")
    _check_names(cameras or (), meta.cameras, "cameras", "camera with video")
    cameras = list(dict.fromkeys(meta.cameras if cameras is None else cameras))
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
    stored = read_table(folder, chosen[0].data_file).schema.remove_metadata()
    wanted = Wanted(folder, meta.fps, shapes, meta.tasks, cameras, windows, stored)

    first = next(Episodes(wanted, chosen[:1]).tables())
    if ROW_ID in first.schema.names:
        raise ManifestError(f"{folder} has a feature named {ROW_ID}, which raydecode adds")
    schema = pa.schema([first.schema.field(name) for name in user_columns(first.schema)])
    _check_names(windows, [*schema.names, *cameras], "delta_timestamps", "feature")
    layout = Layout(schema, {}, wants_frames=True, clip_length=None, listed=True)
    shards, count = [], 0
    rows_in_memory = max(1, _HELD_BYTES * len(first) // first.nbytes)
    for some in _in_shards(chosen, min(_SHARD_ROWS, rows_in_memory)):
        piece = Episodes(wanted, some, count)
        shards.append(RobotShard(count, piece.num_rows, piece, layout, folder.location))
        count += piece.num_rows
    return RobotManifest(
        schema=schema,
        roles={},
        shards=tuple(shards),
        num_rows=count,
        wants_frames=True,
        clip_length=None,
        local_paths=(folder.location,) if folder.is_local else (),
        rows_in_memory=rows_in_memory,
        cameras={key: len(windows[key]) if key in windows else None for key in cameras},
    )


def _chosen_episodes(meta: Metadata, indices: Sequence[int] | None) -> list[Episode]:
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
    held: list[Episode] = []
    rows = 0
    for episode in episodes:
        if rows >= shard_rows:
            yield held
            held, rows = [], 0
        held.append(episode)
        rows += episode.length
    yield held
