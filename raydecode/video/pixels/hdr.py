"""Tells HDR pictures from ordinary ones, and tone-maps them to 8-bit BT.709.

A video's `Appearance` costs a read and a decode, so it is asked for only where the picture's tags
or the index point to HDR.
"""

from functools import cache, lru_cache
from typing import Any, Protocol, cast

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext

from raydecode.errors import VideoError
from raydecode.video.bitstream import inspector_for
from raydecode.video.container.appearance import Appearance
from raydecode.video.index.model import CodecParameters, Stream, Survey
from raydecode.video.picture import (
    BT2020,
    IPT,
    ORDINARY_MATRICES,
    TRANSFERS,
    YCGCO,
    Colors,
    Picture,
    Pixels,
    raw_picture,
)

_BT2020_TRANSFERS = (14, 15)
"""Broadcast HLG names these in its headers, and itself only in a message beside each keyframe."""
_WHITE_NITS, _HLG_NITS, _USUAL_PEAK_NITS = 100, 1000, 1000
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_STRIP_PIXELS = 1 << 15


class Described(Protocol):
    """What converting a picture needs to know of its video. Every `FrameSource` is one."""

    @property
    def stream(self) -> Stream: ...

    @property
    def appearance(self) -> Appearance: ...

    @property
    def pixel_aspect(self) -> float: ...


def hdr_appearance(picture: Picture, video: Described) -> Appearance | None:
    """How to tone-map a picture, or None if it is ordinary. A spliced video may have both kinds.

    Raises `VideoError` for colours that can't be converted.
    """
    if (raw := raw_picture(picture)) is None:
        return None
    colors, stream = raw.colors, video.stream
    is_suspect = colors.is_hdr or colors.may_be_dolby_vision or stream.tagged_hdr
    if not (
        is_suspect or colors.matrix in YCGCO or (stream.tagged_hdr is None and colors.suit_hdr)
    ):
        return None
    look = video.appearance
    if look.unsupported_colors:
        advice = "convert it with a tool that can, or give tone_map=False for the stored values"
        raise VideoError("unsupported_codec", f"{look.unsupported_colors}; {advice}")
    # After a splice, FFmpeg's decoders go on naming HLG, so only the matrix shows the change.
    if colors.matrix in ORDINARY_MATRICES and (look.matrix in BT2020 or not look.is_hdr):
        return None
    transfer = colors.hdr_transfer(look.hdr_transfer)
    if transfer == look.hdr_transfer:
        return look if transfer else None
    return Appearance(hdr_transfer=transfer, has_wide_gamut=True) if transfer else None


def seems_hdr(survey: Survey) -> bool:
    """Whether the index alone points to HDR. The video's `Appearance` then settles it."""
    codec, tagged = survey.stream.codec, survey.stream.tagged_hdr
    if tagged or codec.color_space in (*IPT, *YCGCO):
        return True
    if tagged is None and codec.color_space in BT2020:
        return True
    return _headers_seem_hdr(codec, survey.setup)


@lru_cache(256)
def _headers_seem_hdr(codec: CodecParameters, setup: bytes) -> bool:
    if codec.name == "h264":
        inspector = inspector_for(codec)
        inspector.prime(setup)
        return inspector.transfer in (*TRANSFERS, *_BT2020_TRANSFERS)
    if codec.name not in ("hevc", "av1"):
        return False
    # Unlike H.264's, these decoders read their headers as they open.
    try:
        context = cast(VideoCodecContext, av.CodecContext.create(codec.decoder, "r"))
        context.thread_count, context.extradata = 1, codec.extradata or None
        context.open()
    except (av.FFmpegError, ValueError):
        return True
    if context.format is None:
        return True
    depth = context.format.components[0].bits
    colors = Colors(context.color_trc, context.colorspace, context.color_range, depth)
    return colors.is_hdr or colors.may_be_dolby_vision or colors.transfer in _BT2020_TRANSFERS


def tone_mapped(signal: Any, look: Appearance) -> Pixels:
    """16-bit HLG or PQ RGB as BT.709, by the formulas of FFmpeg's zscale and ``tonemap=hable``.

    The filters themselves won't do: PyAV's FFmpeg has no zscale, and TorchCodec runs none.
    """
    image = np.empty(signal.shape, np.uint8)
    step = max(1, _STRIP_PIXELS // signal.shape[1])  # Floats for a few rows stay in the cache.
    for top in range(0, len(image), step):
        image[top : top + step, :, :3] = _mapped(signal[top : top + step, :, :3], look)
    image[..., 3:] = signal[..., 3:] >> 8  # Any alpha.
    return image


def _mapped(signal: Any, look: Appearance) -> Any:
    light = _linear(look.hdr_transfer == "pq")[signal]
    if look.hdr_transfer == "hlg":  # BT.2100's system gamma.
        light *= (light @ _BT2020_LUMINANCE)[..., None] ** 0.2 * (_HLG_NITS / _WHITE_NITS)
    if look.has_wide_gamut:
        light = light @ _BT2020_TO_BT709.T
    brightest = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2].clip(1e-6))
    peak = (look.peak_nits or _USUAL_PEAK_NITS) / _WHITE_NITS
    light *= (_hable(brightest) / (brightest * _hable(peak)))[..., None]
    return light.clip(0, 1) ** np.float32(1 / 2.4) * 255 + 0.5


@cache
def _linear(is_pq: bool) -> Any:
    """For each 16-bit level: PQ's light, where white is 1, or HLG's scene light (BT.2100)."""
    x = np.linspace(0, 1, 1 << 16)
    if is_pq:
        root = x ** (32 / 2523)
        ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
        return (ratio ** (8192 / 1305) * 10_000 / _WHITE_NITS).astype(np.float32)
    upper = (np.exp((x - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(x <= 0.5, x * x / 3, upper).astype(np.float32)


def _hable(x: Any) -> Any:
    return (x * (0.15 * x + 0.05) + 0.004) / (x * (0.15 * x + 0.5) + 0.06) - 0.02 / 0.3
