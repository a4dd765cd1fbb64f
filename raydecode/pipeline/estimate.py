"""`plan`: what a job would give, read and write, from the indexes of some of its videos."""

from __future__ import annotations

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

from raydecode.errors import OptionError, VideoError
from raydecode.manifest import Manifest
from raydecode.options import ExtractOptions, takes, validated
from raydecode.output.encodings import Encoder
from raydecode.pipeline.buckets import video_hashes
from raydecode.pipeline.extract import extraction_recipe
from raydecode.pipeline.guard import Isolated
from raydecode.reader.opener import Opener
from raydecode.reader.requests import Requests, requests_of
from raydecode.reader.select import select
from raydecode.reader.spec import JobSpec, Track, manifest_of
from raydecode.stats import take_counts
from raydecode.storage.urls import is_local
from raydecode.video import convert
from raydecode.video.index import Ints
from raydecode.video.open_video import OpenVideo

_BY_ROW = ("samples", "frames", "errors", "bytes_written")
_BY_VIDEO = ("packets", "video_bytes", "bytes_read")
_VIDEOS_PER_PROCESS = 16
_REMOTE_PROCESSES = 8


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

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@takes(ExtractOptions)
def plan(manifest: object, *, max_videos: int = 256, **options: Any) -> Estimate:
    """A dry run of `extract`. It indexes up to ``max_videos`` videos, without Ray.

    >>> plan("videos/", sample=Fps(1), size=256, encoding="jpeg").bytes_written
    """
    if not isinstance(max_videos, int) or max_videos < 1:
        raise OptionError(f"max_videos must be 1 or more, not {max_videos!r}")
    return run_plan(manifest, validated(ExtractOptions, options), max_videos)


def run_plan(source: object, options: ExtractOptions, max_videos: int) -> Estimate:
    manifest = manifest_of(source, options)
    spec = extraction_recipe(options, manifest)
    rows, videos = _some_videos(manifest, spec, max_videos)
    wanted = [(track, each) for track in spec.tracks for each in requests_of(rows, track)]
    remote = not all(is_local(requests.video.uri) for _, requests in wanted)
    most = _REMOTE_PROCESSES if remote else os.cpu_count() or 1
    count = max(1, min(most, len(wanted) // _VIDEOS_PER_PROCESS))
    with ThreadPoolExecutor(count) as threads:
        shares = (wanted[at::count] for at in range(count))
        found = list(threads.map(partial(_examine, spec, options), shares))
    sums: Counter[str] = sum((counts for counts, _ in found), Counter())
    if spec.has_cameras:
        sums["samples"] //= len(spec.tracks)
    examined = len(set(_hashes(rows, spec).tolist()))
    return Estimate(
        rows=manifest.num_rows,
        videos=videos,
        videos_examined=examined,
        first_error=next((error for _, error in found if error), None),
        **{name: round(sums[name] * manifest.num_rows / len(rows)) for name in _BY_ROW},
        **{name: round(sums[name] * videos / examined) for name in _BY_VIDEO},
    )


def _some_videos(manifest: Manifest, spec: JobSpec, count: int) -> tuple[pa.Table, int]:
    """All the rows of the videos with the lowest hashes, and how many videos there are."""
    seen: list[Any] = []
    held: list[tuple[pa.Table, Any]] = []
    lowest = np.empty(0, np.uint64)
    for table in (table for shard in manifest.shards for table in shard.read()):
        hashes = video_hashes(table)
        seen.append(np.unique(_hashes(table, spec)))
        lowest = np.union1d(lowest, hashes)[:count]
        is_held = hashes <= lowest[-1]
        held.append((spec.carried(table).filter(is_held), hashes[is_held]))
    rows = pa.concat_tables(table.filter(hashes <= lowest[-1]) for table, hashes in held)
    return rows, len(np.unique(np.concatenate(seen)))


def _hashes(rows: pa.Table, spec: JobSpec) -> Any:
    return np.concatenate([video_hashes(rows, track.camera or 0) for track in spec.tracks])


def _examine(
    spec: JobSpec, options: ExtractOptions, wanted: Sequence[tuple[Track, Requests]]
) -> tuple[Counter[str], str | None]:
    sums: Counter[str] = Counter()
    first_error = None
    with Isolated(partial(_Examiner, spec, options), options.hang_timeout) as guarded:
        for track, requests in wanted:
            try:
                ((counts, error),) = guarded(track, requests)
            except VideoError as failure:
                counts, error = {"errors": len(requests.row)}, str(failure.of(requests.video))
            sums.update(counts)
            first_error = first_error or error
    return sums, first_error


class _Examiner:
    def __init__(self, spec: JobSpec, options: ExtractOptions) -> None:
        self._spec = spec
        self._options = options
        # The back ends count the same frames, and this one loads at once.
        self._opener = Opener(options.model_copy(update={"device": "cpu"}), "pyav")

    def __call__(self, track: Track, requests: Requests) -> Iterator[tuple[Any, str | None]]:
        if requests.problem:
            raise VideoError("invalid_row", requests.problem)
        take_counts(self._opener.stats)
        with closing(self._opener.take(requests.video, requests.size)) as video:
            loss = video.index.survey.loss
            chosen = select(self._spec, track, requests, video.timeline, loss, 0)
            frames, source = chosen.samples.frames.ravel(), video.source
            cost, opening = video.cost(frames), self._opener.stats.bytes_read
            counts = {
                "samples": len(chosen.samples),
                "frames": len(frames),
                "errors": sum(failure.count for failure in chosen.failures),
                "packets": cost.packets,
                "video_bytes": source.size,
                "bytes_read": source.size if source.is_small else opening + cost.bytes,
                "bytes_written": len(frames) and round(len(frames) * self._bytes(video, frames)),
            }
        yield counts, next((str(failure.error) for failure in chosen.failures), None)

    def _bytes(self, video: OpenVideo, frames: Ints) -> float:
        """Of one stored frame. For an image format, a keyframe stands for all."""
        options, survey = self._options, video.index.survey
        upright = convert.upright_shape(survey.picture_size, survey.stream)
        shape = convert.resized_shape(upright, options.size)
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
