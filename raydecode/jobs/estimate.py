"""The `plan` job: estimates what `extract` would give, read and write, from a sample of videos."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydecode.errors import VideoError
from raydecode.jobs.extract import extraction_spec, for_manifest
from raydecode.manifest import Manifest
from raydecode.manifest.table_videos import TableReader
from raydecode.options.models import DEFAULT_PROXY_SIZE, ExtractOptions
from raydecode.output.as_manifest import manifest_of
from raydecode.reader import budget
from raydecode.reader.cameras import nearest_to
from raydecode.reader.columns.base import PixelColumn
from raydecode.reader.opener import Opener
from raydecode.reader.requests import Requests, WorkUnit, requests_of
from raydecode.reader.samples import CameraRequests, Samples
from raydecode.reader.spec import JobSpec
from raydecode.reader.stages.clips import encodes_at_once
from raydecode.reader.stages.encode import encoded
from raydecode.reader.stages.framing import Framing
from raydecode.reader.stages.scenes import frames_in
from raydecode.reader.stages.select import open_spans, selection_of
from raydecode.reader.stages.stage import Reading, VideoReading
from raydecode.runtime.buckets import video_hashes
from raydecode.runtime.guard import CrashGuard, Protection
from raydecode.sampling import Scenes
from raydecode.stats import take_counts
from raydecode.storage.urls import is_local
from raydecode.stores.proxies.forecast import forecast, size_for, what_rules_out
from raydecode.video import mp4_clip
from raydecode.video.decode.open_video import OpenVideo
from raydecode.video.index.model import Ints
from raydecode.video.index.timeline import Timeline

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


Videos = Sequence[tuple[PixelColumn, Requests]]


class _Finding(NamedTuple):
    """What one video would give, read and write."""

    counts: dict[str, float]
    error: str | None = None
    samples: Samples = Samples.join([], 1)
    """Those that don't fail. Only a job with several cameras keeps them."""
    origin: int = -1
    """See `VideoIndex.origin`."""


def run_plan(source: object, options: ExtractOptions, max_videos: int) -> Estimate:
    manifest = manifest_of(source, options)
    options = for_manifest(options, manifest)
    spec = extraction_spec(options, manifest)
    rows, videos = _some_videos(manifest, spec, max_videos)
    examine = partial(_examine_all, spec, options, WorkUnit(rows.select(_needed_columns(spec))))
    columns = spec.pixel_columns
    if spec.has_cameras and not spec.has_steps:
        found = _of_aligned_cameras(examine, columns, rows)
    else:
        found = examine([(c, each) for c in columns for each in requests_of(rows, c.camera or 0)])
    sums: Counter[str] = Counter()
    for each in found:
        sums.update(each.counts)
    sums["samples"] //= len(columns)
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
        first_error=next((each.error for each in found if each.error), None),
        **{name: round(sums[name] * manifest.num_rows / len(rows)) for name in _BY_ROW},
        **{name: round(sums[name] * videos / examined) for name in _BY_VIDEO},
    )


def _needed_columns(spec: JobSpec) -> list[str]:
    return [*spec.options.geometry_columns, *spec.checked_columns]


def _proxy_size(options: ExtractOptions) -> int | None:
    """None if the job has proxies, or can use none."""
    if options.proxies or what_rules_out(options):
        return None
    return options.shorter_side and max(size_for(options), DEFAULT_PROXY_SIZE)


def _some_videos(manifest: Manifest, spec: JobSpec, count: int) -> tuple[pa.Table, int]:
    """All the rows of the videos with the lowest hashes, and how many videos there are.

    Videos with very many rows are fewer than ``count``.
    """
    seen: list[Any] = []
    rows, hashes = None, np.empty(0, np.uint64)
    lowest = np.empty(0, np.uint64)
    for table in (
        table for shard in manifest.select(_needed_columns(spec)).shards for table in shard.read()
    ):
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


