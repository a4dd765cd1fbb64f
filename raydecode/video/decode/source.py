"""`FrameSource`: the base class of everything that gives a video's frames.

`OpenVideo` decodes on the CPU, `GpuVideo` on NVDEC, `AnimatedWebp` and `ImageFrames` with Pillow,
`LoggedVideo` from an MCAP log, and `ProxyVideo` from a proxy.
`raydecode.reader.opener.frame_source` chooses among those that read the video itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np

from raydecode.errors import VideoError
from raydecode.storage.source import ByteSource
from raydecode.video.container.appearance import Appearance, appearance_of
from raydecode.video.index.model import Ints, Stream, VideoIndex
from raydecode.video.index.plan import Cost, cost
from raydecode.video.index.timeline import Timeline
from raydecode.video.picture import Picture, Shape
from raydecode.video.pixels.frame import Frame
from raydecode.video.pixels.geometry import Geometry
from raydecode.video.pixels.spec import PixelSpec

Decoded = tuple[int, Picture | VideoError]
"""A frame's index, and its picture or why that is lost."""
Framed = tuple[int, Frame | VideoError]
Cuts = Callable[[Ints, Shape], Iterable[tuple[Geometry, Ints]]]
"""Takes frames' indices and their shape. Gives each geometry that is cut from some, and those."""


class Renumbered(VideoError):
    """Decoding proved the index wrong, and it has been replaced. Choose the frames again."""


class FrameSource(ABC):
    """One open video. It is not thread-safe, and it owns the bytes in ``source``.

    A subclass sets ``source``, calls `use_index`, and implements `decode`. If FFmpeg can't open its
    format, it sets ``appearance`` too.
    """

    source: ByteSource
    index: VideoIndex
    timeline: Timeline

    @abstractmethod
    def decode(self, indices: Ints) -> Iterator[Decoded]:
        """Decodes these frames, once each and in rising order. Fetching starts at once.

        Each comes as its index and its picture, or a `VideoError` in place of a lost picture.
        """

    def frames(self, indices: Ints, spec: PixelSpec, cuts: Cuts | None = None) -> Iterator[Framed]:
        """As `decode`, but each picture comes as a `Frame`, which gives the pixels of ``spec``.

        ``cuts`` says what will be cut from the frames, for a source whose quality depends on it.
        """
        return self._as_frames(self.decode(indices), spec)

    def cost(self, indices: Ints, spec: PixelSpec, cuts: Cuts | None = None) -> Cost:
        """The packets and bytes that `frames` would fetch. It decodes nothing."""
        return cost(self.index, indices)

    def lost(self, indices: Ints) -> dict[int, VideoError]:
        """Those of the frames that the index shows to be lost, and why. It decodes nothing."""
        loss, counted = self.index.survey.loss, self.index.frame_checksum
        if loss is None or counted is None:
            return {}
        late = np.unique(indices[indices >= len(counted)]).tolist()
        return {frame: loss.error(frame) for frame in late}

    def find_keyframes(self) -> None:  # noqa: B027
        """Marks all its keyframes in the index, where opening the video doesn't."""

    def prove_keyframes(self) -> None:  # noqa: B027
        """Marks the keyframes that can be started from, in an index that will be stored."""

    def use_index(self, index: VideoIndex) -> None:
        """Sets the video's ``index``, and the ``timeline`` that samplers see."""
        for array in (index.times, index.keyframes):
            array.flags.writeable = False  # Users' samplers see them.
        self.index = index
        self.timeline = Timeline(index.times, index.keyframes, 0.0, index.duration)

    def close(self) -> None:
        self.source.close()

    @property
    def stream(self) -> Stream:
        return self.index.survey.stream

    @cached_property
    def appearance(self) -> Appearance:
        """How a player would show the video, as FFmpeg reads it from the file's headers."""
        return appearance_of(self.source, self.index.survey)

    @property
    def pixel_aspect(self) -> float:
        """A stored pixel's width over its height, before any rotation."""
        return self.appearance.pixel_aspect

    @property
    def nbytes(self) -> int:
        """About the memory that it holds while it is open."""
        return self.index.nbytes + self.source.held_bytes

    def _as_frames(
        self, decoded: Iterator[tuple[int, Picture | Frame | VideoError]], spec: PixelSpec
    ) -> Iterator[Framed]:
        for index, each in decoded:
            yield index, each if isinstance(each, Frame | VideoError) else Frame(each, spec, self)
