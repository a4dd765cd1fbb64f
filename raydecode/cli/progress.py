"""One progress bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raydecode.cli.wording import counted, duration
from raydecode.pipeline.report import Progress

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
