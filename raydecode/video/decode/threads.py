"""Decodes and converts a video's runs on several threads, and gives their frames in order."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from raydecode.stats import Stats, add_counts, take_counts
from raydecode.video.bitstream import Inspection
from raydecode.video.decode.backends import StreamDecoder
from raydecode.video.decode.seek import decode_run
from raydecode.video.decode.source import FrameSource
from raydecode.video.index.plan import Run
from raydecode.video.pixels.frame import Frame
from raydecode.video.pixels.spec import PixelSpec

AHEAD_BYTES = 256 << 20
"""The most that the runs in progress hold, in packets and converted frames."""

NewDecoder = Callable[[Stats], tuple[StreamDecoder, Inspection | None]]
_Done = tuple[list[tuple[int, Frame]], Exception | None, Stats]


class _Stopped(Exception):
    pass


def can_share(video: FrameSource, runs: Sequence[Run], spec: PixelSpec) -> bool:
    """Whether there are several runs, and each is small enough to be held whole."""
    return len(runs) > 1 and max(_bytes_held(video, runs, spec)) <= AHEAD_BYTES


def _bytes_held(video: FrameSource, runs: Sequence[Run], spec: PixelSpec) -> list[int]:
    height, width = spec.shape_for(video.index.survey.picture_size, video)
    frame_bytes, sizes = spec.layout.nbytes * height * width, video.index.packets.size
    return [frame_bytes * len(run.frames) + int(sizes[run.packets].sum()) for run in runs]


def decode_runs(
    video: FrameSource,
    runs: Sequence[Run],
    data: Iterator[bytes],
    new_decoder: NewDecoder,
    spec: PixelSpec,
    threads: int,
    stats: Stats,
) -> Iterator[tuple[int, Frame]]:
    """The runs' frames in order, converted. An exception comes where it would on one thread."""
    index, own, stop = video.index, threading.local(), threading.Event()

    def unless_stopped(packets: list[bytes]) -> Iterator[bytes]:
        for packet in packets:
            if stop.is_set():
                raise _Stopped
            yield packet

    def decode(run: Run, packets: list[bytes]) -> _Done:
        if not hasattr(own, "decoder") or not own.decoder[0].is_idle:
            own.stats = Stats()
            own.decoder = new_decoder(own.stats)
        done: list[tuple[int, Frame]] = []
        try:
            for frame, picture in decode_run(index, run, unless_stopped(packets), *own.decoder):
                began = time.perf_counter()
                done.append((frame, Frame(picture, spec, video).settled()))
                own.stats.convert_seconds += time.perf_counter() - began
        except Exception as error:
            return done, error, take_counts(own.stats)
        return done, None, take_counts(own.stats)

    waiting = deque(zip(runs, _bytes_held(video, runs, spec), strict=True))
    started: deque[tuple[Future[_Done], int]] = deque()
    pool, held = ThreadPoolExecutor(threads, "raydecode-decode"), 0
    try:
        while waiting or started:
            # Runs differ in length, so there are some to spare behind a long one.
            while waiting and len(started) < 4 * threads:
                if started and held + waiting[0][1] > AHEAD_BYTES:
                    break
                run, nbytes = waiting.popleft()
                packets = list(islice(data, len(run.packets)))
                started.append((pool.submit(decode, run, packets), nbytes))
                held += nbytes
            future, nbytes = started.popleft()
            pictures, error, counts = future.result()
            add_counts(stats, counts)
            yield from pictures
            if error:
                raise error
            held -= nbytes
            del future, pictures
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
