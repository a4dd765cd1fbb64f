"""One progress bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raydecode.cli.wording import counted, duration
from raydecode.pipeline.report import Progress

LINE_SECONDS = 10


@contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    describe = _Describer()
    if not sys.stderr.isatty():
        last = -float("inf")

        def print_line(progress: Progress) -> None:
            nonlocal last
            text = describe(progress)
            if time.monotonic() - last >= LINE_SECONDS or progress.units_done == progress.units:
                last = time.monotonic()
                print(text, file=sys.stderr, flush=True)

        yield print_line
        return

    from rich import console, progress

    columns = progress.BarColumn(24), progress.TextColumn("{task.description}")
    screen = console.Console(stderr=True)
    with progress.Progress(*columns, console=screen, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda now: bar.update(
            task, description=describe(now), completed=now.units_done, total=now.units
        )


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
