"""Drives the packet engine as its callers do."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from raydecode.errors import VideoError
from raydecode.options.models import SourceOptions
from raydecode.reader.opener import frame_source
from raydecode.stats import Stats
from raydecode.storage import Storage, VideoRef
from raydecode.video.decode.open_video import OpenVideo
from raydecode.video.decode.source import Renumbered
from raydecode.video.index.model import VideoIndex
from tests.support import awkward
from tests.support.oracle import Pixels, decode_all

BACKENDS = ("pyav", "torchcodec")
VALID = [entry.name for entry in awkward.VIDEOS if not entry.name.startswith("broken")]


def opened(
    path: Path,
    backend: str = "pyav",
    *,
    large: bool = False,
    stats: Stats | None = None,
    known: VideoIndex | None = None,
) -> closing[OpenVideo]:
    """``large`` treats the file as too large to read whole."""
    stats = stats or Stats()
    source = Storage().open(VideoRef(str(path)), stats)
    source.is_small = not large
    return closing(
        frame_source(VideoRef(str(path)), source, SourceOptions(), backend, stats, known)
    )


def read(video: OpenVideo, frames: Iterable[int] | None = None) -> dict[int, Pixels | VideoError]:
    """Upright frames by index; all of them by default."""
    chosen = list(range(video.index.num_frames) if frames is None else frames)
    try:
        pictures = dict(video.decode(np.array(chosen, np.int64)))
    except Renumbered:
        return read(video, None if frames is None else chosen)
    assert list(pictures) == sorted(set(chosen))
    stream = video.index.survey.stream
    return {
        frame: picture
        if isinstance(picture, VideoError)
        else np.rot90(picture.to_rgb()[:, :: -1 if stream.mirrored else 1], stream.quarter_turns)
        for frame, picture in pictures.items()
    }


def errors(results: dict[int, Pixels | VideoError]) -> dict[int, VideoError]:
    return {frame: each for frame, each in results.items() if isinstance(each, VideoError)}


def wrong(results: dict[int, Pixels | VideoError], truth: list[Pixels]) -> list[int]:
    """The frames that came with other pixels than the truth's."""
    return [
        frame
        for frame, each in results.items()
        if not isinstance(each, VideoError)
        and not (frame < len(truth) and np.array_equal(each, truth[frame]))
    ]


def assert_right(video: OpenVideo, frames: Iterable[int] | None, truth: list[Pixels]) -> None:
    results = read(video, frames)
    assert errors(results) == {}
    assert wrong(results, truth) == []


def assert_right_in_any_order(path: Path, backend: str, *, large: bool = False) -> VideoIndex:
    """Check scattered requests, then all frames, from one open video. Gives its index by then."""
    truth = decode_all(path, backend)
    rng = np.random.default_rng(0)
    with opened(path, backend, large=large) as video:
        assert video.index.num_frames == len(truth)
        for count in (1, 1, 1, 1, 1, 1, 1, 1, 2, 3, 5, 8, 20):
            assert_right(video, rng.integers(len(truth), size=count).tolist(), truth)
        assert_right(video, None, truth)
        return video.index


def make(folder: Path, name: str, *steps: awkward.Step) -> Path:
    return awkward.build(awkward.video(name, "", *steps), folder)
