"""Clips and LeRobot's rows from a ``DataLoader`` whose workers use ``VideoDecoder``."""

import functools
from collections.abc import Iterable

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchcodec.decoders import VideoDecoder

from benchmarks.contenders.training import (
    CLIP_BATCH,
    CLIP_LENGTH,
    CLIP_STRIDE,
    OPEN_VIDEOS,
    ROW_BATCH,
    Batch,
    Pass,
    Training,
)
from benchmarks.contenders.video_decoder import frames_at


class Clips(Dataset[Batch]):
    """An item is ``together`` random clips of one video, from one sorted decode."""

    def __init__(self, training: Training, videos: list[str], together: int) -> None:
        self._training, self._videos, self._together = training, videos, together

    def __len__(self) -> int:
        return len(self._videos) * self._training.clips // self._together

    def __getitem__(self, item: int) -> Batch:
        video = item % len(self._videos)
        seek_mode = self._training.seek_mode
        decoder = VideoDecoder(self._videos[video], seek_mode=seek_mode, num_ffmpeg_threads=1)
        steps = torch.arange(CLIP_LENGTH) * CLIP_STRIDE
        starts = torch.randint(max(1, len(decoder) - int(steps[-1])), (self._together, 1))
        indices = (starts + steps).clamp(max=len(decoder) - 1)
        distinct, places = indices.unique(return_inverse=True)
        frames = frames_at(decoder, distinct.tolist(), self._training.is_cropped)
        clips = frames[None] if indices.shape == (1, len(distinct)) else frames[places]
        return torch.full((self._together,), video), indices, clips


class Rows(Dataset[Batch]):
    """An item is one step. Each worker keeps as many videos open as raydecode's actors do."""

    def __init__(self, training: Training, videos: list[str]) -> None:
        self._training, self._videos = training, videos
        self._decoder = functools.lru_cache(OPEN_VIDEOS)(self._open)

    def __len__(self) -> int:
        return len(self._videos) * self._training.file_frames

    def __getitems__(self, items: list[int]) -> Batch:
        videos, indices = np.divmod(np.sort(items), self._training.file_frames)
        frames = [
            frames_at(self._decoder(video), indices[videos == video].tolist())
            for video in np.unique(videos).tolist()
        ]
        return torch.from_numpy(videos), torch.from_numpy(indices), torch.cat(frames)

    def _open(self, video: int) -> VideoDecoder:
        source, training = self._videos[video], self._training
        if source.startswith("s3://"):
            import s3fs

            # Told the size, which saves it a request for each file that it opens.
            source = s3fs.S3FileSystem().open(
                source, block_size=training.block_size, size=training.file_bytes
            )
        return VideoDecoder(source, seek_mode=training.seek_mode, num_ffmpeg_threads=1)


def batches(training: Training, work: Pass) -> Iterable[Batch]:
    workers = training.cores
    if not training.clips:
        rows = Rows(training, work.videos)
        sampler = RandomSampler(rows, num_samples=work.items)
        return DataLoader(rows, ROW_BATCH, sampler=sampler, num_workers=workers, collate_fn=tuple)
    together = training.clips if training.loader == "dataloader_grouped" else 1
    clips = Clips(training, work.videos, together)
    batch_size = max(1, CLIP_BATCH // together)
    loader = DataLoader(clips, batch_size, shuffle=True, num_workers=workers)
    return (tuple(column.flatten(0, 1) for column in batch) for batch in loader)
