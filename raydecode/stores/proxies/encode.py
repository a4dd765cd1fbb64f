"""Encodes a range of a video's frames as small MP4 files, and measures their quality."""

import io
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from raydecode import watchdog
from raydecode.errors import VideoError
from raydecode.sampling import ALIGNMENT
from raydecode.stats import Stats
from raydecode.storage.source import MemorySource
from raydecode.stores.proxies import quality
from raydecode.stores.proxies.quality import Quality
from raydecode.video.container.appearance import Appearance
from raydecode.video.decode.open_video import OpenVideo
from raydecode.video.decode.source import Decoded, FrameSource
from raydecode.video.index.model import KEY, VideoIndex
from raydecode.video.picture import (
    Picture,
    Pixels,
    in_torchcodec_colors,
    rgb_of,
)
from raydecode.video.pixels import hdr
from raydecode.video.pixels.geometry import Geometry, resized_shape
from raydecode.video.pixels.images import upright_shape
from raydecode.video.pixels.spec import PixelSpec, applied

LEAST_PSNR = quality.LEAST_PSNR + 0.2
"""What nearly every frame of a piece must reach in the usual views, or it gets no proxy."""
_SHARE_LEFT_OUT = 0.02
_TRIAL_STRIDE = 3
"""Settings are tried on every so many frames. Those that are kept are measured on all."""
GOP, B_FRAMES = 16, ALIGNMENT - 1
"""No picture refers to a B-frame, so a frame costs about four packets."""
_PIECE_BYTES = 384 << 20
"""For the exact frames at every probe, which are held until the piece is encoded."""
_QP, _LEAST_QP = 23, 12
"""The bound is on the worst frame, which a constant quantiser serves in the fewest bytes."""
_DB_A_QP = 0.4, 0.6
"""About the least and the most that one step changes. It also changes bytes by a tenth."""
_SHARE_OF_BYTES = 0.45
"""What a proxy should take of a source that has at least `_REDUCTION` times its pixels."""
_REDUCTION = 6
_ENTRY_BYTES = 20_000
"""About what describes a piece in its shard."""
_TO_YUV = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP
_SMPTE170M = 6


@dataclass(frozen=True)
class Piece:
    """An MP4 file whose frame ``k`` is the source's frame ``first + k``, upright."""

    first: int
    source_shape: tuple[int, int]
    """The source's `Picture.shape` in these frames."""
    shape: tuple[int, int]
    """Its own frames' shape. The file's pictures have one more line where a side is odd."""
    index: VideoIndex
    quality: Quality | None
    is_tone_mapped: bool | None
    """Neither is known of version 0.1's proxies, which hold HDR's stored values."""
    data: bytes = b""

    @property
    def stop(self) -> int:
        return self.first + self.index.num_frames

    @property
    def is_reduced(self) -> bool:
        return math.prod(self.shape) < math.prod(self.source_shape)


class _Settings(NamedTuple):
    chroma: str
    qp: int
    gop: int

    def better(self, shortfall: float) -> "_Settings | None":
        """Settings that gain this many dB, or None if there are no better ones.

        Text and saturated edges fall so far short that only full chroma can help.
        """
        steps = math.ceil(shortfall / _DB_A_QP[0])
        if self.chroma == "yuv420p" and self.qp - steps < _QP - 5:
            return self._replace(chroma="yuv444p", qp=_QP)
        qp = max(self.qp - steps, _LEAST_QP)
        return self._replace(qp=qp) if qp < self.qp else None

    def smaller(self, piece: Piece, spare_db: float, excess: float) -> "_Settings":
        """Settings that spend the spare dB on fewer bytes, for a piece ``excess`` times too big."""
        packets, gop = piece.index.packets, self.gop
        keyframes = packets.size[packets.having(KEY)].sum() / len(piece.data)
        if keyframes > 0.6 and gop == GOP:  # Little moves, so more packets cost little to decode.
            gop, excess = 4 * GOP, excess * (1 - 0.75 * keyframes)
        steps = min(math.ceil(math.log(excess, 1.1)), int(spare_db / _DB_A_QP[1]))
        return self._replace(qp=self.qp + max(steps, 0), gop=gop)


class Encoded(NamedTuple):
    pieces: list[Piece]
    frames_lost: int
    first_error: VideoError | None


def proxy_shape(shape: tuple[int, int], size: int) -> tuple[int, int]:
    """The shape of a frame's proxy: what a job's ``size`` makes of it, unless that is larger."""
    return shape if min(shape) <= size else resized_shape(shape, size)


