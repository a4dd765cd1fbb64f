"""Reads just enough of each packet to know what its container can't be trusted to say."""

from __future__ import annotations

from raydecode.video.bitstream.av1 import Av1Inspector
from raydecode.video.bitstream.h264 import H264Inspector
from raydecode.video.bitstream.hevc import HevcInspector
from raydecode.video.bitstream.inspector import Inspector, IntraInspector, OpaqueInspector
from raydecode.video.bitstream.mpeg import Mpeg2Inspector, Mpeg4Inspector
from raydecode.video.bitstream.vpx import Vp8Inspector, Vp9Inspector
from raydecode.video.index import CodecParameters

__all__ = ["Inspector", "inspector_for"]

# Codecs whose packets each hold one picture and everything needed to decode it.
_INTRA = ("cfhd", "dnxhd", "dvvideo", "hap", "huffyuv", "jpeg2000", "magicyuv", "mjpeg", "prores")
_INSPECTORS: dict[str, type[Inspector]] = {
    "av1": Av1Inspector,
    "h264": H264Inspector,
    "hevc": HevcInspector,
    "mpeg1video": Mpeg2Inspector,
    "mpeg2video": Mpeg2Inspector,
    "mpeg4": Mpeg4Inspector,
    "vp8": Vp8Inspector,
    "vp9": Vp9Inspector,
    **dict.fromkeys((*_INTRA, "ffvhuff", "rawvideo", "utvideo", "v210"), IntraInspector),
}


def inspector_for(codec: CodecParameters) -> Inspector:
    return _INSPECTORS.get(codec.name, OpaqueInspector)(codec)
