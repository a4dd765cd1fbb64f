"""Assembles a video's decoded frames into samples, and crops and flips them."""

import time
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from raydecode.errors import VideoError
from raydecode.options.models import FrameOptions
from raydecode.reader import budget, heap
from raydecode.reader.columns.base import PixelColumn
from raydecode.reader.opener import Video
from raydecode.reader.samples import Batch, Outcome, Requests, Samples, sample_failed
from raydecode.reader.stages.framing import Framing
from raydecode.stats import Stats
from raydecode.video.decode.open_video import Decoded
from raydecode.video.index.model import Stream
from raydecode.video.picture import Picture
from raydecode.video.pixels import convert
from raydecode.video.pixels.convert import Converter

_SHARED = -1
"""In place of a sample's position: the image serves every sample that has its frame."""


class Assembler:
    """Holds each frame, resized and cropped, until the last sample that needs it is done.

    One pass over the video normally serves all the samples. If the frames that wait outgrow the
    budget, the samples that are left are served in the same order, a few in each further pass.
    """

    def __init__(
        self,
        options: FrameOptions,
        column: PixelColumn,
        converter: Converter,
        requests: Requests,
        samples: Samples,
        epoch: int,
        stats: Stats,
    ) -> None:
        self._options = options
        self._converter = converter
        self._column = column
        self._video_id = requests.video
        self._samples = samples
        self._stats = stats
        self.framing = Framing(options, converter, requests, samples, epoch)
        self._length = samples.frames.shape[1]
        self._crop_bytes = options.crop and self._cost(options.crop)
        self._frees_frames = options.crop or (options.size and options.precision == "exact")
        self._frame_bytes = 0
        """Of the largest frame so far, before its crop."""

    def outcomes(self, video: Video, decoded: Iterator[Decoded]) -> Iterator[Outcome]:
        """The samples' outcomes in order. A batch's frames are all of one shape.

        ``decoded`` is the video's decoding of all the samples' frames.
        """
        samples, self._video = self._samples, video
        self._pass = _Pass(samples, 0, len(samples), decoded)
        ready: list[Any] = []
        shape, nbytes, cost = None, 0, 0
        for at in range(len(samples)):
            if cost >= budget.BATCH_BYTES:
                yield Batch(samples[at - len(ready) : at], (ready,), nbytes)
                ready, nbytes, cost = [], 0, 0
            frames = samples.frames[at].tolist()
            self._decode_through(at, max(frames))
            error = None
            try:
                sample = self._sample(at, frames)
            except VideoError as failure:
                error = failure.of(self._video_id)
            self._pass.release(at, frames)
            if ready and (error or (len(sample), *sample[0].shape) != shape):
                yield Batch(samples[at - len(ready) : at], (ready,), nbytes)
                ready, nbytes, cost = [], 0, 0
            if error:
                yield sample_failed(samples, at, error)
                continue
            shape = (len(sample), *sample[0].shape)
            nbytes += len(sample) * sample[0].nbytes
            cost += len(sample) * self._cost(shape[1:])
            ready.append(sample if self._column.clip_length else sample[0])
        self._pass.finish()
        if ready:
            yield Batch(samples[len(samples) - len(ready) :], (ready,), nbytes)

    def _decode_through(self, at: int, last: int) -> None:
        if at == self._pass.stop:
            self._pass.finish()
            self._next_pass(at)
        while self._pass.reached < last:
            frame, picture = next(self._pass.decoded)
            self._pass.reached = frame
            if isinstance(picture, VideoError):
                self._pass.hold(frame, _SHARED, picture)
                continue
            began = time.perf_counter()
            self._hold(frame, picture)
            if self._frees_frames and not isinstance(picture, convert.Converted):
                heap.frame_freed(self._cost(picture.shape))
            self._stats.convert_seconds += time.perf_counter() - began
            if self._pass.nbytes > self._limit:
                self._next_pass(at)

    @property
    def _limit(self) -> int:
        """A single sample is served even if it is over the budget."""
        sample_bytes = self._length * (self._crop_bytes or self._frame_bytes)
        return max(budget.WAITING_BYTES, sample_bytes)

    def _next_pass(self, first: int) -> None:
        """Starts over, with as many samples as can have all their frames held at once."""
        self._pass.close()
        piece = self._crop_bytes or self._frame_bytes
        most = max(piece, self._frame_bytes) if self.framing.differs_by_sample else piece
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
        decoded = self._video.decode(self._samples.frames[first:stop])
        self._pass = _Pass(self._samples, first, stop, decoded)

    def _hold(self, frame: int, picture: Picture) -> None:
        """Holds the image's crops, unless they would take more room than the whole of it."""
        stream, crop = self._video.index.survey.stream, self._options.crop
        if not self._frame_bytes:
            count_losses(picture, stream, self._converter, self._stats)
        shape = self._converter.output_shape(picture.shape, stream)
        self._frame_bytes = max(self._frame_bytes, self._cost(shape))
        budget.check_frames(self._options, self._length, crop or shape, self._converter.pixel_bytes)
        is_converted = isinstance(picture, convert.Converted)
        image = picture.image if is_converted else self._converter.convert(picture, stream)  # type: ignore[attr-defined]
        try:
            self.framing.check(image)
        except VideoError as error:
            self._pass.hold(frame, _SHARED, error.with_traceback(None))
            return
        users = self._pass.users(frame) if self.framing.differs_by_sample else [_SHARED]
        if not crop or len(users) * self._cost(crop) > self._cost(image.shape):
            self._pass.hold(frame, _SHARED, _Held(image, shape))
            return
        for at in users:
            self._pass.hold(frame, at, _Held(self.framing.cropped(at, image, shape), None))

    def _sample(self, at: int, frames: list[int]) -> list[Any]:
        held = [self._pass.held(frame, at) for frame in frames[: self._samples.length[at]]]
        if errors := [each for each in held if isinstance(each, VideoError)]:
            raise min(errors, key=lambda error: error.kind == "too_small").of(self._video_id)
        framing = self.framing
        images = [framing.cropped(at, image, whole) if whole else image for image, whole in held]
        if len(images) > 1 and len(sizes := {image.shape for image in images}) > 1:
            raise mixed_sizes(f"frames {min(frames)} to {max(frames)}", sizes)
        return [framing.flipped(at, image) for image in images]

    def _cost(self, shape: tuple[int, ...]) -> int:
        return self._converter.pixel_bytes * shape[0] * shape[1] + budget.OBJECT_BYTES


