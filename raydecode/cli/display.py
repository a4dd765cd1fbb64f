"""Progress bars and summaries, as the commands print them."""

from __future__ import annotations

import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from raydecode.cli.flags import as_flags
from raydecode.stats import Progress

if TYPE_CHECKING:
    from raydecode.jobs.estimate import Estimate
    from raydecode.output.status import Status
    from raydecode.reader.video_info import VideoInfo
    from raydecode.stats import Report


_STAGES = {
    "storage": "waiting for storage",
    "index": "indexing",
    "decode": "decoding",
    "convert": "converting",
    "transform": "the transform",
    "write": "writing",
}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def amount(nbytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if nbytes < 1000 or unit == "TB":
            break
        nbytes /= 1000
    return f"{nbytes:,.{0 if unit == 'bytes' else 1}f} {unit}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def printable(text: str) -> str:
    """A file's name may hold line breaks, or codes that a terminal would obey."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def extraction_summary(report: Report) -> list[str]:
    lines = [f"{report.output} holds {_contents(report)}."]
    if report.errors:
        output = shlex.quote(report.output)
        lines += [
            f"{counted(report.videos, 'video')}: {_outcomes(report)}.",
            f"Bad videos: {_kinds(report.videos_by_error)}, such as {report.first_error}",
            f"To list them: raydecode errors {output}",
            f"To try them again: raydecode resume {output} --retry-errors",
        ]
    lines += _left_out(report)
    if misses := report.stats.proxy_misses:
        lines.append(
            f"{counted(misses, 'video')} had no proxy that would do, and came from the source."
        )
    return [*map(printable, lines), *_work(report)]


def _left_out(report: Report) -> list[str]:
    lines = []
    if report.dropped:
        lines.append(
            f"Dropped {counted(sum(report.dropped.values()), 'sample')}: {_kinds(report.dropped)}."
        )
    if report.rows_added or report.rows_removed or report.rows_changed or report.rows_moved:
        lines.append(
            f"The last append found {counted(report.rows_added, 'new row')}, "
            f"{report.rows_removed:,} removed, {report.rows_moved:,} moved and "
            f"{report.rows_changed:,} changed."
        )
    return lines


def status_summary(status: Status) -> list[str]:
    report, record = status.report, status.record
    state = {
        "unplanned": "not planned yet",
        "incomplete": f"incomplete: {status.units_done:,} of {counted(report.units, 'unit')} done",
        "complete": "complete",
    }
    source, rows = record.manifest["source"] or "in memory", record.manifest["rows"]
    lines = [
        f"state     {state[status.state]}",
        f"manifest  {source} ({counted(rows, 'row')})",
        f"options   {shlex.join(as_flags(record.options | {'backend': record.backend}))}",
    ]
    if record.plan:
        lines += [
            f"holds     {_contents(report)}",
            f"videos    {report.videos:,} of {record.plan['videos']:,} done: {_outcomes(report)}",
        ]
    if report.dropped:
        lines.append(f"dropped   {_kinds(report.dropped)}")
    for kind, samples in report.errors_by_kind.items():
        videos = counted(report.videos_by_error.get(kind, 0), "video")
        lines.append(f"errors    {kind}: {videos}, {counted(samples, 'error')}")
    if status.state != "complete":
        lines.append(
            f"next      unless it is running: raydecode resume {shlex.quote(report.output)}"
        )
    elif report.errors:
        lines.append(f"next      raydecode errors {shlex.quote(report.output)}")
    return [*map(printable, lines)]


def error_line(row: Mapping[str, Any]) -> str:
    missing = row["frames_missing"]
    frames = "" if missing is None else f" ({counted(missing, 'frame')} missing)"
    return printable(f"{row['outcome']:<8} {row['kind']:<17} {row['message']}{frames}")


def _contents(report: Report) -> str:
    what = counted(report.frames, "frame")
    if report.samples != report.frames:
        what += f" in {counted(report.samples, 'row')}"
    return (
        f"{what} of {counted(report.videos - report.videos_failed, 'video')}: "
        f"{counted(report.parts, 'part')}, {amount(report.bytes_written)}"
    )


def _outcomes(report: Report) -> str:
    missing = [counted(report.frames_missing, "frame")] if report.frames_missing else []
    if report.videos_uncounted:
        missing.append(
            f"an unknown number of frames of {counted(report.videos_uncounted, 'video')}"
        )
    return (
        f"{report.videos_whole:,} whole, {report.videos_partial:,} in part, "
        f"{report.videos_failed:,} failed"
        + (f"; {' and '.join(missing)} missing" if missing else "")
    )


def _kinds(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items())


def index_summary(report: Report) -> list[str]:
    indexed = report.videos - report.errors
    return [
        f"{report.output} holds the index of {counted(indexed, 'video')} of this manifest: "
        f"{report.stats.index_hits:,} were there already.",
        *_errors(report),
        *[f"To list them: raydecode errors {shlex.quote(report.output)}"] * bool(report.errors),
        *_work(report),
    ]


def proxy_summary(report: Report) -> list[str]:
    stats, videos = report.stats, counted(report.videos - report.videos_failed, "video")
    lines = [
        f"{report.output} holds proxies of {videos} of this manifest: {stats.proxy_hits:,} were "
        f"there already. It has {counted(report.parts, 'shard')}, {amount(report.bytes_written)}.",
        *_errors(report),
    ]
    if report.errors:
        lines.append(f"To list them: raydecode errors {shlex.quote(report.output)}")
    if stats.proxy_misses:
        lines.append(
            f"{counted(stats.proxy_misses, 'segment')} would have lost too much detail, and will "
            "be read from the source."
        )
    return [*map(printable, lines), *_work(report)]


def estimate_summary(estimate: Estimate) -> list[str]:
    about = "" if estimate.videos_examined == estimate.videos else "about "
    lines = [
        f"{counted(estimate.rows, 'row')} of {counted(estimate.videos, 'video')}",
        f"Gives:  {about}{counted(estimate.frames, 'frame')} in {counted(estimate.samples, 'row')}",
        f"Reads:  {about}{amount(estimate.bytes_read)} of {amount(estimate.video_bytes)}, and "
        f"decodes {counted(estimate.packets, 'packet')}",
        f"Writes: about {amount(estimate.bytes_written)}"
        + (" before the transform, which plan doesn't run" if estimate.before_transform else ""),
    ]
    if estimate.errors:
        failed = counted(estimate.errors, "sample")
        lines.append(f"Fails:  {about}{failed}, such as {estimate.first_error}")
    if estimate.proxy_bytes is not None and estimate.proxy_seconds is not None:
        epochs = estimate.proxy_epochs
        gain = f"pay after about {counted(epochs, 'epoch')}" if epochs else "save this job nothing"
        lines.append(
            f"Proxies would take roughly {amount(estimate.proxy_bytes)} and "
            f"{duration(estimate.proxy_seconds)} of one core, and {gain}."
            + (f" Build them with --size {estimate.proxy_size}." if epochs else "")
        )
    if estimate.before_pixels:
        lines.append("Cuts and filters go by pixels, so this counts no cut and drops nothing.")
    if about:
        lines.append(f"This is scaled up from {counted(estimate.videos_examined, 'video')}.")
    return lines


def video_summary(info: VideoInfo) -> list[str]:
    return [
        f"frames    {info.num_frames:,} ({counted(info.num_keyframes, 'keyframe')})",
        f"duration  {info.duration:.3f} s at {info.fps:.5g} fps",
        f"size      {info.width}x{info.height}"
        + f", with pixels {info.pixel_aspect:.3g} as wide as high" * (info.pixel_aspect != 1),
        f"codec     {info.codec} in {info.container}"
        + f", {info.bit_depth} bits" * (info.bit_depth != 8)
        + (f", HDR ({info.hdr_transfer.upper()})" if info.hdr_transfer else ""),
        *(
            printable(f"stream {each.index:<2} {each.type}, {each.codec}")
            + " (this one)" * (each.index == info.stream_index)
            for each in info.streams
            if len(info.streams) > 1
        ),
        f"path      {info.decode_path}, because {info.reason}",
        *([f"colours   {info.unsupported_colors}"] if info.unsupported_colors else []),
        *([f"damage    {info.damage}"] if info.damage else []),
    ]


def _errors(report: Report) -> list[str]:
    if not report.errors:
        return []
    kinds = _kinds(report.errors_by_kind)
    return [f"{counted(report.errors, 'error')} ({kinds}), such as {report.first_error}"]


def _work(report: Report) -> list[str]:
    if not report.units_run:
        return ["Nothing was left to do."]
    stats, stages = report.stats, report.stage_seconds
    line = (
        f"Ran {report.units_run:,} of {counted(report.units, 'unit')} in "
        f"{duration(report.seconds)} with {report.backend} on "
        f"{counted(len(report.units_by_node), 'node')}, reading {amount(stats.bytes_read)}."
    )
    if stage := report.bottleneck:
        share = stages[stage] / sum(stages.values())
        line += f" The bottleneck was {_STAGES[stage]}, with {share:.0%} of the actors' time."
    lines = [line]
    if stats.stale_indexes:
        lines.append(f"{counted(stats.stale_indexes, 'video')} had changed since being indexed.")
    if stats.cpu_fallbacks:
        lines.append(f"The CPU decoded {counted(stats.cpu_fallbacks, 'video')} in place of NVDEC.")
    return lines


LINE_SECONDS = 10
_PLANNING = "starting and planning"


def run_shown(kind: Any, source: object, place: str, options: Any, verbose: bool) -> Report:
    """Runs a job, and shows its progress on standard error."""
    from raydecode.jobs.run import run_job

    with showing_progress() as watch:
        return run_job(kind, source, place, options, watch, quiet=not verbose)


@contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    describe = _Describer()
    if not sys.stderr.isatty():
        with _lines(describe) as watch:
            yield watch
        return

    from rich import console, progress

    columns = progress.BarColumn(24), progress.TextColumn("{task.description}")
    screen = console.Console(stderr=True)
    with progress.Progress(*columns, console=screen, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(_PLANNING, total=None)
        yield lambda now: bar.update(
            task, description=describe(now), completed=now.units_done, total=now.units
        )


@contextmanager
def _lines(describe: _Describer) -> Iterator[Callable[[Progress], None]]:
    """The first and the last report, and between them the latest, even if it is no news."""
    text, ended = _PLANNING, threading.Event()

    def watch(progress: Progress) -> None:
        nonlocal text
        is_first, text = text is _PLANNING, describe(progress)
        if is_first or progress.units_done == progress.units:
            print(text, file=sys.stderr, flush=True)

    def repeat() -> None:
        while not ended.wait(LINE_SECONDS):
            print(text, file=sys.stderr, flush=True)

    printer = threading.Thread(target=repeat, daemon=True)
    printer.start()
    try:
        yield watch
    finally:
        ended.set()
        printer.join()


class _Describer:
    """Rates count from the first report, so they leave out start-up and earlier commands."""

    def __init__(self) -> None:
        self._first: tuple[float, Progress] | None = None

    def __call__(self, now: Progress) -> str:
        began, first = self._first = self._first or (time.monotonic(), now)
        seconds, units = time.monotonic() - began, now.units_done - first.units_done
        parts = [f"{now.videos_done:,}/{counted(now.videos, 'video')}"]
        if now.frames:
            parts.append(f"{now.frames / seconds:,.0f} frames/s")
        parts.append(counted(now.errors, "error"))
        if units and now.units_done < now.units:
            parts.append(f"{duration(seconds / units * (now.units - now.units_done))} left")
        return ", ".join(parts)
