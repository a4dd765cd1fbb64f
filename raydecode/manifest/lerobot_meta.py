"""A LeRobot dataset's ``meta`` folder: its features, tasks and episodes, in either version."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.errors import ManifestError, RunError
from raydecode.storage import versioned
from raydecode.storage.folder import Folder

INFO = "meta/info.json"


@dataclass(frozen=True)
class Episode:
    index: int
    length: int
    data_file: str
    videos: dict[str, tuple[str, float, float]]  # By camera: the file, and the start and end in it.


@dataclass(frozen=True)
class Metadata:
    fps: float
    features: dict[str, dict[str, Any]]
    cameras: list[str]
    tasks: dict[int, str]
    episodes: list[Episode]
    depth_levels: dict[str, tuple[float, ...]]
    depth_images: dict[str, str | None]
    """The depth cameras that are stored as images, each with its unit if the dataset states it."""


def read_metadata(folder: Folder) -> Metadata:
    if (data := folder.read(INFO)) is None:
        raise ManifestError(f"{folder} is not a LeRobot dataset: it has no {INFO}")
    try:
        info = json.loads(data)
        version = str(info["codebase_version"])
        if version not in ("v2.0", "v2.1", "v3.0"):
            raise ManifestError(f"{folder} is a LeRobot {version} dataset; v2.1 and v3.0 are known")
        if (storage := info.get("storage_format", "parquet")) == "lance":
            raise ManifestError(
                f"{folder} has storage_format {storage}, which can't be read; use the dataset's "
                "copy in Parquet and MP4 files"
            )
        cameras = [name for name, each in info["features"].items() if each["dtype"] == "video"]
        tasks, episodes = (_version_3 if version == "v3.0" else _version_2)(folder, info, cameras)
        episodes.sort(key=lambda episode: episode.index)
        texts = {index: str(task) for index, task in tasks.items()}
        depths = {
            key: levels for key in cameras if (levels := _depth_levels(info["features"][key]))
        }
        images = {
            key: _camera_info(feature).get("depth_unit")
            for key, feature in info["features"].items()
            if feature["dtype"] == "image" and _camera_info(feature).get("is_depth_map")
        }
        fps = float(info["fps"])
        return Metadata(fps, info["features"], cameras, texts, episodes, depths, images)
    except ManifestError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ManifestError(f"{folder}/meta is malformed: {fault}") from None


def _camera_info(feature: Mapping[str, Any]) -> dict[str, Any]:
    given = (feature.get("video_info") or {}) | (feature.get("info") or {})
    return {
        name.removeprefix("video."): value for name, value in given.items() if value is not None
    }


def _depth_levels(feature: Mapping[str, Any]) -> tuple[float, ...] | None:
    """LeRobot stores depth in 12 bits, spread evenly over the metres or over their logarithm."""
    info = _camera_info(feature)
    # Older datasets mark 8-bit pictures of depth like this too. Those have no scale.
    if not (info.get("is_depth_map") and info.get("pix_fmt", "gray12le").startswith("gray12")):
        return None
    near, far, shift = (
        info.get("depth_min", 0.01),
        info.get("depth_max", 10),
        info.get("shift", 3.5),
    )
    if info.get("use_log", True):
        return tuple(np.geomspace(near + shift, far + shift, 4096) - shift)
    return tuple(np.linspace(near, far, 4096))


def read_table(folder: Folder, name: str) -> pa.Table:
    try:
        return versioned.from_parquet(folder.read(name), f"{folder}/{name}")
    except RunError as error:
        raise ManifestError(str(error)) from None


def _version_2(
    folder: Folder, info: dict[str, Any], cameras: Sequence[str]
) -> tuple[dict[int, str], list[Episode]]:
    def lines(name: str) -> list[dict[str, Any]]:
        if (data := folder.read(name)) is None:
            raise ManifestError(f"{folder}/{name} is missing")
        return [json.loads(line) for line in data.splitlines() if line.strip()]

    episodes = []
    for row in lines("meta/episodes.jsonl"):
        index = row["episode_index"]
        place = {"episode_index": index, "episode_chunk": index // info["chunks_size"]}
        videos = {
            key: (info["video_path"].format(video_key=key, **place), 0.0, math.inf)
            for key in cameras
        }
        episodes.append(Episode(index, row["length"], info["data_path"].format(**place), videos))
    return {row["task_index"]: row["task"] for row in lines("meta/tasks.jsonl")}, episodes


def _version_3(
    folder: Folder, info: dict[str, Any], cameras: Sequence[str]
) -> tuple[dict[int, str], list[Episode]]:
    def path(template: str, row: dict[str, Any], prefix: str, key: str = "") -> str:
        chunk, file = row[f"{prefix}/chunk_index"], row[f"{prefix}/file_index"]
        return str(info[template].format(chunk_index=chunk, file_index=file, video_key=key))

    def rows_of(name: str) -> list[dict[str, Any]]:
        table = read_table(folder, name)
        statistics = [column for column in table.schema.names if column.startswith("stats/")]
        return list(table.drop_columns(statistics).to_pylist())

    names = [name for name in folder.files_under("meta/episodes") if name.endswith(".parquet")]
    if not names:
        raise ManifestError(f"{folder}/meta/episodes is missing or empty")
    episodes = []
    for row in (row for rows in folder.each(rows_of, names) for row in rows):
        videos = {
            key: (
                path("video_path", row, f"videos/{key}", key),
                row[f"videos/{key}/from_timestamp"],
                row[f"videos/{key}/to_timestamp"],
            )
            for key in cameras
        }
        data_file = path("data_path", row, "data")
        episodes.append(Episode(row["episode_index"], row["length"], data_file, videos))
    tasks = read_table(folder, "meta/tasks.parquet").to_pydict()
    # pandas stores the text as the table's index, which may have no name.
    texts = tasks["task"] if "task" in tasks else tasks["__index_level_0__"]
    return dict(zip(tasks["task_index"], texts, strict=True)), episodes
