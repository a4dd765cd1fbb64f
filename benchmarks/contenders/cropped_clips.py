"""A random clip of each video, cropped for training: by proxy, and by ``VideoDecoder``."""

import time
from typing import Any, ClassVar
from unittest import mock

import numpy as np

from benchmarks.contenders.training import CLIP_LENGTH
from benchmarks.job import CROPPED
from benchmarks.same_frames import Pixels

Clips = tuple[dict[str, float], Pixels]
"""The figures, and each video's clip."""
SIDE, CROP = CROPPED["size"], CROPPED["crop"]
_BATCH = 16


def raydecode(paths: list[str], options: dict[str, Any]) -> Clips:
    """As an actor reads them: a work unit at a time. It also times the calls to libavcodec."""
    import raydecode as rd
    from raydecode.runtime.worker import keep_freed_memory
    from raydecode.video.decode.backends import pyav_decoder

    keep_freed_memory()
    clips = _room_for(len(paths))
    laps, seconds, make = _Timed.laps, 0.0, pyav_decoder.open_context
    with mock.patch.object(pyav_decoder, "open_context", lambda stream: _Timed(make(stream))):
        reader = rd.FrameReader(**options)
        reader.read(paths[-_BATCH:], epoch=1)
        laps.clear()
        for first in range(0, len(paths), _BATCH):
            some, began = paths[first : first + _BATCH], time.perf_counter()
            table = reader.read(some, row_ids=range(first, first + len(some)))
            seconds += time.perf_counter() - began
            clips[first : first + _BATCH] = table["clip"].chunk(0).to_numpy_ndarray()
            del table
    missed = 100 * reader.stats.proxy_misses / reader.stats.videos
    figures = {"seconds": seconds, "times the decoder": seconds / sum(laps)}
    return figures | {"% from the source": missed}, clips


class _Timed:
    """A codec's context that notes how long each call takes."""

    laps: ClassVar[list[float]] = []

    def __init__(self, context: Any) -> None:
        self._context, self.flush_buffers = context, context.flush_buffers

    def decode(self, packet: Any) -> Any:
        began = time.perf_counter()
        frames = self._context.decode(packet)
        self.laps.append(time.perf_counter() - began)
        return frames


def torchcodec(wanted: dict[str, list[int]], seek_mode: str) -> Clips:
    """The shorter side to ``SIDE``, and the centre cut out."""
    from torchcodec.decoders import VideoDecoder

    from benchmarks.contenders.video_decoder import frames_at
    from raydecode.runtime.worker import keep_freed_memory

    def read(path: str) -> Pixels:
        decoder = VideoDecoder(path, seek_mode=seek_mode, num_ffmpeg_threads=1)
        return frames_at(decoder, wanted[path], is_cropped=True).numpy()

    keep_freed_memory()
    clips = _room_for(len(wanted))
    read(next(iter(wanted)))
    began = time.perf_counter()
    for path, clip in zip(wanted, clips, strict=True):
        clip[...] = read(path)
    return {"seconds": time.perf_counter() - began}, clips


def _room_for(count: int) -> Pixels:
    """Memory that is in use already, so that keeping the clips costs no fresh pages."""
    return np.full((count, CLIP_LENGTH, CROP, CROP, 3), 1, np.uint8)
