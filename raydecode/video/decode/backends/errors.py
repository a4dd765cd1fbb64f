"""`DecodeError`, and the messages in FFmpeg's log that show damage which a decoder concealed."""

import re
from collections.abc import Iterable, Sequence

from raydecode.video.picture import Picture


class DecodeError(Exception):
    """The decoder rejected a packet, or concealed damage in it."""

    def __init__(self, cause: str, pictures: Sequence[Picture] = ()) -> None:
        super().__init__(cause)
        self.pictures = list(pictures)
        """The pictures that were output anyway, which may include the packet's own."""


# FFmpeg reports concealed damage only in its log.
# Most errors there harm no pixel: a bad SEI, or a reference dropped after an open keyframe.
# These are logged only for a picture that was not fully decoded. They match format strings too.
_DAMAGE = re.compile(
    "concealing "  # H.264, MPEG-1, -2 and -4, H.263 and their relatives
    "|error while decoding MB"
    "|The cu_qp_delta|CABAC_MAX_BIN|Error parsing NAL unit|Skipping invalid undecodable"  # HEVC
    "|error count|error dc|error y=|mjpeg_decode_dc"  # Motion JPEG
)


def raise_if_damaged(pictures: list[Picture], messages: Iterable[str]) -> list[Picture]:
    """Return a packet's pictures, or raise `DecodeError` if its log messages show damage."""
    if any(map(_DAMAGE.match, messages)):
        raise DecodeError("parts of its picture can't be decoded", pictures)
    return pictures
