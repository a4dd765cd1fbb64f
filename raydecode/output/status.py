"""What an extraction's folder holds: how far its run is, and its bad videos. It runs no code."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from raydecode.errors import RunError, VideoError
from raydecode.manifest import rows as names
from raydecode.output import layout, receipts, run
from raydecode.output.commit import errors_of
from raydecode.output.invocation import built_in_sampler
from raydecode.output.plan import saved_units
from raydecode.output.read import part_of
from raydecode.output.receipts import Receipt
from raydecode.output.record import RunRecord
from raydecode.reader import rng
from raydecode.reader.requests import Requests, WorkUnit, requests_of, rows_by_video
from raydecode.sampling import clip_length_of, samples_per_row
from raydecode.stats import Report
from raydecode.storage import VideoRef, versioned
from raydecode.storage.folder import Folder
from raydecode.storage.urls import redact
from raydecode.stores import index_store
from raydecode.stores.proxies.store import ERRORS as PROXY_ERRORS
from raydecode.stores.proxies.store import LAYOUT as PROXIES
from raydecode.video.index.timeline import Timeline, between

INDEX_ERRORS = "_errors.json"
ERROR_FIELDS = (
    "uri",
    "offset",
    "length",
    "first_row",
    "outcome",
    "frames_missing",
    "kind",
    "message",
)


@dataclass(frozen=True)
class Status:
    state: Literal["unplanned", "incomplete", "complete"]
    units_done: int
    record: RunRecord
    report: Report
    """Of the finished units."""

    def to_dict(self) -> dict[str, Any]:
        of_a_call = ("units_run", "units_by_node", "seconds", "stats", "bottleneck")
        return {
            "state": self.state,
            "manifest": self.record.manifest["source"],
            "options": self.record.options,
            "videos_planned": (self.record.plan or {}).get("videos"),
            "units_done": self.units_done,
            **{k: v for k, v in self.report.to_dict().items() if k not in of_a_call},
        }


@dataclass
class BadVideo:
    video: VideoRef
    row_id: int | None
    kind: str
    message: str
    """These three are of its first error."""
    is_partial: bool = False
    """Some of its samples are in the folder."""
    samples_missing: int = 0
    is_counted: bool = True
    """False if more are missing, whose number only the video could tell."""


def status_of(folder: Folder) -> Status:
    if command := _builder_of(folder):
        raise RunError(
            f"{folder} holds no extraction, but what `raydecode {command}` built. That command "
            "does what is left, and `raydecode errors` lists its bad videos"
        )
    record = run.existing(folder)
    report = Report(str(folder), record.backend, units=(record.plan or {}).get("units", 0))
    if run.complete_parts(folder, record) is not None:
        return Status("complete", report.units, record, with_totals(report, folder, record))
    done = run.finished_units(folder, record)
    so_far = replace(record, totals=receipts.totals(done.values()), video_counts=None)
    state: Any = "incomplete" if record.plan else "unplanned"
    return Status(state, len(done), record, with_totals(report, folder, so_far, done))


def with_totals(
    report: Report, folder: Folder, record: RunRecord, done: Mapping[str, Receipt] | None = None
) -> Report:
    """The report, with the counts of the whole folder."""
    counts = record.video_counts or count_videos(folder, record, done)
    totals = {**(record.totals or {}), **record.appended}
    totals["bytes_written"] = totals.get("bytes_written", 0) + totals.pop("media_bytes", 0)
    return replace(report, **totals, **counts, backend=record.backend)


def count_videos(
    folder: Folder, record: RunRecord, done: Mapping[str, Receipt] | None
) -> dict[str, Any]:
    """The fields of a `Report` that count videos by outcome. The record must have its totals."""
    totals = record.totals or {}
    counts: Counter[str] = Counter()
    kinds: Counter[str] = Counter()
    for bad in bad_videos(folder, record, done) if totals["errors"] else ():
        kinds[bad.kind] += 1
        counts.update(partial=bad.is_partial, missing=bad.samples_missing)
        counts.update(uncounted=not bad.is_counted)
    return {
        "videos_whole": max(totals["videos"] - kinds.total(), 0),
        "videos_partial": int(counts["partial"]),
        "videos_failed": kinds.total() - counts["partial"],
        "videos_by_error": dict(kinds.most_common()),
        "frames_missing": counts["missing"] * _frames_per_sample(record, totals),
        "videos_uncounted": int(counts["uncounted"]),
    }


def error_rows(folder: Folder) -> Iterator[dict[str, Any]]:
    """The `ERROR_FIELDS` of each bad video of an extraction, or of the last build of an index or
    of proxies."""
    if command := _builder_of(folder):
        if command == "index" and (stored := folder.read_json(INDEX_ERRORS)):
            versioned.check_header(stored, versioned.INDEX_FORMAT, f"{folder}/{INDEX_ERRORS}")
            return (row for row in stored["videos"])
        if command == "proxy" and (listed := folder.read(PROXY_ERRORS)):
            table = versioned.from_parquet(listed, f"{folder}/{PROXY_ERRORS}")
            return (row for row in table.to_pylist())
        raise RunError(f"{folder} has no list of errors until `raydecode {command}` ends there")
    record = run.existing(folder)
    done = run.finished_units(folder, record)
    frames = _frames_per_sample(record, receipts.totals(done.values()))
    return (error_row(bad, frames) for bad in bad_videos(folder, record, done))


def _builder_of(folder: Folder) -> str | None:
    """The command that builds this folder, if it is an index or proxies and no extraction."""
    if RunRecord.load(folder):
        return None
    kinds = {"proxy": PROXIES, "index": index_store.LAYOUT}
    return next((command for command, kind in kinds.items() if kind.read_record(folder)), None)


def error_row(bad: BadVideo, frames_per_sample: int) -> dict[str, Any]:
    video, outcome = bad.video, "partial" if bad.is_partial else "failed"
    missing = bad.samples_missing * frames_per_sample if bad.is_counted else None
    values = redact(video.uri), video.offset, video.length, bad.row_id, outcome, missing
    return dict(zip(ERROR_FIELDS, (*values, bad.kind, bad.message), strict=True))


def _frames_per_sample(record: RunRecord, totals: Mapping[str, Any]) -> int:
    if totals["samples"]:
        return int(totals["frames"] // totals["samples"])
    return clip_length_of(built_in_sampler(record.options["sample"] or "every")) or 1


def bad_videos(
    folder: Folder, record: RunRecord, done: Mapping[str, Receipt] | None = None
) -> Iterator[BadVideo]:
    """Those of the finished units. It holds one bucket's at a time."""
    done = run.finished_units(folder, record) if done is None else done
    with_errors = [unit for unit, receipt in done.items() if receipt.errors]
    for bucket in sorted(set(map(layout.bucket_of, with_errors))):
        units = [unit for unit in with_errors if layout.bucket_of(unit) == bucket]
        tables = folder.each(lambda unit: errors_of(folder, done[unit]), units)
        errors = dict(zip(units, tables, strict=True))
        tally = _Tally()
        for unit in saved_units(folder, record.plan_tag(bucket), bucket):
            if unit.name in errors:
                tally.add(_FailedUnit(folder, record, unit, done[unit.name]), errors.pop(unit.name))
        # A video that is spread over several units may have its samples in any of them.
        uris = pa.array({key[0].uri for key, bad in tally.bad.items() if not bad.is_partial})
        for unit in saved_units(folder, record.plan_tag(bucket), bucket) if len(uris) else ():
            if unit.name in done and not done[unit.name].errors:
                rows = unit.rows.filter(pc.is_in(unit.rows[names.URI], uris))
                tally.with_samples.update((video, None) for video, _ in rows_by_video(rows))
        for key, bad in sorted(tally.bad.items(), key=lambda item: item[1].row_id or 0):
            yield replace(bad, is_partial=bad.is_partial or key in tally.with_samples)


