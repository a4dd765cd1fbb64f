"""Forecasts from a video's index what its proxy would cost and save. It decodes nothing.

The constants are rough. Footage in which little moves takes far fewer bytes.
"""

import math
from typing import NamedTuple

import numpy as np

from raydecode.proxies.encode import B_FRAMES, GOP, proxy_shape
from raydecode.video.index import Ints, VideoIndex
from raydecode.video.plan import cost, decoding_seconds

_SHARED_CORE = 2.5
"""How many times longer than `decoding_seconds` a cloud machine's core takes."""
_ENCODING = 6
"""How many times longer a proxy's picture takes to encode than to decode."""
_BYTES_PER_PIXEL = 0.025


class Forecast(NamedTuple):
    proxy_bytes: float
    proxy_seconds: float
    """To build it."""
    source_seconds: float
    by_proxy_seconds: float
    """To read the frames in either way."""


def forecast(index: VideoIndex, frames: Ints, size: int) -> Forecast:
    frames, shape = np.unique(frames), index.survey.picture_size
    small = proxy_shape(shape, size)
    large_picture, small_picture = (_SHARED_CORE * decoding_seconds(s) for s in (shape, small))
    return Forecast(
        index.num_frames * math.prod(small) * _BYTES_PER_PIXEL,
        index.num_frames * (2 * large_picture + _ENCODING * small_picture),
        (cost(index, frames).packets + len(frames)) * large_picture,
        (_packets_for(frames) + len(frames)) * small_picture,
    )


def _packets_for(frames: Ints) -> int:
    gops, places = np.divmod(frames, GOP)
    anchors = 1 + np.ceil(places[np.diff(gops, append=-1) != 0] / (B_FRAMES + 1))
    return int(anchors.sum() + np.count_nonzero(places % (B_FRAMES + 1)))
