"""Choose the seek mode in which TorchCodec's ``VideoDecoder`` does best on given footage."""

import functools
import json
import math
import sys
import time

from benchmarks.contenders.video_decoder import read_frames
from benchmarks.errors import BenchmarkError, FramesDiffer
from benchmarks.footage import Video
from benchmarks.job import wanted_indices
from benchmarks.reference import cache_file, expected
from benchmarks.same_frames import check_same_frames

_MODES = ("exact", "approximate")
_SAMPLES = 8
_ROUNDS = 3


@functools.cache
def fastest_seek_mode(videos: tuple[Video, ...]) -> str:
    """Try both modes on every video, and return the faster of those that give right frames."""
    times = [_times(video) for video in videos]
    total, mode = min((sum(each[mode] for each in times), mode) for mode in _MODES)
    if total == math.inf:
        raise BenchmarkError("VideoDecoder gives wrong frames of this footage in both seek modes")
    return mode


def _times(video: Video) -> dict[str, float]:
    path = cache_file(video, ".json")
    if not path.exists():
        rounds = [{mode: _time(video, mode) for mode in _MODES} for _ in range(_ROUNDS)]
        path.write_text(json.dumps({mode: min(each[mode] for each in rounds) for mode in _MODES}))
    return json.loads(path.read_text())


def _time(video: Video, mode: str) -> float:
    """Infinite if the frames are wrong."""
    name = video.path.name
    wanted = {name: expected(video, wanted_indices(video.num_frames, _SAMPLES))}
    try:
        started = time.thread_time()
        indices, frames = read_frames(str(video.path), _SAMPLES, mode)
        seconds = time.thread_time() - started
        check_same_frames(((name, *pair) for pair in zip(indices, frames, strict=True)), wanted)
    except (FramesDiffer, RuntimeError) as error:
        print(f"  TorchCodec's {mode} mode is ruled out: {error}", file=sys.stderr)
        return math.inf
    return seconds
