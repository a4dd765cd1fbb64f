import queue
from types import SimpleNamespace

from raydecode.cli import display
from raydecode.stats import Progress


def test_lines_keep_coming_while_planning_and_while_no_unit_ends(monkeypatch):
    written = queue.Queue()
    stderr = SimpleNamespace(write=written.put, flush=lambda: None, isatty=lambda: False)
    monkeypatch.setattr(display, "LINE_SECONDS", 0.01)
    monkeypatch.setattr(display, "sys", SimpleNamespace(stderr=stderr))

    def wait_for(line):
        while written.get(timeout=30) != line:
            pass

    with display.showing_progress() as watch:
        assert written.get(timeout=30) == "starting and planning"
        watch(Progress(0, 2, 0, 4, 0, 0))
        for _ in range(3):
            wait_for("0/4 videos, 0 errors")
