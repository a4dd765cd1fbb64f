"""A few frames from all over a long video on S3."""

import itertools
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from benchmarks.case import Case, Contender
from benchmarks.default_footage import looped, robot_camera
from benchmarks.footage import Video, lay_out
from benchmarks.launch import launch, scratch_folder
from benchmarks.reference import expected
from benchmarks.resident import Residents, residents
from benchmarks.results import Figures
from benchmarks.same_frames import check_same_frames
from benchmarks.settings import Settings
from benchmarks.store import Store, slow_store

FRAMES = 64
CONNECTION_RATE = 90e6
"""Bytes a second. Amazon's guidance is one concurrent request for each 85 to 90 MB/s."""
_BLOCK_SIZES = (64 << 10, 256 << 10, 1 << 20, 8 << 20, 50 << 20)
_CACHES = ("readahead", "blockcache", "background")


@dataclass
class _Work:
    video: Video
    url: str
    store: Store
    processes: Residents
    scratch: Path
    warm: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        minutes = self.video.num_frames / self.video.rate / 60
        tuned = "tuning" in vars(self)
        return (
            f"{minutes:.3g} minutes, {self.video.path.stat().st_size / 1e6:.0f} MB; the stored "
            "index is loaded from local disk within the timed run"
        ) + (f"; s3fs did best with (bytes a block, cache) {self.tuning}" if tuned else "")

    @cached_property
    def index(self) -> str:
        folder = str(self.scratch / "index")
        launch(["raydecode", "index", self.url, folder], self.store.environment)
        return folder

    @cached_property
    def tuning(self) -> tuple[int, str]:
        choices = itertools.product(_BLOCK_SIZES, _CACHES)
        return min(choices, key=lambda each: self.run("torchcodec", *each)["seconds"])

    def run(self, library: str, *arguments: object, local: bool = False) -> Figures:
        indices = sorted(random.Random(0).sample(range(self.video.num_frames), FRAMES))
        url = str(self.video.path) if local else self.url
        call = partial(self.processes.call, library, f"scattered.{library}", url)
        if library not in self.warm:  # Imports and connections are not part of the work.
            call(indices, self.store.options, *arguments)
            self.warm.add(library)
        self.store.proxy.clear()
        seconds, frames = call(indices, self.store.options, *arguments)
        traffic = self.store.proxy.traffic()
        rows = (("the video", *pair) for pair in zip(indices, frames, strict=True))
        check_same_frames(rows, {"the video": expected(self.video, indices)})
        if local:
            return {"seconds": seconds}
        share = 100 * traffic.bytes / self.video.path.stat().st_size
        return {"seconds": seconds, "% of the bytes": share, "requests": traffic.requests}


def cases(settings: Settings) -> Iterator[Case]:
    peers = (
        Contender("torchcodec", lambda work: work.run("torchcodec", *work.tuning)),
        Contender("torchcodec_256k", lambda work: work.run("torchcodec", 256 << 10, "readahead")),
        Contender("torchcodec_download", lambda work: work.run("torchcodec_download")),
        Contender("raydecode_local", lambda work: work.run("raydecode", None, local=True)),
    )
    ours = (
        Contender("raydecode", lambda work: work.run("raydecode", work.index)),
        Contender("raydecode_no_index", lambda work: work.run("raydecode", None)),
    )
    title = f"{FRAMES} scattered frames of an AV1 video with a keyframe every 2, at 30 ms a request"
    for name, rate, limit in (
        ("s3-scattered", CONNECTION_RATE, "and 90 MB/s a connection"),
        ("s3-scattered-unlimited", math.inf, "and loopback's bandwidth"),
    ):
        yield Case(name, f"{title} {limit}", partial(_set_up, settings, rate), ours + peers)


@contextmanager
def _set_up(settings: Settings, rate: float) -> Iterator[_Work]:
    video = looped(robot_camera(), 600 * settings.scale)
    with slow_store(rate) as store, residents() as processes, scratch_folder() as scratch:
        (name,) = lay_out([video], store.folder / "videos")
        yield _Work(video, store.url(store.folder / "videos" / name), store, processes, scratch)
