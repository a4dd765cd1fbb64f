"""decord's `VideoReader`, on raydecode's engine.

>>> import raydecode.decord as decord
>>> frames = decord.VideoReader("a.mp4", width=224, height=224).get_batch([0, 8, 16]).asnumpy()

Frame ``i`` is always the ``i``-th of a start-to-end decode, and a damaged frame raises.
"""

from __future__ import annotations

import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, NamedTuple

import av.logging
import numpy as np

from raydecode.errors import OptionError, RaydecodeError, VideoError
from raydecode.manifest.values import resolve_uri
from raydecode.options.models import FrameOptions
from raydecode.reader.opener import Opener, choose_backend
from raydecode.storage.source import VideoRef, given_video
from raydecode.video.decode.source import Decoded, Renumbered
from raydecode.video.picture import Picture
from raydecode.video.pixels import images
from raydecode.video.pixels.frame import Frame
from raydecode.video.pixels.spec import PixelSpec

__all__ = [
    "DECORDError",
    "DECORDLimitReachedError",
    "NDArray",
    "VideoReader",
    "bridge",
    "cpu",
    "gpu",
    "logging",
    "nd",
    "ndarray",
    "video_reader",
]
__version__ = "0.6.0"
"""The release of decord whose interface this is."""

_MOST_THREADS = 4


class DECORDError(RaydecodeError, RuntimeError):
    """A video can't be opened, or a frame of it can't be decoded."""


class DECORDLimitReachedError(DECORDError):
    """For scripts that catch it. decord raises it past ``fault_tol``, which is ignored here."""


class Context(NamedTuple):
    device_type: str
    device_id: int


def cpu(dev_id: int = 0) -> Context:
    return Context("cpu", dev_id)


def gpu(dev_id: int = 0) -> Context:
    return Context("cuda", dev_id)


