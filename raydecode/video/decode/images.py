"""`ImageFrames`: a video whose frames are image files, as Pillow decodes them."""

import io
import time
from collections.abc import Callable, Iterator
from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from raydecode import watchdog
from raydecode.errors import VideoError
from raydecode.stats import Stats
from raydecode.storage.frame_files import FrameFiles
from raydecode.storage.source import ByteSource
from raydecode.video import limits
from raydecode.video.container.appearance import Appearance, StreamInfo
from raydecode.video.container.demux import no_such_stream
from raydecode.video.decode.source import Decoded, FrameSource
from raydecode.video.index.model import (
    DISPOSABLE,
    FRAME_FILES,
    KEY,
    SHOWN,
    START,
    CodecParameters,
    Ints,
    Packets,
    Stream,
    Survey,
    VideoIndex,
    index_by_timestamp,
)
from raydecode.video.picture import UNSPECIFIED, PyavPicture

STANDS_ALONE = KEY | START | SHOWN | DISPOSABLE
"""An image's flags."""
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM")
_FIRST_TRIED = 8

Files = Callable[[Ints], Iterator[bytes | VideoError]]
"""Starts fetching the images of these frames, and gives each in turn, or why it is lost."""


class ImageFrames(FrameSource):
    """Each frame is decoded alone, and turned upright. A bad image costs only its own frame."""

    def __init__(self, source: ByteSource, index: VideoIndex, files: Files, stats: Stats) -> None:
        self.source, self._files, self._stats = source, files, stats
        self.use_index(index)
        codec = index.survey.stream.codec
        self.appearance = Appearance(
            bit_depth=codec.bits_per_coded_sample,
            streams=(StreamInfo(0, "video", codec.name, codec.width, codec.height),),
        )

    def decode(self, indices: Ints) -> Iterator[Decoded]:
        frames = np.unique(indices)
        return map(self._decoded, frames.tolist(), self._files(frames))

    def lost(self, indices: Ints) -> dict[int, VideoError]:
        if not isinstance(self.source, FrameFiles):
            return {}
        gaps = ((frame, _gap(self.source, frame)) for frame in np.unique(indices).tolist())
        return {frame: error for frame, error in gaps if error}

    def _decoded(self, frame: int, data: bytes | VideoError) -> Decoded:
        if isinstance(data, VideoError):
            return frame, data
        began = time.perf_counter()
        try:
            return frame, PyavPicture(_picture_in(data)[0])
        except VideoError as error:
            return frame, VideoError(error.kind, f"frame {frame}: {error.cause}")
        finally:
            self._stats.packets += 1
            self._stats.decode_seconds += time.perf_counter() - began


def folder_of_frames(
    source: FrameFiles, stream: int | None, known: VideoIndex | None, stats: Stats
) -> ImageFrames:
    """Opens the files as a video. ``known`` is their index, if one is stored."""
    if stream:
        raise no_such_stream(stream, [0])
    bounds = source.bounds

    def files(frames: Ints) -> Iterator[bytes | VideoError]:
        def checked(frame: int, data: bytes) -> bytes | VideoError:
            return _gap(source, frame) or data

        ranges = zip(bounds[frames].tolist(), bounds[frames + 1].tolist(), strict=True)
        return map(checked, frames.tolist(), source.read_ahead(list(ranges)))

    if not known:
        limits.check_count(len(source.names), "frames")
        codec, pts = codec_of(files, len(source.names)), np.arange(len(source.names))
        flags = np.full(len(pts), STANDS_ALONE, np.uint16)
        tick = 1 / Fraction(source.fps).limit_denominator(100_000)
        survey = Survey(
            Stream(FRAME_FILES, 0, codec, tick, float(tick), tagged_hdr=False),
            Packets(bounds[:-1], np.diff(bounds), pts, pts, flags, last_duration=1),
            picture_size=(codec.height, codec.width),
            setup=b"",
            inspected=True,
            sequential_reason=None,
        )
        known = index_by_timestamp(survey)
    return ImageFrames(source, known, files, stats)


def _gap(source: FrameFiles, frame: int) -> VideoError | None:
    """The error of a frame whose file is missing."""
    if source.has(name := source.names[frame]):
        return None
    return VideoError("not_found", f"frame {frame} is missing: there is no {name}")


def codec_of(files: Files, count: int) -> CodecParameters:
    """The format, the size and the depth of the first image that can be decoded."""
    errors = []
    for frame in range(min(count, _FIRST_TRIED)):
        try:
            if isinstance(data := next(files(np.array([frame]))), VideoError):
                raise data
            picture, name = _picture_in(data)
        except VideoError as error:
            errors.append(error)
            continue
        size, depth = (picture.width, picture.height), picture.format.components[0].bits
        return CodecParameters(name, "pillow", b"", 0, *size, depth, None, 0, UNSPECIFIED)
    raise VideoError(errors[0].kind, f"its first images can't be read: {errors[0].cause}")


def _picture_in(data: bytes) -> tuple[av.VideoFrame, str]:
    """An image's upright pixels, and the name of its format."""
    watchdog.beat()
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        name = (image.format or "").lower()
        limits.check_pixels(image.height, image.width)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16") or (image.mode, name) == ("I", "ppm"):
            return av.VideoFrame.from_ndarray(np.asarray(image, np.uint16), "gray16le"), name
        if image.mode in ("I", "F"):
            raise VideoError("unsupported_codec", "the image has 32 bits a pixel")
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "L" else "RGB"
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    except Image.DecompressionBombError as error:
        raise VideoError("too_large", str(error)) from None
    except UnidentifiedImageError:
        raise VideoError("damaged", f"it is no image: it starts with {data[:12]!r}") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise VideoError("damaged", f"the image can't be decoded: {error}") from None
    return av.VideoFrame.from_ndarray(
        pixels, {"RGBA": "rgba", "L": "gray"}.get(mode, "rgb24")
    ), name
