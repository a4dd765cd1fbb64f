"""Proxies, fast precision, threads and the sequential path, in one process, against libraries."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean
from typing import Any

import numpy as np

import raydecode as rd
from benchmarks.case import Case, Contender
from benchmarks.contenders.training import CLIP_LENGTH, CLIP_STRIDE
from benchmarks.default_footage import looped, package_folder, packed_avis
from benchmarks.errors import BenchmarkError, FramesDiffer
from benchmarks.footage import Video, lay_out
from benchmarks.job import SIZE, wanted_indices
from benchmarks.launch import scratch_folder, usable_cores
from benchmarks.proxy_folder import build_proxies
from benchmarks.reference import expected
from benchmarks.resident import Residents, residents
from benchmarks.results import Figures
from benchmarks.same_frames import Expected, Row, check_near_frames, check_same_frames
from benchmarks.settings import Settings

_PACKAGES = {
    "decord2": "decord2",
    "video_reader_rs": "video-reader-rs",
    "video_reader_rs_next": "video-reader-rs-next",
    "spdl": "spdl-io",
    "deepcodec": "deepcodec",
}
_OTHERS = ("torchcodec", "torchcodec_resize", "decord", *_PACKAGES)

Choose = Callable[[Video, np.random.Generator], list[int]]


@dataclass(frozen=True)
class _Work:
    videos: dict[str, Video]
    wanted: dict[str, list[int]]
    options: dict[str, Any]
    cores: int
    processes: Residents

    def __str__(self) -> str:
        names = sorted({video.path.stem for video in self.videos.values()})
        return f"{len(self.videos):,} videos, copies of {', '.join(names)}"


def cases(settings: Settings) -> Iterator[Case]:
    def case(name: str, title: str, peers: Sequence[Any], *work: Any, **options: Any) -> Case:
        others = (each if isinstance(each, Contender) else _peer(each) for each in peers)
        contenders = Contender("raydecode", _ours), *others
        turns = 1 if name == "threads" else max(1, round(settings.seconds / 12))
        return Case(name, title, partial(_set_up, *work, options), contenders, turns)

    def footage(least: int, most: int, *codecs: str) -> Callable[[], Sequence[Video]]:
        videos = settings.videos
        return lambda: [v for v in videos if least <= v.height <= most and v.codec in codecs]

    at_720p, each = footage(720, 720, "h264"), settings.scaled
    about = "at 224x224 on one core, opening included"
    clip = f"A random clip of {CLIP_LENGTH} frames at stride {CLIP_STRIDE} {about}"
    yield Case(
        "proxy-build",
        "Proxies of 256 on one core, and the quality of all their frames at 224x224",
        partial(nullcontext, "Each H.264 source"),
        tuple(
            Contender(v.path.stem, partial(_build, v), once=True)
            for v in settings.videos
            if v.codec == "h264"
        )
        or (Contender("raydecode", lambda _: {}),),
    )
    by_proxy = {"proxies": True}
    yield case(
        "proxy-clip", f"{clip}, by proxy", ["torchcodec"], at_720p, each(4), _clip, **by_proxy
    )
    yield case(
        "proxy-uniform",
        f"8 frames {about}, by proxy",
        ["torchcodec"],
        at_720p,
        each(3),
        _evenly(8),
        **by_proxy,
    )
    large = footage(720, 1 << 14, "h264", "hevc")
    yield case(
        "fast-uniform",
        f"8 frames {about}, fast",
        _OTHERS,
        large,
        each(1),
        _evenly(8),
        precision="fast",
    )
    yield case(
        "avi-clip",
        f"{clip}, exact, with a stored index",
        ["decord"],
        packed_avis,
        each(16),
        _clip,
        index=True,
    )
    one_thread = Contender("raydecode_1_thread", partial(_ours, num_threads=1))
    yield case(
        "threads",
        "32 frames at 224x224 of 10 minutes of 720p, exact, on all cores",
        [one_thread, *_OTHERS],
        lambda: [looped(video, 600 * settings.scale) for video in at_720p()[:1]],
        1,
        _evenly(32),
        num_threads=len(usable_cores()),
    )


def _evenly(count: int) -> Choose:
    return lambda video, _: wanted_indices(video.num_frames, count)


def _clip(video: Video, rng: np.random.Generator) -> list[int]:
    steps = CLIP_STRIDE * np.arange(CLIP_LENGTH)
    indices = steps + rng.integers(max(1, video.num_frames - steps[-1]))
    return indices[indices < video.num_frames].tolist()


@contextmanager
def _set_up(
    footage: Callable[[], Sequence[Video]], copies: int, choose: Choose, options: dict[str, Any]
) -> Iterator[_Work]:
    if not (distinct := footage()):
        raise BenchmarkError("the footage has no video of the codec and size that this case needs")
    cores, rng = options.get("num_threads", 1), np.random.default_rng(0)
    with scratch_folder() as scratch, residents(one_core=cores == 1) as processes:
        names = lay_out([*distinct] * copies, scratch / "videos")
        videos = {str(scratch / "videos" / name): video for name, video in names.items()}
        if "proxies" in options:
            options = options | {"proxies": build_proxies([*videos], str(scratch / "proxies"))}
        if "index" in options:
            options = options | {"index": str(scratch / "index")}
            rd.build_index([*videos], options["index"], num_actors=0)
        wanted = {path: choose(video, rng) for path, video in videos.items()}
        yield _Work(videos, wanted, options, cores, processes)


def _ours(work: _Work, **changes: Any) -> Figures:
    options = work.options | changes
    figures, results = work.processes.call("ours", "libraries.raydecode", work.wanted, options)
    if "proxies" not in options and "precision" not in options:
        check_same_frames(*_compared(work, results))
        return figures
    scores = check_near_frames(*_compared(work, results))
    return figures | {"mean dB": mean(scores), "least dB": min(scores)}


def _peer(name: str) -> Contender:
    def run(work: _Work) -> Figures:
        home = str(package_folder(_PACKAGES[name])) if name in _PACKAGES else None
        call = partial(work.processes.call, name, "libraries.peer")
        figures, results = call(name, work.wanted, work.cores, home)
        rows, wanted = _compared(work, results)
        wrong = sum(not _is_near(row, wanted[row[0]]) for row in rows)
        return figures | {"% wrong frames": 100 * wrong / len(rows)}

    return Contender(name, run, needs="decord" if name == "decord" else None)


def _is_near(row: Row, wanted: Expected) -> bool:
    """A peer's wrong frames are counted, as some have no way to be right on some files."""
    try:
        check_near_frames([row], {row[0]: replace(wanted, indices=[row[1]])})
    except FramesDiffer:
        return False
    return True


def _compared(work: _Work, results: list[Any]) -> tuple[Any, Any]:
    pairs = zip(work.videos, results, strict=True)
    rows = [(path, *row) for path, found in pairs for row in zip(*found, strict=True)]
    return rows, {path: expected(video, work.wanted[path]) for path, video in work.videos.items()}


def _build(video: Video, _: object) -> Figures:
    path, every = str(video.path), range(video.num_frames)
    with scratch_folder() as folder:
        began = time.perf_counter()
        report = rd.build_proxies([path], folder, num_actors=0)
        seconds = time.perf_counter() - began
        frames = rd.FrameReader(proxies=folder, size=SIZE).get_frames_at(path, every).numpy()
    rows = ((path, index, frames[index]) for index in every)
    return {
        "ms a frame": 1000 * seconds / video.num_frames,
        "of the source's bytes": report.bytes_written / video.path.stat().st_size,
        "mean dB": mean(check_near_frames(rows, {path: expected(video, every)})),
    }
