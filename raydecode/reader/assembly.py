"""Assembles a video's decoded frames into samples, and crops and flips them."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from raydecode.errors import VideoError
from raydecode.reader import rng
from raydecode.reader.columns import PixelColumn
from raydecode.reader.samples import Batch, Outcome, Requests, Samples, sample_failed
from raydecode.reader.spec import JobSpec
from raydecode.stats import Stats
from raydecode.video import convert, limits
from raydecode.video.index import Stream
from raydecode.video.open_video import Decoded

BATCH_BYTES = 32 << 20
_LEAST_SAMPLE_BYTES = 1 << 10
"""What even the smallest sample costs in Python objects."""


class Assembler:
    """Converts each frame once, and holds it until the last sample that needs it is done."""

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
        self._video = requests.video
        self._samples = samples
        self._stats = stats
        self._held: dict[int, Any] = {}
        if options.random_crop or options.random_flip:
            row_id = requests.row_id[np.searchsorted(requests.row, samples.row)]
            self._top, self._left, self._flip = (
                rng.draws(purpose, options.seed, epoch, row_id, samples.index)
                for purpose in (rng.CROP_TOP, rng.CROP_LEFT, rng.FLIP)
            )

    def outcomes(self, decoded: Iterator[Decoded], stream: Stream) -> Iterator[Outcome]:
        """The samples' outcomes in order. A batch's frames are all of one shape."""
        samples = self._samples
        distinct, places = np.unique(samples.frames, return_inverse=True)
        last_use = np.zeros(len(distinct), np.int64)
        np.maximum.at(last_use, places.ravel(), np.arange(places.size) // self._column.frames)
        is_last_use = last_use[places] == np.arange(len(samples))[:, None]

        ready: list[Any] = []
        shape, nbytes = None, 0
        for at in range(len(samples)):
            frames = samples.frames[at].tolist()
            error = None
            try:
                self._decode_through(max(frames), decoded, stream)
                sample = self._sample(at, frames)
            except _SampleError as failure:
                error = failure.of(self._video)
            for frame in samples.frames[at][is_last_use[at]].tolist():
                self._held.pop(frame, None)
            if ready and (error or sample[0].shape != shape or nbytes >= BATCH_BYTES):
                yield Batch(samples[at - len(ready) : at], (ready,), nbytes)
                ready, nbytes = [], 0
            if error:
                yield sample_failed(samples, at, error)
                continue
            shape = sample[0].shape
            nbytes += max(len(sample) * sample[0].nbytes, _LEAST_SAMPLE_BYTES)
            ready.append(sample if self._column.clip_length else sample[0])
        # This lets the last run end, which is where a missing picture shows.
        next(decoded, None)
        if ready:
            yield Batch(samples[len(samples) - len(ready) :], (ready,), nbytes)

    def _decode_through(self, last: int, decoded: Iterator[Decoded], stream: Stream) -> None:
        while last not in self._held:
            frame, picture = next(decoded)
            if isinstance(picture, VideoError):
                self._held[frame] = picture
                continue
            began = time.perf_counter()
            shape = self._converter.output_shape(picture.shape, stream)
            if 3 * shape[0] * shape[1] * self._column.frames > limits.MAX_ROW_BYTES:
                raise VideoError(
                    "too_large",
                    f"{self._column.frames} frames of {shape[1]}x{shape[0]} are over the limit of "
                    f"{limits.MAX_ROW_BYTES:,} bytes a row; give a smaller size",
                )
            self._held[frame] = self._converter.convert(picture, stream)
            self._stats.convert_seconds += time.perf_counter() - began

    def _sample(self, at: int, frames: list[int]) -> list[Any]:
        images = [self._held[frame] for frame in frames]
        for image in images:
            if isinstance(image, VideoError):
                raise _SampleError(*image.args)
        if self._options.crop:
            images = [self._cropped(at, image, *self._options.crop) for image in images]
        if len(images) > 1 and len(sizes := {image.shape for image in images}) > 1:
            raise _SampleError(*mixed_sizes(f"frames {min(frames)} to {max(frames)}", sizes).args)
        if self._options.random_flip and self._flip[at] < 0.5:
            images = [convert.mirrored(image) for image in images]
        return images

    def _cropped(self, at: int, image: Any, height: int, width: int) -> Any:
        spare_rows, spare_columns = image.shape[0] - height, image.shape[1] - width
        try:
            convert.check_crop(image.shape, (height, width))
        except VideoError as error:
            raise _SampleError(*error.args) from None
        if self._options.random_crop:
            top = int(self._top[at] * (spare_rows + 1))
            left = int(self._left[at] * (spare_columns + 1))
        else:
            top, left = round(spare_rows / 2), round(spare_columns / 2)
        part = image[top : top + height, left : left + width]
        # A view would keep the whole of a much larger frame alive.
        return convert.copied(part) if image.nbytes > 3 * part.nbytes else part


def mixed_sizes(what: str, shapes: set[tuple[int, ...]]) -> VideoError:
    sizes = " and ".join("x".join(map(str, shape[:2][::-1])) for shape in sorted(shapes))
    return VideoError("mixed_sizes", f"{what} are of sizes {sizes}; give size as WIDTHxHEIGHT")


class _SampleError(VideoError):
    """One sample's failure, as opposed to that of the whole video."""
