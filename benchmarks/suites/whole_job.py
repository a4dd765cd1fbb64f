"""A folder of videos to Parquet on every core: the whole command, start-up included."""

from collections.abc import Iterator
from functools import partial

from benchmarks.case import Case, Contender
from benchmarks.contenders.commands import DECORD_LACKS, raydecode_extract, script
from benchmarks.footage import Video
from benchmarks.reference import References
from benchmarks.workload import Workload


def cases(videos: tuple[Video, ...], references: References) -> Iterator[Case]:
    # read_videos decodes with decord. What that can't read gets cases of its own, so that within
    # a case every contender has the same videos.
    groups: dict[str, list[Video]] = {"": []}
    for video in videos:
        groups.setdefault(f"-{video.codec}" if video.codec in DECORD_LACKS else "", []).append(
            video
        )
    for suffix, group in groups.items():
        if group:
            yield _sparse(suffix, Workload(tuple(group), 8, references))
            yield _dense(suffix, Workload(tuple(group), None, references))


def _sparse(suffix: str, workload: Workload) -> Case:
    run = partial(workload.run, encoding="tensor")
    others = [
        Contender("process_pool", partial(run, command=script("process_pool"), video_decoder=True)),
        Contender("actor_pool", partial(run, command=script("actor_pool"), video_decoder=True)),
    ]
    if not suffix:
        warning = "decodes and scales every frame to keep 8, so it may take many times as long"
        others.append(_read_videos(workload, "tensor", warning))
    return Case(
        name=f"sparse{suffix}",
        title="8 frames a video at 224x224 to Parquet as `tensor`, start-up included",
        ours=Contender("raydecode", partial(run, command=raydecode_extract)),
        others=tuple(others),
        describe=partial(_describe, workload),
        seconds=60,
    )


def _dense(suffix: str, workload: Workload) -> Case:
    ours = partial(workload.run, command=raydecode_extract)
    actors = partial(workload.run, command=script("actor_pool"), video_decoder=True)
    others = [Contender("actor_pool", partial(actors, encoding="raw"))]
    if not suffix:
        others.append(_read_videos(workload, "raw", None))
    others += [
        Contender(f"raydecode_{encoding}", partial(ours, encoding=encoding))
        for encoding in ("tensor", "jpeg")
    ]
    return Case(
        name=f"dense{suffix}",
        title="every frame at 224x224 to Parquet as `raw` unless named, start-up included",
        ours=Contender("raydecode", partial(ours, encoding="raw")),
        others=tuple(others),
        describe=partial(_describe, workload),
        seconds=60,
    )


def _read_videos(workload: Workload, encoding: str, warning: str | None) -> Contender:
    run = partial(workload.run, command=script("read_videos"), encoding=encoding, decord=True)
    return Contender("read_videos", run, needs="decord", warning=warning)


def _describe(workload: Workload, copies: int) -> str:
    return f"{workload.describe(copies)}; {workload.seek_mode()} seeking"
