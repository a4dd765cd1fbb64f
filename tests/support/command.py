"""Runs the ``raydecode`` command in a process of its own."""

import os
import subprocess
import sys
import time


def command(*arguments):
    return [sys.executable, "-m", "raydecode", *map(str, arguments)]


def run(*arguments, env=None, **settings):
    environment = {**os.environ, **(env or {})}
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, env=environment, **settings
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result