def _of_aligned_cameras(
    examine: Callable[[Videos], list[_Finding]], columns: Sequence[PixelColumn], rows: pa.Table
) -> list[_Finding]:
    """The first camera chooses the samples, and each later one is asked for those that are left."""
    found = examine([(columns[0], each) for each in requests_of(rows)])
    samples = Samples.join([each.samples for each in found], columns[0].frames)
    origins = np.repeat([each.origin for each in found], [len(each.samples) for each in found])
    for camera, column in enumerate(columns[1:], 1):
        videos = nearest_to(samples, origins, rows, camera, requests_of(rows, camera))
        found += (own := examine([(column, each) for each in videos]))
        left = Samples.join([each.samples for each in own], column.frames)
        is_left = np.isin(samples.row << 32 | samples.index, left.row << 32 | left.index)
        samples, origins = samples[is_left], origins[is_left]
    # Nothing is stored of a sample that a later camera fails.
    share = len(samples) * len(columns) / max(sum(len(each.samples) for each in found), 1)
    totals = {"samples": len(samples), "frames": int(samples.length.sum())}
    for each in found:
        each.counts.update(dict.fromkeys(totals, 0))
        each.counts["bytes_written"] = share * each.counts.get("bytes_written", 0)
    return [*found, _Finding({name: total * len(columns) for name, total in totals.items()})]


