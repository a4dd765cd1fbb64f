"""Converters for more than 8-bit RGB: other pixel formats, depth in metres, and HDR."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from av.video.reformatter import Interpolation

from raydecode.errors import VideoError
from raydecode.video.appearance import Appearance
from raydecode.video.backends import Picture, raw_picture
from raydecode.video.backends.pyav_decoder import reformatted
from raydecode.video.convert import ExactRgb, Image
from raydecode.video.display import CroppedPicture
from raydecode.video.index import Stream


class Layout(NamedTuple):
    dtype: str
    channels: int
    ffmpeg_name: str

    @property
    def nbytes(self) -> int:
        return np.dtype(self.dtype).itemsize * self.channels


DEPTH = "depth"
LAYOUTS = {
    "rgb24": Layout("uint8", 3, "rgb24"),
    "gray": Layout("uint8", 1, "gray"),
    "gray16": Layout("uint16", 1, "gray16le"),
    "rgba": Layout("uint8", 4, "rgba"),
    "rgb48": Layout("uint16", 3, "rgb48le"),
    DEPTH: Layout("float32", 1, "gray12le"),
}
"""By ``pixel_format``. `DEPTH` is that of a LeRobot depth camera."""

_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_WHITE_NITS, _HLG_NITS, _USUAL_PEAK_NITS = 100, 1000, 1000
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_STRIP_PIXELS = 1 << 15


def pixels_of(picture: Picture, layout: Layout) -> Any:
    """``[H, W, C]``, in memory that the decoder won't touch."""
    raw = raw_picture(picture)
    assert raw is not None
    frame = raw.as_frame()
    converted = reformatted(frame, (frame.height, frame.width), layout.ffmpeg_name, _EXACT)
    rows = np.frombuffer(converted.planes[0], layout.dtype if layout.dtype != "float32" else "<u2")  # type: ignore[call-overload]
    pixels = rows.reshape(frame.height, -1)[:, : frame.width * layout.channels]
    pixels = pixels.copy().reshape(frame.height, frame.width, layout.channels)
    return picture.cropped(pixels) if isinstance(picture, CroppedPicture) else pixels


@dataclass(frozen=True, kw_only=True)
class OtherFormat(ExactRgb):
    pixel_format: str

    @property
    def pixel_bytes(self) -> int:
        return LAYOUTS[self.pixel_format].nbytes

    def pixels(self, picture: Picture) -> Image:
        pixels: Image = pixels_of(picture, LAYOUTS[self.pixel_format])
        return pixels


@dataclass(frozen=True, kw_only=True)
class Metres(OtherFormat):
    """A depth camera's 12-bit levels as float32 metres."""

    levels: tuple[float, ...]
    """The metres that each stands for."""

    def convert(self, picture: Picture, stream: Stream) -> Image:
        raw = raw_picture(picture)
        if raw is None or raw.bit_depth != 12:
            raise VideoError("unsupported_codec", "a depth camera's video must have 12 bits")
        metres: Any = np.array(self.levels, np.float32)
        image: Image = metres[super().convert(picture, stream)]
        return image


@dataclass(frozen=True, kw_only=True)
class ToneMapped(ExactRgb):
    """HLG or PQ as BT.709, by the formulas of FFmpeg's ``zscale`` and ``tonemap=hable``.

    The filters themselves won't do: PyAV's FFmpeg has no zscale, and TorchCodec runs none.
    """

    appearance: Appearance

    def pixels(self, picture: Picture) -> Image:
        pixels: Image = pixels_of(picture, LAYOUTS["rgb48"])
        return pixels

    def convert(self, picture: Picture, stream: Stream) -> Image:
        signal: Any = super().convert(picture, stream)
        image = np.empty(signal.shape, np.uint8)
        step = max(1, _STRIP_PIXELS // signal.shape[1])  # Floats for a few rows stay in the cache.
        for top in range(0, len(image), step):
            image[top : top + step] = self._mapped(signal[top : top + step])
        return image

    def _mapped(self, signal: Any) -> Any:
        look = self.appearance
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
