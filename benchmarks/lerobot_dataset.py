"""Write a LeRobot v3.0 dataset with one camera, in which each episode has a video of its own."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.contenders.training import CAMERA
from benchmarks.footage import Video, lay_out

_STEP_COLUMNS = ("frame_index", "episode_index", "index", "task_index")


def write_dataset(root: Path, video: Video, episodes: int) -> list[Path]:
    """Returns each episode's video."""
    folder = root / "videos" / CAMERA / "chunk-000"
    paths = [folder / name for name in lay_out([video] * episodes, folder)]
    length, rate = video.num_frames, round(video.rate)
    index, numbers = np.arange(episodes * length), np.arange(episodes)
    steps = {
        "action": pa.FixedSizeListArray.from_arrays(np.repeat(index, 2).astype(np.float32), 2),
        "timestamp": (index % length / rate).astype(np.float32),
        **dict(
            zip(_STEP_COLUMNS, (index % length, index // length, index, index * 0), strict=True)
        ),
    }
    _write(root / "data/chunk-000/file-000.parquet", steps)
    (root / "meta").mkdir()
    pd.DataFrame({"task_index": [0]}, index=["ride"]).to_parquet(root / "meta/tasks.parquet")
    zeros = numbers * 0
    _write(
        root / "meta/episodes/chunk-000/file-000.parquet",
        {
            "episode_index": numbers,
            "tasks": [["ride"]] * episodes,
            "length": zeros + length,
            "data/chunk_index": zeros,
            "data/file_index": zeros,
            "dataset_from_index": numbers * length,
            "dataset_to_index": (numbers + 1) * length,
            f"videos/{CAMERA}/chunk_index": zeros,
            f"videos/{CAMERA}/file_index": numbers,
            f"videos/{CAMERA}/from_timestamp": zeros + 0.0,
            f"videos/{CAMERA}/to_timestamp": zeros + length / rate,
        },
    )
    info = {
        "codebase_version": "v3.0",
        "total_episodes": episodes,
        "total_frames": len(index),
        "total_tasks": 1,
        "chunks_size": 1000,
        "fps": rate,
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/{file_index:06d}.mp4",
        "features": {
            CAMERA: {"dtype": "video", "shape": [video.height, video.height * 4 // 3, 3]},
            "action": {"dtype": "float32", "shape": [2]},
            "timestamp": {"dtype": "float32", "shape": [1]},
            **{name: {"dtype": "int64", "shape": [1]} for name in _STEP_COLUMNS},
        },
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    return paths


def _write(path: Path, columns: dict[str, object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
