"""The pixel formats, and a decoded picture's pixels in any of them."""

from typing import Any, NamedTuple

import numpy as np
from av.video.reformatter import Interpolation

from raydecode.errors import VideoError
from raydecode.video.index.model import Stream
from raydecode.video.picture import (
    CroppedPicture,
    Picture,
    Pixels,
    raw_picture,
    reformatted,
)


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
RGB, RGBA64 = LAYOUTS["rgb24"], Layout("uint16", 4, "rgba64le")

_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def pixels_of(picture: Picture, layout: Layout) -> Any:
    """The picture as ``[H, W, C]``, in memory that the decoder won't touch."""
    if layout is RGB:
        return picture.to_rgb()
    raw = raw_picture(picture)
    if raw is None or (layout is LAYOUTS[DEPTH] and raw.bit_depth != 12):
        raise VideoError("unsupported_codec", "a depth camera's video must have 12 bits")
    frame = raw.as_frame()
    converted = reformatted(frame, (frame.height, frame.width), layout.ffmpeg_name, _EXACT)
    rows = np.frombuffer(converted.planes[0], layout.dtype if layout.dtype != "float32" else "<u2")  # type: ignore[call-overload]
    pixels = rows.reshape(frame.height, -1)[:, : frame.width * layout.channels]
    pixels = pixels.copy().reshape(frame.height, frame.width, layout.channels)
    return picture.cropped(pixels) if isinstance(picture, CroppedPicture) else pixels


def gray_of(rgb: Pixels, is_tone_mapped: bool) -> Pixels:
    """8-bit RGB as ``[H, W, 1]``: by BT.601's weights, as swscale has it, or else BT.709's."""
    from PIL import Image

    weights = (0.2126, 0.7152, 0.0722, 0) if is_tone_mapped else None
    return np.array(Image.fromarray(rgb).convert("L", weights))[..., None]


def lost_in_rgb(picture: Picture, stream: Stream) -> str | None:
    """``"hdr"`` or ``"deep"`` if plain 8-bit RGB would misrepresent the picture."""
    if (raw := raw_picture(picture)) is None:
        return None
    if raw.colors.is_hdr or stream.tagged_hdr:
        return "hdr"
    return "deep" if raw.bit_depth > 10 else None
