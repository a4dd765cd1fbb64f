"""Reads a video's headers, without decoding, and decides whether seeking in it is safe."""

from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from numpy.typing import NDArray

from raydecode.errors import VideoError
from raydecode.storage.source import ByteSource, read_ranges
from raydecode.video import limits
from raydecode.video.bitstream import Inspection
from raydecode.video.container import appearance, demux, mp4
from raydecode.video.container.appearance import Appearance
from raydecode.video.container.demux import HeaderOnlyFile, SourceFile
from raydecode.video.container.fetch import fetcher_for
from raydecode.video.container.mp4 import packets_from_header
from raydecode.video.container.scan import scan
from raydecode.video.index.model import (
    CUT_OFF,
    DAMAGED,
    HIDDEN,
    KEY,
    MAX_REORDER,
    NO_TIME,
    OPEN,
    START,
    ZERO_TAIL,
    Ints,
    Loss,
    Packets,
    Stream,
    Survey,
)
from raydecode.video.picture import TRANSFERS, visible

# Enough packets to include a B-frame, if a stream has them.
_OPENING_PACKETS = 18
_KEYFRAMES_TO_TRY = 8
_STREAMS_TO_TRY = 4
_HEADER_BLOCK = 4 << 10


def probe(source: ByteSource, *, inspect_all: bool = False, stream: int | None = None) -> Survey:
    """Of a large MP4 or MOV only the header is read, unless it is suspect or ``inspect_all``.

    ``stream`` is the number of the one to read, in place of the main one.
    """
    file = SourceFile(source)
    head = file.peek(0, 12)
    if demux.is_mp4(head):
        file = mp4.header_only(file) or file
    try:
        survey, others = _probe_stream(file, stream, inspect_all)
    except VideoError as error:
        if error.kind == "damaged" and demux.is_mp4(head) and mp4.is_encrypted(SourceFile(source)):
            raise demux.encrypted() from None
        raise
    if len(survey.packets) > 1 or stream is not None:
        return survey
    if survey.stream.container in ("mjpeg", "png_pipe"):
        raise demux.still_picture()
    # Only reading a track shows that it is a cover, where the header doesn't count its frames.
    for number in others:
        with suppress(VideoError):
            if len((other := _probe_stream(file, number, inspect_all)[0]).packets) > 1:
                return other
        file.check()
    return survey


def probe_header(source: ByteSource, number: int | None) -> tuple[Survey, Appearance] | None:
    """Counts and measures an ordinary MP4's frames from its header, with no byte of its media.

    None for any other file. The survey lacks what decoding needs, and the appearance its colours.
    """
    whole = SourceFile(source, _HEADER_BLOCK)
    if not (demux.is_mp4(whole.peek(0, 12)) and (file := mp4.header_only(whole))):
        return None
    with demux.capture_log():
        container, video = demux.open_container(file, number)
        with container:
            stream = demux.describe(container, video)
            packets = packets_from_header(container, video, file)
            survey = _build_survey(stream, packets, Inspection(stream.codec, file.peek), None)
            is_odd = survey.sequential_reason or has_inner_edits(survey.packets)
            if (
                is_odd
                or len(packets) < 2
                or packets.having(CUT_OFF).any()
                or not all(survey.picture_size)
            ):
                return None
            crop, _, dolby_only = appearance.requested(container, video)
            turns, look = appearance.from_header(container, video)
            tagged_hdr = video.codec_context.color_trc in TRANSFERS or bool(dolby_only)
    stream = replace(survey.stream, crop=crop, tagged_hdr=tagged_hdr, quarter_turns=turns)
    rows, columns = visible(survey.picture_size, stream)
    return replace(survey, stream=stream, picture_size=(len(rows), len(columns))), look


def _probe_stream(
    file: SourceFile, number: int | None, inspect_all: bool
) -> tuple[Survey, list[int]]:
    """A stream's survey, and the numbers of the next best streams that may be moving."""
    source = file.source
    with demux.capture_log() as log:
        container, video = demux.open_container(file, number)
        with container:
            stream = demux.describe(container, video)
            inspection = Inspection(stream.codec, file.peek)
            loss = None
            if isinstance(file, HeaderOnlyFile):
                packets = packets_from_header(container, video, file)
                _inspect_header_packets(packets, inspection, source, inspect_all or source.is_small)
            else:
                packets, loss = scan(container, video, file, log, inspection.add)
            survey = _build_survey(stream, packets, inspection, loss)
            others = demux.ranked_streams(container)[1:_STREAMS_TO_TRY]
            numbers = [each.index for each in others if each.frames != 1]
            return _as_displayed(survey, container, video, source), numbers


