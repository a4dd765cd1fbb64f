"""Generates small test videos, for the demo and for decoder self-tests."""

import colorsys
import io
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import av
import numpy as np
from PIL import Image, ImageDraw

from raydecode.video.picture import Pixels

P = ParamSpec("P")
T = TypeVar("T")

FPS = 25
_SETTINGS = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "30"},
    "libsvtav1": {"preset": "10"},
}
ENCODERS = dict(zip(("h264", "hevc", "vp9", "av1"), _SETTINGS, strict=True))


def picture(number: int, shape: tuple[int, int], hue: float = 0.6) -> Pixels:
    """A bouncing ball and the frame's number."""
    height, width = shape
    sky = np.array(colorsys.hsv_to_rgb(hue, 0.6, 1)) * np.linspace(90, 230, height)[:, None, None]
    image = Image.fromarray(np.broadcast_to(sky, (height, width, 3)).astype(np.uint8))
    radius = height / 9
    x = radius + (width - 2 * radius) * abs((number / 60 + 2 * hue) % 2 - 1)
    y = height - radius - 0.45 * height * abs(math.sin(number / 9))
    draw = ImageDraw.Draw(image)
    draw.circle((x, y), radius, fill=(255, 215, 64), outline=(60, 40, 0), width=2)
    draw.text((width / 2, height / 5), str(number), "white", anchor="mm", font_size=height // 4)
    return np.asarray(image)


def on_own_thread(encode: Callable[P, T]) -> Callable[P, T]:
    """Runs each call on a new thread.

    As root, SVT-AV1 gives the thread that opens it real-time priority, which every process that
    the caller starts would inherit.
    """

    @wraps(encode)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(encode, *args, **kwargs).result()

    return run


@on_own_thread
def encoded(encoder: str, count: int, shape: tuple[int, int], hue: float = 0.6) -> bytes:
    """An MP4 file of `picture`s."""
    os.environ.setdefault("SVT_LOG", "1")
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream(encoder, rate=FPS, options=_SETTINGS[encoder])
        (stream.height, stream.width), stream.pix_fmt = shape, "yuv420p"
        for number in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number, shape, hue))))
        container.mux(stream.encode())
    return file.getvalue()
