"""Numbers the frames of an MCAP log's topic, and gives each one's packet or image.

Frame ``i`` is the ``i``-th message from the first keyframe on, as each holds one picture and none
is reordered. So a log's own indexes number the frames, and no other chunk need be fetched.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from raydecode.errors import VideoError
from raydecode.storage.source import ByteSource
from raydecode.video import limits
from raydecode.video.bitstream import inspector_for
from raydecode.video.bitstream.base import Inspector
from raydecode.video.container.mcap_log import Log, Messages, Places
from raydecode.video.container.mcap_messages import contents
from raydecode.video.decode.backends import pyav_decoder
from raydecode.video.decode.backends.errors import DecodeError
from raydecode.video.decode.images import STANDS_ALONE, codec_of
from raydecode.video.index.model import (
    HIDDEN,
    KEY,
    LOG,
    SHOWN,
    START,
    CodecParameters,
    Ints,
    Loss,
    Packets,
    Stream,
    Survey,
    VideoIndex,
    index_by_timestamp,
)
from raydecode.video.picture import UNSPECIFIED, PyavPicture

_CODECS = {"h264": "h264", "h265": "hevc", "hevc": "hevc", "vp9": "vp9", "av1": "av1"}
KEYFRAME = KEY | START | SHOWN
_OPENING_MESSAGES = 18
_LONE_FRAME_SECONDS = 0.04
_OWN_FAULTS = ("damaged", "too_large", "unsupported_codec")
"""These cost only the frames that need the message."""
REORDERED = "it has B-frames, which a log may not have: its messages aren't in the frames' order"


class Pictures(Messages):
    """Gives the packet or the image in each message."""

    def __init__(self, source: ByteSource, places: Places, schema: str) -> None:
        super().__init__(source, places)
        self._schema, self.count = schema, len(places.offset)

    def data(self, number: int) -> bytes:
        return contents(self[number], self._schema)[1]

    def files(self, numbers: Ints) -> Iterator[bytes | VideoError]:
        def file(number: int) -> bytes | VideoError:
            try:
                return self.data(number)
            except VideoError as error:
                return of_its_frame(error, number)

        self.expect(numbers.tolist())
        return map(file, numbers.tolist())


def index_topic(
    source: ByteSource, name: str | None, number: int | None
) -> tuple[VideoIndex, Pictures]:
    log = Log(source)
    topic = log.topic(name, number)
    places = log.places(topic)
    pictures, steps = Pictures(source, places, topic.schema), np.diff(places.log_time)
    if not pictures.count:
        raise VideoError("no_video_stream", f"the topic {topic.name} has no messages")
    if (steps < 0).any():
        cause = f"log_time goes backwards at message {np.argmax(steps < 0) + 1} of {topic.name}"
        raise VideoError("damaged", f"{cause}, so the frames' order is in doubt")
    flags, setup = np.zeros(pictures.count, np.uint16), b""
    if codec_name := _CODECS.get(contents(pictures[0], topic.schema)[0]):
        first, setup, codec = _opening(pictures, codec_name)
        flags[:first], flags[first] = HIDDEN, KEYFRAME
        if not inspector_for(codec).inspect(pictures.data(first), False) & SHOWN:
            _hide_parameters(pictures, codec, setup, flags)
    else:
        codec, flags[:] = codec_of(pictures.files, pictures.count), STANDS_ALONE
    usual = float(np.median(steps[steps > 0])) / 1e9 if steps.any() else _LONE_FRAME_SECONDS
    tick, place = Fraction(1, 10**9), log.topics.index(topic)
    stream = Stream(LOG, place, codec, tick, usual, tagged_hdr=False, schema=topic.schema)
    survey = Survey(
        stream,
        Packets(places.offset, places.size, places.log_time, places.within, flags, last_duration=0),
        picture_size=(codec.height, codec.width),
        setup=setup,
        inspected=not codec_name,
        sequential_reason=None,
        loss=Loss(pictures.count, "truncated", "the log was cut off") if log.is_cut else None,
    )
    return index_by_timestamp(survey), pictures


def _opening(pictures: Pictures, name: str) -> tuple[int, bytes, CodecParameters]:
    """The first keyframe's message, the headers that any decoder needs, and the codec."""
    decoder = "libdav1d" if name == "av1" else name
    codec = CodecParameters(name, decoder, b"", 0, 0, 0, 0, None, 0, UNSPECIFIED)
    headers = b""
    for first in range(pictures.count):
        inspector, data = inspector_for(codec), pictures.data(first)
        flags = inspector.inspect(headers + data, False)
        if flags & START and flags & SHOWN:
            break
        if inspector.setup and not flags and not headers:  # Parameters, in a message of their own.
            headers = inspector.setup
    else:
        raise VideoError("damaged", f"none of the topic's {pictures.count} messages is a keyframe")
    frame = first_picture(codec, headers + data).frame
    limits.check_pixels(frame.height, frame.width)
    check_order(pictures, inspector, first, first + _OPENING_MESSAGES)
    look = 0, frame.format.name, frame.color_range, frame.colorspace
    codec = CodecParameters(name, decoder, b"", 0, frame.width, frame.height, *look)
    return first, inspector.setup, codec


def _hide_parameters(
    pictures: Pictures, codec: CodecParameters, setup: bytes, flags: NDArray[np.uint16]
) -> None:
    """Reads a topic whose parameters come in messages of their own, as those are no frames."""
    inspector = inspector_for(codec)
    inspector.prime(setup)
    pictures.expect(numbers := np.flatnonzero(flags == 0).tolist())
    for number in numbers:
        with despite_damage():
            if not inspector.inspect(pictures.data(number), False):
                flags[number] = HIDDEN


def check_order(pictures: Pictures, inspector: Inspector, first: int, stop: int) -> None:
    """Refuses B-frames from the keyframe ``first``, which was inspected last, up to ``stop``.

    A damaged message is left to its own frames.
    """
    if not inspector.may_reorder:
        return
    orders = [inspector.order]
    with despite_damage():
        for number in range(first + 1, min(stop, pictures.count)):
            if inspector.inspect(pictures.data(number), False) & SHOWN:
                orders.append(inspector.order)
    if orders != sorted(orders):
        raise VideoError("unsupported_codec", REORDERED)


@contextmanager
def despite_damage() -> Iterator[None]:
    try:
        yield
    except VideoError as error:
        if error.kind not in _OWN_FAULTS:
            raise


def first_picture(codec: CodecParameters, keyframe: bytes) -> PyavPicture:
    decoder = pyav_decoder.open_decoder(Stream(LOG, 0, codec, Fraction(1), 1))
    try:
        pictures = decoder.decode(keyframe, 0, {}, is_key=True) + decoder.finish()
    except DecodeError as error:
        pictures = error.pictures
    if not pictures:
        raise VideoError("damaged", "its first keyframe can't be decoded")
    assert isinstance(pictures[0], PyavPicture)
    return pictures[0]


def of_its_frame(error: VideoError, frame: int) -> VideoError:
    """The error as one frame's. Raises one that is about the whole file."""
    if error.kind not in _OWN_FAULTS:
        raise error
    return VideoError(error.kind, f"frame {frame} is lost: {error.cause}")
