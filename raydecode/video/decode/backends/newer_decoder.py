"""TorchCodec's pixels from PyAV's decoder, whose FFmpeg is newer than the system's, and faster.

H.264 and HEVC specify every decoded sample, so only the conversion to RGB could differ. That is
compared once for each kind of picture, and left to TorchCodec wherever it does.
"""

from functools import cache, partial

import av
import numpy as np

from raydecode.video.decode.backends import pyav_decoder, torchcodec_decoder
from raydecode.video.index.model import LOG, CodecParameters, Stream
from raydecode.video.picture import Pixels, PyavPicture, planes_of

_PROFILES = {"h264": (66, 77, 100), "hevc": (1,)}
"""Those of 8-bit 4:2:0, as the second byte of an ``avcC`` or ``hvcC`` box gives them."""
_ORDINARY_MATRICES = (1, 2, 5, 6)
_VECTOR_PIXELS = 64


def suits(codec: CodecParameters) -> bool:
    header = codec.extradata
    return header[:1] == b"\1" and int.from_bytes(header[1:2]) in _PROFILES.get(codec.name, ())


def suits_log(stream: Stream) -> bool:
    """A log has no header, but its index has the format of its first picture."""
    is_plain = stream.codec.name in _PROFILES and stream.codec.pixel_format == "yuv420p"
    return stream.container == LOG and is_plain


class _Picture(PyavPicture):
    __slots__ = ()

    def to_rgb(self) -> Pixels:
        frame = self.frame
        kind = frame.format.name, frame.colorspace, frame.color_range, frame.width % _VECTOR_PIXELS
        is_ordinary = frame.colorspace in _ORDINARY_MATRICES and not frame.interlaced_frame
        if is_ordinary and not self.colors.is_hdr and _converts_alike(*kind):
            return super().to_rgb()
        return torchcodec_decoder.converted(self)

    def as_frame(self) -> av.VideoFrame:
        return self.as_torchcodec_sees_it(is_hdr=True).frame


@cache
def _converts_alike(pixel_format: str, matrix: int, levels: int, more_width: int) -> bool:
    """Whether both libraries give noise of this kind the same RGB."""
    frame = av.VideoFrame(_VECTOR_PIXELS + more_width, _VECTOR_PIXELS, pixel_format)
    frame.colorspace, frame.color_range = matrix, levels
    for number, plane in enumerate(planes_of(frame)):
        plane[...] = np.random.default_rng(number).integers(256, size=plane.shape)
    picture = PyavPicture(frame)
    return np.array_equal(picture.to_rgb(), torchcodec_decoder.converted(picture))


open_decoder = partial(pyav_decoder.open_decoder, kind=_Picture)
