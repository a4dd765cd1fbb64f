"""Assembles a video's decoded frames into samples, and crops and flips them."""

import time
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from raydecode.errors import VideoError
from raydecode.reader import budget, heap, rng
from raydecode.reader.columns import PixelColumn
from raydecode.reader.opener import Video
from raydecode.reader.samples import Batch, Outcome, Requests, Samples, sample_failed
from raydecode.reader.spec import JobSpec
from raydecode.stats import Stats
from raydecode.video import convert, limits
from raydecode.video.backends import Picture
from raydecode.video.open_video import Decoded

_SHARED = -1
"""In place of a sample's position: the image serves every sample that has its frame."""


class Assembler:
    """Holds each frame, resized and cropped, until the last sample that needs it is done.

    One pass over the video normally serves all the samples. If the frames that wait outgrow the
    budget, the samples that are left are served in the same order, a few in each further pass.
    """

    def __init__(
        self,
        spec: JobSpec,
        column: PixelColumn,
        requests: Requests,
        samples: Samples,
        epoch: int,
        stats: Stats,
    ) -> None:
        self._options = options = spec.options
        self._converter = spec.converter
        self._column = column
        self._video_id = requests.video
        self._samples = samples
        self._stats = stats
        self._crop_bytes = options.crop and _cost(options.crop)
        self._frees_frames = options.crop or (options.size and options.precision == "exact")
        self._frame_bytes = 0
        """Of the largest frame so far, before its crop."""
        if options.random_crop or options.random_flip:
            row_id = requests.row_id[np.searchsorted(requests.row, samples.row)]
            self._top, self._left, self._flip = (
                rng.draws(purpose, options.seed, epoch, row_id, samples.index)
                for purpose in (rng.CROP_TOP, rng.CROP_LEFT, rng.FLIP)
            )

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
            if ready and (error or sample[0].shape != shape):
                yield Batch(samples[at - len(ready) : at], (ready,), nbytes)
                ready, nbytes, cost = [], 0, 0
            if error:
                yield sample_failed(samples, at, error)
                continue
            shape = sample[0].shape
            nbytes += len(sample) * sample[0].nbytes
            cost += len(sample) * _cost(shape)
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
            self._hold(frame, self._converted(picture))
            if self._frees_frames and not isinstance(picture, convert.Converted):
                heap.frame_freed(_cost(picture.shape))
            self._stats.convert_seconds += time.perf_counter() - began
            if self._pass.nbytes > self._limit:
                self._next_pass(at)

    @property
    def _limit(self) -> int:
        """A single sample is served even if it is over the budget."""
        sample_bytes = self._column.frames * (self._crop_bytes or self._frame_bytes)
        return max(budget.WAITING_BYTES, sample_bytes)

    def _next_pass(self, first: int) -> None:
        """Starts over, with as many samples as can have all their frames held at once."""
        self._pass.close()
        piece = self._crop_bytes or self._frame_bytes
        most = max(piece, self._frame_bytes) if self._options.random_crop else piece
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

    def _converted(self, picture: Picture) -> Any:
        stream = self._video.index.survey.stream
        shape = self._converter.output_shape(picture.shape, stream)
        self._frame_bytes = max(self._frame_bytes, _cost(shape))
        height, width = self._options.crop or shape
        if 3 * height * width * self._column.frames > limits.MAX_ROW_BYTES:
            raise VideoError(
                "too_large",
                f"{self._column.frames} frames of {width}x{height} are over the limit of "
                f"{limits.MAX_ROW_BYTES:,} bytes a row; give a smaller size",
            )
        if isinstance(picture, convert.Converted):
            return picture.image
        return self._converter.convert(picture, stream)

    def _hold(self, frame: int, image: Any) -> None:
        """Holds the image's crops, unless they would take more room than the whole of it."""
        if not (crop := self._options.crop):
            self._pass.hold(frame, _SHARED, image)
            return
        try:
            convert.check_crop(image.shape, crop)
        except VideoError as error:
            self._pass.hold(frame, _SHARED, error.with_traceback(None))
            return
        users = self._pass.users(frame) if self._options.random_crop else [_SHARED]
        if len(users) * _cost(crop) > _cost(image.shape):
            self._pass.hold(frame, _SHARED, image)
            return
        for at in users:
            self._pass.hold(frame, at, self._cropped(at, image, *crop))

    def _sample(self, at: int, frames: list[int]) -> list[Any]:
        images = [self._pass.image(frame, at) for frame in frames]
        if errors := [image for image in images if isinstance(image, VideoError)]:
            raise min(errors, key=lambda error: error.kind == "too_small").of(self._video_id)
        if self._options.crop:
            images = [self._cropped(at, image, *self._options.crop) for image in images]
        if len(images) > 1 and len(sizes := {image.shape for image in images}) > 1:
            raise mixed_sizes(f"frames {min(frames)} to {max(frames)}", sizes)
        if self._options.random_flip and self._flip[at] < 0.5:
            images = [convert.mirrored(image) for image in images]
        return images

    def _cropped(self, at: int, image: Any, height: int, width: int) -> Any:
        spare_rows, spare_columns = image.shape[0] - height, image.shape[1] - width
        if not (spare_rows or spare_columns):
            return image
        if self._options.random_crop:
            top = int(self._top[at] * (spare_rows + 1))
            left = int(self._left[at] * (spare_columns + 1))
        else:
            top, left = round(spare_rows / 2), round(spare_columns / 2)
        # A view would keep the whole frame alive.
        return convert.copied(image[top : top + height, left : left + width])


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

    def hold(self, frame: int, at: int, image: Any) -> None:
        self._held[frame, at] = image
        self.nbytes += 0 if isinstance(image, VideoError) else _cost(image.shape)

    def image(self, frame: int, at: int) -> Any:
        return self._held[(frame, at) if (frame, at) in self._held else (frame, _SHARED)]

    def release(self, at: int, frames: list[int]) -> None:
        """Drops what no sample after this one needs."""
        for frame, is_last in zip(frames, self._is_last_use[at - self._first], strict=True):
            for user in (at, _SHARED) if is_last else (at,):
                image = self._held.pop((frame, user), None)
                if not isinstance(image, VideoError | None):
                    self.nbytes -= _cost(image.shape)

    def finish(self) -> None:
        """Lets the last run end, which is where a missing picture shows."""
        next(self.decoded, None)

    def close(self) -> None:
        self._held.clear()
        if isinstance(self.decoded, Generator):
            self.decoded.close()


def _cost(shape: tuple[int, ...]) -> int:
    return 3 * shape[0] * shape[1] + budget.OBJECT_BYTES


def mixed_sizes(what: str, shapes: set[tuple[int, ...]]) -> VideoError:
    sizes = " and ".join("x".join(map(str, shape[:2][::-1])) for shape in sorted(shapes))
    return VideoError("mixed_sizes", f"{what} are of sizes {sizes}; give size as WIDTHxHEIGHT")
