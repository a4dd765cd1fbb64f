"""The stage that decodes a video's selected frames, and assembles them into samples."""

import itertools
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from raydecode.errors import VideoError
from raydecode.reader import budget
from raydecode.reader.samples import Batch, Outcome, Samples, Selection, sample_failed
from raydecode.reader.stages.clips import mixed_sizes, must_stream, streamed
from raydecode.reader.stages.framing import Framing
from raydecode.reader.stages.stage import Events, VideoReading, led_by
from raydecode.video.decode.source import Framed
from raydecode.video.pixels.frame import Frame
from raydecode.video.pixels.spec import PixelSpec

_SHARED = -1
"""In place of a sample's position: what is held serves every sample that has its frame."""


def assemble(events: Events, reading: VideoReading) -> Events:
    """Takes a video's `Selection`, and gives it again, followed by each sample's outcome.

    Fetching starts at once. Frames are decoded as the outcomes are asked for.
    """
    (selection,) = events
    assert isinstance(selection, Selection)
    first, *others = framings = _by_size(reading, selection.samples)
    selection = replace(selection, samples=Samples.join([each.samples for each in framings], 1))
    later = itertools.chain.from_iterable(map(_outcomes, others))
    return led_by(selection, itertools.chain(_outcomes(first), later))


def _by_size(reading: VideoReading, samples: Samples) -> list[Framing]:
    """Groups the samples by their frames' size, and gives a `Framing` for each group.

    There is one group, unless ``max_clip_pixels`` gives longer clips smaller frames.
    """
    pixels = reading.column.pixels
    lengths: dict[PixelSpec, list[int]] = {}
    for length in np.unique(samples.length).tolist():
        lengths.setdefault(pixels.for_clip(length), []).append(length)
    if len(lengths) < 2:
        return [Framing(reading, samples, next(iter(lengths), pixels))]
    return [
        Framing(reading, samples[np.isin(samples.length, some)], own)
        for own, some in lengths.items()
    ]


def _outcomes(framing: Framing) -> Iterator[Outcome]:
    return streamed(framing) if must_stream(framing) else _Assembler(framing).outcomes()


