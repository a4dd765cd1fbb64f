import av
import numpy as np
import pytest
from PIL import Image

from raydecode.video.picture import PyavPicture, planes_of
from raydecode.video.pixels import swscale
from raydecode.video.pixels.geometry import Geometry
from raydecode.video.pixels.resample import resampled


@pytest.mark.parametrize("kernel", ["bilinear", "bicubic"])
@pytest.mark.parametrize("seed", range(12))
def test_a_rectangle_is_resampled_as_pillow_does_it(kernel, seed):
    rng = np.random.default_rng(seed)
    (height, width), shape = rng.integers(1, 90, 2), tuple(rng.integers(1, 50, 2).tolist())
    image = rng.integers(60, 200, (height, width, 3), np.uint8)
    (top, bottom), (left, right) = np.sort(rng.random((2, 2))).tolist() if seed else [(0, 1)] * 2
    found = resampled(image, Geometry(shape, (top, bottom), (left, right)), (kernel, kernel))
    box = left * width, top * height, right * width, bottom * height
    right_one = Image.fromarray(image).resize(shape[::-1], Image.Resampling[kernel.upper()], box)
    assert np.abs(found.astype(int) - right_one).max() <= 1


@pytest.mark.parametrize("chroma", ["yuv420p", "yuv444p"])
@pytest.mark.parametrize("width", [18, 342, 456])
def test_a_part_of_a_picture_has_the_pixels_of_the_whole(chroma, width):
    rng, frame = np.random.default_rng(width), av.VideoFrame(width, 40, chroma)
    for plane in planes_of(frame):
        plane[...] = rng.integers(256, size=plane.shape)
    whole = (picture := PyavPicture(frame)).to_rgb()
    for _ in range(30):
        box = tuple(slice(*sorted(rng.choice(n + 1, 2, False).tolist())) for n in (40, width))
        np.testing.assert_array_equal(swscale.rgb_part(picture, *box), whole[box])
