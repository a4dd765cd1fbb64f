"""`Placement`: the whole way from a frame to one sample's image, and the affine that it makes."""

from typing import NamedTuple

from raydecode.video.picture import Shape
from raydecode.video.pixels import images
from raydecode.video.pixels.frame import Frame
from raydecode.video.pixels.geometry import Box, Geometry
from raydecode.video.pixels.images import Image
from raydecode.video.pixels.spec import PixelSpec


def shape_of(box: Box) -> Shape:
    return box[0].stop - box[0].start, box[1].stop - box[1].start


class Placement(NamedTuple):
    """A ``region`` of a frame is resized, a ``window`` on that is taken, and that is resized."""

    whole: Shape
    """The frame's."""
    region: Box
    """The row's box, or all of the frame."""
    resized: Shape
    window: Box
    """In the resized region. Where it overhangs, the image is padded."""
    shape: Shape
    """The image's. It differs from the window's only for a random resized crop."""
    flip: bool

    @property
    def inside(self) -> Box:
        """The part of the window that shows the frame."""
        spans = zip(self.window, self.resized, strict=True)
        return tuple(slice(*(min(max(n, 0), side) for n in (s.start, s.stop))) for s, side in spans)

    @property
    def view(self) -> Geometry | None:
        """What it shows of the frame, at the size that this is cut at. None if only padding."""
        inside, shares = self.inside, []
        for span, own, side, whole in zip(
            inside, self.region, self.resized, self.whole, strict=True
        ):
            scale = (own.stop - own.start) / side
            shares.append(
                ((own.start + span.start * scale) / whole, (own.start + span.stop * scale) / whole)
            )
        if self.is_one_cut:
            return Geometry(self.shape, shares[0], shares[1], self.flip)
        return Geometry(shape_of(inside), shares[0], shares[1]) if all(shape_of(inside)) else None

    @property
    def is_one_cut(self) -> bool:
        """Whether the frame's own `Frame.cut` of the `view` is the image."""
        return self.resized == shape_of(self.region) and self.inside == self.window

    def cut(self, frame: Frame, pixels: PixelSpec, fill: int) -> Image:
        """The sample's image, in steps."""
        inside, size = self.inside, shape_of(self.window)
        if self.resized == shape_of(self.region) and (view := self.view):
            image = frame.cut(view._replace(shape=shape_of(inside), flip=False))
        else:
            rows, columns = (
                (span.start / side, span.stop / side)
                for span, side in zip(self.region, self.whole, strict=True)
            )
            image = frame.cut(Geometry(self.resized, rows, columns))[inside]
        if inside != self.window:
            top, left = (max(-span.start, 0) for span in self.window)
            image = images.padded(image, size, top, left, fill)
        if size != self.shape:
            image = pixels.resized(image, self.shape)
        return images.pooled(images.mirrored(image) if self.flip else image)

    def affine(self, source: Shape) -> tuple[tuple[float, ...], ...]:
        """From ``(x, y, 1)`` in a picture of the ``source`` shape to ``(x, y)`` in the image.

        A pixel's top left corner is at its indices, so an image spans 0 to its width and height.
        """
        steps = []
        for axis, (own, window) in enumerate(zip(self.region, self.window, strict=True)):
            first = self.resized[axis] / (own.stop - own.start)
            second = self.shape[axis] / (window.stop - window.start)
            scale = self.whole[axis] / source[axis] * first * second
            steps.append((scale, -(own.start * first + window.start) * second))
        (down, top), (across, left) = steps
        across, left = (-across, self.shape[1] - left) if self.flip else (across, left)
        return (across, 0, left), (0, down, top)
