"""Runs the ``raydecode`` command."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import click
from click.testing import CliRunner

from raydecode import cli


def command(*arguments):
    return [sys.executable, "-m", "raydecode", *map(str, arguments)]


def run(*arguments, env=None, **settings):
    environment = {**os.environ, **(env or {})}
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, env=environment, **settings
    )


def invoke(*arguments):
    """The standard output of a command that never starts Ray, run in this process."""
    context = cli.main.make_context("raydecode", [*map(str, arguments)])
    with CliRunner().isolation() as (out, *_), context:
        with suppress(click.exceptions.Exit):
            cli.main.invoke(context)
        return out.getvalue().decode()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result
