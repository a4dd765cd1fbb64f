"""What a plain start-to-end decode gives. It uses nothing of raydecode's."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterator
from contextlib import suppress

import av
import numpy as np
from av.stream import Disposition
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

_DISCARD = 4


def decode_all(path: str | os.PathLike[str], backend: str) -> list[Pixels]:
    """Every frame, upright, as read-only RGB ``[height, width, 3]``."""
    return list(_decode_all(os.fspath(path), backend, _version(path)))


def frame_times(path: str | os.PathLike[str]) -> NDArray[np.float64]:
    """Each frame's own timestamp, in seconds from the first. NaN where the file gives none."""
    seconds = np.array([frame.time for frame in _pyav_frames(os.fspath(path))], np.float64)
    return seconds - seconds[0]


@functools.lru_cache(maxsize=128)
def _decode_all(path: str, backend: str, version: tuple[int, int]) -> tuple[Pixels, ...]:
    matrix = next(_pyav_frames(path)).side_data.get("DISPLAYMATRIX")
    pictures = {"pyav": _with_pyav, "torchcodec": _with_torchcodec}[backend](path)
    frames = tuple(_upright(picture, matrix).copy() for picture in pictures)
    for frame in frames:
        frame.flags.writeable = False
    return frames


def _version(path: str | os.PathLike[str]) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _moving_stream(container: av.container.InputContainer) -> av.VideoStream:
    return next(s for s in container.streams.video if not s.disposition & Disposition.attached_pic)


def _pyav_frames(path: str) -> Iterator[av.VideoFrame]:
    with av.open(path, metadata_errors="replace") as container:
        stream = _moving_stream(container)
        stream.codec_context.thread_count = 1
        for packet in _packets(container, stream):
            # Players go on after a packet that is refused, as at the start of a late recording.
            with suppress(av.InvalidDataError):
                yield from packet.decode()


def _packets(container: av.container.InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    # At the end, PyAV trips over any stream that first appeared in mid-file.
    with suppress(IndexError):
        # An empty packet drains the decoder, but in mid-stream it stands for a dropped frame.
        yield from (packet for packet in container.demux(stream) if packet.size)
    end = av.Packet()
    end.stream, end.time_base = stream, stream.time_base
    yield end


def _with_pyav(path: str) -> Iterator[Pixels]:
    for frame in _pyav_frames(path):
        yield frame.reformat(format="rgb24", interpolation="BICUBIC", threads=1).to_ndarray()


def _with_torchcodec(path: str) -> Iterator[Pixels]:
    from torchcodec.decoders import ColorConverter, Demuxer, VideoPacketDecoder

    with av.open(path, metadata_errors="replace") as container:
        demuxer = Demuxer(path, streams=_moving_stream(container).index)
    # Without the display matrix, which TorchCodec applies only in part: it never mirrors.
    parameters = dataclasses.replace(demuxer.streams[0].codec_parameters, coded_side_data=None)
    decoder, converter = VideoPacketDecoder(parameters, "cpu"), ColorConverter("cpu")

    discarded = set()

    def frames():
        for packet in demuxer:
            (discarded.add if packet.flags & _DISCARD else discarded.discard)(packet.pts)
            with suppress(RuntimeError):
                yield from decoder.decode(packet) if packet.data.numel() else ()
        yield from decoder.drain()

    for frame in frames():
        # FFmpeg 5's AV1 decoder, unlike its others, also gives what an edit list cuts.
        if parameters.codec != "av1" or frame.pts not in discarded:
            yield converter.convert(frame).data.numpy().transpose(1, 2, 0)


def _upright(picture: Pixels, matrix: object) -> Pixels:
    """A display matrix sends the point (x, y) to (ax + cy, bx + dy)."""
    if matrix is None:
        return picture
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), np.int32).tolist()
    if abs(b) > abs(a):
        picture, a, d = picture.transpose(1, 0, 2), c, b
    return picture[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
