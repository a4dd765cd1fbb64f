"""Chosen frames of one video at ``SIZE``, by each library, from a path to pixels in memory."""

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders.one_core import Timed, time_reads
from benchmarks.job import SIZE
from benchmarks.same_frames import Pixels

Read = Callable[[str, list[int], int], Pixels]
"""Takes a path, rising indices, and how many threads FFmpeg may use."""


def raydecode(wanted: dict[str, list[int]], options: dict[str, Any]) -> Timed:
    from benchmarks.contenders.engine import open_reader

    def start() -> Any:
        reader = open_reader(None, **options)
        return lambda path: (wanted[path], reader.get_frames_at(path, wanted[path]).numpy())

    return time_reads(start, list(wanted))


def peer(name: str, wanted: dict[str, list[int]], cores: int, home: str | None) -> Timed:
    """In the quickest of the ways that it offers. ``home`` is its own folder of packages."""
    if home and home not in sys.path:
        sys.path.insert(0, home)
    ways = [partial(read, threads=cores) for read in _WAYS[name]]
    ways += [partial(_shared_out, read, cores) for read in _WAYS[name] if cores > 1]

    def timed(way: Any) -> Timed:
        return time_reads(lambda: lambda path: (wanted[path], way(path, wanted[path])), [*wanted])

    if name in _quickest:
        return timed(ways[_quickest[name]])
    runs = [timed(way) for way in ways]
    _quickest[name] = min(range(len(runs)), key=lambda at: runs[at][0]["seconds"])
    return runs[_quickest[name]]


def _shared_out(read: Read, cores: int, path: str, indices: list[int]) -> Pixels:
    """A decoder on each core."""
    shares = [share.tolist() for share in np.array_split(indices, cores)]
    with ThreadPoolExecutor(cores) as threads:
        return np.concatenate(list(threads.map(lambda share: read(path, share, 1), shares)))


def _torchcodec(path: str, indices: list[int], threads: int) -> Pixels:
    from torchcodec.decoders import VideoDecoder

    from benchmarks.contenders.video_decoder import frames_at

    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=threads)
    return frames_at(decoder, indices).numpy()


def _torchcodec_resize(path: str, indices: list[int], threads: int) -> Pixels:
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    settings = {"seek_mode": "approximate", "dimension_order": "NHWC", "transforms": [Resize(SIZE)]}
    decoder = VideoDecoder(path, num_ffmpeg_threads=threads, **settings)
    return decoder.get_frames_at(indices).data.numpy()


def _decord(path: str, indices: list[int], threads: int) -> Pixels:
    from decord import VideoReader

    reader = VideoReader(path, height=SIZE[0], width=SIZE[1], num_threads=threads)
    return reader.get_batch(indices).asnumpy()


def _video_reader_rs(path: str, indices: list[int], threads: int, *, scans: bool | None) -> Pixels:
    if "video_reader" not in sys.modules:
        # Its wheel has this library, but not on the path where its other libraries look.
        for library in Path(sys.path[0]).glob("*.libs/libsharpyuv*"):
            ctypes.CDLL(library)
    from video_reader import PyVideoReader

    size = {"target_height": SIZE[0], "target_width": SIZE[1], "resize_algo": "bilinear"}
    return PyVideoReader(path, threads=threads, **size).get_batch(indices, with_fallback=scans)


def _deepcodec(path: str, indices: list[int], threads: int) -> Pixels:
    """It decodes in processes, which run its own command and must find its folder."""
    from deepcodec import VideoReader

    if os.environ.get("PYTHONPATH") != (home := sys.path[0]):
        os.environ.update(PYTHONPATH=home, PATH=f"{home}/bin{os.pathsep}{os.environ['PATH']}")
    return VideoReader(path, *SIZE, num_threads=threads).get_batch(indices).transpose(0, 2, 3, 1)


def _spdl(path: str, indices: list[int], threads: int) -> Pixels:
    from spdl import io

    frames = io.sample_decode_video(
        io.demux_video(path),
        indices,
        decode_config=io.decode_config(decoder_options={"threads": str(threads)}),
        filter_desc=f"scale={SIZE[1]}:{SIZE[0]}:flags=bilinear,format=rgb24",
    )
    return io.to_numpy(io.convert_frames(frames))


_WAYS: dict[str, list[Read]] = {
    "torchcodec": [_torchcodec],
    "torchcodec_resize": [_torchcodec_resize],
    "decord": [_decord],
    "decord2": [_decord],
    "video_reader_rs": [partial(_video_reader_rs, scans=scans) for scans in (None, False)],
    "spdl": [_spdl],
    "deepcodec": [_deepcodec],
}
_WAYS["video_reader_rs_next"] = _WAYS["video_reader_rs"]
_quickest: dict[str, int] = {}
