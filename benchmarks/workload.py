"""Footage repeated to a job's size, and a checked, timed run of one contender on it."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.footage import Video
from benchmarks.job import Job
from benchmarks.launch import launch, usable_cores
from benchmarks.parts import read_rows
from benchmarks.reference import References
from benchmarks.same_frames import check_same_frames
from benchmarks.seek_mode import fastest_seek_mode

JPEG_TOLERANCE = 5.0
"""How far a JPEG may be from its frame: the mean, in levels of 255."""


@dataclass(frozen=True)
class Workload:
    """``samples`` frames, or with None every frame, of each of ``videos``."""

    videos: tuple[Video, ...]
    samples: int | None
    references: References

    def describe(self, copies: int) -> str:
        frames = sum(self.samples or video.num_frames for video in self.videos)
        codecs = ", ".join(sorted({video.codec for video in self.videos}))
        return (
            f"{copies * len(self.videos):,} videos ({len(self.videos)} x {copies}; {codecs}), "
            f"{copies * frames:,} frames"
        )

    def seek_mode(self) -> str:
        return fastest_seek_mode(self.videos, self.references)

    def run(
        self,
        copies: int,
        *,
        command: Callable[[Job], list[str]],
        encoding: str,
        one_core: bool = False,
        decord: bool = False,
        video_decoder: bool = False,
    ) -> float:
        """Run ``command`` on ``copies`` of the videos, check its frames, and return its seconds.

        ``decord`` and ``video_decoder`` say that the command decodes with that library.
        """
        with tempfile.TemporaryDirectory(prefix="raydecode-benchmark-") as folder:
            scratch = Path(folder)
            videos = self._repeat(copies, scratch / "videos")
            expected = {
                name: self.references.get(video, self.samples, decord=decord)
                for name, video in videos.items()
            }
            job = Job(
                folder=str(scratch / "videos"),
                output=str(scratch / "output"),
                frame_counts={name: video.num_frames for name, video in videos.items()},
                samples=self.samples,
                encoding=encoding,
                seek_mode=self.seek_mode() if video_decoder else "exact",
                cores=len(usable_cores()),
            )
            seconds = launch(command(job), scratch, one_core=one_core)
            tolerance = JPEG_TOLERANCE if encoding == "jpeg" else 0
            check_same_frames(read_rows(Path(job.output), encoding), expected, tolerance=tolerance)
            return float(job.stopwatch_file.read_text()) if one_core else seconds

    def _repeat(self, copies: int, folder: Path) -> dict[str, Video]:
        folder.mkdir()
        videos = {}
        for number, video in enumerate(self.videos):
            names = [f"{copy:05}-{number:05}{video.path.suffix.lower()}" for copy in range(copies)]
            # The first is a true copy, as a hard link can't cross file systems.
            first = shutil.copyfile(video.path, folder / names[0])
            for name in names[1:]:
                (folder / name).hardlink_to(first)
            videos |= dict.fromkeys(names, video)
        return dict(sorted(videos.items()))
