"""The catalog's columns, and how they are found for one video."""

from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.errors import VideoError
from raydecode.manifest.rows import BARS, IMAGE_FPS, STORED_BYTES, STREAM_INDEX
from raydecode.options.models import CatalogOptions
from raydecode.reader.opener import frame_source
from raydecode.stats import Stats
from raydecode.storage import Storage, VideoRef
from raydecode.storage.zip_member import unzipped
from raydecode.video.container.appearance import Appearance
from raydecode.video.container.probe import probe_header
from raydecode.video.decode.backends import BackendName
from raydecode.video.decode.source import FrameSource
from raydecode.video.index.model import FRAME_FILES, VideoIndex, index_by_timestamp
from raydecode.video.index.timeline import Timeline
from raydecode.video.pixels import hdr
from raydecode.video.pixels.images import upright_shape
from raydecode.video.pixels.spec import PixelSpec

FACTS = pa.schema(
    {
        "video_width": pa.int32(),
        "video_height": pa.int32(),
        "video_frames": pa.int64(),
        "video_fps": pa.float64(),
        "video_duration": pa.float64(),
        "video_jitter": pa.float64(),
        "video_codec": pa.string(),
        "video_has_audio": pa.bool_(),
        "video_hdr": pa.bool_(),
        "video_pixel_aspect": pa.float64(),
        STORED_BYTES: pa.int64(),
        STREAM_INDEX: pa.int32(),
        IMAGE_FPS: pa.float64(),
        "video_error": pa.string(),
    }
)
BOX = pa.field(BARS, pa.list_(pa.int32()))

_HEAD_BYTES = 16 << 10
_FRAMES_SEEN, _LEAST_KEYFRAMES = 8, 3
_BLACK = 16
"""A line is part of a bar if its mean level is under this in every frame that is seen."""


def facts_of(
    video: VideoRef, storage: Storage, options: CatalogOptions, backend: BackendName, stats: Stats
) -> dict[str, Any]:
    """A video's values for the catalog."""
    if not options.bars:
        return _described(*_indexed(video, storage, options, backend, stats), options)
    source = storage.open(video, stats)
    with closing(frame_source(video, source, options, backend, stats)) as opened:
        box = _inside_bars(opened)
        return _described(opened.index, opened.appearance, source.size, options) | {BOX.name: box}


def timeline_of(
    video: VideoRef, storage: Storage, options: CatalogOptions, backend: BackendName
) -> Timeline:
    """The time of each of a video's frames, which a catalog doesn't hold."""
    return _timeline(_indexed(video, storage, options, backend, Stats())[0])


def _indexed(
    video: VideoRef, storage: Storage, options: CatalogOptions, backend: BackendName, stats: Stats
) -> tuple[VideoIndex, Appearance, int]:
    """Its index, appearance and stored bytes. Of an ordinary MP4, only the header is read."""
    with closing(unzipped(video, storage.open(video, stats, head_bytes=_HEAD_BYTES))) as source:
        found = probe_header(source, options.stream_index)
    if found and not hdr.seems_hdr(found[0]):
        return index_by_timestamp(found[0]), found[1], source.stored.size
    source = storage.open(video, stats)
    with closing(frame_source(video, source, options, backend, stats)) as opened:
        return opened.index, opened.appearance, source.size


def _timeline(index: VideoIndex) -> Timeline:
    return Timeline(index.times, index.keyframes, 0, index.duration)


def _described(
    index: VideoIndex, look: Appearance, stored_bytes: int, options: CatalogOptions
) -> dict[str, Any]:
    stream, timeline = index.survey.stream, _timeline(index)
    height, width = upright_shape(index.survey.picture_size, stream)
    return {
        "video_width": width,
        "video_height": height,
        "video_frames": index.num_frames,
        "video_fps": timeline.fps,
        "video_duration": index.duration,
        "video_jitter": timeline.jitter,
        "video_codec": stream.codec.name,
        "video_has_audio": any(each.type == "audio" for each in look.streams),
        "video_hdr": look.is_hdr,
        "video_pixel_aspect": look.pixel_aspect ** (-1 if stream.quarter_turns % 2 else 1),
        STORED_BYTES: stored_bytes,
        STREAM_INDEX: options.stream_index,
        IMAGE_FPS: options.image_fps if stream.container == FRAME_FILES else None,
    }


def _inside_bars(video: FrameSource) -> list[int]:
    """The box around all that is lit in frames from all over the video. If nothing is, all."""
    keyframes, count = video.index.keyframes, video.index.num_frames
    choices = keyframes if len(keyframes) >= _LEAST_KEYFRAMES else np.arange(count)
    chosen = np.unique(choices[np.linspace(0, len(choices) - 1, _FRAMES_SEEN).astype(np.int64)])
    height, width = shape = upright_shape(video.index.survey.picture_size, video.stream)
    rows, columns = np.zeros(height, bool), np.zeros(width, bool)
    for _, frame in video.frames(chosen, PixelSpec()):
        if not isinstance(frame, VideoError) and frame.shape == shape:
            image = np.asarray(frame.image)
            rows |= image.mean(axis=1).max(axis=1) >= _BLACK
            columns |= image.mean(axis=0).max(axis=1) >= _BLACK
    down, across = (np.flatnonzero(lit if lit.any() else ~lit) for lit in (rows, columns))
    return [int(across[0]), int(down[0]), int(across[-1]) + 1, int(down[-1]) + 1]
