"""The decoder interface, and the choice of a back end: TorchCodec or PyAV."""

from __future__ import annotations

import functools
import importlib
import logging
import platform
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from raydecode import watchdog
from raydecode.errors import BackendError
from raydecode.stats import Stats
from raydecode.video import limits
from raydecode.video.container.display import CroppedPicture
from raydecode.video.index.model import KEY, NO_CROP, SideData, Stream, Survey

if TYPE_CHECKING:
    from av import VideoFrame

BackendName = Literal["torchcodec", "pyav"]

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
    if stream.container == "webp":
        from raydecode.video.container.webp import WebpDecoder

        return WebpDecoder(stream)
    decoder: Decoder = _module(backend).open_decoder(stream)
    return decoder


def build_of(backend: BackendName) -> str:
    """Identifies everything that a back end's exact pixels depend on. Indexes store it."""
    return f"{backend}, FFmpeg {_module(backend).ffmpeg_version()}, {platform.machine()}"


def limit_threads(backend: BackendName, count: int) -> None:
    """Limit FFmpeg's threads in this process. The PyAV back end already uses only one."""
    if backend != "pyav":
        from raydecode.video.decode.backends import _torchcodec_compat

        _torchcodec_compat.limit_threads(count)


def _module(backend: BackendName) -> ModuleType:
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
    _log.warning("Decoding with PyAV, because TorchCodec can't be loaded: %s", problem)


Pixels = NDArray[np.uint8]
"""RGB, ``[height, width, 3]``."""


class DecodeError(Exception):
    """The decoder rejected a packet, or concealed damage in it."""

    def __init__(self, cause: str, pictures: Sequence[Picture] = ()) -> None:
        super().__init__(cause)
        self.pictures = list(pictures)
        """The pictures that were output anyway, which may include the packet's own."""


class Picture(Protocol):
    """A decoded picture in the codec's own format."""

    @property
    def packet(self) -> int | None:
        """The number of the packet that it came from."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def checksum(self) -> int:
        """A CRC-32 of its planes, shape and colour settings."""

    def to_rgb(self) -> Pixels:
        """Its pixels, not yet upright, in memory that the decoder won't touch."""


TRANSFERS = {16: "pq", 18: "hlg"}
"""HDR's, by FFmpeg's numbers."""
BT2020, IPT = (9, 10), (14, 15)
"""HDR's matrices. The last two are ICtCp and Dolby's IPT-C2, which are not YUV."""
YCGCO = (8, 16, 17)
"""Matrices that swscale can't convert, and that TorchCodec would take for another."""
UNSPECIFIED = 2
_ORDINARY_TRANSFERS, ORDINARY_MATRICES = (1, 4, 5, 6, 7, 13), (1, 4, 5, 6, 7)
_FULL_RANGE = 2


class Colors(NamedTuple):
    """A picture's colour tags, in FFmpeg's numbers."""

    transfer: int = UNSPECIFIED
    matrix: int = UNSPECIFIED
    range: int = 0
    bit_depth: int = 8

    @property
    def is_hdr(self) -> bool:
        return self.transfer in TRANSFERS or self.matrix in IPT

    @property
    def suit_hdr(self) -> bool:
        """Whether it is likely enough that the container names an HDR transfer."""
        return self.matrix in BT2020 or (
            self.bit_depth > 8 and self.matrix not in ORDINARY_MATRICES
        )

    @property
    def may_be_dolby_vision(self) -> bool:
        """Profiles 5 and 10.0 have ten bits in full range, and name no transfer."""
        is_untagged = self.transfer == UNSPECIFIED and self.matrix not in ORDINARY_MATRICES
        return is_untagged and self.range == _FULL_RANGE and self.bit_depth == 10

    def hdr_transfer(self, of_the_video: str | None) -> str | None:
        """The picture's own, or else the video's, unless the picture is plainly ordinary."""
        if self.transfer in _ORDINARY_TRANSFERS and self.matrix not in BT2020:
            return None
        return TRANSFERS.get(self.transfer, of_the_video)


class RawPicture(ABC):
    """A `Picture` on the host, which can give more than 8-bit RGB."""

    __slots__ = ()

    @property
    @abstractmethod
    def bit_depth(self) -> int: ...

    @property
    @abstractmethod
    def colors(self) -> Colors: ...

    @abstractmethod
    def yuv_planes(self) -> list[NDArray[Any]] | None:
        """Views of Y, U and V, if it is planar YUV."""

    @abstractmethod
    def as_frame(self) -> VideoFrame: ...


def raw_picture(picture: Picture) -> RawPicture | None:
    whole = picture.whole if isinstance(picture, CroppedPicture) else picture
    return whole if isinstance(whole, RawPicture) else None


class Decoder(Protocol):
    def decode(self, data: bytes, number: int, side_data: SideData, is_key: bool) -> list[Picture]:
        """Send a packet and take the pictures that are ready, in presentation order.

        The packet's number travels as its timestamp, so that a picture can be traced to its
        packet even where the file's timestamps are missing or repeated. ``is_key`` is the
        container's flag, without which PNG and a few other codecs paint over the last picture.
        """

    def finish(self) -> list[Picture]:
        """Take the pictures still held back, and get ready for a keyframe."""


# FFmpeg reports concealed damage only in its log.
# Most errors there harm no pixel: a bad SEI, or a reference dropped after an open keyframe.
# These are logged only for a picture that was not fully decoded. They match format strings too.
_DAMAGE = re.compile(
    "concealing "  # H.264, MPEG-1, -2 and -4, H.263 and their relatives
    "|error while decoding MB"
    "|The cu_qp_delta|CABAC_MAX_BIN|Error parsing NAL unit|Skipping invalid undecodable"  # HEVC
    "|error count|error dc|error y=|mjpeg_decode_dc"  # Motion JPEG
)


def raise_if_damaged(pictures: list[Picture], messages: Iterable[str]) -> list[Picture]:
    """Return a packet's pictures, or raise `DecodeError` if its log messages show damage."""
    if any(map(_DAMAGE.match, messages)):
        raise DecodeError("parts of its picture can't be decoded", pictures)
    return pictures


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
