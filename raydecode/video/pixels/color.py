"""The pixel formats, and a decoded picture's pixels in any of them."""

from typing import Any, NamedTuple

import numpy as np
from av.video.reformatter import Interpolation

from raydecode.video.picture import CroppedPicture, Picture, raw_picture, reformatted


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
