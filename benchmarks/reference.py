"""The frames that contenders must give, from start-to-end decodes that never seek."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torchcodec.decoders import ColorConverter, Demuxer, VideoPacketDecoder

from benchmarks.errors import BenchmarkError
from benchmarks.footage import Video
from benchmarks.job import SIZE, wanted_indices
from benchmarks.same_frames import Expected, Pixels, check_same_frames

SCALER_TOLERANCE = 3.0
"""How far decord's scaler may be from torch's: a frame's mean, in levels of 255."""


class References:
    """Expected frames, decoded when first needed and kept in temporary files."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Video, int | None, bool], Expected] = {}

    def get(self, video: Video, samples: int | None, *, decord: bool = False) -> Expected:
        """TorchCodec's frames resized by torch, or else decord's by its own scaler.

        Neighbouring frames are often closer than two scalers are, so a tolerance alone would let
        a wrong frame pass. decord is held bit for bit to its own start-to-end decode instead,
        and only that decode is compared with TorchCodec's within a tolerance.
        """
        key = (video, samples, decord)
        if key not in self._kept:
            indices = wanted_indices(video.num_frames, samples)
            decode = _decode_with_decord if decord else _decode_with_torchcodec
            expected = _keep(video, indices, decode(video, set(indices)))
            if decord:
                name = f"{video.path.name} as decord scales it"
                rows = ((name, *pair) for pair in zip(indices, expected.frames, strict=True))
                check_same_frames(
                    rows, {name: self.get(video, samples)}, tolerance=SCALER_TOLERANCE
                )
            self._kept[key] = expected
        return self._kept[key]


def _keep(video: Video, indices: list[int], decoded: Iterator[Pixels | None]) -> Expected:
    places = defaultdict(list)
    for place, index in enumerate(indices):
        places[index].append(place)
    # On disk, because every frame of a long video may not fit in memory.
    with tempfile.TemporaryFile() as file:
        frames = np.memmap(file, np.uint8, "w+", shape=(len(indices), *SIZE, 3))
    count = 0
    for count, frame in enumerate(decoded, start=1):
        if frame is not None:
            frames[places[count - 1]] = frame
    if count != video.num_frames:
        raise BenchmarkError(
            f"{video.path} has {video.num_frames} packets but decodes to {count} frames; "
            "take it out of the footage"
        )
    frames.flush()  # Or the kernel would write it back while a contender is being timed.
    return Expected(indices, np.asarray(frames))


def _decode_with_torchcodec(video: Video, wanted: set[int]) -> Iterator[Pixels | None]:
    demuxer, converter = Demuxer(str(video.path)), ColorConverter()
    decoder = VideoPacketDecoder(demuxer.streams[0].codec_parameters)

    def pictures() -> Iterator[object]:
        for packet in demuxer:
            yield from decoder.decode(packet)
        yield from decoder.drain()

    for index, picture in enumerate(pictures()):
        if index in wanted:
            frame = converter.convert(picture).data[None]
            frame = torch.nn.functional.interpolate(frame, SIZE, mode="bilinear", antialias=True)
            yield frame[0].permute(1, 2, 0).numpy()
        else:
            yield None


def _decode_with_decord(video: Video, wanted: set[int]) -> Iterator[Pixels | None]:
    from decord import VideoReader

    reader = VideoReader(str(video.path), height=SIZE[0], width=SIZE[1], num_threads=1)
    for index in range(len(reader)):
        frame = reader.next()
        yield frame.asnumpy() if index in wanted else None
