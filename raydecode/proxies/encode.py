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
from raydecode.sizing import resized_shape
from raydecode.stats import Stats
from raydecode.storage.source import MemorySource
from raydecode.video import convert, scale
from raydecode.video.backends import Picture, Pixels
from raydecode.video.index import KEY, VideoIndex
from raydecode.video.open_video import OpenVideo

LEAST_PSNR = 35.2
"""In dB against the exact frames, on average. Frames that can't reach it get no proxy."""
GOP, B_FRAMES = 16, 3
"""No picture refers to a B-frame, so a frame costs about four packets."""
_CHECKED_FRAMES = 10
_PIECE_BYTES = 128 << 20
_CRF, _LEAST_CRF = 19, 10
_DB_A_CRF = 0.3, 0.6
"""About the least and the most that one step of CRF changes. It also changes bytes by a tenth."""
_SHARE_OF_BYTES = 0.45
"""What a proxy should take of a source that has at least `_REDUCTION` times its pixels."""
_REDUCTION = 6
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


class _Settings(NamedTuple):
    chroma: str
    crf: int
    gop: int

    def better(self, shortfall: float) -> "_Settings | None":
        """Text and saturated edges fall so far short that only full chroma can help."""
        steps = 1 + math.ceil(shortfall / _DB_A_CRF[0])
        if self.chroma == "yuv420p" and self.crf - steps < _CRF - 5:
            return self._replace(chroma="yuv444p", crf=_CRF - 2)
        crf = max(self.crf - steps, _LEAST_CRF)
        return self._replace(crf=crf) if crf < self.crf else None

    def smaller(self, piece: Piece, spare_db: float, excess: float) -> "_Settings":
        """``excess`` is how many times too large the piece is."""
        packets, gop = piece.index.packets, self.gop
        keyframes = packets.size[packets.having(KEY)].sum() / len(piece.data)
        if keyframes > 0.6 and gop == GOP:  # Little moves, so more packets cost little to decode.
            gop, excess = 4 * GOP, excess * (1 - 0.75 * keyframes)
        steps = min(math.ceil(math.log(excess, 1.1)), int(spare_db / _DB_A_CRF[1]))
        return self._replace(crf=self.crf + max(steps, 0), gop=gop)


class Encoded(NamedTuple):
    pieces: list[Piece]
    frames_lost: int
    first_error: VideoError | None


def proxy_shape(shape: tuple[int, int], size: int) -> tuple[int, int]:
    """A source is never enlarged. Otherwise the sides are even, as 4:2:0 needs."""
    if min(shape) <= size:
        return shape
    height, width = resized_shape(shape, size)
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
        checked = resized_shape(upright, size), (max(1, size * 7 // 8),) * 2
        for at, picture in enumerate(pictures):
            began = time.perf_counter()
            self._images.append(converter.convert(picture, stream))
            if at % step == 0:
                whole = np.asarray(convert.upright(picture.to_rgb(), stream))
                self._exact[at] = [_like_exact(whole, shape) for shape in checked]
            self._stats.convert_seconds += time.perf_counter() - began

    def encoded(self) -> Piece | None:
        """It gives up the frames."""
        began = time.perf_counter()
        try:
            return self._best()
        except av.FFmpegError:  # Such as a side longer than x264 takes.
            return None
        finally:
            self._images = []
            self._stats.write_seconds += time.perf_counter() - began

    def _best(self) -> Piece | None:
        index, (height, width, _) = self._video.index, self._images[0].shape
        # A source that was made for random access gets a proxy that is too.
        gop = int(np.clip(2 * index.num_frames // max(1, len(index.keyframes)), 4, GOP))
        settings = _Settings("yuv444p" if height % 2 or width % 2 else "yuv420p", _CRF, gop)
        piece, spare_db = self._tried(settings)
        while spare_db < 0:
            if not (better := settings.better(-spare_db)):
                return None
            piece, spare_db = self._tried(settings := better)
        share = _SHARE_OF_BYTES * index.packets.size.mean() * len(self._images)
        if len(piece.data) > share and math.prod(self._source_shape) >= _REDUCTION * height * width:
            smaller = settings.smaller(piece, spare_db, len(piece.data) / share)
            if smaller != settings and (other := self._tried(smaller))[1] >= 0:
                return other[0]
        return piece

    def _tried(self, settings: _Settings) -> tuple[Piece, float]:
        """With how many dB it has over the bound."""
        data = _mp4(self._images, self._video.timeline.fps, *settings)
        with closing(OpenVideo(MemorySource(data), "pyav", Stats())) as proxy:
            piece = Piece(self._first, self._source_shape, proxy.index, data)
            return piece, self._score(proxy) - LEAST_PSNR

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
