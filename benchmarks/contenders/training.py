"""One pass over batches for training, by raydecode or by a DataLoader on TorchCodec.

Reads a `Training` from the file that is its argument, and saves what came out beside it.
"""

import json
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchmarks.job import CROPPED, SIZE
from benchmarks.same_frames import checksum

CLIP_LENGTH, CLIP_STRIDE = 16, 4
CLIP_BATCH, ROW_BATCH = 8, 32
OPEN_VIDEOS = 8
CAMERA = "observation.images.top"

Batch = tuple[Any, Any, Any]
"""For each item, its video's number ``[N]``, its frames' indices, and its frames."""


@dataclass(frozen=True)
class Pass:
    """
    Attributes:
        videos: Their paths or URLs.
        root: The LeRobot dataset that they belong to, if they do.
        items: How many rows a DataLoader draws. raydecode always reads them all.
        is_again: It is the next epoch of the dataset of clips that an earlier pass read.
    """

    videos: list[str]
    root: str | None = None
    items: int = 0
    is_again: bool = False


@dataclass(frozen=True)
class Training:
    """
    Attributes:
        clips: How many a video, or 0 for LeRobot's rows.
        file_frames, file_bytes: Of each video of a LeRobot dataset.
        block_size: For s3fs.
        is_cropped: Frames are resized by their shorter side and cropped, not stretched.
    """

    loader: Literal[
        "raydecode",
        "loader",
        "loader_processes",
        "dataloader",
        "dataloader_grouped",
        "read_lerobot",
    ]
    passes: list[Pass]
    cores: int
    clips: int = 0
    seek_mode: str = "approximate"
    file_frames: int = 0
    file_bytes: int = 0
    block_size: int = 0
    proxies: str | None = None
    is_cropped: bool = False

    def save(self, path: Path) -> Path:
        path.write_text(json.dumps(asdict(self)))
        return path

    @classmethod
    def load(cls, path: Path) -> "Training":
        saved = json.loads(path.read_text())
        return cls(**saved | {"passes": [Pass(**each) for each in saved["passes"]]})


_datasets: dict[int, Any] = {}
"""By their number of videos."""


def _raydecode(training: Training, work: Pass) -> Iterable[Batch]:
    import pyarrow as pa

    import raydecode as rd

    if training.clips:
        if not work.is_again:
            _datasets[len(work.videos)] = rd.read_frames(
                pa.table({"uri": work.videos, "video": np.arange(len(work.videos))}),
                sample=rd.Clips(CLIP_LENGTH, stride=CLIP_STRIDE, count=training.clips, random=True),
                **(CROPPED if training.is_cropped else {"size": SIZE}),
                keep_columns=["video"],
                shuffle=True,
                proxies=training.proxies,
            )
        for batch in _datasets[len(work.videos)].iter_torch_batches(batch_size=CLIP_BATCH):
            yield batch["video"], batch["clip_frame_index"], batch["clip"]
        return
    rows = rd.read_lerobot(
        work.root, size=SIZE, shuffle=True, max_open_videos=OPEN_VIDEOS, proxies=training.proxies
    )
    rows = rows.select_columns(["episode_index", "frame_index", "action", CAMERA])
    for batch in rows.iter_torch_batches(batch_size=ROW_BATCH):
        yield batch["episode_index"], batch["frame_index"], batch[CAMERA]


def _loader(training: Training, work: Pass) -> Iterable[Batch]:
    import raydecode as rd

    rows = {"uri": work.videos, "video": list(range(len(work.videos)))}
    sample = rd.Clips(CLIP_LENGTH, stride=CLIP_STRIDE, count=training.clips, random=True)
    options = CROPPED if training.is_cropped else {"size": SIZE}
    options = options | {"keep_columns": ["video"], "shuffle": True, "proxies": training.proxies}
    with rd.Loader(rows, batch_size=CLIP_BATCH, sample=sample, **options) as loader:
        for batch in loader:
            count = int((~batch["is_filler"]).sum())
            yield batch["video"][:count], batch["clip_frame_index"][:count], batch["clip"][:count]


def _read_lerobot(training: Training, work: Pass) -> Iterable[Batch]:
    """Ray's own reader, at its quickest: in order, though a trainer would need them shuffled."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import ray

    rows = ray.data.read_lerobot(work.root).map_batches(_resized, batch_size=ROW_BATCH)
    for batch in rows.iter_torch_batches(batch_size=ROW_BATCH):
        yield batch["episode_index"], batch["frame_index"], batch[CAMERA]


def _resized(batch: dict[str, Any]) -> dict[str, Any]:
    import torch

    torch.set_num_threads(1)
    frames = torch.from_numpy(np.stack(batch[CAMERA])).permute(0, 3, 1, 2)
    frames = torch.nn.functional.interpolate(frames, SIZE, mode="bilinear", antialias=True)
    kept = {name: batch[name] for name in ("episode_index", "frame_index", "action")}
    return kept | {CAMERA: frames.permute(0, 2, 3, 1).numpy()}


def _consume(batches: Iterable[Batch]) -> dict[str, Any]:
    """Takes a checksum of each frame, which costs every contender the same."""
    started, seen, items = time.perf_counter(), [], 0
    for videos, indices, frames in batches:
        items += len(videos)
        pictures = iter(frames.numpy().reshape(-1, *SIZE, 3))
        for video, row in zip(
            videos.tolist(), indices.reshape(len(videos), -1).tolist(), strict=True
        ):
            seen += [(video, index, checksum(next(pictures))) for index in row]
        ended = time.perf_counter()
    return {"seconds": ended - started, "items": items, "frames": seen}


def main(path: Path) -> None:
    training = Training.load(path)
    ours = {"raydecode": _raydecode, "loader": _loader, "read_lerobot": _read_lerobot}
    if training.loader == "loader_processes":
        batches = _loader
    elif training.loader in ours:
        from benchmarks.contenders.local_ray import start_ray

        start_ray(training.cores)
        batches = ours[training.loader]
    else:
        from benchmarks.contenders.data_loaders import batches
    results = [_consume(batches(training, work)) for work in training.passes]
    path.with_suffix(".results").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
