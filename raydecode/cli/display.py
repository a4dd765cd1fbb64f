"""Progress bars and summaries, as the commands print them."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from raydecode.stats import Progress

if TYPE_CHECKING:
    from raydecode.pipeline.estimate import Estimate
    from raydecode.reader.frame_reader import VideoInfo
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


def extraction_summary(report: Report) -> list[str]:
    what = counted(report.frames, "frame")
    if report.samples != report.frames:
        what += f" in {counted(report.samples, 'row')}"
    lines = [
        f"{report.output} holds {what} of {counted(report.videos, 'video')}: "
        f"{counted(report.parts, 'part')}, {amount(report.bytes_written)}."
    ]
    if errors := _errors(report):
        lines += [*errors, f"All of them are in {report.output}/_errors."]
    return [*lines, *_work(report)]


def index_summary(report: Report) -> list[str]:
    indexed = report.videos - report.errors
    return [
        f"{report.output} holds the index of {counted(indexed, 'video')} of this manifest: "
        f"{report.stats.index_hits:,} were there already.",
        *_errors(report),
        *_work(report),
    ]


def estimate_summary(estimate: Estimate) -> list[str]:
    about = "" if estimate.videos_examined == estimate.videos else "about "
    lines = [
        f"{counted(estimate.rows, 'row')} of {counted(estimate.videos, 'video')}",
        f"Gives:  {about}{counted(estimate.frames, 'frame')} in {counted(estimate.samples, 'row')}",
        f"Reads:  {about}{amount(estimate.bytes_read)} of {amount(estimate.video_bytes)}, and "
        f"decodes {counted(estimate.packets, 'packet')}",
        f"Writes: about {amount(estimate.bytes_written)}",
    ]
    if estimate.errors:
        failed = counted(estimate.errors, "sample")
        lines.append(f"Fails:  {about}{failed}, such as {estimate.first_error}")
    if about:
        lines.append(f"This is scaled up from {counted(estimate.videos_examined, 'video')}.")
    return lines


def video_summary(info: VideoInfo) -> list[str]:
    return [
        f"frames    {info.num_frames:,} ({counted(info.num_keyframes, 'keyframe')})",
        f"duration  {info.duration:.3f} s at {info.fps:.5g} fps",
        f"size      {info.width}x{info.height}",
        f"codec     {info.codec} in {info.container}",
        f"path      {info.decode_path}, because {info.reason}",
        *([f"damage    {info.damage}"] if info.damage else []),
    ]


def _errors(report: Report) -> list[str]:
    if not report.errors:
        return []
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in report.errors_by_kind.items())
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
        lines.append(
            f"NVDEC can't take {counted(stats.cpu_fallbacks, 'video')}; the CPU decoded them."
        )
    return lines


LINE_SECONDS = 10
_PLANNING = "starting and planning"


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
