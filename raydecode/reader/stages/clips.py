"""Makes a clip a frame at a time, where its frames can't all wait: a scene, or a large MP4."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from raydecode.errors import VideoError
from raydecode.reader import budget
from raydecode.reader.samples import Batch, Outcome, Samples, sample_failed
from raydecode.reader.stages.encode import Mp4Writer, playback_of
from raydecode.reader.stages.filters import measures_of
from raydecode.reader.stages.framing import Framing
from raydecode.reader.stages.measure import Tally
from raydecode.reader.stages.stage import Reading
from raydecode.video.decode.source import Framed
from raydecode.video.mp4_clip import Playback
from raydecode.video.pixels.frame import Frame
from raydecode.video.pixels.images import on_host


def encodes_at_once(reading: Reading) -> bool:
    """Whether frames may go straight into their MP4. A transform needs the frames themselves."""
    return reading.column.is_mp4 and not reading.options.transform


def must_stream(framing: Framing) -> bool:
    """Whether these clips are too large to wait as frames, and can be encoded as they come."""
    options, video, frames = framing.reading.options, framing.reading.video, framing.samples.frames
    if not (encodes_at_once(framing.reading) and len(frames)):
        return False
    whole = framing.pixels.shape_for(video.index.survey.picture_size, video)
    height, width = options.fixed_shape or whole
    nbytes = frames.shape[1] * height * width * framing.pixels.layout.nbytes
    is_large = nbytes > min(budget.WAITING_BYTES, budget.row_limit(options))
    return is_large and bool((np.diff(frames) >= 0).all())


def streamed(framing: Framing) -> Iterator[Outcome]:
    """Decodes each clip on its own, straight into its encoder."""
    samples = framing.samples
    for at in range(len(samples)):
        yield clip_of(framing, at, samples[at : at + 1], framing.frames(samples.frames[at]))


def clip_of(framing: Framing, at: int, one: Samples, frames: Iterable[Framed]) -> Outcome:
    """One sample whose indices don't go backwards, from frames that include its own."""
    indices = one.frames[0, : one.length[0]]
    playback = playback_of(one, framing.reading) if encodes_at_once(framing.reading) else None
    clip, times = (
        GrowingClip(framing, at, playback),
        (playback or Playback(1)).times_of(len(indices)),
    )
    for index, frame in frames:
        for step in range(*np.searchsorted(indices, [index, index + 1])):
            clip.add(index, frame, times[step])
    return clip.outcome(one, times[-1])


class GrowingClip:
    """The clip of the sample at ``at``. Given a ``playback``, it is encoded as its frames come."""

    def __init__(self, framing: Framing, at: int, playback: Playback | None) -> None:
        self._framing, self._reading, self._at = framing, framing.reading, at
        self._playback = playback
        self._images: list[Any] = []
        self._writer: Mp4Writer | None = None
        measures = measures_of(self._reading.options)
        self._tally = Tally(measures) if measures and playback else None
        self._first: tuple[int, tuple[int, ...]] | None = None
        """The first frame's index and shape."""
        self.error: VideoError | None = None

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        if self._writer:
            return self._writer.nbytes
        return len(self._images) * (self._images[0].nbytes if self._images else 0)

    def add(self, index: int, frame: Frame | VideoError, seconds: float) -> None:
        """Adds the frame that appears ``seconds`` into the clip. After an error it does nothing."""
        if self.error:
            return
        try:
            if isinstance(frame, VideoError):
                raise frame
            self._add(index, frame, seconds)
        except VideoError as error:
            self.error, self._images, self._writer = error.with_traceback(None), [], None

    def outcome(self, one: Samples, seconds: float) -> Outcome:
        """Ends the clip at ``seconds``. Gives it as this sample, or the first error if any."""
        name, writer, self._writer = self._reading.name, self._writer, None
        try:
            if self.error:
                raise self.error
            clip = writer.finish(seconds) if writer else None
        except VideoError as error:
            return sample_failed(one, 0, error.of(name))
        if clip is None:
            return Batch(one, ([self._images],), self.nbytes, video=name)
        values = {"tally": [self._tally]} if self._tally else {}
        return Batch(one, ([clip],), clip.nbytes, values, video=name)

    def _add(self, index: int, frame: Frame, seconds: float) -> None:
        self._framing.convert(frame, len(self._images) + 1)
        image = self._framing.cut(self._at, frame)
        first, shape = self._first = self._first or (index, tuple(image.shape))
        if shape != image.shape:
            raise mixed_sizes(f"frames {first} to {index}", {shape, image.shape})
        if not self._playback:
            self._images.append(image)
            budget.check_sound(self._reading.options, seconds, self.nbytes)
            return
        self._writer = self._writer or Mp4Writer(shape, self._playback, self._reading)
        self._writer.add(pixels := on_host(image), seconds)
        if self._tally:
            self._tally.add(pixels)


def mixed_sizes(what: str, shapes: set[tuple[int, ...]]) -> VideoError:
    sizes = " and ".join("x".join(map(str, shape[:2][::-1])) for shape in sorted(shapes))
    return VideoError("mixed_sizes", f"{what} are of sizes {sizes}; give size as WIDTHxHEIGHT")
