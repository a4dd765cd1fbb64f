"""Footage repeated to a job's size, and a checked, timed run of one command on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.footage import Video, lay_out
from benchmarks.job import SIZE, Job, Size, wanted_indices
from benchmarks.launch import launch, scratch_folder, usable_cores
from benchmarks.parts import check_parts
from benchmarks.reference import expected
from benchmarks.same_frames import Expected
from benchmarks.seek_mode import fastest_seek_mode


@dataclass(frozen=True)
class Workload:
    """``samples`` frames, or with None every frame, of ``copies`` of each of ``videos``."""

    videos: tuple[Video, ...]
    samples: int | None
    copies: int

    def __str__(self) -> str:
        frames = sum(self.samples or video.num_frames for video in self.videos)
        codecs = ", ".join(sorted({video.codec for video in self.videos}))
        return (
            f"{self.copies * len(self.videos):,} videos ({len(self.videos)} x {self.copies}; "
            f"{codecs}), {self.copies * frames:,} frames; "
            f"VideoDecoder seeks in {self.seek_mode} mode"
        )

    @property
    def seek_mode(self) -> str:
        return fastest_seek_mode(self.videos)

    def run(
        self,
        command: Callable[[Job], list[str]],
        encoding: str,
        *,
        decord: bool = False,
        checkout: Path | None = None,
        exact: bool = True,
    ) -> float:
        """Run ``command``, check its frames, and return its seconds."""
        with scratch_folder() as scratch:
            videos = lay_out(self.videos * self.copies, scratch / "videos")
            wanted = evenly_spaced(videos, self.samples, decord=decord)
            job = Job(
                folder=str(scratch / "videos"),
                output=str(scratch / "output"),
                frame_counts={name: video.num_frames for name, video in videos.items()},
                samples=self.samples,
                encoding=encoding,
                seek_mode=self.seek_mode,
                cores=len(usable_cores()),
            )
            seconds = launch(command(job), checkout=checkout).seconds
            check_parts(scratch / "output", encoding, wanted, exact=exact)
            return seconds


def evenly_spaced(
    videos: Mapping[str, Video], samples: int | None, size: Size = SIZE, *, decord: bool = False
) -> dict[str, Expected]:
    return {
        name: expected(video, wanted_indices(video.num_frames, samples), size, decord=decord)
        for name, video in videos.items()
    }


def steady_seconds(large: tuple[float, int], small: tuple[float, int]) -> float:
    """The seconds that one item adds, from the seconds and items of a large and a small job.

    This takes start-up off with no clock inside the contender, and no buffer can flatter it.
    If the jobs are so short that noise decides, it may be negative, and then gets no ratio.
    """
    (seconds, items), (fewer_seconds, fewer_items) = large, small
    if items <= fewer_items:
        raise BenchmarkError("the job is too small to tell from its start-up; make it larger")
    return (seconds - fewer_seconds) / (items - fewer_items)
