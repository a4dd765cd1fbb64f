"""`Frame`: converts a decoded picture to an image, and cuts each sample's part out of that."""

from __future__ import annotations

import operator
from functools import cached_property

import numpy as np

from raydecode.video.picture import Picture, Shape
from raydecode.video.pixels import color, images
from raydecode.video.pixels.geometry import Box, Geometry, centred
from raydecode.video.pixels.hdr import Described
from raydecode.video.pixels.images import Image
from raydecode.video.pixels.spec import PixelSpec, applied


class Frame:
    """A picture that is converted by a `PixelSpec` when its image is first asked for.

    Its ``shape`` is known before that, so a sample's geometry can be worked out, and a frame that
    is too large can be refused, without touching a pixel.
    """

    def __init__(
        self, picture: Picture, spec: PixelSpec, video: Described, shape: Shape | None = None
    ) -> None:
        """``shape`` is the image's. It must be given if the picture is a smaller copy."""
        self._picture, self._spec, self._video = picture, spec, video
        self._image: Image | None = None
        self._latest: tuple[Box, Image] | None = None
        self.decoded_shape = picture.shape
        self.shape: Shape = shape or spec.shape_for(picture.shape, video)

    @cached_property
    def crops_first(self) -> bool:
        """Whether `cut` converts only its own part, so that `image` is best left alone."""
        return self._spec.can_crop_first(self._picture, self._video)

    @property
    def image(self) -> Image:
        """The whole frame, upright and resized, in memory that the decoder won't touch."""
        if self._image is None:
            self._image = self._converted()
        return self._image

    @property
    def nbytes(self) -> int:
        """About what it holds once it has `settled`."""
        return self._spec.layout.nbytes * self.shape[0] * self.shape[1]

    @cached_property
    def loses(self) -> str | None:
        """``"hdr"`` or ``"deep"`` if plain 8-bit RGB would misrepresent the picture."""
        return color.lost_in_rgb(self._picture, self._video.stream)

    def settled(self) -> Frame:
        """Converts now, frees the picture and gives the frame itself. For one that will wait."""
        crop, _ = self._spec.central_crop, self.loses
        if self.crops_first and crop and all(map(operator.le, crop, self.shape)):
            self._inside(centred(self.shape, crop))
        else:
            _ = self.image
        vars(self).pop("_picture", None)
        return self

    def cut(self, geometry: Geometry | None = None) -> Image:
        """The image, cropped and flipped by ``geometry`` if given, on the spec's device."""
        geometry = geometry or Geometry(self.shape)
        image = self._part(geometry)
        image = images.mirrored(image) if geometry.flip else image
        return images.on_device(image, self._spec.device)

    def _converted(self) -> Image:
        image: Image = applied(self._spec.steps(self._picture, self._video), self._picture)
        return image

    def _part(self, geometry: Geometry) -> Image:
        """A copy of the geometry's rectangle, resized if the geometry's shape is another."""
        if geometry.is_all_of(self.shape):
            return self.image
        part = self._inside(geometry.box(self.shape))
        if part.shape[:2] != geometry.shape:
            return images.pooled(self._spec.resized(part, geometry.shape))
        # A view would keep the whole frame alive.
        return images.pooled(part) if isinstance(part, np.ndarray) else part.clone()

    def _inside(self, box: Box) -> Image:
        """Some of the image. If it `crops_first`, and has no image yet, only that is converted."""
        if self._image is not None or not self.crops_first:
            return self.image[box]
        if not (self._latest and self._latest[0] == box):
            steps = self._spec.steps(self._picture, self._video, box)
            self._latest = box, applied(steps, self._picture)
        return self._latest[1]
