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
from raydecode.manifest import Manifest
from raydecode.options.models import DEFAULT_PROXY_SIZE, ExtractOptions
from raydecode.pipeline.extract import extraction_spec
from raydecode.pipeline.guard import CrashGuard, Protection
from raydecode.pipeline.planner import video_hashes
from raydecode.proxies.forecast import forecast
from raydecode.reader.arrow import Encoder
from raydecode.reader.columns import PixelColumn
from raydecode.reader.opener import Opener, Video
from raydecode.reader.samples import Requests, requests_of
from raydecode.reader.select import select
from raydecode.reader.spec import JobSpec, manifest_of
from raydecode.stats import take_counts
from raydecode.storage.urls import is_local
from raydecode.video import convert
from raydecode.video.index import Ints
from raydecode.video.open_video import OpenVideo

_BY_ROW = ("samples", "frames", "errors", "bytes_written")
_BY_VIDEO = ("packets", "video_bytes", "bytes_read")
_VIDEOS_PER_PROCESS = 16
_REMOTE_PROCESSES = 8
_MOST_ROWS = 500_000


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

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def run_plan(source: object, options: ExtractOptions, max_videos: int) -> Estimate:
    manifest = manifest_of(source, options)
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
        first_error=next((error for _, error in found if error), None),
        **{name: round(sums[name] * manifest.num_rows / len(rows)) for name in _BY_ROW},
        **{name: round(sums[name] * videos / examined) for name in _BY_VIDEO},
    )


def _some_videos(manifest: Manifest, spec: JobSpec, count: int) -> tuple[pa.Table, int]:
    """All the rows of the videos with the lowest hashes, and how many videos there are.

    Videos with very many rows are fewer than ``count``.
    """
    seen: list[Any] = []
    rows, hashes = None, np.empty(0, np.uint64)
    lowest = np.empty(0, np.uint64)
    for table in (table for shard in manifest.select(()).shards for table in shard.read()):
        seen.append(np.unique(_hashes(table, spec)))
        hashes = np.append(hashes, own := video_hashes(table))
        lowest = np.union1d(lowest, own)[:count]
        while np.count_nonzero(hashes <= lowest[-1]) > _MOST_ROWS and len(lowest) > 1:
            lowest = lowest[: (count := len(lowest) // 2)]
        held = np.flatnonzero(hashes <= lowest[-1])[:_MOST_ROWS]
        rows = pa.concat_tables([table] if rows is None else [rows, table]).take(held)
        hashes = hashes[held]
    return rows, len(np.unique(np.concatenate(seen)))


def _hashes(rows: pa.Table, spec: JobSpec) -> Any:
    return np.concatenate([video_hashes(rows, each.camera or 0) for each in spec.pixel_columns])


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
        self._opener = Opener(options.model_copy(update={"device": "cpu"}), "pyav")
        self._opener.hosts.add(spec.witnesses)
        self.stats, self.close = self._opener.stats, self._opener.close

    def __call__(self, videos: Sequence[tuple[PixelColumn, Requests]]) -> Iterator[Iterator[Any]]:
        return (self._examine(*video) for video in videos)

    def _examine(self, column: PixelColumn, requests: Requests) -> Iterator[tuple[Any, str | None]]:
        if requests.problem:
            raise VideoError("invalid_row", requests.problem)
        take_counts(self.stats)
        with closing(self._opener.take(requests.video, requests.size)) as video:
            chosen = select(self._spec, column, requests, video, 0)
            lost = video.lost(chosen.samples.frames)
            is_lost = np.isin(chosen.samples.frames, list(lost)).any(axis=1)
            samples = chosen.samples[np.flatnonzero(~is_lost)]
            frames, source = samples.frames.ravel(), video.source
            is_read_whole = source.is_small and isinstance(video, OpenVideo)
            cost, opening = video.cost(frames), self.stats.bytes_read
            counts: dict[str, float] = {
                "samples": len(samples),
                "frames": len(frames),
                "errors": sum(failure.count for failure in chosen.failures)
                + len(chosen.samples)
                - len(samples),
                "packets": cost.packets,
                "video_bytes": source.size,
                "bytes_read": source.size if is_read_whole else opening + cost.bytes,
                "bytes_written": len(frames) and round(len(frames) * self._bytes(video, frames)),
            }
            if (side := self._options.shorter_side) and not self._options.proxies:
                counts |= forecast(video.index, frames, max(side, DEFAULT_PROXY_SIZE))._asdict()
        errors = [*(failure.error for failure in chosen.failures), *lost.values()]
        yield counts, str(errors[0].of(requests.video)) if errors else None

    def _bytes(self, video: Video, frames: Ints) -> float:
        """Of one stored frame. For an image format, a keyframe stands for all."""
        options, survey = self._options, video.index.survey
        shape = self._spec.converter.output_shape(survey.picture_size, survey.stream)
        if options.crop:
            convert.check_crop(shape, options.crop)
            shape = options.crop
        if options.chosen_encoding in ("tensor", "raw"):
            return 3 * shape[0] * shape[1]
        from PIL import Image

        keys = video.index.keyframes
        middle = keys[keys <= frames[len(frames) // 2]][-1:]
        ((_, picture),) = video.decode(middle if len(middle) else frames[:1])
        if isinstance(picture, VideoError):
            return 0
        image = Image.fromarray(np.ascontiguousarray(picture.to_rgb()))
        small = np.asarray(image.resize(shape[::-1], Image.Resampling.BILINEAR))
        return len(Encoder(options.chosen_encoding, options.quality).compressed(small))
