"""Says which proxies suit a job, and forecasts from an index what they would cost and save.

The constants are rough. Footage in which little moves takes far fewer bytes.
"""

import math
from typing import NamedTuple

import numpy as np

from raydecode.options.models import DEFAULT_PROXY_SIZE, FrameOptions
from raydecode.sampling import Scenes
from raydecode.stores.proxies.encode import B_FRAMES, GOP, proxy_shape
from raydecode.video.index.model import Ints, VideoIndex
from raydecode.video.index.plan import cost, decoding_seconds

_SHARED_CORE = 2.5
"""How many times longer than `decoding_seconds` a cloud machine's core takes."""
_MEASURING = 5
"""How many times longer a source's picture takes to decode and resize for each probe."""
_ENCODING = 12
"""How many times longer a proxy's picture takes to encode and check than to decode."""
_BYTES_PER_PIXEL = 0.025
_CROPS_LEFT_OUT = 0.1
"""The share of random resized crops that may be too small for the proxies that are advised."""


class Forecast(NamedTuple):
    proxy_bytes: float
    proxy_seconds: float
    """To build it."""
    source_seconds: float
    by_proxy_seconds: float
    """To read the frames in either way."""


def what_rules_out(options: FrameOptions) -> str | None:
    """An option whose results only the source can give, at any size of proxy."""
    needs_the_source = {
        "interpolation nearest": options.interpolation == "nearest",
        "antialias off": not options.antialias,
        f"pixel_format {options.pixel_format}": options.pixel_format not in ("rgb24", "gray"),
        "Scenes": isinstance(options.sample, Scenes),  # Other pixels would give other rows.
        "drop": bool(options.drop),
        **{f"measure {each}": each != "brightness" for each in options.measure or ()},
    }
    return next(filter(needs_the_source.__getitem__, needs_the_source), None)


def size_for(options: FrameOptions) -> int:
    """The size of proxies that suits a job with a ``size`` or a random resized crop, on 16:9."""
    if options.size or not (options.random_resized_crop and options.crop):
        return options.shorter_side or DEFAULT_PROXY_SIZE
    least, most = options.crop_scale
    # A crop of more area than this is too tall for the frame, and is drawn again.
    most = min(most, options.crop_ratio[1] * 9 / 16)
    area = min(least + _CROPS_LEFT_OUT * (most - least), most)
    return 16 * math.ceil(math.sqrt(math.prod(options.crop) / area * 9 / 16) / 16)


def forecast(index: VideoIndex, frames: Ints, size: int, is_cropped_at_random: bool) -> Forecast:
    frames, shape = np.unique(frames), index.survey.picture_size
    small = proxy_shape(shape, size)
    large_picture, small_picture = (_SHARED_CORE * decoding_seconds(s) for s in (shape, small))
    by_source = (cost(index, frames).packets + len(frames)) * large_picture
    by_proxy = (_packets_for(frames) + len(frames)) * small_picture
    missed = _CROPS_LEFT_OUT if is_cropped_at_random and small != shape else 0
    return Forecast(
        index.num_frames * math.prod(small) * _BYTES_PER_PIXEL,
        index.num_frames * (_MEASURING * large_picture + _ENCODING * small_picture),
        by_source,
        missed * by_source + (1 - missed) * by_proxy,
    )


def _packets_for(frames: Ints) -> int:
    gops, places = np.divmod(frames, GOP)
    anchors = 1 + np.ceil(places[np.diff(gops, append=-1) != 0] / (B_FRAMES + 1))
    return int(anchors.sum() + np.count_nonzero(places % (B_FRAMES + 1)))
