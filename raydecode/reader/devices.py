"""Chooses a job's decoder, and on a GPU each video's."""

from __future__ import annotations

from dataclasses import replace

from raydecode.options import FrameOptions
from raydecode.stats import Stats
from raydecode.video import backends
from raydecode.video.backends import BackendName
from raydecode.video.demux import SourceFile
from raydecode.video.open_video import OpenVideo

_MOST_KINDS = 4096
_pixel_formats: dict[object, str | None] = {}
"""For each kind of stream that has been met: None if NVDEC can't take it."""


def choose_backend(options: FrameOptions) -> BackendName:
    """Raises `BackendError` unless the decoder and the device work in this process."""
    if options.device == "cpu":
        return backends.choose(options.backend)
    backend = backends.choose("torchcodec")
    from raydecode.video.backends import nvdec_decoder

    nvdec_decoder.self_test()
    return backend


def on_gpu(video: OpenVideo, stats: Stats) -> OpenVideo:
    """The same video decoded by NVDEC; or itself, counted, if only the CPU can."""
    index, survey = video.index, video.index.survey
    try:
        # The sequential path proves each picture by a checksum from the CPU's decoder.
        pixel_format = None if survey.sequential_reason else _pixel_format(video)
    except BaseException:
        video.close()
        raise
    if pixel_format is None:
        stats.cpu_fallbacks += 1
        return video
    # Without these, TorchCodec would quietly fall back to the CPU.
    height, width = survey.picture_size
    codec = replace(survey.stream.codec, pixel_format=pixel_format, height=height, width=width)
    survey = replace(survey, stream=replace(survey.stream, codec=codec))
    return OpenVideo(video.source, "nvdec", stats, replace(index, survey=survey))


def _pixel_format(video: OpenVideo) -> str | None:
    from raydecode.video.backends import nvdec_decoder

    survey = video.index.survey
    # With no extradata, nothing here tells one profile from another.
    kind = (survey.stream.codec, survey.picture_size) if survey.stream.codec.extradata else None
    if kind in _pixel_formats:
        return _pixel_formats[kind]
    file = SourceFile(video.source)
    found = nvdec_decoder.pixel_format_if_supported(file, survey.stream.number)
    file.check()
    if kind and len(_pixel_formats) < _MOST_KINDS:
        _pixel_formats[kind] = found
    return found
