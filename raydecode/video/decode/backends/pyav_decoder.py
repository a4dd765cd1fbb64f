"""PyAV's decoder, on the FFmpeg in its wheel."""

from typing import Any, cast

import av
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.video.codeccontext import VideoCodecContext

from raydecode.errors import VideoError
from raydecode.video.container import demux
from raydecode.video.decode.backends.errors import DecodeError, raise_if_damaged
from raydecode.video.index.model import SideData, Stream
from raydecode.video.picture import Picture, PyavPicture


def ffmpeg_version() -> str:
    return str(av.ffmpeg_version_info)


class _Decoder:
    def __init__(self, context: VideoCodecContext, kind: type[PyavPicture]) -> None:
        self._context, self._kind = context, kind

    def decode(self, data: bytes, number: int, side_data: SideData, is_key: bool) -> list[Picture]:
        # Unlike `av.Packet(data)`, this has the padding that decoders read into.
        packet = av.Packet(len(data))
        packet.update(data)
        packet.pts = number
        packet.is_keyframe = is_key
        for name, value in side_data.items():
            kind = packet_sidedata_type_from_literal(cast(Any, name))
            extra = cast(Any, PacketSideData)(kind, len(value))
            extra.update(value)
            packet.set_sidedata(extra)
        try:
            with demux.capture_log() as log:
                frames = self._context.decode(packet)
        except av.FFmpegError as error:
            raise DecodeError(str(error.strerror)) from None
        return raise_if_damaged(
            [self._kind(frame) for frame in frames], (text for _, _, text in log)
        )

    def finish(self) -> list[Picture]:
        try:
            return [self._kind(frame) for frame in self._context.decode(None)]
        except av.FFmpegError:
            return []  # The engine notices the pictures that are missing.
        finally:
            self._context.flush_buffers()


def open_decoder(stream: Stream, kind: type[PyavPicture] = PyavPicture) -> _Decoder:
    return _Decoder(open_context(stream), kind)


def open_context(stream: Stream) -> VideoCodecContext:
    codec = stream.codec
    try:
        context = cast(VideoCodecContext, av.CodecContext.create(codec.decoder, "r"))
        context.thread_count = 1
        context.extradata = codec.extradata or None
        context.codec_tag = codec.tag.to_bytes(4, "little").decode("latin-1")
        context.bits_per_coded_sample = codec.bits_per_coded_sample
        context.width, context.height = codec.width, codec.height
        if codec.pixel_format:
            context.pix_fmt = codec.pixel_format
        context.color_range, context.colorspace = codec.color_range, codec.color_space
        context.reorder_depth = codec.reorder_depth
        context.open()
    except (av.FFmpegError, ValueError) as error:
        raise VideoError(
            "unsupported_codec", f"PyAV's FFmpeg can't open this {codec.name} stream: {error}"
        ) from None
    return context
