"""Reads a video's container and bitstream headers into a `Survey`."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

import numpy as np
from av.video.stream import VideoStream

from raydecode.errors import VideoError
from raydecode.storage.source import ByteSource, read_ranges
from raydecode.video import container as containers
from raydecode.video import ffmpeg_log, limits, mp4, trust
from raydecode.video.fetch import fetcher_for
from raydecode.video.files import HollowFile, SourceFile
from raydecode.video.index import (
    CUT_OFF,
    DAMAGED,
    HIDDEN,
    KEY,
    NO_TIME,
    OPEN,
    START,
    ZERO_TAIL,
    Loss,
    Packets,
    Stream,
    Survey,
)
from raydecode.video.inspection import Inspection
from raydecode.video.listing import listed_packets
from raydecode.video.scan import scan

# Enough packets to meet a B-frame, if a stream has them.
_OPENING_PACKETS = 18
_KEYFRAMES_TO_TRY = 8


def survey(source: ByteSource, *, inspect_all: bool = False) -> Survey:
    """Survey a video. A large MP4 or MOV is read no further than its header, if that is sound."""
    file = SourceFile(source)
    if mp4.is_mp4(file.peek(0, 8)):
        file = mp4.hollowed(file) or file
    with ffmpeg_log.listening() as log:
        container, video = containers.open_container(file)
        with container:
            stream = containers.describe(container, video)
            inspection = Inspection(stream.codec, file.peek)
            loss = None
            if isinstance(file, HollowFile):
                packets = listed_packets(container, video, file)
                _inspect_listed(packets, inspection, source, inspect_all or source.is_small)
            else:
                packets, loss = scan(container, video, file, log, inspection.see)
            result = _conclude(stream, packets, inspection, loss)
            if containers.has_display_matrix(container):
                result = _oriented(result, video, source)
    return result


def _inspect_listed(
    packets: Packets, inspection: Inspection, source: ByteSource, inspect_all: bool
) -> None:
    """Inspect every packet, or only the opening ones if those and the header give no warning."""

    def inspect_to(stop: int) -> None:
        part = slice(len(inspection.flags), stop)
        offsets, flags = packets.offset[part].tolist(), packets.flags[part].tolist()
        spans = zip(offsets, packets.size[part].tolist(), flags, strict=True)
        blocks = read_ranges(source, [(at, at + size) for at, size, f in spans if not f & CUT_OFF])
        for offset, flag in zip(offsets, flags, strict=True):
            if flag & CUT_OFF:
                inspection.flags.append(0)
                inspection.order.append(inspection.inspector.order)
            else:
                inspection.see(next(blocks), bool(flag & KEY), offset)

    inspector = inspection.inspector
    if not inspect_all and len(packets):
        if inspector.needs_first_packet:
            inspect_to(1)
        opening = packets.pts[:_OPENING_PACKETS]
        if inspector.may_reorder and ((np.diff(opening) > 0).all() or opening.min() < opening[0]):
            inspect_to(_OPENING_PACKETS)
        assumed = _with_flags(packets, inspection)
        # Without a table of keyframes, an MP4 claims that every packet is one.
        all_keys = inspector.may_reorder and packets.having(KEY).all()
        if not (
            all_keys
            or trust.has_inner_edits(assumed)
            or _distrust(assumed, inspection)
            or ((assumed.flags & (KEY | START)) == KEY).any()
        ):
            return
    inspect_to(len(packets))


def _with_flags(packets: Packets, inspection: Inspection) -> Packets:
    """Merge what inspection found. A keyframe not yet seen is taken to be an open start."""
    flags, seen = packets.flags.copy(), len(inspection.flags)
    flags[:seen] |= np.array(inspection.flags, np.uint16)
    flags[seen:][flags[seen:] & KEY != 0] |= START | OPEN
    if seen == len(packets) and packets.having(KEY).all():
        flags[flags & START == 0] &= ~np.uint16(KEY)
    # Starting only where the container agrees keeps plans the same with and without inspection.
    flags[1:][flags[1:] & KEY == 0] &= ~np.uint16(START | OPEN)
    return replace(packets, flags=flags)


def _distrust(packets: Packets, inspection: Inspection) -> str | None:
    inspector = inspection.inspector
    shown = packets.pts[~packets.having(HIDDEN)]
    reason = inspector.distrust or trust.distrust(
        packets, np.array(inspection.order, np.int64), inspector.codec.extradata
    )
    if reason is None and not inspector.may_reorder and (np.diff(shown) < 0).any():
        return "timestamps jump backwards"
    return reason


def _conclude(
    stream: Stream, packets: Packets, inspection: Inspection, loss: Loss | None
) -> Survey:
    if packets.having(HIDDEN).all():
        if loss:
            raise VideoError(loss.kind, loss.cause)
        raise VideoError("no_video_stream", "the video stream has no frames")
    packets = _with_flags(packets, inspection)
    loss = _blame_zero_tails(packets, loss)
    if stream.container == "avi" and (np.diff(inspection.order) > 0).all():
        # AVI has no presentation times, and a stream that reorders nothing needs none.
        packets = replace(packets, pts=np.where(packets.pts == NO_TIME, packets.dts, packets.pts))
    inspector, codec = inspection.inspector, stream.codec
    if inspector.picture_size:
        limits.check_pixels(*inspector.picture_size)
    if codec.width * codec.height > limits.MAX_PIXELS:
        codec = replace(codec, width=0, height=0)
    inspected = len(inspection.flags) == len(packets)
    distrust = loss.cause if loss else _distrust(packets, inspection)
    if codec.name == "h264":
        # Unless the stream declares this, FFmpeg learns it by dropping a frame.
        order = np.array(inspection.order, np.int64) if distrust else packets.pts
        codec = replace(codec, reorder_depth=trust.reorder_depth(order))
    return Survey(
        stream=replace(stream, codec=codec),
        packets=packets,
        picture_size=inspector.picture_size or (codec.height, codec.width),
        setup=inspector.setup,
        inspected=inspected,
        distrust=distrust,
        loss=loss,
    )


def _blame_zero_tails(packets: Packets, loss: Loss | None) -> Loss | None:
    """A blanked block that ruins one packet may begin in the last bytes of the one before."""
    packets.flags[:-1][packets.having(ZERO_TAIL)[:-1] & packets.having(DAMAGED)[1:]] |= DAMAGED
    if loss and loss.packet and packets.flags[loss.packet - 1] & ZERO_TAIL:
        return replace(loss, packet=loss.packet - 1)
    return loss


def _oriented(result: Survey, video: VideoStream, source: ByteSource) -> Survey:
    packets = result.packets
    starts = np.flatnonzero(packets.having(START | KEY) & ~packets.having(CUT_OFF))
    with closing(fetcher_for(source, result)) as fetcher:
        keyframes = (
            result.setup + next(fetcher.read(starts[at : at + 1]))
            for at in range(min(len(starts), _KEYFRAMES_TO_TRY))
        )
        turns, mirrored = containers.orientation(video, keyframes)
    return replace(result, stream=replace(result.stream, quarter_turns=turns, mirrored=mirrored))
