"""Parses packets' codec headers, because containers can be wrong about keyframes and frame order.

Each codec has an `Inspector`, which gives a packet's flags (see `raydecode.video.index.model`).
"""

from array import array
from collections.abc import Callable

from raydecode import watchdog
from raydecode.video.bitstream.av1 import Av1Inspector
from raydecode.video.bitstream.base import ZERO_RUN, Inspector
from raydecode.video.bitstream.h264 import H264Inspector
from raydecode.video.bitstream.hevc import HevcInspector
from raydecode.video.bitstream.other_codecs import (
    IntraInspector,
    Mpeg2Inspector,
    Mpeg4Inspector,
    MsMpeg4Inspector,
    OpaqueInspector,
    Vp8Inspector,
    Vp9Inspector,
)
from raydecode.video.index.model import DAMAGED, SHOWN, START, ZERO_TAIL, CodecParameters

# Codecs whose packets each hold one picture and everything needed to decode it.
_INTRA = ("cfhd", "dnxhd", "dvvideo", "hap", "huffyuv", "jpeg2000", "magicyuv", "mjpeg", "prores")
_INSPECTORS: dict[str, type[Inspector]] = {
    "av1": Av1Inspector,
    "h264": H264Inspector,
    "hevc": HevcInspector,
    "mpeg1video": Mpeg2Inspector,
    "mpeg2video": Mpeg2Inspector,
    "mpeg4": Mpeg4Inspector,
    **dict.fromkeys(("msmpeg4v2", "msmpeg4v3", "wmv1"), MsMpeg4Inspector),
    "vp8": Vp8Inspector,
    "vp9": Vp9Inspector,
    **dict.fromkeys((*_INTRA, "ffvhuff", "rawvideo", "utvideo", "v210"), IntraInspector),
}


def inspector_for(codec: CodecParameters) -> Inspector:
    return _INSPECTORS.get(codec.name, OpaqueInspector)(codec)


_PADDED_AFTER = 3


class Inspection:
    """Runs an `Inspector` over packets and collects the results. ``peek`` reads the file."""

    def __init__(self, codec: CodecParameters, peek: Callable[[int, int], bytes]) -> None:
        self.inspector = inspector_for(codec)
        self.flags = array("H")
        self.order = array("q")
        self._peek = peek
        self._start_order: int | None = None
        self._padded = 0

    def add(self, data: bytes, is_key: bool, offset: int) -> None:
        self.flags.append(self.flags_of(data, is_key, offset))
        self.order.append(self.inspector.order)

    def flags_of(self, data: bytes, is_key: bool, offset: int) -> int:
        """A packet's flags. ``offset`` is where it lies in the file, or -1."""
        watchdog.beat()
        flags = self.inspector.inspect(data, is_key)
        if data.endswith(b"\0") and self.inspector.is_compressed:
            flags |= ZERO_TAIL
            if data.endswith(ZERO_RUN) and self.zeros_follow(data, offset):
                return DAMAGED
        if flags & START:
            self._start_order = self.inspector.order
        elif self._start_order is None or self.inspector.order < self._start_order:
            # A decoder rightly drops a picture whose references were cut off.
            flags &= ~SHOWN
        return flags

    def zeros_follow(self, data: bytes, offset: int) -> bool:
        """Tells damage from padding: padding ends with its packet, and a zeroed block runs on."""
        at = offset + len(data)
        if offset < 0 or self._padded >= _PADDED_AFTER:
            return False
        if self._peek(at, at + 8) == bytes(8):
            return True
        self._padded += 1
        return False
