"""Eight frames a video on one core, for each codec: the engine against the decoding libraries."""

from collections.abc import Iterator
from functools import partial

from benchmarks.case import Case, Contender
from benchmarks.contenders.commands import DECORD_LACKS, script
from benchmarks.footage import Video
from benchmarks.reference import References
from benchmarks.workload import Workload


def cases(videos: tuple[Video, ...], references: References) -> Iterator[Case]:
    for codec in sorted({video.codec for video in videos}):
        chosen = tuple(video for video in videos if video.codec == codec)
        yield _case(codec, Workload(chosen, 8, references))


def _case(codec: str, workload: Workload) -> Case:
    def contender(name: str, *, needs: str | None = None, **how: bool) -> Contender:
        command = script("one_core", name)
        run = partial(workload.run, command=command, encoding="raw", one_core=True, **how)
        return Contender(name, run, needs)

    others = [contender("torchcodec", video_decoder=True)]
    if codec not in DECORD_LACKS:
        others.append(contender("decord", needs="decord", decord=True))
    return Case(
        name=f"core-{codec}",
        title="8 frames a video at 224x224 on one core, indexing included",
        ours=contender("raydecode"),
        others=tuple(others),
        describe=lambda copies: f"{workload.describe(copies)}; {workload.seek_mode()} seeking",
        seconds=10,
    )
