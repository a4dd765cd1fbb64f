"""Encodes a range of a video's frames as small MP4 files, and checks their quality."""

import io
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from PIL import Image

from raydecode import watchdog
from raydecode.errors import VideoError
from raydecode.stats import Stats
from raydecode.storage.source import MemorySource
from raydecode.video import convert, scale
from raydecode.video.backends import Picture, Pixels
from raydecode.video.index import VideoIndex
from raydecode.video.open_video import OpenVideo

LEAST_PSNR = 35.2
"""In dB against the exact frames, on average. Frames that can't reach it get no proxy."""
GOP, B_FRAMES = 16, 3
"""No picture refers to a B-frame, so a frame costs about four packets."""
_CHECKED_FRAMES = 10
_PIECE_BYTES = 128 << 20
_SETTINGS = (("yuv420p", 19), ("yuv420p", 15), ("yuv444p", 17), ("yuv444p", 10))
"""Chroma formats and CRFs, to try in turn. Text and saturated edges need the later ones."""
_GAIN_BY_CRF = 1.5
"""The most dB that the second setting adds to the first."""
_TO_YUV = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP
_SMPTE170M = 6


@dataclass(frozen=True)
class Piece:
    """An MP4 file whose frame ``k`` is the source's frame ``first + k``, upright."""

    first: int
    source_shape: tuple[int, int]
    """The source's `Picture.shape` in these frames."""
    index: VideoIndex
    data: bytes = b""

    @property
    def stop(self) -> int:
        return self.first + self.index.num_frames


class Encoded(NamedTuple):
    pieces: list[Piece]
    frames_lost: int
    first_error: VideoError | None


def proxy_shape(shape: tuple[int, int], size: int) -> tuple[int, int]:
    """A source is never enlarged. Otherwise the sides are even, as 4:2:0 needs."""
    if min(shape) <= size:
        return shape
    height, width = convert.resized_shape(shape, size)
    return min(height + height % 2, shape[0]), min(width + width % 2, shape[1])


def encode(video: OpenVideo, frames: range, size: int, stats: Stats) -> Encoded:
    """Where no setting keeps the bound, it tries twice the size."""
    pieces: list[Piece] = []
    errors: list[VideoError] = []
    for draft in _drafts(video, frames, size, size, errors, stats):
        pieces += filter(None, [draft.encoded()])
    if len(errors) + sum(piece.index.num_frames for piece in pieces) < len(frames):
        stops = [frames.start, *(piece.stop for piece in pieces)]
        for gap in map(range, stops, [*(piece.first for piece in pieces), frames.stop]):
            drafts = _drafts(video, gap, size, 2 * size, [], stats)
            pieces += filter(None, (draft.encoded() for draft in drafts))
    pieces.sort(key=lambda piece: piece.first)
    return Encoded(pieces, len(errors), errors[0] if errors else None)