def _shape_to_store(
    source_shape: tuple[int, int], video: FrameSource, size: int
) -> tuple[int, int]:
    """The `proxy_shape`, with room for an anamorphic video to be stretched by ``square_pixels``."""
    stretched = source_shape[0], max(1, round(source_shape[1] * video.pixel_aspect))
    stored, square = (upright_shape(each, video.stream) for each in (source_shape, stretched))
    shapes = proxy_shape(stored, size), np.minimum(proxy_shape(square, size), stored)
    height, width = np.maximum(*shapes).tolist()
    return height, width


def encode(video: FrameSource, frames: range, size: int, stats: Stats) -> Encoded:
    """Encodes these frames at this shorter side, or at twice that where it misses the bound."""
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
    video: FrameSource, frames: range, size: int, side: int, errors: list[VideoError], stats: Stats
) -> Iterator["_Draft"]:
    """Decodes the frames into drafts, each of one size and one kind of colour.

    A lost frame ends a draft too, and is added to ``errors``.
    """

    def kind(decoded: Decoded) -> tuple[tuple[int, int], Appearance | None] | None:
        if isinstance(picture := decoded[1], VideoError):
            return None
        return picture.shape, hdr.hdr_appearance(picture, video)

    for found, group in itertools.groupby(video.decode(np.arange(frames.start, frames.stop)), kind):
        pictures: Iterator[tuple[int, Any]] = group
        if found is None:
            errors += [error for _, error in pictures]
            continue
        for first, picture in pictures:
            draft = _Draft(video, first, *found, size, side, stats)
            draft.add(picture)
            for _, more in itertools.islice(pictures, draft.capacity - 1):
                draft.add(more)
            yield draft


