"""Shuffled LeRobot rows over more files than a worker keeps open, on disk and on S3."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from benchmarks.batches import LEROBOT_PYTHON, milliseconds_an_item
from benchmarks.case import Case, Contender
from benchmarks.contenders.training import OPEN_VIDEOS, ROW_BATCH, Pass, Training
from benchmarks.default_footage import looped, robot_camera
from benchmarks.footage import Video
from benchmarks.launch import usable_cores
from benchmarks.lerobot_dataset import write_dataset
from benchmarks.proxy_folder import build_proxies, proxy_checksums
from benchmarks.reference import checksums
from benchmarks.results import Figures
from benchmarks.settings import Settings
from benchmarks.store import Store, slow_store
from benchmarks.suites.scattered import CONNECTION_RATE

_FILES = 3 * OPEN_VIDEOS
_BLOCK_SIZES = (256 << 10, 50 << 20)


@dataclass
class _Work:
    video: Video
    passes: list[Pass]
    store: Store
    sampled: int
    """How many rows the DataLoader draws. Its pace is even, and a whole epoch would take long."""
    block_sizes: list[int] = field(default_factory=list)
    proxies: str | None = None

    def __str__(self) -> str:
        blocks = " or ".join(f"{size >> 10:,}" for size in self.block_sizes)
        return (
            f"{_FILES} files of {self.video.num_frames:,} rows and "
            f"{self.video.path.stat().st_size / 1e6:.0f} MB, {OPEN_VIDEOS} kept open; raydecode "
            f"reads a whole epoch, the DataLoader {self.sampled:,} rows of one"
        ) + (f", in blocks of {blocks} KiB" if blocks else "")

    def run(self, loader: Any, passes: list[Pass], block_size: int = 0) -> float:
        training = Training(
            loader,
            passes,
            len(usable_cores()),
            file_frames=self.video.num_frames,
            file_bytes=self.video.path.stat().st_size,
            block_size=block_size,
            proxies=self.proxies,
        )
        reference = proxy_checksums if self.proxies and loader == "raydecode" else checksums
        videos = [self.video] * _FILES
        return milliseconds_an_item(training, videos, self.store.environment, reference)[0]


def cases(settings: Settings) -> Iterator[Case]:
    title = "Shuffled rows of one 640x480 AV1 camera at 224x224, start-up taken off"
    contenders = (
        Contender("raydecode", lambda work: {"ms a row": work.run("raydecode", work.passes)}),
        Contender("dataloader", _data_loader),
    )
    yield Case("lerobot-local", title, partial(_set_up, settings, remote=False), contenders)
    in_order = Contender(
        "read_lerobot", lambda work: {"ms a row": work.run("read_lerobot", work.passes)}, once=True
    )
    yield Case(
        "proxy-lerobot",
        f"{title}, by proxy. `ray.data.read_lerobot` reads them in order",
        partial(_set_up, settings, remote=False, by_proxy=True),
        (*contenders, in_order) if LEROBOT_PYTHON in os.environ else contenders,
    )
    title += ", at 30 ms a request and 90 MB/s a connection"
    yield Case("lerobot-s3", title, partial(_set_up, settings, remote=True), contenders)


@contextmanager
def _set_up(settings: Settings, *, remote: bool, by_proxy: bool = False) -> Iterator[_Work]:
    video = looped(robot_camera(), 20 * settings.scale)
    with slow_store(CONNECTION_RATE) as store:
        locate, passes = store.url if remote else str, []
        for name, files in (("large", _FILES), ("small", 2)):
            paths = write_dataset(store.folder / name, video, files)
            passes.append(Pass([locate(path) for path in paths], locate(store.folder / name)))
        sampled = _round_of_batches() * settings.scaled(4 if remote else 32, least=3)
        work = _Work(video, passes, store, sampled, list(_BLOCK_SIZES) if remote else [])
        if by_proxy:
            videos = [path for each in passes for path in each.videos]
            work.proxies = build_proxies(videos, str(store.folder / "proxies"))
        yield work


def _round_of_batches() -> int:
    return ROW_BATCH * len(usable_cores())


def _data_loader(work: _Work) -> Figures:
    """The first repeat tries each block size, and the others use the best."""
    videos = work.passes[0].videos
    passes = [Pass(videos, items=count) for count in (work.sampled, _round_of_batches())]
    times = {size: work.run("dataloader", passes, size) for size in work.block_sizes or [0]}
    best = min(times, key=times.__getitem__)
    work.block_sizes = [best] if best else []
    return {"ms a row": times[best]}
