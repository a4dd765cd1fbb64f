"""Chooses the `Converter` of a job, and fits it to each video and clip."""

from dataclasses import replace
from typing import Any

from raydecode.errors import VideoError
from raydecode.options.models import FrameOptions
from raydecode.reader.opener import Video
from raydecode.video.pixels.color import DEPTH
from raydecode.video.pixels.convert import Converter, ExactRgb, FastRgb, OtherFormat
from raydecode.video.pixels.geometry import PixelBudget


def converter_for(options: FrameOptions) -> Converter:
    if options.is_fast:
        as_torchcodec = "backend" not in options.model_fields_set
        return FastRgb(
            options.size, interpolation=options.interpolation, as_torchcodec=as_torchcodec
        )
    how: dict[str, Any] = {"interpolation": options.interpolation, "antialias": options.antialias}
    if options.pixel_format != "rgb24":
        return OtherFormat(options.size, "cpu", pixel_format=options.pixel_format, **how)
    return ExactRgb(options.size, options.device, **how)


def fitted(converter: Converter, options: FrameOptions, video: Video) -> Converter:
    """The converter for one video, where an option depends on how a player would show it."""
    # gray16 and depth are one stored plane, which is right whatever the colours are.
    if options.tone_map and getattr(converter, "pixel_format", None) not in ("gray16", DEPTH):
        converter = converter.tone_mapping(video)
    if not (options.square_pixels or options.pixel_format == "rgba"):
        return converter
    look = video.appearance
    if options.pixel_format == "rgba" and look.has_side_alpha:
        raise VideoError(
            "unsupported_codec",
            "the alpha of VP8 and VP9 can't be read; convert the video to FFV1 or ProRes 4444",
        )
    return (
        replace(converter, pixel_aspect=look.pixel_aspect) if options.square_pixels else converter
    )


def for_clip(converter: Converter, length: int) -> Converter:
    size = converter.size
    return (
        replace(converter, size=size.for_clip(length))
        if isinstance(size, PixelBudget)
        else converter
    )