class _Draft:
    """A piece's frames, held so that they can be encoded again with better settings.

    Its shorter side is ``side``, and it is to be read at ``size``. ``look`` is that of HDR.
    """

    def __init__(
        self,
        video: FrameSource,
        first: int,
        source_shape: tuple[int, int],
        look: Appearance | None,
        size: int,
        side: int,
        stats: Stats,
    ) -> None:
        self._video, self._first, self._look, self._stats = video, first, look, stats
        self._source_shape = source_shape
        upright = upright_shape(source_shape, video.stream)
        shapes = quality.probe_shapes(_shape_to_store(source_shape, video, side))
        self._specs = [
            PixelSpec(tone_map=True, size=shape, interpolation=interpolation)
            for shape, (interpolation, _) in zip(shapes, quality.PROBES, strict=True)
        ]
        self._gray = PixelSpec("gray", tone_map=True, size=shapes[0], is_fast=True)
        self._views = _usual_views(upright, min(size, *upright))
        self._exact: list[list[list[Pixels]]] = []
        """By frame, back end and probe. The first of each frame is what is encoded."""

    @property
    def capacity(self) -> int:
        """How many frames like the first it may hold."""
        fitting = _PIECE_BYTES // sum(image.nbytes for each in self._exact[0] for image in each)
        return fitting - fitting % GOP or max(fitting, 1)

    def add(self, picture: Picture) -> None:
        began = time.perf_counter()
        as_default = in_torchcodec_colors(picture, self._video.stream)
        by_back_end = [picture] if as_default is picture else [as_default, picture]
        gray = applied(self._gray.steps(picture, self._video), picture)
        self._exact.append([[*self._at_probes(each), gray] for each in by_back_end])
        self._stats.convert_seconds += time.perf_counter() - began

    def _at_probes(self, picture: Picture) -> list[Pixels]:
        """The exact frame at each probe's size. They share the first step, to RGB at full size."""
        steps = [spec.steps(picture, self._video) for spec in self._specs]
        whole = steps[0][0](picture)
        return [applied(each[1:], whole) for each in steps]

    def encoded(self) -> Piece | None:
        """Encodes the frames, and then frees them. None if no setting keeps the bound."""
        began = time.perf_counter()
        try:
            if piece := self._best():
                return replace(piece, quality=self._measured(piece, 1))
            return None
        except (av.FFmpegError, VideoError):  # Such as a side longer than x264 takes.
            return None
        finally:
            self._exact = []
            self._stats.write_seconds += time.perf_counter() - began

    def _best(self) -> Piece | None:
        index, (height, width, _) = self._video.index, self._exact[0][0][0].shape
        # A source that was made for random access gets a proxy that is too.
        gop = int(np.clip(2 * index.num_frames // max(1, len(index.keyframes)), 4, GOP))
        settings = _Settings("yuv420p", _QP, gop - gop % ALIGNMENT)
        piece, spare_db = self._tried(settings)
        while spare_db < 0:
            if not (better := settings.better(-spare_db)):
                return None
            piece, spare_db = self._tried(settings := better)
        share = _SHARE_OF_BYTES * index.packets.size.mean() * len(self._exact)
        excess = (len(piece.data) + _ENTRY_BYTES) / share
        if excess > 1 and math.prod(self._source_shape) >= _REDUCTION * height * width:
            smaller = settings.smaller(piece, spare_db, excess)
            if smaller != settings and (other := self._tried(smaller))[1] >= 0:
                return other[0]
        return piece

    def _tried(self, settings: _Settings) -> tuple[Piece, float]:
        """Encodes the frames with these settings. Also gives the dB that are over the bound."""
        data = _mp4([each[0][0] for each in self._exact], self._video.timeline.fps, *settings)
        with closing(OpenVideo(MemorySource(data), "pyav", Stats())) as proxy:
            shapes = self._source_shape, self._exact[0][0][0].shape[:2]
            piece = Piece(self._first, *shapes, proxy.index, None, bool(self._look), data)
        if piece.index.num_frames != len(self._exact):
            raise VideoError("damaged", "the encoder lost frames")
        found = self._measured(piece, _TRIAL_STRIDE)
        frames = np.arange(math.ceil(len(self._exact) / _TRIAL_STRIDE))
        psnrs = [found.psnr(frames, view, piece.shape, self._specs[0]) for view in self._views]
        score = np.quantile(np.min(psnrs, axis=0), _SHARE_LEFT_OUT, method="lower")
        return piece, float(score) - LEAST_PSNR

    def _measured(self, piece: Piece, stride: int) -> Quality:
        """Measures every ``stride``-th frame, against whichever back end's is further off."""
        errors = []
        with closing(OpenVideo(MemorySource(piece.data), "pyav", Stats(), piece.index)) as proxy:
            for at, picture in proxy.decode(np.arange(0, len(self._exact), stride)):
                if isinstance(picture, VideoError):
                    raise picture
                each = [
                    quality.measured(picture, one, piece.is_reduced, bool(self._look))
                    for one in self._exact[at]
                ]
                errors.append(np.max(each, axis=0))
        return Quality.of(np.array(errors))


def _usual_views(whole: tuple[int, int], size: int) -> list[Geometry]:
    """For 256: squares of 256 and 224 at both ends and the middle, and all of it at 224x224."""
    smaller, (down, across) = max(1, size * 7 // 8), np.divide(min(whole), whole)

    def span(share: float, at: float) -> tuple[float, float]:
        return at * (1 - share), at * (1 - share) + share

    squares = [
        Geometry((side, side), span(down, at), span(across, at))
        for side in (size, smaller)
        for at in (0, 0.5, 1)
    ]
    return [*squares, Geometry((smaller, smaller))]


def _mp4(images: Sequence[Pixels], fps: float, chroma: str, qp: int, gop: int) -> bytes:
    structure = f"keyint={gop}:scenecut=0:bframes={B_FRAMES}:b-adapt=0:b-pyramid=none"
    structure += ":pbratio=1.1"
    if chroma == "yuv420p":  # A chroma sample's error shows in four pixels.
        structure += ":chroma-qp-offset=-5"
    options = {"preset": "veryfast", "tune": "psnr,fastdecode", "qp": str(qp)}
    rate = Fraction(min(max(fps, 0.01), 1000)).limit_denominator(1001)
    file, reformatter = io.BytesIO(), VideoReformatter()

    def in_yuv(image: Pixels) -> av.VideoFrame:
        padding = [(0, side % 2) for side in image.shape[:2]]  # 4:2:0 needs even sides.
        frame = av.VideoFrame.from_ndarray(np.pad(image, [*padding, (0, 0)], "edge"))
        tags: dict[str, Any] = {
            "dst_colorspace": Colorspace.ITU601,
            "dst_color_range": ColorRange.MPEG,
        }
        return reformatter.reformat(frame, format=chroma, interpolation=_TO_YUV, threads=1, **tags)

    # swscale's vector code rounds down on the way back to RGB, by about a level.
    first = images[0]
    bias = (first.mean((0, 1)) - rgb_of(in_yuv(first)).mean((0, 1))).round().clip(0, 2)
    with av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream("libx264", rate, options | {"x264-params": structure})
        stream.height, stream.width = (side + side % 2 for side in images[0].shape[:2])
        stream.pix_fmt = chroma
        context = stream.codec_context
        context.thread_count, context.color_range = 1, ColorRange.MPEG
        context.colorspace = _SMPTE170M
        for image in images:
            watchdog.beat()
            brightened = (image + np.array(bias, np.int16)).clip(0, 255).astype(np.uint8)
            container.mux(stream.encode(in_yuv(brightened)))
        container.mux(stream.encode())
    return file.getvalue()
