"""Shuffled random clips through ``iter_torch_batches``, against a DataLoader on TorchCodec."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.batches import milliseconds_an_item
from benchmarks.case import Case, Contender
from benchmarks.contenders.training import Pass, Training
from benchmarks.footage import Video, lay_out
from benchmarks.launch import scratch_folder, usable_cores
from benchmarks.results import Figures
from benchmarks.seek_mode import fastest_seek_mode
from benchmarks.settings import Settings


@dataclass(frozen=True)
class _Work:
    footage: tuple[Video, ...]
    paths: list[str]
    clips: int

    def __str__(self) -> str:
        return (
            f"{len(self.paths):,} H.264 videos, {len(usable_cores())} workers; "
            f"VideoDecoder seeks in {fastest_seek_mode(self.footage)} mode"
        )


def cases(settings: Settings) -> Iterator[Case]:
    title = "random clips of 16 frames, stride 4, at 224x224, shuffled, start-up taken off"
    one = tuple(Contender(name, partial(_run, name)) for name in ("raydecode", "dataloader"))
    yield Case("clips-1", f"One a video: {title}", partial(_set_up, settings, 1), one)
    yield Case(
        "clips-4",
        f"Four a video: {title}. The grouped DataLoader decodes a video's four together, and so "
        "leaves them side by side in a batch",
        partial(_set_up, settings, 4),
        (*one, Contender("dataloader_grouped", partial(_run, "dataloader_grouped"))),
    )


@contextmanager
def _set_up(settings: Settings, clips: int) -> Iterator[_Work]:
    footage = settings.of_codec("h264")
    # About as much decoding as this many spread-out frames.
    copies = max(3, settings.copies(footage, 8 if clips == 1 else 64, one_core=False))
    with scratch_folder() as scratch:
        names = lay_out(footage * copies, scratch / "videos")
        yield _Work(footage, [str(scratch / "videos" / name) for name in names], clips)


def _run(loader: Any, work: _Work) -> Figures:
    passes = [Pass(work.paths), Pass(work.paths[: len(work.footage)])]
    seek_mode = fastest_seek_mode(work.footage)
    training = Training(loader, passes, len(usable_cores()), work.clips, seek_mode)
    videos = work.footage * (len(work.paths) // len(work.footage))
    return {"ms a clip": milliseconds_an_item(training, videos)}