def _drafts(
    video: OpenVideo, frames: range, size: int, side: int, errors: list[VideoError], stats: Stats
) -> Iterator["_Draft"]:
    """A change of size ends a draft, and so does a lost frame, which is added to ``errors``."""
    decoded = video.decode(np.arange(frames.start, frames.stop))
    for shape, group in itertools.groupby(decoded, lambda pair: getattr(pair[1], "shape", None)):
        pictures: Iterator[tuple[int, Any]] = group
        if shape is None:
            errors += [error for _, error in pictures]
            continue
        most = max(1, _PIECE_BYTES // (3 * math.prod(proxy_shape(shape, side))))
        for first, picture in pictures:
            more = (each for _, each in itertools.islice(pictures, most - 1))
            step = max(1, min(frames.stop - first, most) // _CHECKED_FRAMES) | 1
            draft = _Draft(video, first, shape, stats)
            draft.add(itertools.chain([picture], more), step, size, side)
            yield draft


class _Draft:
    """A piece's frames, held so that they can be encoded again with better settings."""

    def __init__(self, video: OpenVideo, first: int, shape: tuple[int, int], stats: Stats) -> None:
        self._video = video
        self._first = first
        self._source_shape = shape
        self._stats = stats
        self._images: list[Pixels] = []
        self._exact: dict[int, list[Pixels]] = {}

    def add(self, pictures: Iterable[Picture], step: int, size: int, side: int) -> None:
        """Holds them at ``side``, and of every ``step``-th the exact frames for ``size``."""
        stream = self._video.index.survey.stream
        upright = convert.upright_shape(self._source_shape, stream)
        converter, size = convert.FastRgb(proxy_shape(upright, side)), min(size, *upright)
        # Resizing twice loses detail too, so check as `size=256` and `size=(224, 224)` would read.
        checked = convert.resized_shape(upright, size), (max(1, size * 7 // 8),) * 2
        for at, picture in enumerate(pictures):
            began = time.perf_counter()
            self._images.append(converter.convert(picture, stream))
            if at % step == 0:
                whole = np.asarray(convert.upright(picture.to_rgb(), stream))
                self._exact[at] = [_like_exact(whole, shape) for shape in checked]
            self._stats.convert_seconds += time.perf_counter() - began

    def encoded(self) -> Piece | None:
        """It gives up the frames."""
        began, index, images = time.perf_counter(), self._video.index, self._images
        # A source that was made for random access gets a proxy that is too.
        gop = int(np.clip(2 * index.num_frames // max(1, len(index.keyframes)), 4, GOP))
        is_even, score = not (images[0].shape[0] % 2 or images[0].shape[1] % 2), math.inf
        try:
            for chroma, crf in _SETTINGS:
                if chroma == "yuv420p" and (not is_even or score < LEAST_PSNR - _GAIN_BY_CRF):
                    continue
                data = _mp4(images, self._video.timeline.fps, chroma, crf, gop)
                with closing(OpenVideo(MemorySource(data), "pyav", Stats())) as proxy:
                    if (score := self._score(proxy)) >= LEAST_PSNR:
                        return Piece(self._first, self._source_shape, proxy.index, data)
        except av.FFmpegError:  # Such as a side longer than x264 takes.
            pass
        finally:
            self._images = []
            self._stats.write_seconds += time.perf_counter() - began
        return None

    def _score(self, proxy: OpenVideo) -> float:
        if proxy.index.num_frames != len(self._images):
            return 0
        scores = []
        for at, picture in proxy.decode(np.array(list(self._exact))):
            if isinstance(picture, VideoError):
                return 0
            exact = self._exact[at]
            scores.append([psnr(scale.resized_in_yuv(picture, e.shape[:2]), e) for e in exact])
        return float(np.mean(scores, axis=0).min())


def _like_exact(image: Pixels, shape: tuple[int, int]) -> Pixels:
    """torch's resize is a port of Pillow's."""
    whole = Image.fromarray(np.ascontiguousarray(image))
    return np.asarray(whole.resize(shape[::-1], Image.Resampling.BILINEAR))


def psnr(image: Pixels, exact: Pixels) -> float:
    """At most 48 dB, so that a few black frames can't make up for the others."""
    error = float(np.square(image.astype(np.float32) - exact).mean())
    return 10 * math.log10(255**2 / max(error, 1))


def _mp4(images: Sequence[Pixels], fps: float, chroma: str, crf: int, gop: int) -> bytes:
    structure = f"keyint={gop}:scenecut=0:bframes={B_FRAMES}:b-adapt=0:b-pyramid=none"
    options = {"preset": "veryfast", "tune": "fastdecode", "crf": str(crf)}
    rate = Fraction(min(max(fps, 0.01), 1000)).limit_denominator(1001)
    file, reformatter = io.BytesIO(), VideoReformatter()
    with av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264", rate, options | {"x264-params": structure})
        (stream.height, stream.width), stream.pix_fmt = images[0].shape[:2], chroma
        context = stream.codec_context
        context.thread_count, context.color_range = 1, ColorRange.MPEG
        context.colorspace = _SMPTE170M
        for image in images:
            watchdog.beat()
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(image)),
                format=chroma,
                dst_colorspace=Colorspace.ITU601,
                dst_color_range=ColorRange.MPEG,
                interpolation=_TO_YUV,
                threads=1,
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