class NDArray:
    """Frames, where no bridge is set."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape, self.dtype = tuple(array.shape), str(array.dtype).removeprefix("torch.")
        self.ctx = self.context = (
            cpu() if isinstance(array, np.ndarray) else gpu(array.device.index)
        )

    def asnumpy(self) -> Any:
        return self._array if isinstance(self._array, np.ndarray) else self._array.cpu().numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.asnumpy(), dtype, copy=copy)

    def __len__(self) -> int:
        return int(self.shape[0])


class _Bridge(threading.local):
    """The type in which frames come. As in decord, each thread has its own, and starts native."""

    name = "native"

    def set_bridge(self, new_bridge: str) -> None:
        if new_bridge not in ("native", "torch"):
            raise OptionError(f"the bridges are native and torch, not {new_bridge!r}")
        self.name = new_bridge

    def reset_bridge(self) -> None:
        self.set_bridge("native")

    @contextmanager
    def use_torch(self) -> Iterator[None]:
        """Gives tensors inside a ``with`` block."""
        before, self.name = self.name, "torch"
        try:
            yield
        finally:
            self.name = before

    def bridge_out(self, array: Any) -> Any:
        array = array._array if isinstance(array, NDArray) else array
        if self.name == "native":
            return NDArray(array)
        import torch

        return torch.as_tensor(array)


bridge = _Bridge()


class VideoReader:
    """Random access to one video. Like decord's, it is for one thread at a time.

    Args:
        uri: A path or URL, a binary file object, or bytes.
        ctx: `cpu` or `gpu`.
        width, height: Of the frames. -1 leaves that side as it is.
        num_threads: 0 chooses up to 4.
        fault_tol: Ignored: no other frame ever stands in for a damaged one.

    Raises:
        DECORDError: The video can't be opened.
    """

    def __init__(
        self,
        uri: Any,
        ctx: Context | None = None,
        width: int = -1,
        height: int = -1,
        num_threads: int = 0,
        fault_tol: object = -1,
    ) -> None:
        on_gpu = ctx is not None and ctx.device_type == "cuda"
        threads = num_threads if num_threads > 0 else min(os.cpu_count() or 1, _MOST_THREADS)
        options = (
            FrameOptions(device=f"cuda:{ctx.device_id}", tone_map=False)
            if ctx and on_gpu
            else FrameOptions(num_threads=threads, tone_map=False)
        )
        uri = uri.read() if hasattr(uri, "read") else uri  # As in decord, it may then be closed.
        self._key = given_video(uri) or VideoRef(resolve_uri(os.fspath(uri), os.getcwd()))
        try:
            self._video = Opener(options, choose_backend(options)).take(self._key)
        except VideoError as error:
            raise DECORDError(str(error.of(self._key))) from None
        weakref.finalize(self, self._video.close)
        survey = self._video.index.survey
        own = images.upright_shape(survey.picture_size, survey.stream)
        self._shape = int(height) if height > 0 else own[0], int(width) if width > 0 else own[1]
        self._spec = PixelSpec(size=self._shape, device=options.device)
        self._position, self._latest = 0, -1
        self._ahead: Iterator[Decoded] | None = None

    def __len__(self) -> int:
        return self._video.index.num_frames

    _num_frame = property(__len__)  # Private in decord, yet scripts read it.

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.get_batch(range(*index.indices(len(self))))
        self._position = self._checked(index)
        return self.next()

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def next(self) -> Any:
        """The frame at the position, which then moves on. Raises `StopIteration` at the end."""
        if self._position >= len(self):
            raise StopIteration
        image = self._decoding(lambda: self._step_to(self._position))
        self._position += 1
        return bridge.bridge_out(
            np.ascontiguousarray(image) if isinstance(image, np.ndarray) else image
        )

    def get_batch(self, indices: Iterable[int]) -> Any:
        """uint8 ``[N, H, W, 3]``, in the order of ``indices``."""
        indices = indices.asnumpy() if isinstance(indices, NDArray) else indices
        wanted = np.array([self._checked(index) for index in indices], np.int64)
        frames = self._decoding(lambda: self._batch(wanted))
        self._position = int(wanted[-1]) + 1 if len(wanted) else self._position
        return bridge.bridge_out(frames)

    def seek(self, pos: int) -> None:
        """Moves to the keyframe at or before a frame."""
        self._position = self._keyframe_of(self._checked(pos))

    def seek_accurate(self, pos: int) -> None:
        self._position = self._checked(pos)

    def skip_frames(self, num: int = 1) -> None:
        self._position = min(self._position + max(num, 0), len(self))

    def get_avg_fps(self) -> float:
        """Coarse timestamps don't show: 30000/1001 comes out as such."""
        index = self._video.index
        fps, error = self._video.timeline.fps, float(index.survey.stream.time_base) / index.duration
        usual = (Fraction(round(fps)), Fraction(1000 * round(fps * 1.001), 1001))
        return float(next((each for each in usual if abs(each / fps - 1) <= min(error, 4e-4)), fps))

    def get_key_indices(self) -> list[int]:
        self._video.find_keyframes()
        return list(self._video.index.keyframes.tolist())

    def get_frame_timestamp(self, idx: int | slice | Iterable[int]) -> Any:
        """float32 ``[N, 2]``, or ``[2]`` for one index: when each frame starts and ends."""
        index = self._video.index
        spans = np.column_stack([index.times, np.append(index.times[1:], index.duration)])
        chosen: Any = [*map(self._checked, idx)] if isinstance(idx, Iterable) else idx
        return spans[chosen].astype(np.float32)

    def _checked(self, index: Any) -> int:
        index = index.item() if hasattr(index, "item") else index
        number = int(index) if isinstance(index, float) else operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"frame {number} was asked for, but the video has {len(self)}")
        return number % len(self)

    def _keyframe_of(self, frame: int) -> int:
        self._video.find_keyframes()
        keys = self._video.index.keyframes
        return int(keys[: np.searchsorted(keys, frame, side="right")].max(initial=0))

    def _decoding(self, work: Callable[[], Any]) -> Any:
        try:
            try:
                return work()
            except Renumbered:
                self._ahead = None
                return work()
        except VideoError as error:
            self._ahead = None
            raise DECORDError(str(error.of(self._key))) from None

    def _step_to(self, frame: int) -> Any:
        """A step forward within a GOP goes on from the last frame, so a loop decodes each once."""
        goes_on = 0 <= self._latest < frame and self._keyframe_of(frame) <= self._latest + 1
        self._latest = frame
        if not goes_on:
            self._ahead = None
            ((_, picture),) = self._video.decode(np.array([frame]))
            return self._image(picture)
        self._ahead = self._ahead or self._video.decode(np.arange(frame, len(self)))
        return self._image(next(picture for number, picture in self._ahead if number == frame))

    def _batch(self, wanted: Any) -> Any:
        self._ahead, self._latest = None, -1
        frames: Any = np.empty((len(wanted), *self._shape, 3), np.uint8)
        frames = images.on_device(frames, self._spec.device)
        for index, frame in self._video.frames(wanted, self._spec):
            image = self._image(frame)
            for at in np.flatnonzero(wanted == index):
                frames[at] = image
        return frames

    def _image(self, found: Picture | Frame | VideoError) -> Any:
        if isinstance(found, VideoError):
            raise found
        return (found if isinstance(found, Frame) else Frame(found, self._spec, self._video)).cut()


def _array(arr: Any, ctx: Context | None = None) -> NDArray:
    device = f"cuda:{ctx.device_id}" if ctx and ctx.device_type == "cuda" else "cpu"
    return NDArray(images.on_device(np.array(arr), device))


def _set_level(lvl: int = av.logging.ERROR) -> None:
    """Leaves FFmpeg's log as it is: the engine reads it to find damage, and prints none of it."""


# decord's submodules, as scripts reach them.
nd = ndarray = SimpleNamespace(NDArray=NDArray, array=_array, cpu=cpu, gpu=gpu)
video_reader = SimpleNamespace(VideoReader=VideoReader)
logging = SimpleNamespace(
    set_level=_set_level,
    QUIET=-8,
    CRITICAL=av.logging.FATAL,
    **{
        level: getattr(av.logging, level)
        for level in ("PANIC", "FATAL", "ERROR", "WARNING", "INFO", "VERBOSE", "DEBUG", "TRACE")
    },
)
base = SimpleNamespace(DECORDError=DECORDError, DECORDLimitReachedError=DECORDLimitReachedError)
_ffi = SimpleNamespace(base=base)
