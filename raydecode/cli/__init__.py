"""The ``raydecode`` command: thin commands over the Python API."""

from raydecode.cli.commands import main

__all__ = ["main"]
