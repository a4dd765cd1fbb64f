"""Chooses the `Converter` of a job, and fits it to each video and clip."""

from dataclasses import replace
from typing import Any

from raydecode.errors import VideoError
from raydecode.options.models import FrameOptions
from raydecode.reader.opener import Video
from raydecode.sizing import PixelBudget
from raydecode.video.color import OtherFormat, ToneMapped
from raydecode.video.convert import Converter, ExactRgb, FastRgb


def converter_for(options: FrameOptions) -> Converter:
    if options.precision == "fast":
        return FastRgb(options.size, interpolation=options.interpolation)
    how: dict[str, Any] = {"interpolation": options.interpolation, "antialias": options.antialias}
    if options.pixel_format != "rgb24":
        return OtherFormat(options.size, "cpu", pixel_format=options.pixel_format, **how)
    return ExactRgb(options.size, options.device, **how)


def fitted(converter: Converter, options: FrameOptions, video: Video) -> Converter:
    """The converter for one video, where an option depends on how a player would show it."""
    if not (options.tone_map or options.square_pixels or options.pixel_format == "rgba"):
        return converter
    look = video.appearance
    if options.pixel_format == "rgba" and look.has_side_alpha:
        raise VideoError(
            "unsupported_codec",
            "the alpha of VP8 and VP9 can't be read; convert the video to FFV1 or ProRes 4444",
        )
    if options.tone_map and look.hdr_transfer and converter.pixel_bytes == 3:
        how: dict[str, Any] = {
            "interpolation": options.interpolation,
            "antialias": options.antialias,
        }
        converter = ToneMapped(converter.size, "cpu", appearance=look, **how)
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
