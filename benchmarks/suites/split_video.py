"""One long video on S3, on two actors and on one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from benchmarks.case import Case, Contender
from benchmarks.contenders.commands import extract
from benchmarks.default_footage import looped
from benchmarks.footage import Video, lay_out
from benchmarks.launch import launch, scratch_folder
from benchmarks.parts import check_parts
from benchmarks.reference import expected
from benchmarks.results import Figures
from benchmarks.settings import Settings
from benchmarks.store import Store, slow_store
from benchmarks.workload import steady_seconds

_STEP = 25


@dataclass(frozen=True)
class _Work:
    videos: dict[str, Video]
    """The long one, and then a short one that shows what start-up costs."""
    store: Store

    def __str__(self) -> str:
        video = next(iter(self.videos.values()))
        return f"{video.num_frames / video.rate / 60:.3g} minutes of {video.height}p H.264"


def cases(settings: Settings) -> Iterator[Case]:
    title = f"Every {_STEP}th frame of one video on 2 actors, at 30 ms a request, the whole command"
    contenders = (
        Contender("raydecode", partial(_run, actors=2)),
        Contender("raydecode_1_actor", partial(_run, actors=1)),
    )
    for name, seconds in (("s3-split", 600), ("s3-split-hour", 3600)):
        yield Case(name, title, partial(_set_up, settings, seconds), contenders)


@contextmanager
def _set_up(settings: Settings, seconds: int) -> Iterator[_Work]:
    clip = min(settings.of_codec("h264"), key=lambda video: abs(video.height - 720))
    videos = [looped(clip, seconds * settings.scale), looped(clip, 20 * settings.scale)]
    with slow_store() as store:
        yield _Work(lay_out(videos, store.folder / "long"), store)


def _run(work: _Work, actors: int) -> Figures:
    runs = []
    for name, video in work.videos.items():
        url = work.store.url(work.store.folder / "long" / name)
        options = ["--sample", f"every:{_STEP}", "--num-actors", str(actors)]
        with scratch_folder() as scratch:
            command = extract(url, str(scratch / "output"), "raw", *options)
            runs.append((launch(command, work.store.environment).seconds, video.num_frames))
            wanted = {name: expected(video, range(0, video.num_frames, _STEP))}
            check_parts(scratch / "output", "raw", wanted)
    (seconds, frames), small = runs
    return {"seconds": seconds, "seconds less start-up": frames * steady_seconds(runs[0], small)}
