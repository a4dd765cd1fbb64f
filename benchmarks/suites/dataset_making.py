"""Finding scenes, and writing images, against the tools that people chain for those."""

import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.case import Case, Contender
from benchmarks.default_footage import looped, package_folder, single_shots
from benchmarks.errors import FramesDiffer
from benchmarks.footage import Video, lay_out
from benchmarks.launch import launch, scratch_folder, usable_cores
from benchmarks.resident import Residents, residents
from benchmarks.results import Figures
from benchmarks.settings import Settings
from benchmarks.splices import splice


@dataclass(frozen=True)
class _Spliced:
    path: Path
    cuts: list[int]
    processes: Residents

    def __str__(self) -> str:
        return f"360p H.264 with {len(self.cuts)} cuts, and flashes and pans"


@dataclass(frozen=True)
class _Videos:
    folder: Path
    videos: dict[str, Video]

    def __str__(self) -> str:
        minutes = sum(video.num_frames / video.rate for video in self.videos.values()) / 60
        return f"{len(self.videos)} H.264 videos, {minutes:.0f} minutes in all"


def cases(settings: Settings) -> Iterator[Case]:
    peers = (
        Contender(f"scenedetect_{name.lower()}", partial(_find_cuts, f"{name}Detector"), "cv2")
        for name in ("Adaptive", "Content", "Hash", "Histogram")
    )
    ours = Contender("raydecode", partial(_find_cuts, None))
    yield Case("scenes", "Finding cuts on one core", partial(_spliced, settings), (ours, *peers))
    yield Case(
        "jpegs",
        "One JPEG a second to a folder on all cores, the whole command",
        partial(_long_videos, settings),
        (Contender("raydecode", _our_jpegs), Contender("ffmpeg", _ffmpegs_jpegs)),
    )


@contextmanager
def _spliced(settings: Settings) -> Iterator[_Spliced]:
    with scratch_folder() as scratch, residents(one_core=True) as processes:
        path = scratch / "spliced.mp4"
        yield _Spliced(path, splice(single_shots(), settings.scaled(150), path), processes)


def _find_cuts(detector: str | None, work: _Spliced) -> Figures:
    if detector:
        packages = [str(package_folder(name)) for name in ("scenedetect", "platformdirs", "tqdm")]
        seconds, found = work.processes.call(
            detector, "scenes.scenedetect", str(work.path), detector, packages
        )
    else:
        seconds, found = work.processes.call("raydecode", "scenes.raydecode", str(work.path))
    hits = sum(bool({cut - 1, cut, cut + 1} & set(found)) for cut in work.cuts)
    return {
        "seconds": seconds,
        "cuts missed": len(work.cuts) - hits,
        "false cuts": len(found) - hits,
    }


@contextmanager
def _long_videos(settings: Settings) -> Iterator[_Videos]:
    videos = [looped(video, 240 * settings.scale) for video in settings.of_codec("h264")]
    with scratch_folder() as scratch:
        yield _Videos(scratch / "videos", lay_out(videos * 2, scratch / "videos"))


def _our_jpegs(work: _Videos) -> Figures:
    flags = ["--sample", "fps:1", "--format", "images"]
    with scratch_folder() as out:
        seconds = launch(["raydecode", "extract", str(work.folder), str(out), *flags]).seconds
        _check(work, [sorted(each.iterdir()) for each in sorted(out.glob("images/*"))])
    return {"seconds": seconds}


def _ffmpegs_jpegs(work: _Videos) -> Figures:
    """A process for each core, which is faster than threads."""

    def write(name: str) -> list[Path]:
        (out / name).mkdir()
        source = [
            "ffmpeg",
            "-nostdin",
            "-v",
            "error",
            "-threads",
            "1",
            "-i",
            str(work.folder / name),
        ]
        options = ["-vf", "fps=1:round=up", "-q:v", "2", "-threads", "1"]
        subprocess.run([*source, *options, str(out / name / "%06d.jpg")], check=True)
        return sorted((out / name).iterdir())

    with scratch_folder() as out, ThreadPoolExecutor(len(usable_cores())) as pool:
        began = time.perf_counter()
        files = list(pool.map(write, work.videos))
        seconds = time.perf_counter() - began
        _check(work, files)
    return {"seconds": seconds}


def _check(work: _Videos, files: list[list[Path]]) -> None:
    import raydecode as rd

    for (name, video), images in zip(work.videos.items(), files, strict=True):
        if abs(len(images) - video.num_frames / video.rate) > 1:
            raise FramesDiffer(f"{name} gave {len(images)} images")
        (right,) = rd.FrameReader().get_frames_played_at(work.folder / name, [1]).numpy()
        if np.abs(np.asarray(Image.open(images[1]), np.int16) - right).mean() > 4:
            raise FramesDiffer(f"{images[1]} doesn't show the frame at 1 s")
