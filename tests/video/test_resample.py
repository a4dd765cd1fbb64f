import numpy as np
import pytest
from PIL import Image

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
