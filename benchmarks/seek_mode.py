"""Choose the seek mode in which TorchCodec's ``VideoDecoder`` does best on given footage."""

import functools
import sys
import time

from benchmarks.contenders.video_decoder import read_frames
from benchmarks.errors import BenchmarkError, FramesDiffer
from benchmarks.footage import Video
from benchmarks.reference import References
from benchmarks.same_frames import check_same_frames

_SAMPLES = 8
_ROUNDS = 3


@functools.cache
def fastest_seek_mode(videos: tuple[Video, ...], references: References) -> str:
    """Try both modes on every video, and return the faster of those that give right frames."""
    totals = {"exact": 0.0, "approximate": 0.0}
    for video in videos:
        name = video.path.name
        expected = {name: references.get(video, _SAMPLES)}
        times: dict[str, list[float]] = {mode: [] for mode in totals}
        for mode in list(totals) * _ROUNDS:
            if mode not in totals:
                continue
            try:
                started = time.thread_time()
                indices, frames = read_frames(str(video.path), _SAMPLES, mode)
                times[mode].append(time.thread_time() - started)
                rows = ((name, *pair) for pair in zip(indices, frames, strict=True))
                check_same_frames(rows, expected)
            except (FramesDiffer, RuntimeError) as error:
                print(f"  TorchCodec's {mode} mode is ruled out: {error}", file=sys.stderr)
                del totals[mode]
        for mode in totals:
            totals[mode] += min(times[mode])
    if not totals:
        raise BenchmarkError("VideoDecoder gives wrong frames of this footage in both seek modes")
    return min(totals, key=totals.__getitem__)
