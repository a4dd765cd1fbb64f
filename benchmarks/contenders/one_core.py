"""Time one library over some videos, from a path to resized frames in memory."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from benchmarks.job import SIZE, wanted_indices
from benchmarks.same_frames import Pixels

SAMPLES = 8

Read = Callable[[str], tuple[list[int], Pixels]]
Timed = tuple[dict[str, float], list[tuple[list[int], Pixels]]]
"""The figures, and each video's indices and frames."""


def raydecode(paths: list[str], tolerance: float | None = None) -> Timed:
    return time_reads(_engine(**{"tolerance": tolerance} if tolerance else {}), paths)


def _engine(**options: object) -> Callable[[], Read]:
    from benchmarks.contenders.engine import open_reader, unpack

    def start() -> Read:
        reader = open_reader(SAMPLES, **options)
        return lambda path: unpack(reader.read([path]))

    return start


def floor(paths: list[str]) -> Timed:
    """Only the time that libavcodec spends on the packets that raydecode sends it."""
    from torchcodec.decoders import VideoPacketDecoder

    with _stopwatch(VideoPacketDecoder, "decode", "drain") as laps:
        figures, frames = time_reads(_engine(backend="torchcodec"), paths, warmed=laps.clear)
    if not laps:
        raise RuntimeError("raydecode no longer decodes through VideoPacketDecoder")
    # Both times are of one run, so the machine's noise leaves their ratio alone.
    return {
        "seconds": sum(laps),
        "% of raydecode's time": 100 * sum(laps) / figures["seconds"],
    }, frames


def torchcodec(paths: list[str], seek_mode: str) -> Timed:
    from benchmarks.contenders.video_decoder import read_frames

    return time_reads(lambda: lambda path: read_frames(path, SAMPLES, seek_mode), paths)


def decord(paths: list[str]) -> Timed:
    from decord import VideoReader

    def read(path: str) -> tuple[list[int], Pixels]:
        reader = VideoReader(path, height=SIZE[0], width=SIZE[1], num_threads=1)
        indices = wanted_indices(len(reader), SAMPLES)
        return indices, reader.get_batch(indices).asnumpy()

    return time_reads(lambda: read, paths)


def time_reads(
    start: Callable[[], Read], paths: list[str], warmed: Callable[[], None] = lambda: None
) -> Timed:
    # The first call pays for lazy imports. Its reader is dropped, and any index with it.
    start()(min(paths, key=os.path.getsize))
    warmed()
    read, seconds, results = start(), 0.0, []
    for path in paths:
        started = time.perf_counter()
        result = read(path)
        seconds += time.perf_counter() - started
        results.append(_kept(*result))
    return {"seconds": seconds}, results


def _kept(indices: list[int], frames: Pixels) -> tuple[list[int], Pixels]:
    """A copy, so that the library can use its own memory again, as it would in a real job."""
    return indices, frames.copy()


@contextmanager
def _stopwatch(owner: type, *methods: str) -> Iterator[list[float]]:
    laps: list[float] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            try:
                return method(*arguments)
            finally:
                laps.append(time.perf_counter() - started)

        return call

    with ExitStack() as stack:
        for name in methods:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield laps
