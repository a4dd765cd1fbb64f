"""A folder of videos to Parquet on every core: the whole command, start-up included."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.case import Case, Contender
from benchmarks.contenders.commands import DECORD_LACKS, raydecode_extract, raydecode_fast, script
from benchmarks.footage import Video
from benchmarks.job import Job
from benchmarks.launch import usable_cores
from benchmarks.results import Figures
from benchmarks.settings import Settings
from benchmarks.workload import Workload, steady_seconds

Command = Callable[[Job], list[str]]


def cases(settings: Settings) -> Iterator[Case]:
    # read_videos decodes with decord. What that can't read gets cases of its own, so that within
    # a case every contender has the same videos.
    groups: dict[str, list[Video]] = {"": []}
    for video in settings.videos:
        suffix = f"-{video.codec}" if video.codec in DECORD_LACKS else ""
        groups.setdefault(suffix, []).append(video)
    smallest = tuple(sorted(settings.videos, key=lambda video: video.path.stat().st_size)[:4])
    yield Case(
        "small-job",
        "8 frames of each of four small videos, the whole command",
        partial(nullcontext, Workload(smallest, 8, 1)),
        (
            Contender("raydecode", partial(_whole, raydecode_extract, "tensor")),
            Contender("raydecode_in_process", partial(_whole, _with_actors(0), "tensor")),
        ),
    )
    yield Case(
        "ray-start",
        "The same on Ray, where nearly all the time is start-up",
        partial(nullcontext, Workload(smallest, 8, 1)),
        (
            Contender("raydecode", partial(_whole, _with_actors(len(usable_cores())), "tensor")),
            _plain("actor_pool", "tensor"),
        ),
    )
    for suffix, group in groups.items():
        if group:
            set_up = partial(_set_up, settings, tuple(group))
            yield Case(
                f"sparse{suffix}",
                "8 frames a video at 224x224 to Parquet as `tensor`, the whole command",
                partial(set_up, 8),
                (*_common(settings, "tensor", not suffix), _plain("process_pool", "tensor")),
            )
            yield Case(
                f"dense{suffix}",
                "Every frame at 224x224 to Parquet as `raw` unless named, the whole command",
                partial(set_up, None),
                (
                    *_common(settings, "raw", not suffix),
                    Contender(
                        "raydecode_fast", partial(_whole, raydecode_fast, "raw", exact=False)
                    ),
                    *map(_encoded, ("tensor", "jpeg")),
                ),
            )
    if groups[""]:
        yield Case(
            "sparse-long",
            "The work of sparse, twelve times over",
            partial(
                _set_up, replace(settings, seconds=12 * settings.seconds), tuple(groups[""]), 8
            ),
            (
                Contender("raydecode", partial(_whole, raydecode_extract, "tensor")),
                _plain("process_pool", "tensor"),
            ),
        )


@contextmanager
def _set_up(
    settings: Settings, videos: tuple[Video, ...], samples: int | None
) -> Iterator[Workload]:
    yield Workload(videos, samples, max(2, settings.copies(videos, samples, one_core=False)))


def _common(settings: Settings, encoding: str, has_decord: bool) -> Iterator[Contender]:
    yield Contender("raydecode", partial(_whole_and_steady, raydecode_extract, encoding))
    for checkout in settings.baselines:
        yield Contender(
            checkout.name, partial(_whole, raydecode_extract, encoding, checkout=checkout)
        )
    yield Contender("raydecode_engine", partial(_whole_and_steady, script("engine_pool"), encoding))
    yield from _on_ray(encoding, has_decord)


def _on_ray(encoding: str, has_decord: bool) -> Iterator[Contender]:
    yield _plain("actor_pool", encoding)
    if has_decord:
        # It decodes and scales every frame, however few are kept.
        run = partial(_whole, script("read_videos"), encoding, decord=True)
        yield Contender("read_videos", run, needs="decord")


def _with_actors(count: int) -> Command:
    return lambda job: [*raydecode_extract(job), "--num-actors", str(count)]


def _plain(name: str, encoding: str) -> Contender:
    return Contender(name, partial(_whole, script(name), encoding))


def _encoded(encoding: str) -> Contender:
    run = partial(_whole, raydecode_extract, encoding)
    return Contender(f"raydecode_{encoding}", run, once=True)


def _whole(command: Command, encoding: str, work: Workload, **how: Any) -> Figures:
    return {"seconds": work.run(command, encoding, **how)}


def _whole_and_steady(command: Command, encoding: str, work: Workload) -> Figures:
    seconds, small = work.run(command, encoding), replace(work, copies=1).run(command, encoding)
    steady = work.copies * steady_seconds((seconds, work.copies), (small, 1))
    return {"seconds": seconds, "seconds less start-up": steady}