def _inspect_header_packets(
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
                inspection.add(next(blocks), bool(flag & KEY), offset)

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
            or has_inner_edits(assumed)
            or _sequential_reason(assumed, inspection)
            or ((assumed.flags & (KEY | START)) == KEY).any()
        ):
            return
    inspect_to(len(packets))


def _with_flags(packets: Packets, inspection: Inspection) -> Packets:
    """Add the inspection's flags. A keyframe not yet inspected is assumed to be an open start."""
    flags, seen = packets.flags.copy(), len(inspection.flags)
    flags[:seen] |= np.array(inspection.flags, np.uint16)
    flags[seen:][flags[seen:] & KEY != 0] |= START | OPEN
    if seen == len(packets) and packets.having(KEY).all():
        flags[flags & START == 0] &= ~np.uint16(KEY)
    # Starting only where the container agrees keeps plans the same with and without inspection.
    flags[1:][flags[1:] & KEY == 0] &= ~np.uint16(START | OPEN)
    return replace(packets, flags=flags)


def _sequential_reason(packets: Packets, inspection: Inspection) -> str | None:
    inspector = inspection.inspector
    shown = packets.pts[~packets.having(HIDDEN)]
    reason = inspector.sequential_reason or _timestamp_problem(
        packets, np.array(inspection.order, np.int64), inspector.codec.extradata
    )
    if reason is None and not inspector.may_reorder and (np.diff(shown) < 0).any():
        return "timestamps jump backwards"
    return reason


def _build_survey(
    stream: Stream, packets: Packets, inspection: Inspection, loss: Loss | None
) -> Survey:
    if packets.having(HIDDEN).all():
        if loss:
            raise VideoError(loss.kind, loss.cause)
        like = "" if len(packets) else ": the file is only a header, like an initialization segment"
        raise VideoError("no_video_stream", f"the video stream has no frames{like}")
    packets = _with_flags(packets, inspection)
    loss = _mark_zero_tails(packets, loss)
    inspector, codec = inspection.inspector, stream.codec
    if stream.container == "avi" and _needs_no_pts(packets, inspection):
        packets = replace(packets, pts=np.where(packets.pts == NO_TIME, packets.dts, packets.pts))
    if inspector.picture_size:
        limits.check_pixels(*inspector.picture_size)
    if codec.width * codec.height > limits.MAX_PIXELS:
        codec = replace(codec, width=0, height=0)
    inspected = len(inspection.flags) == len(packets)
    sequential_reason = loss.cause if loss else _sequential_reason(packets, inspection)
    if codec.name == "h264":
        # Unless the stream declares this, FFmpeg learns it by dropping a frame.
        order = np.array(inspection.order, np.int64) if sequential_reason else packets.pts
        codec = replace(codec, reorder_depth=reorder_depth(order))
    return Survey(
        stream=replace(stream, codec=codec, left_crops=tuple(sorted(inspector.left_crops))),
        packets=packets,
        picture_size=inspector.picture_size or (codec.height, codec.width),
        setup=inspector.setup,
        inspected=inspected,
        sequential_reason=sequential_reason,
        loss=loss,
    )


def _needs_no_pts(packets: Packets, inspection: Inspection) -> bool:
    """AVI has no presentation times, and a stream that reorders nothing needs none.

    But if it may reorder, the decoder's delay says which frame a gap in time follows.
    """
    has_gaps = inspection.inspector.may_reorder and np.diff(packets.dts, 2).any()
    return bool((np.diff(inspection.order) > 0).all() and not has_gaps)


def _mark_zero_tails(packets: Packets, loss: Loss | None) -> Loss | None:
    """A zeroed block that damages one packet may begin in the last bytes of the one before."""
    packets.flags[:-1][packets.having(ZERO_TAIL)[:-1] & packets.having(DAMAGED)[1:]] |= DAMAGED
    if loss and loss.packet and packets.flags[loss.packet - 1] & ZERO_TAIL:
        return replace(loss, packet=loss.packet - 1)
    return loss