@dataclass
class _FailedUnit:
    folder: Folder
    record: RunRecord
    unit: WorkUnit
    receipt: Receipt

    @cached_property
    def rows_with_samples(self) -> set[int]:
        parts = (part_of(self.folder, self.record, name) for name in self.receipt.parts)
        tables = (table for part in parts for table in part.stored([names.ROW_ID]))
        return {row_id for table in tables for row_id in table[names.ROW_ID].to_pylist()}

    def samples_of(self, requests: Requests, at: int) -> int | None:
        """How many samples a row would give, if the options or the plan tell."""
        count = self._before_views(requests, at)
        return count and count * self.record.options.get("views", 1)

    def _before_views(self, requests: Requests, at: int) -> int | None:
        if self._names_frames:
            return 1
        sampler = built_in_sampler(self.record.options["sample"] or "every")
        count = samples_per_row(sampler)
        if count is not None or sampler is None or self._timeline is None:
            return count
        start, end = (None if t != t else float(t) for t in (requests.start[at], requests.end[at]))
        generator = rng.generator(self.record.options["seed"], 0, int(requests.row_id[at]))
        try:
            return len(sampler(between(self._timeline, start, end), generator))  # type: ignore[arg-type]
        except VideoError:
            return None

    @cached_property
    def _names_frames(self) -> bool:
        rows = self.unit.rows
        return any(rows[n].null_count < len(rows) for n in (names.FRAME_INDEX, names.TIMESTAMP))

    @cached_property
    def _timeline(self) -> Timeline | None:
        entry = index_store.unpack(self.unit.entry)
        is_replaced = any(each["unit"] == self.unit.name for each in self.record.replaced)
        index = index_store.index_in(entry) if entry and not is_replaced else None
        return Timeline(index.times, index.keyframes, 0.0, index.duration) if index else None


@dataclass
class _Tally:
    """Videos are told apart as the planner does it: an invalid row counts apart from its file."""

    bad: dict[tuple[VideoRef, str | None], BadVideo] = field(default_factory=dict)
    with_samples: set[tuple[VideoRef, str | None]] = field(default_factory=set)

    def add(self, unit: _FailedUnit, errors: pa.Table) -> None:
        by_row: dict[int, list[dict[str, Any]]] = {}
        for error in errors.to_pylist():
            by_row.setdefault(error[names.ROW_ID], []).append(error)
        for requests in requests_of(unit.unit.rows):
            key, gave, may_have_given = (requests.video, requests.problem), False, False
            for at, row_id in enumerate(requests.row_id.tolist()):
                failed = by_row.get(row_id, [])
                # A row's errors are in order.
                first = (failed[0]["sample_start"] or 0) if failed else None
                gave |= first is None or first > max(requests.sample_start[at], 0)
                may_have_given |= bool(failed) and failed[0]["sample_stop"] is not None
                for error in failed:
                    about = BadVideo(key[0], row_id, error["error_kind"], error["error_message"])
                    bad, stop = self.bad.setdefault(key, about), error["sample_stop"]
                    stop = unit.samples_of(requests, at) if stop is None else stop
                    bad.is_counted &= stop is not None
                    bad.samples_missing += max((stop or 0) - (error["sample_start"] or 0), 0)
            if may_have_given and not gave:
                gave = not unit.rows_with_samples.isdisjoint(requests.row_id.tolist())
            if gave and key in self.bad:
                self.bad[key].is_partial = True
            elif gave:
                self.with_samples.add(key)
