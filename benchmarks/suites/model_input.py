"""Video LLMs' input, decord scripts, a fixed order, and resuming."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.case import Case, Contender
from benchmarks.default_footage import ms_mpeg4_avi
from benchmarks.footage import lay_out
from benchmarks.launch import scratch_folder
from benchmarks.resident import Residents, residents
from benchmarks.results import Figures
from benchmarks.settings import Settings


@dataclass(frozen=True)
class _Work:
    paths: list[str]
    scratch: Path
    processes: Residents

    def __str__(self) -> str:
        return f"{len(self.paths)} videos"


def cases(settings: Settings) -> Iterator[Case]:
    def contender(
        name: str, function: str, argument: object, needs: str | None = None
    ) -> Contender:
        return Contender(name, partial(_run, name, function, argument), needs)

    yield Case(
        "qwen",
        "Qwen3-VL's input on one core",
        partial(_set_up, settings, 1, one_core=True),
        (
            contender("raydecode", "qwen", True),
            contender("qwen_vl_utils", "qwen", False, "qwen_vl_utils"),
        ),
    )
    yield Case(
        "decord-script",
        "8 frames at 224x224 on one core, by a decord script with either import",
        partial(_set_up, settings, 2, one_core=True),
        (
            contender("raydecode", "decord_script", "raydecode.decord"),
            contender("decord", "decord_script", "decord", "decord"),
        ),
    )
    yield Case(
        "decord-avi",
        "Opening an MS-MPEG4 AVI and a clip from its middle, by a decord script with either import",
        partial(_set_up_avi, settings),
        (
            contender("raydecode", "middle_clip", "raydecode.decord"),
            contender("decord", "middle_clip", "decord", "decord"),
        ),
    )
    yield Case(
        "ordered",
        "A pass over shuffled clips, in a fixed order and as they come",
        partial(_set_up, settings, 30, one_core=False),
        (
            Contender("raydecode", partial(_run, "both", "one_pass", True)),
            Contender("raydecode_unordered", partial(_run, "both", "one_pass", False)),
        ),
    )
    yield Case(
        "resume",
        "Resuming at 90% of an epoch, and a state of 10 million samples",
        partial(_set_up, settings, 10, one_core=False),
        (Contender("raydecode", _resume, once=True),),
    )


@contextmanager
def _set_up(settings: Settings, copies: int, one_core: bool) -> Iterator[_Work]:
    with scratch_folder() as scratch, residents(one_core=one_core) as processes:
        names = lay_out(settings.of_codec("h264") * settings.scaled(copies), scratch / "videos")
        yield _Work([str(scratch / "videos" / name) for name in names], scratch, processes)


@contextmanager
def _set_up_avi(settings: Settings) -> Iterator[_Work]:
    with scratch_folder() as scratch, residents(one_core=True) as processes:
        yield _Work([str(ms_mpeg4_avi())] * settings.scaled(20), scratch, processes)


def _run(who: str, function: str, argument: object, work: _Work) -> Figures:
    figures: Figures = work.processes.call(who, f"model_input.{function}", work.paths, argument)
    return figures


def _resume(work: _Work) -> Figures:
    return _run("raydecode", "resume_late", work.scratch / "tally", work)