class _Held(NamedTuple):
    image: Any
    whole: tuple[int, int] | None
    """The frame's shape, unless the image has been cropped."""


def _bytes_of(held: _Held | VideoError | None) -> int:
    return held.image.nbytes + budget.OBJECT_BYTES if isinstance(held, _Held) else 0


class _Pass:
    """One decoding of the frames of the samples from ``first`` to ``stop``, and what it holds."""

    def __init__(self, samples: Samples, first: int, stop: int, decoded: Iterator[Decoded]) -> None:
        self.stop, self.decoded = stop, decoded
        self.reached = -1
        self.nbytes = 0
        self._first = first
        self._held: dict[tuple[int, int], Any] = {}
        frames = samples.frames[first:stop]
        order = np.argsort(frames, axis=None, kind="stable")
        self._frames, self._users = frames.ravel()[order], first + order // frames.shape[1]
        self._is_last_use = np.zeros(frames.shape, bool)
        self._is_last_use.flat[order[np.diff(self._frames, append=-1) != 0]] = True

    def users(self, frame: int) -> list[int]:
        """The samples that have this frame."""
        low, high = np.searchsorted(self._frames, [frame, frame + 1])
        return list(set(self._users[low:high].tolist()))

    def hold(self, frame: int, at: int, held: "_Held | VideoError") -> None:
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


def count_losses(picture: Picture, stream: Stream, converter: Converter, stats: Stats) -> None:
    """Counts a video that needs an option which the job lacks."""
    if type(converter) in (convert.ExactRgb, convert.FastRgb):
        lost = convert.lost_in_rgb(picture, stream)
        stats.hdr_videos += lost == "hdr"
        stats.deep_videos += lost == "deep"


def mixed_sizes(what: str, shapes: set[tuple[int, ...]]) -> VideoError:
    sizes = " and ".join("x".join(map(str, shape[:2][::-1])) for shape in sorted(shapes))
    return VideoError("mixed_sizes", f"{what} are of sizes {sizes}; give size as WIDTHxHEIGHT")