def _examine_all(
    spec: JobSpec, options: ExtractOptions, unit: WorkUnit, videos: Videos
) -> list[_Finding]:
    """Shares the videos out among some processes."""
    remote = not all(is_local(requests.video.uri) for _, requests in videos)
    most = _REMOTE_PROCESSES if remote else os.cpu_count() or 1
    count = max(1, min(most, len(videos) // _VIDEOS_PER_PROCESS))
    with ThreadPoolExecutor(count) as threads:
        groups = (videos[at::count] for at in range(count))
        return [*chain.from_iterable(threads.map(partial(_examine, spec, options, unit), groups))]


def _examine(
    spec: JobSpec, options: ExtractOptions, unit: WorkUnit, videos: Videos
) -> list[_Finding]:
    def failed(requests: Requests, error: VideoError) -> _Finding:
        given = requests.given if isinstance(requests, CameraRequests) else None
        return _Finding({"errors": len(given or requests.row)}, str(error.of(requests.video)))

    protection = Protection.NONE if options.num_actors == 0 else Protection.ISOLATED
    make = partial(_Examiner, spec, options, unit)
    with closing(CrashGuard(make, options.hang_timeout)) as guard:
        results = zip(videos, guard.one_result_each(protection, videos), strict=True)
        return [
            failed(requests, result) if isinstance(result, VideoError) else result
            for (_, requests), result in results
        ]


class _Examiner:
    def __init__(self, spec: JobSpec, options: ExtractOptions, unit: WorkUnit) -> None:
        self._spec, self._unit = spec, unit
        self._options = options
        # The back ends count the same frames, and this one loads at once.
        self._opener = Opener(options.model_copy(update={"device": "cpu"}), "pyav", spec.storage)
        self.stats, self.close = self._opener.stats, self._opener.close
        self._tables = TableReader(spec.table_videos) if spec.table_videos else None

    def __call__(self, videos: Videos) -> Iterator[Iterator[_Finding]]:
        return (self._examine(*video) for video in videos)

    def _examine(self, column: PixelColumn, requests: Requests) -> Iterator[_Finding]:
        if requests.problem:
            raise VideoError("invalid_row", requests.problem)
        take_counts(self.stats)
        with closing(
            self._opener.take(requests.video, requests.size, tables=self._tables)
        ) as video:
            options, needed = self._options, None
            video.find_keyframes()
            reading = Reading(self._spec, self._unit, column, self.stats)
            chosen = selection_of(reading := reading.of(requests, video))
            if isinstance(options.sample, Scenes):
                spans = open_spans(chosen, reading)
                needed = frames_in(spans.values(), video.timeline)
                scenes = _as_one_scene_each(options.sample, spans)
                chosen = replace(chosen, samples=scenes.in_views(options.views))
            lost = video.lost(chosen.samples.frames)
            is_lost = np.isin(chosen.samples.frames, list(lost)).any(axis=1)
            misfits = _misfits(reading, chosen.samples)
            samples = chosen.samples[~(is_lost | np.isin(chosen.samples.row, list(misfits)))]
            is_own = np.arange(samples.frames.shape[1]) < samples.length[:, None]
            frames, source = samples.frames[is_own], video.source.stored
            is_read_whole = source.is_small and isinstance(video, OpenVideo)
            length = int(samples.length[0]) if len(samples) else 1
            framing = Framing(reading, samples, column.pixels.for_clip(length))
            cost, opening = (
                framing.cost(frames if needed is None else needed),
                self.stats.bytes_read,
            )
            counts: dict[str, float] = {
                "samples": len(samples),
                "frames": len(frames),
                "errors": sum(failure.count for failure in chosen.failures)
                + len(chosen.samples)
                - len(samples),
                "packets": cost.packets,
                "video_bytes": source.size,
                "bytes_read": source.size if is_read_whole else opening + cost.bytes,
                "bytes_written": len(frames) and round(_stored_bytes(framing, frames)),
            }
            if (size := _proxy_size(options)) and not self._tables:
                counts |= forecast(video.index, frames, size, options.random_resized_crop)._asdict()
        errors = [
            *(failure.error for failure in chosen.failures),
            *lost.values(),
            *misfits.values(),
        ]
        finding = _Finding(counts, str(errors[0].of(requests.video)) if errors else None)
        if self._spec.has_cameras:
            finding = finding._replace(samples=samples, origin=video.index.origin)
        yield finding


def _one_of_each_box(reading: VideoReading, samples: Samples) -> list[int]:
    """The position of each row's first sample, if rows have boxes."""
    firsts = np.unique(samples.row, return_index=True)[1]
    return firsts.tolist() if reading.options.box_column else []


def _misfits(reading: VideoReading, samples: Samples) -> dict[int, VideoError]:
    """By row, why its box can't be cut out."""
    framing, errors = Framing(reading, samples, reading.column.pixels), {}
    for at in _one_of_each_box(reading, samples):
        try:
            framing.placement(at)
        except VideoError as error:
            errors[int(samples.row[at])] = error
    return errors


def _stored_bytes(framing: Framing, frames: Ints) -> float:
    """The bytes of the samples as they would be stored, with their sound."""
    reading, samples, pixel_bytes = framing.reading, framing.samples, framing.pixels.layout.nbytes
    options, column = reading.options, reading.column
    shapes = [framing.placement(at).shape for at in _one_of_each_box(reading, samples) or [0]]
    has_unknown_length = column.is_variable and isinstance(options.sample, Scenes)
    if not (encodes_at_once(reading) or has_unknown_length):
        budget.check_frames(options, int(samples.length.min()), shapes[0], pixel_bytes)
    sound = 0.0
    if options.audio:
        spans = samples.span if np.isfinite(samples.span).all() else samples.times[:, [0, -1]]
        in_mp4 = mp4_clip.AAC_BYTES if column.is_mp4 else 0
        as_samples = 0 if options.keeps_sound_in_clips else 4 * options.audio
        sound = (in_mp4 + as_samples) * options.audio_channels * float(np.diff(spans).sum())
    if not column.encoder or column.encoder.encoding in ("tensor", "raw"):
        return sound + len(frames) * pixel_bytes * float(np.prod(shapes, axis=1).mean())
    return sound + len(frames) * _compressed_bytes(framing, frames)


def _compressed_bytes(framing: Framing, frames: Ints) -> float:
    """The bytes of a compressed frame. A keyframe, or the start of one clip, stands for all."""
    reading, samples = framing.reading, framing.samples
    keys, at = reading.video.index.keyframes, len(samples) // 2
    middle = keys[keys <= frames[len(frames) // 2]][-1:]
    tried = middle if len(middle) else frames[:1]
    if reading.column.is_mp4:
        tried = samples.frames[at, : min(samples.length[at], _CLIP_FRAMES)]
    without_torch = replace(framing.pixels, is_fast=True, interpolation="bilinear", device="cpu")
    framing, images = Framing(reading, samples, without_torch), []
    for _, frame in framing.frames(tried):
        if isinstance(frame, VideoError):
            return 0
        images.append(framing.cut(at, frame))
    if reading.column.is_mp4:
        playback = mp4_clip.Playback(reading.video.timeline.fps)
        return encoded(images, playback, reading).nbytes / len(images)
    assert reading.column.encoder
    return len(reading.column.encoder.compressed(images[0]))


def _as_one_scene_each(sampler: Scenes, spans: Mapping[int, Timeline]) -> Samples:
    """The samples that these rows' spans would give if none had a cut."""
    parts = []
    for row, span in spans.items():
        count = math.ceil((span.end - span.times[0]) / (sampler.max_seconds or math.inf))
        for scene in np.array_split(np.arange(span.num_frames), np.clip(count, 1, span.num_frames)):
            if wanted := sampler.frames:
                scene = scene[(2 * np.arange(wanted) + 1) * len(scene) // (2 * wanted)]
            own = scene[None] if sampler.clip_length else scene[:, None]
            rows, indices = np.full(len(own), row), np.arange(len(own))
            parts.append(
                Samples.of(rows, indices, own + span.first_frame, span.times[own], own < 0)
            )
    return Samples.join(parts, 1)
