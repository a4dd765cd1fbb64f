"""Recognises damage in a decoder's log, the only place where FFmpeg admits to hiding it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from raydecode.video.backends.interface import DecodeError, Picture

# Most errors in the log harm no pixel: a bad SEI, or a reference dropped after an open keyframe.
# These are only said of a picture that was not decoded whole. They match format strings too.
_DAMAGE = re.compile(
    "concealing "  # H.264, MPEG-1, -2 and -4, H.263 and their relatives
    "|error while decoding MB"
    "|The cu_qp_delta|CABAC_MAX_BIN|Error parsing NAL unit|Skipping invalid undecodable"  # HEVC
    "|error count|error dc|error y=|mjpeg_decode_dc"  # Motion JPEG
)


def checked(pictures: list[Picture], messages: Iterable[str]) -> list[Picture]:
    """The pictures that a packet released, unless the decoder found that packet damaged."""
    if any(map(_DAMAGE.match, messages)):
        raise DecodeError("parts of its picture can't be decoded", pictures)
    return pictures
