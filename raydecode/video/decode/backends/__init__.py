"""The decoder interface, and the choice of a back end: TorchCodec or PyAV."""

from __future__ import annotations

import functools
import importlib
import platform
import time
from types import ModuleType
from typing import Literal, Protocol

from raydecode import watchdog
from raydecode.errors import BackendError, logger
from raydecode.stats import Stats
from raydecode.video import limits
from raydecode.video.decode.backends.errors import DecodeError
from raydecode.video.index.model import KEY, NO_CROP, SideData, Stream, Survey
from raydecode.video.picture import CroppedPicture, Picture

BackendName = Literal["torchcodec", "pyav"]
_most_threads = 0


def choose(wanted: BackendName | Literal["auto"]) -> BackendName:
    """The back end for a job. Only ``"auto"`` falls back, and it says so."""
    if wanted == "pyav":
        return "pyav"
    if (problem := torchcodec_problem()) is None:
        return "torchcodec"
    if wanted == "torchcodec":
        raise BackendError(f'TorchCodec can\'t be loaded: {problem}, or use backend="pyav"')
    announce_fallback(problem)
    return "pyav"


def open_decoder(backend: BackendName, stream: Stream, *, quickest: bool = False) -> Decoder:
    """The back end's decoder or, with ``quickest``, a faster one that gives the same pixels."""
    module = load(backend)
    if quickest and backend == "torchcodec":
        newer = _module("newer")
        module = newer if newer.suits(stream.codec) or newer.suits_log(stream) else module
    decoder: Decoder = module.open_decoder(stream)
    return decoder


def build_of(backend: BackendName) -> str:
    """Identifies everything that a back end's exact pixels depend on. Indexes store it."""
    return f"{backend}, FFmpeg {load(backend).ffmpeg_version()}, {platform.machine()}"


def limit_threads(count: int) -> None:
    """Limits the threads of a back end that is yet to `load`. PyAV's already uses only one."""
    global _most_threads
    _most_threads = count
    load.cache_clear()


@functools.cache
def load(backend: BackendName) -> ModuleType:
    """Loads a back end. That takes seconds, which are no video's hang."""
    with watchdog.excused():
        module = _module(backend)
    if backend != "pyav" and _most_threads:
        from raydecode.video.decode.backends import _torchcodec_compat

        _torchcodec_compat.limit_threads(_most_threads)
    return module


def _module(backend: str) -> ModuleType:
    return importlib.import_module(f"raydecode.video.decode.backends.{backend}_decoder")


@functools.cache
def torchcodec_problem() -> str | None:
    try:
        _module("torchcodec").self_test()
    except Exception as error:
        text = str(error)
        if "libnvrtc" in text or "libcudart" in text:
            return "it is a CUDA build and torch is not; install both from the same index"
        if "FFmpeg" in text or "libav" in text:
            return "FFmpeg's shared libraries are missing; install FFmpeg"
        first_line = text.strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}; install torchcodec 1.x"
    return None


@functools.cache
def announce_fallback(problem: str) -> None:
    logger.warning("Decoding with PyAV, because TorchCodec can't be loaded: %s", problem)


class Decoder(Protocol):
    def decode(self, data: bytes, number: int, side_data: SideData, is_key: bool) -> list[Picture]:
        """Send a packet and take the pictures that are ready, in presentation order.

        The packet's number travels as its timestamp, so that a picture can be traced to its
        packet even where the file's timestamps are missing or repeated. ``is_key`` is the
        container's flag, without which PNG and a few other codecs paint over the last picture.
        """

    def finish(self) -> list[Picture]:
        """Take the pictures still held back, and get ready for a keyframe."""


class StreamDecoder:
    """Wraps a back end's `Decoder` so that it can start at any keyframe, and keeps statistics."""

    def __init__(
        self, backend: BackendName, survey: Survey, stats: Stats, decoder: Decoder | None = None
    ) -> None:
        self._decoder = decoder or open_decoder(backend, survey.stream)
        self._backend = backend
        self._survey = survey
        self._stats = stats
        self._is_new = True
        self._crops = survey.stream.crop != NO_CROP or survey.stream.left_crops
        self.is_idle = True
        """Whether the decoder holds no packet of an unfinished run."""

    @property
    def build(self) -> str:
        return build_of(self._backend)

    def send(self, number: int, data: bytes) -> list[Picture]:
        watchdog.beat()
        side_data = self._survey.packets.side_data.get(number, {})
        if self.is_idle and number:
            # Bring the decoder to the state that the earlier packets would have left.
            side_data = self._side_data_up_to(number)
            if not side_data:
                data = self._survey.setup + data
        self.is_idle = False
        is_key = bool(self._survey.packets.flags[number] & KEY)
        self._stats.packets += 1
        began = time.perf_counter()
        try:
            return self._visible(self._decoder.decode(data, number, side_data, is_key))
        except DecodeError as error:
            error.pictures = self._visible(error.pictures)
            raise
        finally:
            self._stats.decode_seconds += time.perf_counter() - began

    def finish(self) -> list[Picture]:
        self.is_idle = True
        return self._visible(self._decoder.finish())

    def _visible(self, pictures: list[Picture]) -> list[Picture]:
        if pictures and self._is_new:
            limits.check_pixels(*pictures[0].shape)
            self._is_new = False
        if self._crops:
            return [CroppedPicture(picture, self._survey.stream) for picture in pictures]
        return pictures

    def _side_data_up_to(self, number: int) -> SideData:
        merged: dict[str, bytes] = {}
        if self._survey.sequential_reason:
            for packet, extra in self._survey.packets.side_data.items():
                if packet <= number:
                    merged.update(extra)
        return merged
