"""The `plan` job: estimates what `extract` would give, read and write, from a sample of videos."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydecode.errors import VideoError
from raydecode.jobs.extract import extraction_spec
from raydecode.manifest import Manifest
from raydecode.manifest.table_videos import TableReader
from raydecode.options.models import DEFAULT_PROXY_SIZE, ExtractOptions
from raydecode.reader import budget
from raydecode.reader.columns.base import PixelColumn
from raydecode.reader.converters import fitted, for_clip
from raydecode.reader.opener import Opener, Video
from raydecode.reader.samples import Requests, Samples, Selection, requests_of
from raydecode.reader.spec import JobSpec, manifest_of
from raydecode.reader.stages.clips import for_manifest
from raydecode.reader.stages.framing import Framing
from raydecode.reader.stages.scenes import select_spans
from raydecode.reader.stages.select import select
from raydecode.runtime.buckets import video_hashes
from raydecode.runtime.guard import CrashGuard, Protection
from raydecode.sampling import Scenes
from raydecode.stats import take_counts
from raydecode.storage.urls import is_local
from raydecode.stores.proxies.forecast import forecast, size_for, what_rules_out
from raydecode.stores.proxies.video import ProxyVideo
from raydecode.video import mp4_clip
from raydecode.video.decode.open_video import OpenVideo
from raydecode.video.index.model import Ints
from raydecode.video.pixels import convert, hdr
from raydecode.video.pixels.color import LAYOUTS, pixels_of

_BY_ROW = ("samples", "frames", "errors", "bytes_written")
_BY_VIDEO = ("packets", "video_bytes", "bytes_read")
_VIDEOS_PER_PROCESS = 16
_REMOTE_PROCESSES = 8
_MOST_ROWS = 500_000
_CLIP_FRAMES = 48


@dataclass(frozen=True)
class Estimate:
    """The result of `plan`. If not every video was examined, the counts are scaled up.

    ``errors`` are those that show without decoding.
    """

    rows: int
    videos: int
    videos_examined: int
    samples: int
    frames: int
    errors: int
    first_error: str | None
    packets: int
    video_bytes: int
    bytes_read: int
    bytes_written: int
    before_transform: bool = False
    """There is a transform, which `plan` doesn't run: ``bytes_written`` is of its input."""
    proxy_bytes: int | None = None
    proxy_seconds: float | None = None
    """Roughly what proxies would take, in bytes and on one core. None if the job can't use any."""
    proxy_epochs: int | None = None
    """After how many epochs of this job they would have paid for that. None if never."""
    before_pixels: bool = False
    """`Scenes` and ``drop`` go by pixels, which `plan` doesn't look at: here each row is one scene,
    and nothing is dropped."""
    proxy_size: int | None = None
    """The ``size`` to build proxies at for this job, which the figures above are for."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def run_plan(source: object, options: ExtractOptions, max_videos: int) -> Estimate:
    manifest = manifest_of(source, options)
    options = for_manifest(options, manifest)
    spec = extraction_spec(options, manifest)
    rows, videos = _some_videos(manifest, spec, max_videos)
    wanted = [
        (column, each)
        for column in spec.pixel_columns
        for each in requests_of(rows, column.camera or 0)
    ]
    remote = not all(is_local(requests.video.uri) for _, requests in wanted)
    most = _REMOTE_PROCESSES if remote else os.cpu_count() or 1
    count = max(1, min(most, len(wanted) // _VIDEOS_PER_PROCESS))
    with ThreadPoolExecutor(count) as threads:
        groups = (wanted[at::count] for at in range(count))
        found = list(threads.map(partial(_examine, spec, options), groups))
    sums: Counter[str] = sum((counts for counts, _ in found), Counter())
    if spec.has_cameras:
        sums["samples"] //= len(spec.pixel_columns)
    examined = len(set(_hashes(rows, spec).tolist()))
    proxies: dict[str, Any] = {}
    if sums["proxy_bytes"]:
        built, saved = sums["proxy_seconds"], sums["source_seconds"] - sums["by_proxy_seconds"]
        proxies = {
            "proxy_size": _proxy_size(options),
            "proxy_bytes": round(sums["proxy_bytes"] * videos / examined),
            "proxy_seconds": built * videos / examined,
            "proxy_epochs": math.ceil(built / saved) if saved > 0 else None,
        }
    return Estimate(
        **proxies,
        rows=manifest.num_rows,
        videos=videos,
        videos_examined=examined,
        before_transform=options.transform is not None,
        before_pixels=bool(options.drop or getattr(options.sample, "threshold", None)),
        first_error=next((error for _, error in found if error), None),
        **{name: round(sums[name] * manifest.num_rows / len(rows)) for name in _BY_ROW},
        **{name: round(sums[name] * videos / examined) for name in _BY_VIDEO},
    )


def _proxy_size(options: ExtractOptions) -> int | None:
    """None if the job has proxies, or can use none."""
    if options.proxies or what_rules_out(options) or not options.may_use_proxies:
        return None
    return options.shorter_side and max(size_for(options), DEFAULT_PROXY_SIZE)


def _some_videos(manifest: Manifest, spec: JobSpec, count: int) -> tuple[pa.Table, int]:
    """All the rows of the videos with the lowest hashes, and how many videos there are.

    Videos with very many rows are fewer than ``count``.
    """
    seen: list[Any] = []
    rows, hashes = None, np.empty(0, np.uint64)
    lowest = np.empty(0, np.uint64)
    for table in (table for shard in manifest.select(()).shards for table in shard.read()):
        seen.append(np.unique(_hashes(table, spec)))
        hashes = np.append(hashes, own := video_hashes(table, in_runs=False))
        lowest = np.union1d(lowest, own)[:count]
        while np.count_nonzero(hashes <= lowest[-1]) > _MOST_ROWS and len(lowest) > 1:
            lowest = lowest[: (count := len(lowest) // 2)]
        held = np.flatnonzero(hashes <= lowest[-1])[:_MOST_ROWS]
        rows = pa.concat_tables([table] if rows is None else [rows, table]).take(held)
        hashes = hashes[held]
    return rows, len(np.unique(np.concatenate(seen)))


def _hashes(rows: pa.Table, spec: JobSpec) -> Any:
    return np.concatenate(
        [video_hashes(rows, each.camera or 0, in_runs=False) for each in spec.pixel_columns]
    )


def _examine(
    spec: JobSpec, options: ExtractOptions, videos: Sequence[tuple[PixelColumn, Requests]]
) -> tuple[Counter[str], str | None]:
    sums: Counter[str] = Counter()
    first_error = None
    protection = Protection.NONE if options.num_actors == 0 else Protection.ISOLATED
    with closing(CrashGuard(partial(_Examiner, spec, options), options.hang_timeout)) as guard:
        results = guard.one_result_each(protection, videos)
        for (_, requests), result in zip(videos, results, strict=True):
            if isinstance(result, VideoError):
                result = {"errors": len(requests.row)}, str(result.of(requests.video))
            sums.update(result[0])
            first_error = first_error or result[1]
    return sums, first_error


class _Examiner:
    def __init__(self, spec: JobSpec, options: ExtractOptions) -> None:
        self._spec = spec
        self._options = options
        # The back ends count the same frames, and this one loads at once.
        self._opener = Opener(options.model_copy(update={"device": "cpu"}), "pyav", spec.storage)
        self.stats, self.close = self._opener.stats, self._opener.close
        self._tables = TableReader(spec.table_videos) if spec.table_videos else None

    def __call__(self, videos: Sequence[tuple[PixelColumn, Requests]]) -> Iterator[Iterator[Any]]:
        return (self._examine(*video) for video in videos)

    def _examine(self, column: PixelColumn, requests: Requests) -> Iterator[tuple[Any, str | None]]:
        if requests.problem:
            raise VideoError("invalid_row", requests.problem)
        take_counts(self.stats)
        with closing(
            self._opener.take(requests.video, requests.size, tables=self._tables)
        ) as video:
            if isinstance(scenes := self._options.sample, Scenes):
                chosen, needed = _as_one_scene_each(scenes, requests, video)
            else:
                chosen, needed = select(self._spec, column, requests, video, 0), None
            options = self._options
            if isinstance(video, ProxyVideo):  # What it decodes depends on the crops.
                converter = for_clip(
                    fitted(column.converter, options, video), chosen.samples.frames.shape[1]
                )
                Framing(options, converter, requests, chosen.samples, 0).prepare(video)
            lost = video.lost(chosen.samples.frames)
            is_lost = np.isin(chosen.samples.frames, list(lost)).any(axis=1)
            samples = chosen.samples[np.flatnonzero(~is_lost)]
            is_own = np.arange(samples.frames.shape[1]) < samples.length[:, None]
            frames, source = samples.frames[is_own], video.source
            is_read_whole = source.is_small and isinstance(video, OpenVideo)
            cost, opening = video.cost(frames if needed is None else needed), self.stats.bytes_read
            counts: dict[str, float] = {
                "samples": len(samples),
                "frames": len(frames),
                "errors": sum(failure.count for failure in chosen.failures)
                + len(chosen.samples)
                - len(samples),
                "packets": cost.packets,
                "video_bytes": source.size,
                "bytes_read": source.size if is_read_whole else opening + cost.bytes,
                "bytes_written": len(frames) and round(self._bytes(column, video, samples, frames)),
            }
            if (size := _proxy_size(options)) and not self._tables:
                counts |= forecast(video.index, frames, size, options.random_resized_crop)._asdict()
        errors = [*(failure.error for failure in chosen.failures), *lost.values()]
        yield counts, str(errors[0].of(requests.video)) if errors else None

    def _bytes(self, column: PixelColumn, video: Video, samples: Samples, frames: Ints) -> float:
        """Of the stored samples. Where they are compressed, a few frames stand for all."""
        options, survey, encoder = self._options, video.index.survey, column.encoder
        converter = for_clip(fitted(column.converter, options, video), int(samples.length[0]))
        shape = converter.output_shape(survey.picture_size, survey.stream)
        if options.crop and not options.random_resized_crop:
            convert.check_crop(shape, options.crop)
        height, width = options.crop or shape
        is_streamed = options.encoding == "mp4" and not options.transform
        if not (is_streamed or (column.is_variable and isinstance(options.sample, Scenes))):
            count = int(samples.length.min())
            budget.check_frames(options, count, (height, width), converter.pixel_bytes)
        sound = 0.0
        if options.audio:
            spans = np.diff(
                samples.span if np.isfinite(samples.span).all() else samples.times[:, [0, -1]]
            )
            in_mp4 = mp4_clip.AAC_BYTES if options.encoding == "mp4" else 0
            as_samples = 0 if in_mp4 and not options.raw_audio else 4 * options.audio
            sound = (in_mp4 + as_samples) * options.audio_channels * float(spans.sum())
        if not encoder or encoder.encoding in ("tensor", "raw"):
            return sound + len(frames) * converter.pixel_bytes * height * width
        from PIL import Image

        keys = video.index.keyframes
        middle = keys[keys <= frames[len(frames) // 2]][-1:]
        tried = middle if len(middle) else frames[:1]
        if encoder.encoding == "mp4":
            tried = samples.frames[
                len(samples) // 2, : min(samples.length[len(samples) // 2], _CLIP_FRAMES)
            ]
        images = []
        for _, picture in video.decode(tried):
            if isinstance(picture, VideoError):
                return 0
            look = converter.tone_maps and hdr.hdr_appearance(picture, survey.stream, video)
            if encoder.pixel_format != "rgb24":
                pixels = pixels_of(picture, LAYOUTS[encoder.pixel_format])
            elif look:
                pixels = hdr.tone_mapped(pixels_of(picture, LAYOUTS["rgb48"]), look)
            else:
                pixels = picture.to_rgb()
            image = Image.fromarray(
                np.ascontiguousarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
            )
            images.append(
                np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
            )
        if encoder.encoding == "mp4":
            clip = mp4_clip.encoded(images, mp4_clip.Playback(video.timeline.fps), encoder.quality)
            return sound + len(frames) * clip.nbytes / len(images)
        return sound + len(frames) * len(encoder.compressed(images[0]))


def _as_one_scene_each(sampler: Scenes, requests: Requests, video: Video) -> tuple[Selection, Ints]:
    """The samples if no row had a cut, and all the frames that are decoded."""
    chosen, spans, needed = select_spans(requests, video)
    parts = []
    for at, span in spans.items():
        whole = np.arange(span.num_frames) + span.first_frame
        count = (
            math.ceil((span.end - span.times[0]) / sampler.max_seconds)
            if sampler.max_seconds
            else 1
        )
        for scene in np.array_split(whole, min(count, len(whole))):
            if sampler.frames:
                scene = scene[
                    (2 * np.arange(sampler.frames) + 1) * len(scene) // (2 * sampler.frames)
                ]
            frames = scene[None] if sampler.clip_length else scene[:, None]
            rows, times = np.full(len(frames), requests.row[at]), video.index.times[frames]
            parts.append(Samples.of(rows, np.arange(len(frames)), frames, times, frames < 0))
    return Selection(Samples.join(parts, 1), chosen.failures), needed