class _Assembler:
    """Decodes the samples' frames, and gathers their images into batches.

    Each frame is held, resized and cropped, until the last sample that needs it is done. One pass
    over the video normally serves all the samples. If the frames that wait outgrow the budget, the
    samples that are left are served in the same order, a few in each further pass.
    """

    def __init__(self, framing: Framing) -> None:
        self._framing, self._reading = framing, framing.reading
        self._samples = samples = framing.samples
        self._length = samples.frames.shape[1]
        self._pixel_bytes = framing.pixels.layout.nbytes
        crop = framing.reading.options.crop
        self._crop_bytes = self._cost(crop) if crop else 0
        self._frame_bytes = 0
        """Of the largest frame so far, before its crop, or of its picture if it keeps that."""
        self._pass = _Pass(framing, 0, len(samples))

    def outcomes(self) -> Iterator[Outcome]:
        """The samples' outcomes in order. A batch's frames are all of one shape."""
        samples, name = self._samples, self._reading.name
        ready: list[Any] = []
        shape, nbytes, cost = None, 0, 0
        for at in range(len(samples)):
            if cost >= budget.BATCH_BYTES:
                yield Batch(samples[at - len(ready) : at], (ready,), nbytes, video=name)
                ready, nbytes, cost = [], 0, 0
            frames = samples.frames[at].tolist()
            self._decode_through(at, max(frames))
            error = None
            try:
                sample = self._sample(at, frames)
            except VideoError as failure:
                error = failure.of(name)
            self._pass.release(at, frames)
            if ready and (error or (len(sample), *sample[0].shape) != shape):
                yield Batch(samples[at - len(ready) : at], (ready,), nbytes, video=name)
                ready, nbytes, cost = [], 0, 0
            if error:
                yield sample_failed(samples, at, error)
                continue
            shape = (len(sample), *sample[0].shape)
            nbytes += len(sample) * sample[0].nbytes
            cost += len(sample) * self._cost(shape[1:])
            ready.append(sample if self._reading.column.clip_length else sample[0])
        self._pass.finish()
        if ready:
            yield Batch(samples[len(samples) - len(ready) :], (ready,), nbytes, video=name)

    def _decode_through(self, at: int, last: int) -> None:
        """Decodes until ``last``, the last frame of the sample at ``at``, is held."""
        if at == self._pass.stop:
            self._pass.finish()
            self._next_pass(at)
        while self._pass.reached < last:
            index, frame = next(self._pass.decoded)
            self._pass.reached = index
            if isinstance(frame, VideoError):
                self._pass.hold(index, _SHARED, frame)
                continue
            self._hold(index, frame)
            if self._pass.nbytes > self._limit:
                self._next_pass(at)

    @property
    def _limit(self) -> int:
        """The most bytes of frames that may wait: the budget, or one sample if that is more."""
        sample_bytes = self._length * (self._crop_bytes or self._frame_bytes)
        return max(budget.WAITING_BYTES, sample_bytes)

    def _next_pass(self, first: int) -> None:
        """Starts over, with as many samples as can have all their frames held at once."""
        self._pass.close()
        piece = self._crop_bytes or self._frame_bytes
        most = max(piece, self._frame_bytes) if self._framing.differs_by_sample else piece
        held: Counter[int] = Counter()
        stop, room = first, self._limit
        while stop < len(self._samples):
            for frame in set(self._samples.frames[stop].tolist()):
                more = min(piece, most - held[frame])
                held[frame] += more
                room -= more
            if room < 0:
                break
            stop += 1
        self._pass = _Pass(self._framing, first, stop)

    def _hold(self, index: int, frame: Frame) -> None:
        """Holds each sample's image of a frame, or the whole frame if that takes less room."""
        framing, whole = self._framing, self._cost(frame.shape)
        self._frame_bytes = max(self._frame_bytes, whole, _bytes_of(frame))
        framing.convert(frame, self._length)
        users = self._pass.users(index) if framing.differs_by_sample else [_SHARED]
        if framing.reshapes and not framing.reading.options.crop:
            self._note_shapes(users, frame)
        each = self._crop_bytes or whole
        if len(users) > 1 and len(users) * each > frame.nbytes + budget.OBJECT_BYTES:
            self._pass.hold(index, _SHARED, frame.settled())
            return
        for at in users:
            try:
                self._pass.hold(index, at, framing.cut(at, frame))
            except VideoError as error:
                self._pass.hold(index, at, error.with_traceback(None))

    def _note_shapes(self, users: list[int], frame: Frame) -> None:
        """A fit or a row's box gives a sample a shape that no option names."""
        for at in users:
            with suppress(VideoError):
                shape = self._framing.placement(at, frame.shape).shape
                self._crop_bytes = max(self._crop_bytes, self._cost(shape))

    def _sample(self, at: int, frames: list[int]) -> list[Any]:
        """A sample's images. Raises `VideoError` if one is lost, or they differ in size."""
        held = [self._pass.held(frame, at) for frame in frames[: self._samples.length[at]]]
        if errors := [each for each in held if isinstance(each, VideoError)]:
            raise min(errors, key=lambda error: error.kind == "too_small").of(self._reading.name)
        images = [self._framing.cut(at, each) if isinstance(each, Frame) else each for each in held]
        if len(images) > 1 and len(sizes := {image.shape for image in images}) > 1:
            raise mixed_sizes(f"frames {min(frames)} to {max(frames)}", sizes)
        return images

    def _cost(self, shape: tuple[int, ...]) -> int:
        return self._pixel_bytes * shape[0] * shape[1] + budget.OBJECT_BYTES


def _bytes_of(held: Any) -> int:
    if held is None or isinstance(held, VideoError):
        return 0
    return int(held.nbytes) + budget.OBJECT_BYTES


class _Pass:
    """One decoding of the frames of the samples from ``first`` to ``stop``, and what it holds."""

    def __init__(self, framing: Framing, first: int, stop: int) -> None:
        frames = framing.samples.frames[first:stop]
        self.stop = stop
        self.decoded: Iterator[Framed] = framing.frames(frames)
        self.reached = -1
        self.nbytes = 0
        self._first = first
        self._held: dict[tuple[int, int], Any] = {}
        order = np.argsort(frames, axis=None, kind="stable")
        self._frames, self._users = frames.ravel()[order], first + order // frames.shape[1]
        self._is_last_use = np.zeros(frames.shape, bool)
        self._is_last_use.flat[order[np.diff(self._frames, append=-1) != 0]] = True

    def users(self, frame: int) -> list[int]:
        """The samples that have this frame."""
        low, high = np.searchsorted(self._frames, [frame, frame + 1])
        return list(set(self._users[low:high].tolist()))

    def hold(self, frame: int, at: int, held: Any) -> None:
        """Holds an image, a whole `Frame` or a `VideoError`, for the sample at ``at``."""
        self._held[frame, at] = held
        self.nbytes += _bytes_of(held)

    def held(self, frame: int, at: int) -> Any:
        return self._held[(frame, at) if (frame, at) in self._held else (frame, _SHARED)]

    def release(self, at: int, frames: list[int]) -> None:
        """Drops what no sample after this one needs."""
        for frame, is_last in zip(frames, self._is_last_use[at - self._first], strict=True):
            for user in (at, _SHARED) if is_last else (at,):
                self.nbytes -= _bytes_of(self._held.pop((frame, user), None))

    def finish(self) -> None:
        """Lets the last run end, which is where a missing picture shows."""
        next(self.decoded, None)

    def close(self) -> None:
        self._held.clear()
        if isinstance(self.decoded, Generator):
            self.decoded.close()
