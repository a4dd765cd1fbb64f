"""The decoders, behind one small interface."""

from __future__ import annotations

import functools
import importlib
import logging
import platform
from types import ModuleType
from typing import Literal

from raydecode.errors import BackendError
from raydecode.video.backends.interface import DecodeError, Decoder, Picture, Pixels
from raydecode.video.index import Stream

__all__ = [
    "BackendName",
    "DecodeError",
    "Decoder",
    "Picture",
    "Pixels",
    "announce_fallback",
    "build_of",
    "choose",
    "limit_threads",
    "open_decoder",
    "torchcodec_problem",
]

BackendName = Literal["torchcodec", "pyav", "nvdec"]
"""A job has one of the first two. With device cuda, ``nvdec`` takes the videos that it can."""

_log = logging.getLogger("raydecode")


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


def open_decoder(backend: BackendName, stream: Stream) -> Decoder:
    decoder: Decoder = _module(backend).open_decoder(stream)
    return decoder


def build_of(backend: BackendName) -> str:
    """Names all that decides a back end's pictures, bit for bit."""
    return f"{backend}, FFmpeg {_module(backend).ffmpeg_version()}, {platform.machine()}"


def limit_threads(backend: BackendName, count: int) -> None:
    """For the whole process. PyAV's decoders and converters are given one thread each as it is."""
    if backend != "pyav":
        from raydecode.video.backends import torchcodec_log

        torchcodec_log.limit_threads(count)


def _module(backend: BackendName) -> ModuleType:
    return importlib.import_module(f"raydecode.video.backends.{backend}_decoder")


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
    _log.warning("Decoding with PyAV, because TorchCodec can't be loaded: %s", problem)
