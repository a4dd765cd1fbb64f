"""What Ray costs once its actors are up: ``raydecode extract`` against our own engine alone."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.case import Case, Contender
from benchmarks.contenders.commands import raydecode_extract, script
from benchmarks.errors import BenchmarkError
from benchmarks.footage import Video
from benchmarks.reference import References
from benchmarks.workload import Workload


def cases(videos: tuple[Video, ...], references: References) -> Iterator[Case]:
    yield _case("steady-sparse", "8 frames a video", Workload(videos, 8, references), "tensor")
    yield _case("steady-dense", "every frame", Workload(videos, None, references), "raw")


def _case(name: str, work: str, workload: Workload, encoding: str) -> Case:
    ours = partial(workload.run, command=raydecode_extract, encoding=encoding)
    engine = partial(workload.run, command=script("engine_pool"), encoding=encoding)
    return Case(
        name=name,
        title=f"{work} at 224x224 to Parquet as `{encoding}`, start-up taken off",
        ours=Contender("raydecode", partial(_without_start_up, ours)),
        others=(Contender("engine_pool", partial(_without_start_up, engine)),),
        describe=workload.describe,
        seconds=60,
        size_by=ours,
    )


def _without_start_up(run: Callable[[int], float], copies: int) -> float:
    """The time that ``copies`` add to a small job, which needs no clock inside the product."""
    seconds = run(copies + 1) - run(1)
    if seconds <= 0:
        raise BenchmarkError("the job is too short to tell from its start-up; raise --seconds")
    return seconds
