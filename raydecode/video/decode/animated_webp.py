"""`AnimatedWebp`: the frames of an animated WebP, as Pillow draws them."""

import io
from collections.abc import Iterator
from functools import cached_property

import av
import numpy as np
from PIL import Image

from raydecode import watchdog
from raydecode.errors import VideoError
from raydecode.stats import Stats
from raydecode.storage.source import ByteSource
from raydecode.video.container.appearance import Appearance, StreamInfo
from raydecode.video.decode.sequential import times_as_counted
from raydecode.video.decode.source import Decoded, FrameSource
from raydecode.video.index.model import Ints, Survey, VideoIndex, duration
from raydecode.video.picture import PyavPicture

_MOST_BYTES = 256 << 20
"""Pillow takes the file whole."""


class AnimatedWebp(FrameSource):
    """Gives the frames before the first chunk that is cut off or damaged."""

    def __init__(self, source: ByteSource, survey: Survey, stats: Stats) -> None:
        self.source, self._stats, count = source, stats, len(survey.packets)
        missing = survey.loss.missing_frames if survey.loss else 0
        packets = np.append(np.arange(count), np.full(missing, -1))
        times = times_as_counted(survey, packets[:count], len(packets), 0)
        no_checksums = np.zeros(count, np.uint32)  # Pillow always draws from the first frame.
        self.use_index(VideoIndex(survey, packets, times, duration(survey, times), no_checksums))
        self.appearance = Appearance(
            streams=(StreamInfo(0, "video", "webp", *survey.picture_size[::-1]),)
        )

    @property
    def nbytes(self) -> int:
        height, width = self.index.survey.picture_size
        return super().nbytes + self.source.size + 12 * height * width  # Three canvases.

    def decode(self, indices: Ints) -> Iterator[Decoded]:
        lost = self.lost(indices)
        for frame in np.unique(indices).tolist():
            yield frame, lost.get(frame) or self._picture(frame)

    def _picture(self, frame: int) -> PyavPicture | VideoError:
        watchdog.beat()
        self._stats.packets += 1
        try:
            self._animation.seek(frame)
            rgba = np.asarray(self._animation.convert("RGBA"))
        except (OSError, EOFError) as error:
            vars(self).pop("_animation", None)
            return VideoError("damaged", f"frame {frame} can't be drawn: {error}")
        return PyavPicture(av.VideoFrame.from_ndarray(rgba, "rgba"))

    @cached_property
    def _animation(self) -> Image.Image:
        """The file up to its last whole frame, as Pillow refuses one that is cut off."""
        size = int(self.index.packets.size[-1])
        if (end := int(self.index.packets.offset[-1]) + size + size % 2) > _MOST_BYTES:
            raise VideoError("too_large", f"it is over the limit of {_MOST_BYTES:,} bytes a WebP")
        chunks = self.source.read(8, min(end, self.source.size)).ljust(end - 8, b"\0")
        file = io.BytesIO(b"RIFF" + len(chunks).to_bytes(4, "little") + chunks)
        return Image.open(file, formats=["WEBP"])
