"""`PixelSpec`: what a job wants of each frame's pixels, and the steps that make a picture so."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from raydecode.errors import VideoError
from raydecode.video import limits
from raydecode.video.container.appearance import Appearance
from raydecode.video.picture import Picture, Shape, in_torchcodec_colors
from raydecode.video.pixels import color, hdr, images, resize, swscale
from raydecode.video.pixels.color import LAYOUTS, Layout
from raydecode.video.pixels.geometry import Box, Fit, PixelBudget, Size, resized_shape
from raydecode.video.pixels.hdr import Described
from raydecode.video.pixels.images import Image

Step = Callable[[Any], Any]
"""Takes what the step before it gave. The first takes a `Picture`, and the last gives an image."""


@dataclass(frozen=True)
class PixelSpec:
    """The colour, size, precision and device of a job's frames, before any crop.

    `of` fills each field from the option, or the options' property, of the same name.
    """

    pixel_format: str = "rgb24"
    tone_map: bool = False
    square_pixels: bool = False
    size: Size | None = None
    fitting: Fit | None = None
    interpolation: str = "bilinear"
    antialias: bool = True
    device: str = "cpu"
    is_fast: bool = False
    """Whether swscale may do a bilinear resize. It rounds differently, and needs no torch."""
    central_crop: Shape | None = None
    """All that any sample keeps of a frame. swscale need not convert or resize the rest."""
    has_torchcodec_colors: bool = False
    """Whether PyAV's pictures get the colours that the default back end would give them."""
    depth_levels: tuple[float, ...] | None = None
    """For a depth camera: the metres that each 12-bit level stands for."""

    @classmethod
    def of(cls, options: object) -> PixelSpec:
        names = (field.name for field in fields(cls) if hasattr(options, field.name))
        spec = cls(**{name: getattr(options, name) for name in names})
        # A row's box is cut out first, so each sample resizes its own.
        return replace(spec, size=None) if getattr(options, "box_column", None) else spec

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.pixel_format]

    def for_clip(self, length: int) -> PixelSpec:
        """The spec for a clip of this many frames, which ``max_clip_pixels`` may make smaller."""
        size = self.size
        return replace(self, size=size.for_clip(length)) if isinstance(size, PixelBudget) else self

    def shape_for(self, shape: Shape, video: Described) -> Shape:
        """The height and width that one of the video's pictures, of this shape, will have."""
        if self.square_pixels and video.pixel_aspect != 1:
            shape = shape[0], max(1, round(shape[1] * video.pixel_aspect))
            limits.check_pixels(*shape)
        return resized_shape(images.upright_shape(shape, video.stream), self.size, self.fitting)

    def can_crop_first(self, picture: Picture, video: Described) -> bool:
        """Whether `steps` takes a box for this picture.

        A part that is resized alone rounds differently. So that is done only for the one box that
        all samples share, and their pixels don't depend on how many there are.
        """
        if not (self._uses_swscale and self.layout is color.RGB):
            return False
        shape, crop = self.shape_for(picture.shape, video), self.central_crop
        shrinks = crop and all(map(operator.le, (*crop, *shape), (*shape, *picture.shape)))
        is_upright = not (video.stream.quarter_turns or video.stream.mirrored)
        is_plain = (shrinks or shape == picture.shape) and is_upright and swscale.is_plain(picture)
        return bool(is_plain) and not self._hdr_appearance(picture, video)

    def steps(self, picture: Picture, video: Described, box: Box | None = None) -> list[Step]:
        """Lists the steps from one of the video's pictures to its upright, resized image.

        With a ``box``, they give only that part of the image. `applied` runs them. A proxy's
        pictures are converted without them.
        """
        stream, shape = video.stream, self.shape_for(picture.shape, video)
        before_turning = images.upright_shape(shape, stream)
        resizes, look = before_turning != picture.shape, self._hdr_appearance(picture, video)
        layout = self._layout_to_read(video, is_hdr=bool(look))
        upright = partial(images.upright, stream=stream)

        steps: list[Step] = []
        if self.has_torchcodec_colors:
            steps.append(partial(in_torchcodec_colors, stream=stream))
        if box:
            steps.append(partial(swscale.cropped_first, shape=shape, box=box))
        elif resizes and self._uses_swscale:
            steps.append(partial(swscale.channels_of, layout=layout))
            steps += [partial(swscale.bilinear, shape=before_turning), upright]
        else:
            steps += [partial(color.pixels_of, layout=layout), upright]
            steps += [partial(self.resized, shape=shape)] if resizes else []
        if look:
            steps.append(partial(hdr.tone_mapped, look=look))
        if look and self.pixel_format == "gray":
            steps.append(partial(color.gray_of, is_tone_mapped=True))
        if self.depth_levels:
            steps.append(np.array(self.depth_levels, np.float32).take)
        if resizes or look:
            steps.append(images.pooled)
        return steps

    def resized(self, image: Image, shape: Shape) -> Any:
        """An image, or a part of one, at another size."""
        if self._uses_swscale:
            return swscale.bilinear(swscale.split(image), shape)
        return resize.resized(image, shape, self.interpolation, self.antialias)

    @property
    def _uses_swscale(self) -> bool:
        return self.is_fast and self.interpolation == "bilinear"

    def _hdr_appearance(self, picture: Picture, video: Described) -> Appearance | None:
        """How to tone-map the picture. None if it is ordinary, or is to keep its own values."""
        if not self.tone_map or self.pixel_format in ("gray16", color.DEPTH):
            return None  # One stored plane is right whatever the colours are.
        look = hdr.hdr_appearance(picture, video)  # For rgb48 too, it raises if they aren't RGB's.
        return look if self.layout.dtype == "uint8" else None

    def _layout_to_read(self, video: Described, is_hdr: bool) -> Layout:
        """The layout that the picture is resized in. HDR keeps 16 bits until it is tone-mapped."""
        if self.pixel_format != "rgba":
            return LAYOUTS["rgb48"] if is_hdr else self.layout
        if video.appearance.has_side_alpha:
            raise VideoError(
                "unsupported_codec",
                "the alpha of VP8 and VP9 can't be read; convert the video to FFV1 or ProRes 4444",
            )
        return color.RGBA64 if is_hdr else self.layout


def applied(steps: Sequence[Step], value: Any) -> Any:
    """Passes a value through the steps in order."""
    for step in steps:
        value = step(value)
    return value