def _as_displayed(
    survey: Survey, container: InputContainer, video: VideoStream, source: ByteSource
) -> Survey:
    """Add the crop, HDR and the orientation. A keyframe is decoded for what no header tells."""
    crop, has_matrix, dolby_only = appearance.requested(container, video)
    tagged_hdr = video.codec_context.color_trc in TRANSFERS or bool(dolby_only)
    stream, size = replace(survey.stream, crop=crop, tagged_hdr=tagged_hdr), survey.picture_size
    if has_matrix or not (all(size) or survey.sequential_reason):
        packets = survey.packets
        starts = np.flatnonzero(packets.having(START | KEY) & ~packets.having(CUT_OFF))
        with closing(fetcher_for(source, survey)) as fetcher:
            keyframes = (
                survey.setup + next(fetcher.read(starts[at : at + 1]))
                for at in range(min(len(starts), _KEYFRAMES_TO_TRY))
            )
            frame = appearance.first_picture(video, keyframes)
        if frame is not None:
            turns, mirrored = appearance.orientation(frame)
            stream = replace(stream, quarter_turns=turns, mirrored=mirrored)
            size = size if all(size) else (frame.height, frame.width)
            limits.check_pixels(*size)
    rows, columns = visible(size, stream)
    # Counting finds the size, or else why no picture decodes.
    reason = survey.sequential_reason or (None if all(size) else "no header gives the size")
    return replace(
        survey, stream=stream, picture_size=(len(rows), len(columns)), sequential_reason=reason
    )


def _timestamp_problem(packets: Packets, order: Ints, extradata: bytes) -> str | None:
    """Why sorting by timestamp may not number the frames as a decoder does, or None.

    ``order`` is the bitstream's own order for the packets that were inspected, the first ones.
    """
    shown = ~packets.having(HIDDEN)
    pts = packets.pts[shown]
    if packets.pts[0] == NO_TIME or (pts == NO_TIME).any():
        return "some packets have no timestamp"
    if packets.checksum is not None and packets.having(DAMAGED).any():
        # Such packets are told apart by their start codes, which the damage may have wiped out.
        return "a damaged packet may hide others"
    if not packets.flags[0] & (START | DAMAGED | CUT_OFF):
        return "the first packet is no keyframe"
    if len(pts) and pts.min() < packets.pts[0]:
        return "frames are timed before the first keyframe"
    if not np.diff(np.sort(pts)).all():
        return "two frames have the same timestamp"
    if (np.diff(packets.pts[packets.having(START) & shown]) < 0).any():
        return "timestamps jump backwards"
    for number, extra in packets.side_data.items():
        if extra != {"new_extradata": extradata}:
            return f"new codec parameters arrive at packet {number}"
    intact = ~packets.having(DAMAGED | CUT_OFF)[: len(order)]
    known = np.flatnonzero(shown[: len(order)] & intact)
    # Damage may hide a reset of the count, so only compare within each undamaged stretch.
    damage = np.cumsum(packets.having(DAMAGED))[: len(order)]
    stretch = damage[known]
    by_time = np.lexsort((packets.pts[known], stretch))
    if ((np.diff(order[known][by_time]) <= 0) & (np.diff(stretch[by_time]) == 0)).any():
        return "timestamps are not in the order that the pictures are shown"
    # A hidden picture has no frame's time, but its timestamp tells plans whether it is leading.
    start = _own_starts(packets)[: len(order)]
    disagrees = stamped_before_their_start(packets)[: len(order)] != (order < order[start])
    if (disagrees & intact & intact[start] & (damage == damage[start])).any():
        return "the timestamps of hidden pictures are not in the bitstream's order"
    if has_inner_edits(packets) and packets.having(OPEN).any():
        return "an edit list joins parts at open keyframes"
    return None


def _own_starts(packets: Packets) -> Ints:
    """For each packet, the last start up to it in the file."""
    return np.maximum.accumulate(np.where(packets.having(START), np.arange(len(packets)), 0))


def stamped_before_their_start(packets: Packets) -> NDArray[np.bool_]:
    """Which packets plans take for leading pictures."""
    return packets.pts < packets.pts[_own_starts(packets)]


def has_inner_edits(packets: Packets) -> bool:
    """Whether an edit list jumps between two shown frames."""
    shown = np.flatnonzero(~packets.having(HIDDEN))
    if not len(shown):
        return False
    starts = np.flatnonzero(packets.having(START))
    starts = starts[(starts > shown[0]) & (starts <= shown[-1])]
    around = packets.flags[starts] | packets.flags[starts - 1]
    return bool((around & HIDDEN).any() or (np.diff(packets.offset) < 0).any())


def reorder_depth(order: Ints) -> int:
    """The most pictures that are decoded before one picture and shown after it."""
    later = np.zeros(len(order), np.int64)
    for back in range(1, min(2 * MAX_REORDER, len(order))):
        later[back:] += order[:-back] > order[back:]
    return min(int(later.max(initial=0)), MAX_REORDER)
