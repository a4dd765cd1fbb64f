"""What the indexes and proxies of version 0.1 need: their keys, and which of them are outdated.

An index without a ``revision`` is of the first release. Most of those are right, and indexing again
can take hours, so only the kinds of video that it misread are given up.
"""

import re

import numpy as np

from raydecode.errors import VideoError
from raydecode.storage.source import ByteSource
from raydecode.video.bitstream import inspector_for
from raydecode.video.container import appearance, demux, mp4
from raydecode.video.container.probe import stamped_before_their_start
from raydecode.video.decode.sequential import times_as_counted
from raydecode.video.index.model import DAMAGED, HIDDEN, NO_CROP, VideoIndex, duration


def is_outdated(index: VideoIndex) -> bool:
    """Whether today's `probe` might not agree with this index of the first release."""
    survey, packets = index.survey, index.packets
    inspector = inspector_for(survey.stream.codec)
    inspector.prime(survey.setup)
    if (
        len(packets) == 1  # It may be the cover of a moving track.
        or packets.having(DAMAGED).any()  # They may have start codes inside.
        or not all(survey.picture_size)
        or inspector.picture_size not in (None, survey.picture_size)
        or inspector.left_crops
    ):
        return True
    if index.frame_checksum is None:
        has_gaps = survey.stream.container == "avi" and np.diff(packets.dts, 2).any()
        return bool(
            has_gaps or (stamped_before_their_start(packets) & packets.having(HIDDEN)).any()
        )
    # The decoder's delay is not stored. Unless the codec fixes it, the times mustn't depend on it.
    counted = index.frame_packet[: len(index.frame_checksum)]
    holds_one = survey.stream.codec.name.startswith("mpeg") and (np.diff(counted) < 0).any()
    return index.duration != duration(survey, index.times) or not all(
        np.allclose(
            times_as_counted(survey, counted, index.num_frames, delay), index.times, 0, 1e-6
        )
        for delay in ((1,) if holds_one else (0, 1))
    )


def has_more_in_its_header(container: str | None, source: ByteSource) -> bool:
    """Whether the file may be cropped or encrypted, which such an index doesn't say."""
    file = demux.SourceFile(source)
    if container == "mov":
        return any(b"clap" in box or b"encv" in box for box in mp4.sample_descriptions(file))
    if container != "matroska":
        return False
    with demux.capture_log():
        try:
            opened, video = demux.open_container(file)
        except VideoError:
            return True
        with opened:
            return appearance.requested(opened, video)[0] != NO_CROP


_KEY_SIGNATURE = re.compile(r"(?i)(x-amz-signature|x-goog-signature|signature|sig)=")


_KEY_SIGNING = re.compile(
    r"(?i)x-amz-|x-goog-|(awsaccesskeyid|expires|googleaccessid|key-pair-id|policy|se|sig|signature"
    r"|ske|skoid|sks|skt|sktid|skv|st)="
)


def url_in_key(url: str) -> str:
    """A URL as version 0.1 took it into the key of an index or a proxy, with some secrets."""
    if not url.lower().startswith(("http://", "https://")):
        return url
    head, _, query = url.partition("?")
    pairs = query.split("&")
    if any(map(_KEY_SIGNATURE.match, pairs)):
        pairs = [pair for pair in pairs if not _KEY_SIGNING.match(pair)]
    return f"{head}?{'&'.join(pairs)}"
