"""Decodes and converts a video's runs on several threads, and gives their frames in order."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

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
    return len(runs) > 1 and all(fits(video, spec, run) for run in runs)


def fits(video: FrameSource, spec: PixelSpec, run: Run) -> bool:
    return _bytes_held(video, spec, run) <= AHEAD_BYTES


def _bytes_held(video: FrameSource, spec: PixelSpec, run: Run) -> int:
    height, width = spec.shape_for(video.index.survey.picture_size, video)
    frames = spec.layout.nbytes * height * width * len(run.frames)
    return frames + int(video.index.packets.size[run.packets].sum())


def decode_runs(
    video: FrameSource,
    runs: Iterable[Run],
    packets_of: Callable[[Run], Iterable[bytes]],
    new_decoder: NewDecoder,
    spec: PixelSpec,
    threads: int,
    stats: Stats,
) -> Iterator[tuple[int, Frame]]:
    """The runs' frames in order, converted. A decoder's error comes where it would on one thread.

    The calling thread takes the runs and their packets as they are needed, while the others decode.
    """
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

    def oldest() -> Iterator[tuple[int, Frame]]:
        frames, error, counts = started.popleft()[0].result()
        add_counts(stats, counts)
        yield from frames
        if error:
            raise error

    started: deque[tuple[Future[_Done], int]] = deque()
    pool = ThreadPoolExecutor(threads, "raydecode-decode")
    try:
        for run in runs:
            nbytes = _bytes_held(video, spec, run)
            # Runs differ in length, so there are some to spare behind a long one.
            while started and (
                len(started) == 4 * threads or nbytes + sum(n for _, n in started) > AHEAD_BYTES
            ):
                yield from oldest()
            started.append((pool.submit(decode, run, list(packets_of(run))), nbytes))
        while started:
            yield from oldest()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
