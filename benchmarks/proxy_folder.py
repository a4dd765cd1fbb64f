"""Builds proxies of laid-out footage, encoding each distinct video only once."""

from collections.abc import Sequence
from functools import cache
from typing import Any
from unittest import mock

import av

import raydecode as rd
from benchmarks.footage import Video
from benchmarks.job import CROPPED, SIZE, before_crop
from benchmarks.launch import scratch_folder
from benchmarks.reference import expected
from benchmarks.same_frames import Expected, Pixels, check_near_frames, checksum
from raydecode.jobs import proxy

_encoded: dict[object, Any] = {}


def build_proxies(manifest: str | Sequence[str], folder: str, **options: Any) -> str:
    """Every copy still gets a proxy of its own. `proxy-build` times the real thing."""

    def once(video: Any, frames: range, *more: Any, encode: Any = proxy.encode) -> Any:
        key = video.source.size, frames, more[0]
        return _encoded.get(key) or _encoded.setdefault(key, encode(video, frames, *more))

    with mock.patch.object(proxy, "encode", once):
        rd.build_proxies(manifest, folder, num_actors=0, **options)
    return folder


@cache
def proxy_checksums(video: Video, is_cropped: bool = False) -> list[int]:
    """Of each frame of a video's proxy at ``SIZE``, once those are found near the exact ones."""
    path, every = str(video.path), range(video.num_frames)
    options = CROPPED if is_cropped else {"size": SIZE}
    with scratch_folder() as folder:
        reader = rd.FrameReader(proxies=build_proxies([path], str(folder)), **options)
        frames = reader.get_frames_at(path, every).numpy()
    right = Expected([*every], _cropped(video)) if is_cropped else expected(video, every)
    check_near_frames(((path, at, frames[at]) for at in every), {path: right})
    return [checksum(frame) for frame in frames]


@cache
def cropped_checksums(video: Video) -> list[int]:
    """Of each exact frame, as `CROPPED` has it."""
    return [checksum(frame) for frame in _cropped(video)]


def _cropped(video: Video) -> Pixels:
    with av.open(video.path) as container:
        shape, box = before_crop(video.height, container.streams.video[0].width)
    return expected(video, [], shape).frames[:, *box]
