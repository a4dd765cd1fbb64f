"""The usual crops for training, by proxy, on one core."""

import itertools
import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

import raydecode as rd
from benchmarks.case import Case, Contender
from benchmarks.contenders.cropped_clips import CROP, SIDE
from benchmarks.contenders.training import CLIP_LENGTH, CLIP_STRIDE
from benchmarks.errors import BenchmarkError, FramesDiffer
from benchmarks.footage import Video, lay_out
from benchmarks.launch import launch, scratch_folder
from benchmarks.proxy_folder import build_proxies
from benchmarks.resident import Residents, residents
from benchmarks.results import Figures
from benchmarks.same_frames import Pixels
from benchmarks.seek_mode import fastest_seek_mode
from benchmarks.settings import Settings

KOHAKUCLIP = "RAYDECODE_BENCHMARK_KOHAKUCLIP"
"""Names a Python 3.13 that has `kohakuclip`."""
_KEEPS_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
"""What `keep_freed_memory` sets for the others."""
_CLIPS = rd.Clips(CLIP_LENGTH, stride=CLIP_STRIDE, random=True)


@dataclass(frozen=True)
class _Work:
    footage: tuple[Video, ...]
    paths: list[str]
    options: dict[str, Any]
    proxies: str
    seek_mode: str
    processes: Residents
    exact: dict[object, tuple[list[list[int]], list[Pixels]]]
    """By sampler, the clips' indices and their pixels from the sources."""

    def __str__(self) -> str:
        return f"{len(self.paths):,} H.264 videos of 272p to 720p"


def cases(settings: Settings) -> Iterator[Case]:
    title = f"A random clip of {CLIP_LENGTH} at stride {CLIP_STRIDE} by proxy, on one core"
    ours = Contender("raydecode", partial(_ours, _CLIPS))
    aligned = Contender("raydecode_aligned", partial(_ours, replace(_CLIPS, align=True)))
    kohakuclip = [Contender("kohakuclip", _kohakuclip)] if KOHAKUCLIP in os.environ else []
    yield Case(
        "proxy-crop",
        f"{title}, at size {SIDE} and cropped to {CROP}",
        partial(_set_up, settings, SIDE, size=SIDE),
        (ours, aligned, Contender("torchcodec", _torchcodec), *kohakuclip),
    )
    yield Case(
        "proxy-random-crop",
        f"{title}, with a random resized crop of {CROP}, from proxies of {2 * CROP}",
        partial(_set_up, settings, 2 * CROP, random_resized_crop=True),
        (ours,),
    )


@contextmanager
def _set_up(settings: Settings, side: int, **options: Any) -> Iterator[_Work]:
    videos = tuple(video for video in settings.of_codec("h264") if 272 <= video.height <= 720)
    if not videos:
        raise BenchmarkError("the footage has no H.264 video of 272p to 720p")
    with scratch_folder() as scratch, residents(one_core=True) as processes:
        names = lay_out(videos * settings.scaled(8), scratch / "videos")
        paths = [str(scratch / "videos" / name) for name in names]
        proxies = build_proxies(paths, str(scratch / "proxies"), size=side)
        yield _Work(
            videos,
            paths,
            options | {"crop": CROP},
            proxies,
            fastest_seek_mode(videos),
            processes,
            {},
        )


def _exact(sampler: rd.Clips, work: _Work) -> tuple[list[list[int]], list[Pixels]]:
    if sampler not in work.exact:
        table = rd.FrameReader(sample=sampler, **work.options).read(work.paths)
        clips = list(table["clip"].combine_chunks().to_numpy_ndarray())
        work.exact[sampler] = table["clip_frame_index"].to_pylist(), clips
    return work.exact[sampler]


def _ours(sampler: rd.Clips, work: _Work) -> Figures:
    options = work.options | {"sample": sampler, "proxies": work.proxies}
    figures, clips = work.processes.call("ours", "cropped_clips.raydecode", work.paths, options)
    pairs = zip(clips, _exact(sampler, work)[1], strict=True)
    errors = [np.square(found.astype(np.float32) - right).mean() for found, right in pairs]
    scores = [10 * math.log10(255**2 / error) for error in errors if error] or [math.inf]
    if min(scores) < 35:
        raise FramesDiffer(f"a clip by proxy has only {min(scores):.1f} dB")
    return figures | {"mean dB": mean(scores), "least dB": min(scores)}


def _torchcodec(work: _Work) -> Figures:
    indices, right = _exact(_CLIPS, work)
    wanted = dict(zip(work.paths, indices, strict=True))
    figures, clips = work.processes.call("peer", "cropped_clips.torchcodec", wanted, work.seek_mode)
    if not all(map(np.array_equal, clips, right)):
        raise FramesDiffer("its clips are not raydecode's exact ones")
    return figures


def _kohakuclip(work: _Work) -> Figures:
    scratch = Path(work.proxies).parent
    if not (folder := scratch / "distinct").exists():
        folder.mkdir()
        for video in work.footage:
            shutil.copy(video.path, folder)
    names = itertools.cycle(video.path.stem for video in work.footage)
    wanted = list(zip(names, _exact(_CLIPS, work)[0], strict=False))
    places = {"videos": str(folder), "copies": str(scratch / "copies")}
    asked = places | {"wanted": wanted, "dB": _ours(_CLIPS, work)["mean dB"]}
    (file := scratch / "kohakuclip.json").write_text(json.dumps(asked))
    ended = launch(
        ["benchmarks.contenders.kohaku_clips", str(file)],
        _KEEPS_MEMORY,
        python=os.environ[KOHAKUCLIP],
    )
    return json.loads(ended.output.splitlines()[-1])
