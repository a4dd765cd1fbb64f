"""The frames that contenders must give, from start-to-end decodes that never seek."""

import functools
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torchcodec
from numpy.lib.format import open_memmap
from numpy.typing import NDArray
from torchcodec.decoders import ColorConverter, Demuxer, VideoPacketDecoder

from benchmarks.default_footage import CACHE
from benchmarks.errors import BenchmarkError
from benchmarks.footage import Video
from benchmarks.job import SIZE, Size
from benchmarks.same_frames import Expected, Pixels, check_same_frames, checksum

SCALER_TOLERANCE = 3.0
"""How far decord's scaler may be from torch's: a frame's mean, in levels of 255."""


def expected(
    video: Video, indices: Sequence[int], size: Size = SIZE, *, decord: bool = False
) -> Expected:
    """TorchCodec's frames resized by torch, or else decord's by its own scaler.

    Neighbouring frames are often closer than two scalers are, so a tolerance alone would let a
    wrong frame pass. decord is held bit for bit to its own start-to-end decode instead, and only
    that decode is compared with TorchCodec's within a tolerance.
    """
    return Expected(list(indices), _all_frames(video.loop_of or video, size, decord))


@functools.cache
def checksums(video: Video) -> NDArray[np.int64]:
    """The `checksum` of every frame at ``SIZE``."""
    frames = _all_frames(video.loop_of or video, SIZE, False)
    return np.resize([checksum(frame) for frame in frames], video.num_frames)


def cache_file(video: Video, suffix: str, *settings: object) -> Path:
    """Where to keep what holds only for this file, these settings and these libraries."""
    status = video.path.stat()
    build = (torch.__version__, torchcodec.__version__, torchcodec.ffmpeg_major_version)
    key = repr((str(video.path), status.st_size, status.st_mtime_ns, *settings, build))
    (CACHE / "frames").mkdir(parents=True, exist_ok=True)
    return CACHE / "frames" / f"{video.path.stem}-{zlib.crc32(key.encode()):08x}{suffix}"


@functools.cache
def _all_frames(video: Video, size: Size, decord: bool) -> Pixels:
    """Decoded when first needed, and then kept on disk."""
    path = cache_file(video, ".npy", size, decord)
    if not path.exists():
        unfinished = path.with_suffix(f".{os.getpid()}")
        frames = open_memmap(unfinished, "w+", np.uint8, (video.num_frames, *size, 3))
        _fill(
            frames, video, (_decode_with_decord if decord else _decode_with_torchcodec)(video, size)
        )
        if decord:
            name, indices = f"{video.path.name} as decord scales it", range(video.num_frames)
            rows = ((name, index, frames[index]) for index in indices)
            ours = {name: expected(video, indices, size)}
            check_same_frames(rows, ours, tolerance=SCALER_TOLERANCE)
        frames.flush()  # Or the kernel would write it back while a contender is being timed.
        unfinished.replace(path)
    return np.asarray(np.load(path, mmap_mode="r"))


def _fill(frames: Pixels, video: Video, decoded: Iterator[Pixels]) -> None:
    count = 0
    for count, frame in enumerate(decoded, start=1):
        frames[count - 1 : count] = frame
    if count != video.num_frames:
        raise BenchmarkError(
            f"{video.path} has {video.num_frames} packets but decodes to {count} frames; "
            "take it out of the footage"
        )


def _decode_with_torchcodec(video: Video, size: Size) -> Iterator[Pixels]:
    demuxer, converter = Demuxer(str(video.path)), ColorConverter()
    decoder = VideoPacketDecoder(demuxer.streams[0].codec_parameters)

    def pictures() -> Iterator[object]:
        for packet in demuxer:
            yield from decoder.decode(packet)
        yield from decoder.drain()

    for picture in pictures():
        frame = converter.convert(picture).data[None]
        frame = torch.nn.functional.interpolate(frame, size, mode="bilinear", antialias=True)
        yield frame[0].permute(1, 2, 0).numpy()


def _decode_with_decord(video: Video, size: Size) -> Iterator[Pixels]:
    from decord import VideoReader

    reader = VideoReader(str(video.path), height=size[0], width=size[1], num_threads=1)
    for _ in range(len(reader)):
        yield reader.next().asnumpy()
