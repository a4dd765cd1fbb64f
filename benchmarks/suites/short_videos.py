"""Many short videos: from S3, from local disk, and from an S3 that keeps failing."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from benchmarks.case import Case, Contender
from benchmarks.contenders.commands import extract
from benchmarks.errors import BenchmarkError
from benchmarks.footage import Video, lay_out
from benchmarks.launch import launch, scratch_folder
from benchmarks.parts import check_parts
from benchmarks.results import Figures
from benchmarks.settings import Settings
from benchmarks.store import Store, slow_store
from benchmarks.workload import evenly_spaced

_FAULTS = ("throttle", "reset", "cut", "error", "short")


@dataclass(frozen=True)
class _Work:
    videos: dict[str, Video]
    store: Store

    def __str__(self) -> str:
        heights = " and ".join(sorted({f"{video.height}p" for video in self.videos.values()}))
        return f"{len(self.videos):,} H.264 videos of {heights}"


def cases(settings: Settings) -> Iterator[Case]:
    yield Case(
        "s3-short",
        "8 frames a video at 224x224 to Parquet at 30 ms a request, the whole command",
        partial(_set_up, settings),
        (
            Contender("raydecode", _from_s3),
            Contender("raydecode_local", lambda work: _run(work, str(work.store.folder / "short"))),
            Contender("raydecode_1_in_20_fails", _with_faults, once=True),
        ),
    )


@contextmanager
def _set_up(settings: Settings) -> Iterator[_Work]:
    # The smallest are the hardest, as they leave the least decoding to hide requests behind.
    smallest = sorted(settings.of_codec("h264"), key=lambda video: video.height)[:2]
    videos = list(itertools.islice(itertools.cycle(smallest), settings.scaled(500, least=40)))
    with slow_store() as store:
        yield _Work(lay_out(videos, store.folder / "short"), store)


def _run(work: _Work, manifest: str) -> Figures:
    with scratch_folder() as scratch:
        command = extract(manifest, str(scratch / "output"), "raw", "--sample", "uniform:8")
        seconds = launch(command, work.store.environment).seconds
        check_parts(scratch / "output", "raw", evenly_spaced(work.videos, 8))
    return {"seconds": seconds}


def _from_s3(work: _Work) -> Figures:
    work.store.proxy.clear()
    figures = _run(work, work.store.url(work.store.folder / "short") + "/")
    return figures | {"requests": work.store.proxy.traffic().requests}


def _with_faults(work: _Work) -> Figures:
    proxy = work.store.proxy
    for number, fault in enumerate(_FAULTS):
        proxy.fail(fault, every=20 * len(_FAULTS), after=-20 * number)
    try:
        figures = _from_s3(work)
    finally:
        proxy.heal()
    if not proxy.traffic().faults:
        raise BenchmarkError("no request failed, so the run shows nothing")
    return figures | {"failed requests": proxy.traffic().faults}
